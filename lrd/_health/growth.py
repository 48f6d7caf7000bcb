"""Has a tensor leapt far beyond its own past? It is asked of one number, the tensor's largest magnitude.

In a healthy run that number moves by a few percent from one look to the next. The exceptions are tensors that
start at or near 0, such as biases and LoRA's B, and a tensor's first updates, which find its scale.
"""

import math

from msgspec import Struct

_FLOOR = 1.0  # a smaller past counts as this, so that growing from 0 to an ordinary size is no leap
_LEAP, _EARLY_LEAP = 20.0, 1000.0
_EARLY_LOOKS = 3


class Growth(Struct, frozen=True):
    """One tensor's past. Begin a new one when the tensor is loaded, or begins to be trained.

    >>> growth = Growth()
    >>> for size in 0.0, 0.01, 0.3, 0.4:
    ...     growth = growth.after(size)
    >>> growth.is_leap(5.0), growth.is_leap(3e4), growth.words(3e4)
    (False, True, 'leapt from 0.4 to 3e+04')
    """

    largest: float | None = None  # None until it has been seen finite
    looks: int = 0  # at which it was not 0

    def is_leap(self, size: float) -> bool:
        """Whether a finite `size` lies far beyond the past."""
        if self.largest is None or not math.isfinite(size):
            return False
        return size > max(self.largest, _FLOOR) * (_EARLY_LEAP if self.looks < _EARLY_LOOKS else _LEAP)

    def has_turned_non_finite(self, size: float) -> bool:
        """One that has never been finite is no damage: it may be a mask, or unused and never filled."""
        return self.largest is not None and not math.isfinite(size)

    def is_damage(self, size: float) -> bool:
        return self.has_turned_non_finite(size) or self.is_leap(size)

    def after(self, size: float) -> "Growth":
        """With a look that found no damage."""
        if not math.isfinite(size):
            return self
        return Growth(max(size, self.largest or 0.0), self.looks + (size > 0))

    def words(self, size: float) -> str:
        """What damage of this `size` is called, after the tensor's name."""
        if not math.isfinite(size):
            return "is NaN" if math.isnan(size) else "is infinite"
        return f"leapt from {self.largest:.3g} to {size:.3g}"
