"""The run's peak rate, which the guard measures overrides against."""

import math

from lrd._steering.plan import Baseline
from lrd_client._run.session import Session
from lrd_client._torch.rates import Groups

_FAR_ABOVE = 10
_ALIKE = 3
_LOOK_EVERY = 16  # updates


def planned_peak(baseline: Baseline, groups: Groups) -> float:
    """The highest rate that the chain, or a scheduler's notes in the groups, lead one to expect."""
    if baseline.chained:
        return baseline.schedule.peak * max(baseline.ratios)
    return max(baseline.schedule.lr, _noted(groups))


class WarmDown:
    """YOLO starts its bias group at 100 times the base rate, and brings it down as the others warm up.

    That start is no peak to measure a slip against. So once the group has come down to the others, and they
    have not fallen, the peak is theirs. Only the training thread uses it.
    """

    def __init__(self) -> None:
        self._group: int | None = None
        self._others = 0.0

    def begin(self, rates: list[float], groups: Groups, session: Session) -> None:
        index = rates.index(max(rates))
        self._others = max(rates[:index] + rates[index + 1 :], default=math.inf)
        others_peak = max(self._others, _noted([*groups[:index], *groups[index + 1 :]]))
        if not session.baseline.chained and session.standing.peak > _FAR_ABOVE * others_peak:
            self._group = index if rates[index] > _noted([groups[index]]) else None

    def next_look(self, step: int) -> float:
        return math.inf if self._group is None else step + _LOOK_EVERY

    def check(self, groups: Groups, session: Session) -> None:
        rates = session.board.last[1]
        if (index := self._group) is None or len(rates) <= max(index, 1):
            return
        others = max(rates[:index] + rates[index + 1 :])
        if others > 0 and self._others <= others and rates[index] <= _ALIKE * others:
            self._group, peak = None, max(*rates, _noted(groups))
            session.rebase(peak, session.baseline.ratios)
            session.publish(peak=peak)


def _noted(groups: Groups) -> float:
    used = [group for group in groups if group["params"]] or groups
    noted = [group.get(key) for group in used for key in ("initial_lr", "max_lr")]
    rates = [float(rate) for rate in noted if hasattr(rate, "__float__")]  # type: ignore[arg-type]
    return max((rate for rate in rates if rate < math.inf), default=0.0)
