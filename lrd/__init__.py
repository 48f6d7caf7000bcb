"""Change the learning rate of a PyTorch run while it runs."""

from typing import TYPE_CHECKING

from lrd._errors import LrdError, Refused, Unreachable

if TYPE_CHECKING:
    from lrd.control import Control

__version__ = "0.1.0"
__all__ = ["Control", "LrdError", "Refused", "Unreachable"]


def __getattr__(name: str) -> object:
    # Loaded on demand, so that `lrd.chain` needs no sockets.
    if name == "Control":
        from lrd.control import Control

        return Control
    raise AttributeError(f"module 'lrd' has no attribute {name!r}")
