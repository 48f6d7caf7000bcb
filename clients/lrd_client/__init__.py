"""What goes inside a trainer: the hook, and the training aids that work beside it."""

from lrd_client._attach import attach
from lrd_client._builder import build_optimizer
from lrd_client._ema import EMA
from lrd_client._finder import find_lr
from lrd_client._hook import Hook
from lrd_client._keyframe_lr import KeyframeLR

__all__ = ["EMA", "Hook", "KeyframeLR", "attach", "build_optimizer", "find_lr"]
