"""Thinning a run's curve so that spikes and NaN stay visible."""

from collections.abc import Sequence
from itertools import groupby

from lrd.protocol import Point


def width_for(steps: int, points: int) -> int:
    """The stretch that fits `steps` into `points`. A power of two, so that stretches nest as a run grows."""
    return 1 << (max(steps, 0) // points).bit_length()


def thin(points: Sequence[Point], limit: int) -> list[Point]:
    """At most `limit` points, and one for each step, from points in order of step."""
    width = width_for(points[-1].step - points[0].step, limit - 1) if len(points) > limit else 1
    return [_merge(list(stretch)) for _, stretch in groupby(points, lambda point: point.step // width)]


def _merge(points: list[Point]) -> Point:
    if len(points) == 1:
        return points[0]
    losses = [point.loss for point in points if point.loss is not None]
    last = next((point for point in reversed(points) if point.lr is not None), points[-1])
    return Point(
        step=last.step,
        lr=last.lr,
        scheduled=last.scheduled,
        loss=sum(loss / len(losses) for loss in losses) if losses else None,
        highest_loss=max((p.highest_loss for p in points if p.highest_loss is not None), default=None),
        non_finite=any(point.non_finite for point in points),
        metrics=_means([point.metrics for point in points]),
    )


def _means(metrics: list[dict[str, float]]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for each in metrics:
        for name, value in each.items():
            values.setdefault(name, []).append(value)
    return {name: sum(value / len(some) for value in some) for name, some in values.items()}
