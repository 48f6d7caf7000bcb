"""Users' pickles name the module that a class lay in when they were written. Those names stay importable."""

import sys
from importlib import import_module

_MOVED = {
    "_builder_gradients": "_aids.gradient_rule",
    "_ema": "_aids.ema",
    "_finder_curve": "_aids.finder.sweep",
    "_keyframe_lr": "_aids.keyframe_lr",
}


def keep_importable() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"lrd_client.{old}"] = import_module(f"lrd_client.{new}")
