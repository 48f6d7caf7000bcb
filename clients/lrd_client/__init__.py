"""What goes inside a trainer: the hook, and the training aids that work beside it.

It reaches the daemon by its socket alone, and imports neither `lrd.daemon` nor `lrd.ctl`.
"""

from lrd_client import _old_paths
from lrd_client._aids.builder import build_optimizer
from lrd_client._aids.ema import EMA
from lrd_client._aids.finder.find import find_lr
from lrd_client._aids.keyframe_lr import KeyframeLR
from lrd_client._attach import attach
from lrd_client._hook import Hook
from lrd_client._knobs.declared import Knob
from lrd_client._rescue.settings import Rescue

__all__ = ["EMA", "Hook", "KeyframeLR", "Knob", "Rescue", "attach", "build_optimizer", "find_lr"]

_old_paths.keep_importable()
