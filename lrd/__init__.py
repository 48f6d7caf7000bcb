"""Change the learning rate of a PyTorch run while it runs.

This package holds the daemon, `lrctl` and all that they share with a trainer. It never imports torch.
"""

from typing import TYPE_CHECKING

from lrd._errors import LrdError, Refused, Unreachable
from lrd._version import __version__ as __version__

if TYPE_CHECKING:
    from lrd.control import Control

__all__ = ["Control", "LrdError", "Refused", "Unreachable"]


def __getattr__(name: str) -> object:
    # Loaded on demand, so that `lrd.chain` needs no sockets.
    if name == "Control":
        from lrd.control import Control

        return Control
    raise AttributeError(f"module 'lrd' has no attribute {name!r}")
