"""Reading signal files: waiting until one is settled, applying it, and retiring it."""

import dataclasses
import hashlib
import os
import pwd
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import structlog

from lrd._errors import Refused
from lrd._files import read_regular
from lrd._text import decode, plain
from lrd.chain._door import to_data
from lrd.config._door import load_followed
from lrd.daemon.core import signal_text
from lrd.daemon.core.file_lines import put_in_force
from lrd.daemon.core.run import Record, Run
from lrd.daemon.core.signal_text import SignalLine
from lrd.protocol import refusal_text

log = structlog.get_logger()

MAX_BYTES = 64 * 1024
SETTLE_SECONDS = 1.0


@dataclass(frozen=True)
class Reading:
    """What was at a signal file's path at one moment."""

    data: bytes = b""
    modified: float = 0.0
    stamp: str | None = None  # changes with every write; None if there is no file
    digest: str | None = None
    owner: int | None = None
    trouble: tuple[str, str] | None = None  # why it cannot be read: cause and remedy


@dataclass
class _Sighting:
    """A reading, for as long as the file stays the same."""

    reading: Reading
    settles: float  # when it counts even if it looks half written
    judged: object = None  # the run's groups and missing ranks when it was tried; new ones earn a new try


def read(path: str) -> Reading:
    try:
        data, status = read_regular(Path(path), MAX_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return Reading()
    except OSError as error:
        trouble = Refused(f"it cannot be read ({error.strerror})", "Check its permissions.")
    except ValueError as error:
        trouble = error if isinstance(error, Refused) else Refused(str(error))
    else:
        digest = hashlib.blake2b(data, digest_size=12).hexdigest()
        return Reading(data, status.st_mtime, f"{digest}/{status.st_mtime_ns}", digest, status.st_uid)
    return Reading(stamp=str(trouble), digest=str(trouble), trouble=(trouble.cause, trouble.remedy))


class SignalFiles:
    """Keeps each connected run in line with its signal file. Only the main thread uses it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._sightings: dict[Run, _Sighting] = {}
        self._idle: set[Run] = set()  # known to have no file in the folder
        self.next_settle = float("inf")  # on the monotonic clock

    def default_path(self, name: str) -> str:
        return str(self.folder / f"{name}.lr")

    def holds(self, run: Run) -> bool:
        """Whether the run's file is the usual one, in the signals folder."""
        return run.record.signal_file == self.default_path(run.name)

    def forget(self, run: Run) -> None:
        self._sightings.pop(run, None)
        self._idle.discard(run)

    def scan_all(self, runs: Iterable[Run]) -> list[Run]:
        """Scan each run that has a file or had one, and return those. One listing rules out the rest."""
        self.next_settle = float("inf")
        try:
            listed = {f"{self.folder}/{name}" for name in os.listdir(self.folder)}  # noqa: PTH208 (for speed)
        except OSError:
            listed = None
        scanned = [
            run for run in runs if listed is None or run not in self._idle or run.record.signal_file in listed
        ]
        for run in scanned:
            self.scan(run)
        return scanned

    def scan(self, run: Run, *, starting: bool = False) -> None:
        """Bring the run in line with its file.

        An editor may remove a file for a moment while it saves, so a missing file must settle first. A run
        that is `starting` cannot wait for that.
        """
        reading, clock = read(run.record.signal_file), time.monotonic()
        sighting = self._sightings.get(run)
        if sighting is None or sighting.reading != reading:
            if sighting is not None and run.record.file_stamp is None:
                # A checkpoint remembers lines whose window has ended, so that they do not start again.
                # This file has only just appeared, so the same line in it is a new request.
                run.record.lines = {key: id_ for key, id_ in run.record.lines.items() if id_ in run.live}
            self._idle.discard(run)
            old = time.time() - reading.modified > SETTLE_SECONDS
            at_rest = sighting is None and old and (starting or reading.stamp is not None)
            sighting = self._sightings[run] = _Sighting(reading, clock + SETTLE_SECONDS * (not at_rest))
        facts = run.record.facts
        circumstances = (facts.groups, facts.missing_ranks)
        if sighting.judged == circumstances:
            return
        if clock < sighting.settles and not _is_complete(reading):
            self.next_settle = min(self.next_settle, sighting.settles)
            return
        sighting.judged = circumstances
        self._judge(run, reading)
        if reading.stamp is None and self.holds(run):
            self._idle.add(run)

    def retire(self, run: Run) -> str | None:
        """Take the run's file out of force, and say how."""
        record = run.record
        reading, path = read(record.signal_file), Path(record.signal_file)
        record.file_stamp, run.file_problem = None, None
        self.forget(run)
        if reading.stamp is None:
            return None
        if path.parent == self.folder:
            try:
                return f"the signal file is now {plain(str(path.replace(f'{path}.cleared')))}"
            except OSError:
                pass
        record.ignored_digest = reading.digest
        return f"the signal file {plain(str(path))} is ignored until its content changes"

    def inherit(self, run: Run, earlier: Record) -> str | None:
        """Keep the file of an earlier lineage of this name from steering `run`."""
        record = run.record
        if earlier.signal_file != record.signal_file:
            return None
        record.ignored_digest = record.ignored_digest or earlier.ignored_digest
        if (stamp := record.file_stamp) == earlier.file_stamp or not self.is_left_behind(earlier):
            return None
        how = self.retire(run)
        record.file_stamp, earlier.file_stamp = stamp, None  # a resume of that run keeps its overrides
        return f"an earlier run named {run.name} left its signal file behind, so {how}"

    def is_left_behind(self, record: Record) -> bool:
        """Whether that run applied a file in the signals folder, and nobody has written it since."""
        applied = record.file_stamp is not None and record.confirmed >= record.file_revision
        in_folder = Path(record.signal_file).parent == self.folder
        return applied and in_folder and read(record.signal_file).stamp == record.file_stamp

    def _judge(self, run: Run, reading: Reading) -> None:
        record, path = run.record, plain(run.record.signal_file)
        run.file_problem = None
        if record.ignored_digest is not None:
            if reading.digest == record.ignored_digest:
                run.file_problem = f"{path} was retired by clear, and is ignored until its content changes"
                return
            record.ignored_digest, run.unsaved.record = None, True
        if reading.stamp == record.file_stamp:
            return
        author = _user(reading.owner)
        try:
            lines = [_with_schedule(line, record) for line in signal_text.parse(_text(reading))]
            put_in_force(run, lines, reading.stamp, author, time.time())
        except Refused as refusal:
            run.file_problem = f"{path}: {refusal_text(refusal)}"
            step = record.facts.step
            run.note(
                time.time(), "refused", None, via="file", step=step, author=author, message=run.file_problem
            )


def _text(reading: Reading) -> str:
    if reading.trouble:
        raise Refused(*reading.trouble)
    return decode(reading.data, "surrogateescape")  # `signal_text` refuses a bad byte outside a comment


def _is_complete(reading: Reading) -> bool:
    """Whether it says something and ends in a newline. Anything else may be half written."""
    try:
        text = _text(reading)
    except Refused:
        return False
    return text.endswith("\n") and any(line.strip()[:1] not in ("", "#") for line in text.split("\n"))


def _with_schedule(line: SignalLine, record: Record) -> SignalLine:
    """Read the file that a new `follow` line names. A line already in force keeps what it read."""
    if line.follows is None or line.key in record.lines:
        return line
    try:
        chain = load_followed(
            Path(record.signal_file).parent / Path(line.follows).expanduser(),
            tell=lambda note: log.warning("schedule_note", signal_file=record.signal_file, note=note),
        )
    except Refused as refusal:
        raise refusal._at(f"line {line.number}") from None
    except (ValueError, RuntimeError):
        raise Refused(f"line {line.number}: {plain(line.follows)} is not a path") from None
    return dataclasses.replace(line, draft=dataclasses.replace(line.draft, schedule=to_data(chain)))


def _user(uid: int | None) -> str | None:
    try:
        return None if uid is None else pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
