"""The journal's file, and how it outlives a full disk, damage and deletion."""

import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import structlog

from lrd._errors import Refused
from lrd.daemon.store import schema

log = structlog.get_logger()

_T = TypeVar("_T")


class Database:
    """The open database. A full disk or a damaged file is reported, not raised. Main thread only."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.write_problem: str | None = None
        self.loss: str | None = None  # how an earlier journal was lost
        self.blank = False  # it started over, so the runs in memory must be written anew
        self._inode: int | None = None
        self._open()

    def close(self) -> None:
        self._database.close()

    def check_file(self) -> None:
        """Start over if the file was deleted or emptied, or could not be made before."""
        if self.path is None:
            return
        if self._inode is not None and self._inode == _inode(self.path):
            if schema.is_emptied(self.path):
                self._failed(schema.Damaged(schema.EMPTIED))
            return
        if self._inode is not None:
            self.loss = "the journal was deleted; running runs were written anew"
            log.error("journal_deleted", path=str(self.path))
        self._database.close()
        self._open()
        self.blank = self._inode is not None

    def query(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            if self._database.in_transaction or not schema.is_damage(error):
                raise
            self._failed(error)
            return []

    def delete(self, sources: Sequence[str], *values: object) -> int:
        """In one transaction, each with the same `values`. Counts the rows, or raises `Refused`."""
        try:
            with self._database:
                self._database.execute("BEGIN")
                return sum(self._database.execute(f"DELETE FROM {rows}", values).rowcount for rows in sources)
        except sqlite3.Error as error:
            self._failed(error)
            raise Refused(self.write_problem or "the journal cannot be written") from None

    def _read(self, kind: type[_T], source: str, *values: object) -> list[_T]:
        return self._decode(kind, [body for (body,) in self.query(f"SELECT body FROM {source}", *values)])

    def _decode(self, kind: type[_T], bodies: Iterable[bytes | msgspec.Raw]) -> list[_T]:
        """A row that cannot be read is skipped and reported: one bad sector must not cost the rest."""
        values = []
        for body in bodies:
            try:
                values.append(msgspec.json.decode(body, type=kind))
            except (ValueError, TypeError, msgspec.MsgspecError) as error:
                self.loss = f"a row of the journal {self.path} is damaged, and was skipped"
                log.error("journal_row_damaged", kind=kind.__name__, cause=str(error))
        return values

    def _open(self) -> None:
        try:
            try:
                self._database = schema.connect(self.path)
            except (schema.Damaged, sqlite3.Error) as error:
                if self.path is None or not schema.is_damage(error):
                    raise
                self._set_aside(error)
                self._database = schema.connect(self.path)
            self._inode = _inode(self.path) if self.path else None
        except (sqlite3.Error, OSError) as error:
            self._database, self._inode = schema.connect(None), None
            self._cannot_write(error)

    def _set_aside(self, error: Exception) -> None:
        assert self.path is not None
        self.loss = f"the journal was damaged ({error}); it is kept as {schema.set_aside(self.path, error)}"

    def _failed(self, error: Exception) -> None:
        if self.path is None or not schema.is_damage(error):
            return self._cannot_write(error)
        self._database.close()
        try:
            self._set_aside(error)
        except OSError as other:
            self._cannot_write(other)
        self._open()
        self.blank = True
        return None

    def _cannot_write(self, error: Exception) -> None:
        if self.write_problem is None:
            log.error("journal_unwritable", cause=str(error), path=str(self.path))
        self.write_problem = f"the journal {self.path} cannot be written ({error}); free some space there"


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None
