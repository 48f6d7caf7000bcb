"""Lineage ids that come out the same however often a start is repeated, in a trainer or in any daemon."""

import hashlib

from lrd.protocol import encode


def derived(*origin: object) -> str:
    """The lineage of a run that begins at `origin`, such as a parent, a step and a new name."""
    return hashlib.blake2b(encode(origin), digest_size=8).hexdigest()
