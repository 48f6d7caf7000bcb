"""The SQLite journal. What cannot be written stays in the run's `unsaved`, and reads include it."""

import heapq
import math
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import msgspec
import structlog

from lrd._records.points import is_stretch, thin, with_few_seldom
from lrd.daemon.core import incidents
from lrd.daemon.core.incidents import Case
from lrd.daemon.core.ranking import ChangeOutline
from lrd.daemon.core.run import Entry, Record, Run, Unsaved
from lrd.daemon.store.database import Database
from lrd.protocol import Change, Event, NamedEvent, Point, Reply, encode

log = structlog.get_logger()

PAGE = 200  # rows that are read at a stretch: about a millisecond's worth
_MAX_POINTS = 2048
_RECENT_POINTS = 256  # never thinned, so that `lrctl watch` stays sharp
_NAMES_PER_POINT = 24  # a point with more counts as several, so that reading a curve stays quick
_ANCESTORS = f"""(
    WITH RECURSIVE line(parent, body) AS (
        SELECT parent, body FROM changes WHERE id = ?
        UNION ALL SELECT changes.parent, changes.body FROM changes JOIN line ON changes.id = line.parent
        LIMIT {PAGE})
    SELECT body FROM line)
"""


class Listed(NamedTuple):
    """What it takes to pick and order runs, without reading their records."""

    name: str
    lineage: str
    state: str
    heard: float

    @classmethod
    def of(cls, record: Record) -> "Listed":
        return cls(record.name, record.lineage, record.state, record.heard)


class Journal(Database):
    """Reads and writes runs, with their events, changes and points. Main thread only."""

    def save(self, runs: Iterable[Run]) -> bool:
        """Write the runs in one synced transaction."""
        runs = list(runs)
        if self.path is not None and self._inode is None:
            return False
        try:
            with self._database:
                self._database.execute("BEGIN")
                for run in runs:
                    self._write(run)
                self._write_events(runs)
        except sqlite3.Error as error:
            self._failed(error)
            return False
        for run in runs:
            run.unsaved = Unsaved()
            run.incidents.unsaved = {}
        if self.write_problem:
            self.write_problem = None
            log.info("journal_writable")
        return True

    def recent_lineages(self, since: float) -> list[str]:
        rows = self.query("SELECT lineage FROM runs WHERE state = 'running' OR heard > ?", since)
        return [lineage for (lineage,) in rows]

    def lineages(self, name: str) -> list[str]:
        """Newest first."""
        rows = self.query("SELECT lineage FROM runs WHERE name = ? ORDER BY registered DESC", name)
        return [lineage for (lineage,) in rows]

    def load(self, lineage: str) -> Run | None:
        entries = self._read(Entry, "overrides WHERE lineage = ? AND ended IS NULL", lineage)
        records = self._read(Record, "runs WHERE lineage = ?", lineage)
        if not records:
            return None
        run = Run(records[0], {entry.override.id: entry for entry in entries})
        if not run.record.tally.is_kept:
            pages = [*self.history_backwards(run.name, [])]
            run.incidents.retell(e for page in pages[::-1] for e in page[::-1] if e.lineage == lineage)
            run.unsaved.record = len(pages) > 1  # so that a long history is read only once
        elif run.record.tally.count:
            latest = f"incidents WHERE lineage = ? ORDER BY number DESC LIMIT {incidents.IN_MEMORY}"
            run.incidents.cases = self._read(Case, latest, lineage)[::-1]
        return run

    def newest_lineage(self, name: str) -> str | None:
        rows = self.query("SELECT lineage FROM runs WHERE name = ? ORDER BY registered DESC LIMIT 1", name)
        return rows[0][0] if rows else None

    def latest_names(self, count: int) -> list[str]:
        rows = self.query("SELECT name FROM runs GROUP BY name ORDER BY max(rowid) DESC LIMIT ?", count)
        return [name for (name,) in rows]

    def listing(self) -> Iterator[list[Listed]]:
        """Each name's newest run, a page at a time."""
        newest = "SELECT name, lineage, state, heard, max(registered) FROM runs WHERE name > ? GROUP BY name"
        after = ""
        while rows := self.query(f"{newest} ORDER BY name LIMIT {PAGE}", after):
            after = rows[-1][0]
            yield [Listed(*row[:4]) for row in rows]

    def records(self, lineages: list[str]) -> dict[str, tuple[Record, int]]:
        """The records of a page of lineages, each with its number of live overrides."""
        among = f"lineage IN ({', '.join('?' * len(lineages))})"
        live = f"SELECT lineage, count(*) FROM overrides WHERE {among} AND ended IS NULL GROUP BY lineage"
        counts = dict(self.query(live, *lineages))
        records = self._read(Record, f"runs WHERE {among}", *lineages)
        return {record.lineage: (record, counts.get(record.lineage, 0)) for record in records}

    def ended(self, run: Run, ids: Iterable[str], *, expired: bool = False) -> dict[str, Entry]:
        """The ended entries among `ids`, and on request all whose window ran out."""
        lineage = run.record.lineage
        wanted = [key for key in ids if key not in run.live]
        ran_out = "overrides WHERE lineage = ? AND ended = 'expired'"
        stored = self._read(Entry, ran_out, lineage) if expired else []
        for key in wanted:
            if key not in run.unsaved.entries:
                stored += self._read(Entry, "overrides WHERE lineage = ? AND id = ?", lineage, key)
        entries = {entry.override.id: entry for entry in stored} | run.unsaved.entries
        return {key: entry for key, entry in entries.items() if entry.ended is not None}

    def knows(self, run: Run, change: str) -> bool:
        return change in run.unsaved.changes or bool(self.query("SELECT 1 FROM changes WHERE id = ?", change))

    def reply(self, request: str) -> tuple[str, Reply] | None:
        """The lineage that a request went to, and its last answer."""
        for lineage, body in self.query("SELECT lineage, body FROM replies WHERE request = ?", request):
            return next(((lineage, reply) for reply in self._decode(Reply, [body])), None)
        return None

    def digest(self, request: str) -> str | None:
        """What that request asked for. A journal of version 1 may lack it."""
        return next(iter(self._read(str, "replies WHERE request = ?", request.encode())), None)

    def history_backwards(self, name: str, unsaved: list[Event]) -> Iterator[list[Event]]:
        """Pages of events, newest first. What is saved between two pages is not seen a second time."""
        earlier = "SELECT number, body FROM events WHERE name = ? AND number < ? ORDER BY number DESC"
        rows = self.query(f"{earlier} LIMIT {PAGE}", name, 2**62)
        for end in range(len(unsaved), 0, -PAGE):
            yield unsaved[max(0, end - PAGE) : end][::-1]
        while rows:
            yield self._decode(Event, [body for _, body in rows])
            rows = self.query(f"{earlier} LIMIT {PAGE}", name, rows[-1][0])

    def events_backwards(self) -> Iterator[list[NamedEvent]]:
        """Those of all runs, newest first. The first page is short, since `wait` seldom needs more."""
        earlier = "SELECT number, name, body FROM events WHERE number < ? ORDER BY number DESC LIMIT ?"
        rows = self.query(earlier, 2**62, 8)
        while rows:
            named = ((name, event) for _, name, body in rows for event in self._decode(NamedEvent, [body]))
            yield [msgspec.structs.replace(event, run=name) for name, event in named]
            rows = self.query(earlier, rows[-1][0], PAGE)

    def history(self, name: str) -> list[Event]:
        return self._read(Event, "events WHERE name = ? ORDER BY number", name)

    def latest_events(self, run: Run, kinds: tuple[str, ...]) -> list[Event]:
        """This lineage's events of these kinds, oldest first. `watch` asks each second, so it is bounded."""
        recent = "(SELECT number, body FROM events WHERE name = ? ORDER BY number DESC LIMIT 2000)"
        wanted = f"json_extract(CAST(body AS TEXT), '$.event') IN ({', '.join('?' * len(kinds))})"
        where = f"{recent} WHERE json_valid(CAST(body AS TEXT)) AND {wanted} ORDER BY number"
        events = [*self._read(Event, where, run.name, *kinds), *run.unsaved.events]
        return [event for event in events if event.lineage == run.record.lineage and event.event in kinds]

    def cases(self, run: Run) -> Iterator[Case]:
        """The run's incidents, each read when it is asked for."""
        lineage = run.record.lineage
        stored = {
            number for (number,) in self.query("SELECT number FROM incidents WHERE lineage = ?", lineage)
        }
        for number in sorted(stored.union(run.incidents.unsaved)):
            if case := run.incidents.unsaved.get(number):
                yield case
            else:
                yield from self._read(Case, "incidents WHERE lineage = ? AND number = ?", lineage, number)

    def timeline(self, run: Run) -> list[Change]:
        """The changes that the run's present weights have seen, oldest first."""
        return [change for page in self.timeline_pages(run) for change in page]

    def timeline_pages(self, run: Run) -> Iterator[list[Change]]:
        """The same in pages. Each change names its parent, so empty pages come while it finds the first."""
        # Pages wait as JSON: the garbage collector would stop the daemon to look through so many objects.
        pages = list[bytes]()
        page = list[Change]()
        seen = set[str]()
        key = run.record.head
        while key is not None and key not in seen:
            unsaved = run.unsaved.changes.get(key)
            if not (found := [unsaved] if unsaved else self._read(Change, "changes WHERE id = ?", key)):
                break
            seen.add(key)
            page = [*found, *page]
            key = found[0].parent
            if len(page) == PAGE // 2:
                pages.append(encode(page))
                page = []
                yield []
        yield page
        while pages:
            yield msgspec.json.decode(pages.pop(), type=list[Change])

    def changes_backwards(
        self, head: str | None, unsaved: Mapping[str, Change]
    ) -> Iterator[Sequence[Change | ChangeOutline]]:
        """The timeline that ends in `head`, newest first and in outline, which is quicker to read."""
        seen = set[str]()
        while head is not None and head not in seen:
            seen.add(head)
            page = [unsaved[head]] if head in unsaved else self._read(ChangeOutline, _ANCESTORS, head)
            head = page[-1].parent if page else None
            yield page

    def points(self, run: Run) -> list[Point]:
        batches = self._read(list[Point], "points WHERE lineage = ? ORDER BY rowid", run.record.lineage)
        stored = [point for batch in batches for point in batch]
        valid = [p for p in stored if run.unsaved.points_from is None or p.step < run.unsaved.points_from]
        points = sorted([*valid, *run.unsaved.points], key=lambda point: point.step)
        return thin(points, len(points))

    def encoded_points(self, run: Run, since: int) -> list[msgspec.Raw]:
        """Those from step `since` on. Decoding all of a run with many metrics would hold up the daemon."""
        unsaved = run.unsaved
        found = [msgspec.Raw(encode(point)) for point in unsaved.points if point.step >= since]
        # Other ranks' points come a little late, so the reading goes on well past the first that is too old.
        enough = since - max(run.record.facts.step - since, 0)
        oldest = min((point.step for point in unsaved.points), default=math.inf)
        end = math.inf if unsaved.points_from is None else unsaved.points_from
        rows = "SELECT rowid FROM points WHERE lineage = ? ORDER BY rowid DESC"
        for (row,) in self.query(rows, run.record.lineage):
            if oldest < enough:
                break
            for batch in self._read(list[msgspec.Raw], "points WHERE rowid = ?", row):
                if not since and end == math.inf:
                    found[:0] = batch
                    continue
                steps = [point.step for point in self._decode(_Step, batch)]
                found[:0] = (point for point, step in zip(batch, steps, strict=False) if since <= step < end)
                oldest = min([oldest, *steps])
        return found

    def _write(self, run: Run) -> None:
        record, unsaved, database = run.record, run.unsaved, self._database
        lineage = record.lineage
        row = lineage, record.name, record.state, record.registered, record.heard, encode(record)
        overrides = [(lineage, key, entry.ended, encode(entry)) for key, entry in unsaved.entries.items()]
        changes = [(key, lineage, change.parent, encode(change)) for key, change in unsaved.changes.items()]
        replies = [(key, lineage, encode(reply)) for key, reply in unsaved.replies.items()]
        cases = [(lineage, number, encode(case)) for number, case in run.incidents.unsaved.items()]
        # A digest shares its reply's table, which spares the journal a migration. Its key is
        # the request as bytes, which SQLite never takes for the same text.
        digests = [(key.encode(), lineage, encode(digest)) for key, digest in unsaved.digests.items()]
        for statement, rows in (
            ("runs VALUES (?, ?, ?, ?, ?, ?)", [row]),
            ("overrides VALUES (?, ?, ?, ?)", overrides),
            ("changes VALUES (?, ?, ?, ?)", changes),
            ("replies VALUES (?, ?, ?)", [*replies, *digests]),
            ("incidents VALUES (?, ?, ?)", cases),
        ):
            if rows:
                database.executemany(f"INSERT OR REPLACE INTO {statement}", rows)
        if cases:
            middle = lineage, incidents.FIRST_KEPT, record.tally.count - incidents.LAST_KEPT
            database.execute("DELETE FROM incidents WHERE lineage = ? AND number > ? AND number <= ?", middle)
        if unsaved.points or unsaved.points_from is not None:
            self._write_points(run)

    def _write_events(self, runs: list[Run]) -> None:
        """`wait --after` goes by their places. Those of one run keep their order, and runs merge by time."""
        of_each = [zip(run.unsaved.events, repeat(run.name)) for run in runs if run.unsaved.events]
        rows = [(name, encode(event)) for event, name in heapq.merge(*of_each, key=lambda row: row[0].time)]
        self._database.executemany("INSERT INTO events VALUES (NULL, ?, ?)", rows)

    def _write_points(self, run: Run) -> None:
        """Add one row, or after a rollback or many rows, replace them all by one."""
        lineage = run.record.lineage
        points = run.unsaved.points
        database = self._database
        (count,) = database.execute("SELECT total(count) FROM points WHERE lineage = ?", [lineage]).fetchone()
        size = sum(map(_size, points))
        if count + size > _MAX_POINTS or run.unsaved.points_from is not None:
            everything = with_few_seldom(self.points(run))
            each = max((_size(point) for point in everything if is_stretch(point)), default=1)
            recent, limit = int(_RECENT_POINTS / each), int(_MAX_POINTS / 2 / each)
            points = thin(everything[:-recent], limit) + everything[-recent:]
            size = each * sum(map(is_stretch, points))  # seldom values have a bound of their own
            database.execute("DELETE FROM points WHERE lineage = ?", [lineage])
        if points:
            database.execute("INSERT INTO points VALUES (?, ?, ?)", (lineage, round(size), encode(points)))


class _Step(msgspec.Struct):
    step: int


def _size(point: Point) -> float:
    return min(max(1, len(point.metrics) / _NAMES_PER_POINT), _RECENT_POINTS)
