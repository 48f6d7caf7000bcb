"""Files to chains: lrd's own format, and those of DBNet, PaddleDetection and MolCRAFT."""

from lrd.config._load import load_chain

__all__ = ["load_chain"]
