"""The skips and rewinds of an export, which take the policy's place in a replay.

A rewind inside `run_actions()` also undid what the script had done since the update, as to an average.
The replaying script may not call that at the same step. So it is made as the update ends, and again there.
"""

from collections.abc import Iterator, Sequence

from lrd._errors import Refused
from lrd._records.export import Export
from lrd.protocol import RescueEvent


def rescue_events_in(export: Export | None) -> list[RescueEvent]:
    return [event for change in export.changes for event in change.rescue_events] if export else []


class ReplayedRescue:
    """What lies ahead of a replay that starts at `step`. With no export it covers nothing."""

    def __init__(self, export: Export | None, step: int) -> None:
        events = rescue_events_in(export)
        self._steps = export.steps if export else -1
        self._skips = {event.step: event for event in events if event.kind in ("skipped", "withheld")}
        self._rewinds = [
            event
            for event in events
            if event.kind == "rewound" and (event.step > step or (event.step == step and event.passes))
        ]
        self.in_actions = [event for event in self._rewinds if event.in_actions]
        for event in self._rewinds:
            if event.to_step < step:
                raise Refused(
                    f"the export rewinds to step {event.to_step:,} at step {event.step:,}, "
                    f"and this run starts at step {step:,}",
                    f"Replay from a checkpoint at step {event.to_step:,} or earlier.",
                )

    def covers(self, step: int) -> bool:
        return step <= self._steps

    def skip(self, step: int) -> RescueEvent | None:
        return self._skips.get(step)

    def needed(self) -> set[int]:
        return {event.to_step for event in self._rewinds}

    def needs(self, step: int, *, late: bool) -> bool:
        return any(event.to_step == step and event.late == late for event in self._rewinds)

    def rewinds(self, step: int, passes: int) -> Sequence[RescueEvent]:
        due = [event for event in self._rewinds if (event.step, event.passes) <= (step, passes)]
        self._rewinds = self._rewinds[len(due) :]
        return due

    def rewinds_in_actions(self, step: int, passes: int) -> Iterator[tuple[RescueEvent, bool]]:
        """Each with whether `rewinds` has given it already. It has not if the update's end shows late."""
        while self.in_actions and (self.in_actions[0].step, self.in_actions[0].passes) <= (step, passes):
            event = self.in_actions.pop(0)
            if event in self._rewinds:
                self._rewinds.remove(event)
                yield event, False
            elif (event.step, event.passes) == (step, passes) and event.to_step != step:
                yield event, True
