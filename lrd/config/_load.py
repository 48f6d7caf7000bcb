"""Telling which format a schedule file has."""

import os
from typing import Any

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._fields import at, check_keys
from lrd._text import plain
from lrd.chain import Chain
from lrd.chain._door import SETTINGS, from_data
from lrd.config import _dbnet, _molcraft, _paddle
from lrd.config._document import read_document
from lrd.config._source import ScheduleFile
from lrd.config._values import MAX_BYTES, dig

_OWN_KEYS = (*SETTINGS, "chain", "optimizer")
_FORMATS = (
    "lrd's own files have a chain list, DBNet's a learning_rate section, PaddleDetection's LearningRate "
    "and MolCRAFT's train.scheduler."
)


def load_chain(path: str | os.PathLike[str]) -> Chain:
    """The chain in a TOML, YAML or JSON file of lrd, DBNet, PaddleDetection or MolCRAFT.

    Raises `lrd.Refused`, naming the file and the place, if anything in the schedule is wrong.
    """
    return load_source(path).chain


def load_followed(path: str | os.PathLike[str]) -> Chain:
    """The chain as `lrctl preview` shows it: with no peak of its own, it has the file's optimizer's."""
    source = load_source(path)
    with at(plain(os.fspath(path))):
        usable = source.chain._needs_lr() and source.optimizer_lr is not None
        return replace(source.chain, lr=source.optimizer_lr) if usable else source.chain


def load_source(path: str | os.PathLike[str]) -> ScheduleFile:
    document = read_document(path)
    with at(plain(os.fspath(path))):
        if "chain" in document:
            return _read_own(document)
        for read in _paddle.read, _dbnet.read, _molcraft.read:
            if source := read(document):
                return source
        if "_BASE_" in document or "import" in document:
            raise Refused(
                "it holds no schedule itself, and lrd does not follow its imports",
                "Name the imported file that holds the schedule.",
            )
        try:
            check_keys(document, _OWN_KEYS)
        except Refused as refusal:
            nearest = refusal.remedy.partition("Choose from")[0]
            raise Refused(f"it holds no schedule: {refusal.cause}", nearest + _FORMATS) from None
        raise Refused("it holds no schedule", _FORMATS)


def _read_own(document: dict[str, Any]) -> ScheduleFile:
    check_keys(document, _OWN_KEYS)
    chain = from_data(
        {key: value for key, value in document.items() if key != "optimizer"}, most_values=MAX_BYTES
    )
    return ScheduleFile(chain, "lrd", document.get("optimizer"), dig(document, "optimizer", "lr"))
