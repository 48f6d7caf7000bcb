"""Schedules as values: links, and the chain that ranks them. Nothing here does I/O or needs torch."""

from lrd.chain._chain import Chain
from lrd.chain._cosine import Cosine, CosineRestarts
from lrd.chain._decays import Exponential, InverseSqrt, Polynomial
from lrd.chain._keyframes import Keyframes
from lrd.chain._link import File, Link, Socket
from lrd.chain._multistep import Constant, MultiStep
from lrd.chain._phases import OneCycle, WarmupStableDecay
from lrd.chain._plateau import Plateau
from lrd.chain._torch import Torch
from lrd.chain._warmup import Warmup

__all__ = [
    "Chain",
    "Constant",
    "Cosine",
    "CosineRestarts",
    "Exponential",
    "File",
    "InverseSqrt",
    "Keyframes",
    "Link",
    "MultiStep",
    "OneCycle",
    "Plateau",
    "Polynomial",
    "Socket",
    "Torch",
    "Warmup",
    "WarmupStableDecay",
]
