"""The skips and rewinds of an export, which take the policy's place in a replay."""

from collections.abc import Sequence

from lrd._errors import Refused
from lrd._records.export import Export
from lrd.protocol import Mend


def mends_in(export: Export | None) -> list[Mend]:
    return [mend for change in export.changes for mend in change.mends] if export else []


class Script:
    """What lies ahead of a replay that starts at `step`. With no export it covers nothing."""

    def __init__(self, export: Export | None, step: int) -> None:
        mends = mends_in(export)
        self._steps = export.steps if export else -1
        self._skips = {mend.step: mend for mend in mends if mend.kind in ("skipped", "withheld")}
        self._rewinds = [
            mend
            for mend in mends
            if mend.kind == "rewound" and (mend.step > step or (mend.step == step and mend.passes))
        ]
        for mend in self._rewinds:
            if mend.to_step < step:
                raise Refused(
                    f"the export rewinds to step {mend.to_step:,} at step {mend.step:,}, and this run starts "
                    f"at step {step:,}",
                    f"Replay from a checkpoint at step {mend.to_step:,} or earlier.",
                )

    def covers(self, step: int) -> bool:
        return step <= self._steps

    def skip(self, step: int) -> Mend | None:
        return self._skips.get(step)

    def needed(self) -> set[int]:
        return {mend.to_step for mend in self._rewinds}

    def needs(self, step: int, *, late: bool) -> bool:
        return any(mend.to_step == step and mend.late == late for mend in self._rewinds)

    def rewinds(self, step: int, passes: int) -> Sequence[Mend]:
        due = [mend for mend in self._rewinds if (mend.step, mend.passes) <= (step, passes)]
        self._rewinds = self._rewinds[len(due) :]
        return due
