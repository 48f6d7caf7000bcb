"""Telling which format a schedule file has."""

import os

from lrd._errors import Refused
from lrd._text import plain
from lrd.chain import Chain
from lrd.chain._data import from_data
from lrd.config._document import read_document


def load_chain(path: str | os.PathLike[str]) -> Chain:
    document = read_document(path)
    try:
        return from_data({key: value for key, value in document.items() if key != "optimizer"})
    except Refused as refusal:
        raise refusal._at(plain(os.fspath(path))) from None
