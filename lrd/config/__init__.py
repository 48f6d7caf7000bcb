"""Files to chains and optimizer settings: lrd's own format, and those of DBNet, PaddleDetection and MolCRAFT.

It opens only the file that it is given and that file's `_BASE_` files, and never imports torch.
"""

from lrd.config._load import load_chain

__all__ = ["load_chain"]
