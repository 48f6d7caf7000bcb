"""The daemon's side of each trainer's connection: who it is, whether it lives, and what it has been sent."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lrd import protocol
from lrd._errors import Refused
from lrd._net.process import is_alive
from lrd.daemon.core import health, reports
from lrd.daemon.core.run import Gone, Record, Run
from lrd.daemon.net.transport import Peer
from lrd.daemon.registry import Registry
from lrd.daemon.signals.files import SignalFiles
from lrd.protocol import Change, Hello, Report

_LOST_SECONDS = 15.0
_SUSPECT_SECONDS = 1.5  # a trainer reports every second
_KEEP_ALIVE_SECONDS = 5.0
_CHECKPOINT_SECONDS = 30.0  # how old the journal's step and curve may be


@dataclass(slots=True)
class _Connection:
    """One connected trainer. The times are on the monotonic clock."""

    peer: Peer
    heard: float  # its last message
    stored: float  # the last routine write of its run to the journal
    told: float = 0.0  # the last message to it
    revision: int = 0  # the last one sent
    saved: str | None = None  # the last change acknowledged
    warnings: tuple[str, ...] = ()
    polls: int = 0  # the number of the last `Poll` sent
    answers: int = 0  # the number of the last that it answered


class Trainers:
    """Takes hellos and reports, and sends each trainer its snapshots. Only the main thread uses it."""

    def __init__(
        self, registry: Registry, files: SignalFiles, send: Callable[[Peer, bytes], bool | None]
    ) -> None:
        self._registry = registry
        self._files = files
        self._send = send
        self._connections: dict[Run, _Connection] = {}
        self._runs: dict[Peer, Run] = {}
        self._behind: set[Run] = set()  # owed a snapshot or an acknowledgement
        self._started = time.monotonic()

    @property
    def connected(self) -> list[Run]:
        return list(self._connections)

    @property
    def count(self) -> int:
        return len(self._connections)

    def hello(self, peer: Peer, hello: Hello) -> Run | None:
        """Connect a trainer to its run. None if the hello is stale: overtaken, or its process is dead."""
        protocol.run_name(hello.name)
        reports.check_facts(hello.facts)
        now, registry, warnings = time.time(), self._registry, []
        if len(self._connections) >= protocol.MAX_RUNS and peer not in self._runs:
            raise Refused("the daemon has reached its limit of 4,000 connected runs", "Start a second one.")
        lineage, parent = hello.lineage, hello.forked_from
        run = registry.by_lineage(lineage)
        if run and run.record.process == hello.process and hello.serial <= run.record.serial:
            return None
        if run and self._held_by_another(run, hello):
            if is_alive(hello.process) is False:
                return None
            # Two live processes resumed one checkpoint, so this one becomes a fork. Its new lineage is made
            # from its session, so that a repeated hello finds the same fork and makes no second one.
            fork = hashlib.blake2b(f"{lineage}/{hello.session}".encode(), digest_size=8).hexdigest()
            warnings.append(
                f"{run.name} is still running from this checkpoint's lineage, so this run is a fork"
            )
            lineage, parent, run = fork, lineage, registry.by_lineage(fork)
        known = run is not None
        run = run or Run(Record(hello.name, lineage, hello.facts, forked_from=parent))
        starting = hello.session != run.record.session

        name = self._free_name(run, hello)
        if name != run.name:
            warnings.append(f"another live process holds the name {run.name}, so this run is {name}")
        earlier = registry.by_name(name)
        if earlier is not None and earlier is not run:
            self.disconnect(earlier, "finished" if earlier.record.process == hello.process else "lost")
        if (previous := self._runs.get(peer)) not in (None, run):
            self.disconnect(previous, "finished")
        registry.give_name(run, name)
        self._merge(run, hello, known, now)

        if hello.signal_file and peer.remote:
            warnings.append("signal_file= only works on the daemon's host, and is ignored")
        own_path = None if peer.remote else hello.signal_file
        if not own_path and not self._files.holds(run):
            # The run has a new name, and so a new path. Having no file there must not end its overrides.
            run.record.file_stamp = None
        run.record.signal_file = own_path or self._files.default_path(name)
        if (
            earlier is not None
            and earlier is not run
            and (retired := self._files.inherit(run, earlier.record))
        ):
            warnings.append(retired)
            registry.touch(earlier)
            run.note(now, "retired", step=hello.facts.step, via="file", message=retired)
        self._hang_up(run)
        self._files.scan(run, starting=starting)
        clock = time.monotonic()
        self._connections[run] = _Connection(peer, clock, clock, warnings=tuple(warnings))
        self._runs[peer] = run
        self.changed(run)
        self.hear_files()
        return run

    def report(self, peer: Peer, report: Report) -> Run | None:
        run = self._runs.get(peer)
        if run is None:
            self._send(peer, protocol.encode(protocol.Unknown()))
            return None
        reports.check_facts(report.facts)
        connection, now, clock = self._connections[run], time.time(), time.monotonic()
        connection.heard, connection.answers = clock, report.answers
        reports.hear(run, report.facts, now)
        run.unsaved.points += report.points
        for change in report.changes:
            if change.parent == run.record.head:
                self._confirm(run, change, now)
        health.hear(run, report.findings, now)
        if report.leaving:
            self.disconnect(
                run, report.leaving, "it ended with an error" if report.leaving == "lost" else None
            )
        elif run.unsaved.record:
            self.changed(run)
        elif clock - connection.told > _KEEP_ALIVE_SECONDS:
            self._tell(connection, protocol.Saved(connection.saved))
        return run

    def select(self, name: str | None, *, looking: bool = False) -> Run:
        """The run that a request means, as in `Registry.select`, marked lost if its trainer has just died."""
        run = self._registry.select(name, time.time(), looking=looking)
        self.check(run, at_once=True)
        return run

    def changed(self, run: Run) -> None:
        """Have the run committed at the next save, and its trainer told at the next `publish`."""
        self._registry.touch(run)
        if run in self._connections:
            self._behind.add(run)

    def publish(self) -> None:
        """Send what each trainer is owed. One whose queue is full gets the latest state later."""
        for run in list(self._behind):
            connection, record = self._connections[run], run.record
            if connection.revision != record.revision:
                if self._files.is_awaited(run) or not self._tell(
                    connection, run.snapshot(connection.warnings)
                ):
                    continue
                connection.revision, connection.warnings = record.revision, ()
            if connection.saved != record.head:
                if run.unsaved.changes or not self._tell(connection, protocol.Saved(record.head)):
                    continue
                connection.saved = record.head
            self._behind.discard(run)

    def poll(self, run: Run) -> Callable[[], bool]:
        """Ask for a fresh report. The function returned says whether it has come, or never will."""
        connection = self._connections.get(run)
        if connection is None or run.record.state != "running":
            return lambda: True
        number = connection.polls = connection.polls + 1
        sent = self._tell(connection, protocol.Poll(number))
        return lambda: (
            not sent or connection.answers >= number or self._connections.get(run) is not connection
        )

    def check(self, run: Run, *, at_once: bool = False) -> None:
        """Mark the run lost if its process has ended or it has long been silent."""
        record, connection = run.record, self._connections.get(run)
        silent = time.monotonic() - (connection.heard if connection else self._started)
        if (silent < _SUSPECT_SECONDS and not at_once) if connection else record.state != "running":
            return
        alive = record.process and is_alive(record.process)
        if alive is False:
            self.disconnect(run, "lost", "its process ended")
        elif silent > _LOST_SECONDS and connection and self._tell(connection, protocol.Poll(0)):
            reports.leave(run, "lost", time.time(), f"silent for {_LOST_SECONDS:g} s")
            if run.unsaved.record:
                self.changed(run)
        elif silent > _LOST_SECONDS:
            self.disconnect(run, "lost", f"silent for {_LOST_SECONDS:g} s")

    def tick(self) -> None:
        clock = time.monotonic()
        for run in list(self._registry.runs.values()):
            self.check(run)
        for run, connection in self._connections.items():
            if health.check(run, clock - connection.heard, time.time()):
                self.changed(run)
        overdue = [
            (run, connection)
            for run, connection in self._connections.items()
            if clock - connection.stored > _CHECKPOINT_SECONDS
        ]
        for run, connection in overdue[
            : 1 + len(self._connections) // 20
        ]:  # a few at a time keeps each commit short
            connection.stored = clock
            self._registry.touch(run)

    def scan_files(self) -> list[Path]:
        """Have every connected run's signal file read, and return those with a path of their own."""
        scanned = self._files.scan_all(self._connections)
        self.hear_files()
        return [Path(run.record.signal_file) for run in scanned if not self._files.holds(run)]

    def hear_files(self) -> bool:
        """Take what the signal files that have been read did to their runs. True if that needs a commit."""
        changed = False
        for run, warnings in self._files.take_news():
            connection = self._connections[run]
            connection.warnings += warnings
            if warnings and connection.revision == run.record.revision:
                run.revise()  # only a new snapshot can carry them
            if run.unsaved.record:
                self.changed(run)
                changed = True
        return changed

    def drop_peer(self, peer: Peer, why: str) -> None:
        if run := self._runs.get(peer):
            self.disconnect(run, "lost", why)

    def disconnect(self, run: Run, state: Gone, why: str | None = None) -> None:
        if run.record.state == "running" or run in self._connections:
            reports.leave(run, state, time.time(), why)
            self._registry.touch(run)
        self._hang_up(run)

    def _hang_up(self, run: Run) -> None:
        if connection := self._connections.pop(run, None):
            self._runs.pop(connection.peer, None)
        self._behind.discard(run)
        self._files.forget(run)

    def _tell(self, connection: _Connection, message: protocol.ToTrainer) -> bool:
        connection.told = time.monotonic()
        return bool(self._send(connection.peer, protocol.encode(message)))

    def _held_by_another(self, run: Run, hello: Hello) -> bool:
        """Whether another process than the one that says hello is still training `run`."""
        record, connection = run.record, self._connections.get(run)
        if record.process in (None, hello.process) or record.state == "finished":
            return False
        assert record.process is not None
        if (alive := is_alive(record.process)) is not None:
            return alive and (record.state == "running" or connection is not None)
        self.check(run, at_once=True)
        return (
            connection is not None and record.state == "running" and self._tell(connection, protocol.Poll(0))
        )

    def _free_name(self, run: Run, hello: Hello) -> str:
        """The run's name, with a piece of its lineage added if another live process holds that name."""
        lineage = run.record.lineage
        stem = protocol.without_suffix(run.name, lineage)
        for name in (run.name, *(f"{stem[: 63 - size]}-{lineage[:size]}" for size in range(4, 17))):
            holder = self._registry.by_name(name)
            if holder is None or holder is run or not self._held_by_another(holder, hello):
                return protocol.run_name(name)
        raise Refused(f"every name for {run.name} is taken", "Give attach() another run=.")

    def _merge(self, run: Run, hello: Hello, known: bool, now: float) -> None:
        journal = self._registry.journal
        root = hello.changes[0].parent if hello.changes else hello.head
        unbroken = root is None or journal.knows(run, root)
        for change in hello.changes:
            if journal.knows(run, change.id):
                continue
            if run.record.forked_from and change.step < hello.first_step and not known:
                # It happened before the fork. The fork's export needs it, but its history does not.
                run.unsaved.changes[change.id] = change
            else:
                self._confirm(run, change, now)
        resumed = hello.session != run.record.session
        past = journal.ended(run, (override.id for override in hello.held), expired=resumed)
        reports.register(run, hello, past, known, now)
        if not unbroken:
            reports.summarise(run, hello.held, hello.facts.step)

    def _confirm(self, run: Run, change: Change, now: float) -> None:
        past = self._registry.journal.ended(run, [*(drop.id for drop in change.drop), *change.started])
        reports.confirm(run, change, past, now)
