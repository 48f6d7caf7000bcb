"""When a leap of a weight is meant, and so no proof. Part of the policy, and as pure."""

from lrd_client._rescue.cuts import Memory
from lrd_client._rescue.orders import Damage, Reading

_YOUNG = 50  # updates
_AT_ONCE = 10  # updates after a trial
_LARGE_LOSS = 20.0  # above any untrained model's cross-entropy


class WeightLeaps:
    def __init__(self, memory: Memory) -> None:
        self.young_from = 0  # the step at which the run began, or last met a new task
        self.judged_at = -1  # the step at which the last trial ended
        self.undone: str | None = None  # the tensor of the last proof, if the script had written it
        self._memory = memory

    def is_meant(self, reading: Reading, damage: Damage, *, in_trial: bool) -> bool:
        is_learning = self.is_learning(reading, damage, in_trial=in_trial)
        return is_learning or self._is_insisted_on(reading, damage, in_trial=in_trial)

    def is_learning(self, reading: Reading, damage: Damage, *, in_trial: bool) -> bool:
        """To fit a new task with large targets, weights must grow very fast, and the loss does not rise."""
        if not damage.is_finite or reading.step > self.young_from + _YOUNG:
            return False
        if in_trial or reading.looked == self.judged_at:  # no update has made this leap
            return False
        has_come_back = self._memory.proofs > 0 and self._memory.is_soon
        if reading.loss is None:
            return has_come_back
        baseline = self._memory.baseline
        at_first = self._memory.new_data[-1][1] if self._memory.new_data else baseline.start
        has_risen = baseline.count > 0 and reading.loss >= 2 * max(at_first, baseline.level)
        has_large_targets = (at_first if baseline.count else reading.loss) > _LARGE_LOSS
        return ((damage.is_widespread and has_large_targets) or has_come_back) and not has_risen

    def _is_insisted_on(self, reading: Reading, damage: Damage, *, in_trial: bool) -> bool:
        """The script writes again what a rewind has undone, as with a mask, and the loss does not mind."""
        if not damage.is_written or self.undone is None or damage.evidence.tensor != self.undone:
            return False
        if reading.loss is None or self._memory.baseline.is_ruin(reading.loss):
            return False
        is_at_once = in_trial or reading.step < self.judged_at + _AT_ONCE
        return is_at_once or self._memory.is_last_proof
