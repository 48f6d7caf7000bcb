"""Schedules as values: links, and the chain that ranks them. Nothing here does I/O or needs torch."""

from lrd.chain._chain import Chain
from lrd.chain._link import File, Link, Socket
from lrd.chain._multistep import MultiStep
from lrd.chain._plateau import Plateau
from lrd.chain._warmup import Warmup

__all__ = ["Chain", "File", "Link", "MultiStep", "Plateau", "Socket", "Warmup"]
