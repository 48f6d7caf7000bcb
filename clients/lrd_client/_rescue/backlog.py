"""Readings that cannot lead to an order wait here, until the policy has to be asked anyway.

The forward and backward passes push the policy's code out of the processor's caches, so a reading costs far
less in a batch than alone. The policy gets the very same calls, only later, and so decides the same.
"""

from lrd._health.baseline import SafeLosses
from lrd_client._rescue.orders import Reading
from lrd_client._rescue.policy import Policy


class Backlog:
    """Call `catch_up` before any other use of the policy. It gives no order, so one rank may do so alone."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._waiting: list[tuple[int, Reading]] = []
        self._snapshot_due = self._block_due = 0

    def open(self) -> None:
        """The policy has just decided."""
        policy = self._policy
        if policy.is_quiet:
            self._snapshot_due = policy.kept.next_step
            self._block_due = policy.memory.detector.due
            self._highest_rate = 2 * policy.memory.baseline.peak_rate  # a leap goes beyond that
            self._safe = SafeLosses(policy.memory.baseline)

    def takes(self, step: int, reading: Reading) -> bool:
        """In place of `Policy.decide`. If False, it is for the caller to catch up and to decide."""
        if step >= self._snapshot_due or reading.step >= self._block_due:
            return False
        if reading.bad or reading.damage or reading.changed or reading.new_stage:
            return False
        if reading.rate > self._highest_rate:
            return False
        if reading.loss is not None and not self._safe.take(reading.loss):
            return False
        self._waiting.append((step, reading))
        return True

    def catch_up(self) -> None:
        """It takes no more until the next `open`."""
        self._snapshot_due = 0
        for step, reading in self._waiting:
            self._policy.decide(step, reading)
        self._waiting.clear()
