"""Answering operators' requests, at once or when the trainer has spoken."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog
from msgspec.structs import replace

from lrd import protocol
from lrd._errors import Refused
from lrd._records.export import export
from lrd._text import non_negative, plain, quoted
from lrd.daemon.core import commands, views
from lrd.daemon.core.run import Run
from lrd.daemon.registry import Registry
from lrd.daemon.signals.files import SignalFiles
from lrd.daemon.trainers import Trainers
from lrd.protocol import Command, Reply, Request

log = structlog.get_logger()

Answer = Callable[[object], None]

_NEEDS_FRESH_REPORT = (protocol.GetStatus, protocol.GetHistory, protocol.GetCurve, protocol.GetExport)
_FRESH_REPORT_SECONDS = 0.3
_LONGEST_WAIT_SECONDS = 3600.0
_MAX_WAITING = 10_000


@dataclass(slots=True)
class _Wait:
    until: float
    ready: Callable[[], bool]
    finish: Callable[[], None]
    answer: Answer


class Operators:
    def __init__(
        self,
        registry: Registry,
        trainers: Trainers,
        files: SignalFiles,
        describe: Callable[[], protocol.Pong],
    ) -> None:
        self._registry = registry
        self._trainers = trainers
        self._files = files
        self._describe = describe
        self._waits: list[_Wait] = []

    @property
    def next_deadline(self) -> float:
        return min(wait.until for wait in self._waits) if self._waits else math.inf

    def handle(self, request: Request, key: str | None, answer: Answer) -> None:
        """`key` names a remote client's key. Raises `Refused`, or sees to it that `answer` is called once."""
        if request.id is not None and not 0 < len(request.id) <= 200:
            raise Refused("a request id has 1 to 200 characters", "Use a UUID.")
        if isinstance(request, Command):
            author = plain(request.author[:100]) if request.author else None
            request.author = f"{author or 'somebody'} (key {key})" if key else author
            self._command(request, answer)
        elif isinstance(request, _NEEDS_FRESH_REPORT):
            run = self._select(request, looking=True)
            reported = self._trainers.poll(run)
            self._wait(_FRESH_REPORT_SECONDS, reported, lambda: answer(self._view(request, run)), answer)
        else:
            answer(self._look(request))

    def settle(self, *, everything: bool = False) -> None:
        clock = time.monotonic()
        while due := [wait for wait in self._waits if everything or clock >= wait.until or wait.ready()]:
            done = set(map(id, due))
            self._waits = [wait for wait in self._waits if id(wait) not in done]
            for wait in due:
                try:
                    wait.finish()
                except Exception as error:
                    wait.answer(failure(error))
            clock = time.monotonic()

    def _wait(
        self, seconds: float, ready: Callable[[], bool], finish: Callable[[], None], answer: Answer
    ) -> None:
        seconds = 0.0 if len(self._waits) >= _MAX_WAITING else min(seconds, _LONGEST_WAIT_SECONDS)
        self._waits.append(_Wait(time.monotonic() + seconds, ready, finish, answer))

    def _select(self, request: Request, *, looking: bool = False) -> Run:
        run = self._registry.select(request.run, time.time(), looking=looking)
        self._trainers.check(run, at_once=True)
        return run

    def _command(self, command: Command, answer: Answer, *, fresh: bool = False) -> None:
        """`fresh` says that the trainer was just asked how it stands. Its routine report is up to 1 s old."""
        request, now = command.id or os.urandom(12).hex(), time.time()
        if command.timeout is not None:
            non_negative(command.timeout, "the time-out")
        if command.id and not command.dry_run and (earlier := self._registry.earlier_answer(request)):
            return self._await_update(earlier[0], command, request, answer)
        if command.deadline is not None and now > command.deadline:
            log.warning("request_late", seconds=round(now - command.deadline, 3))
            raise Refused("the request arrived after its deadline", "Send it again if it still holds.")
        run = self._select(command)
        if not fresh and commands.needs_latest_update(run, command):
            return self._ask_trainer_first(run, command, answer)
        cleared = run.record.cleared
        try:
            prediction = commands.carry_out(run, command, request, now)
        except Refused as refusal:
            if not fresh:  # the run's peak or its groups may be newer than its last report
                return self._ask_trainer_first(run, command, answer)
            if not command.dry_run:
                commands.note_refusal(run, command, refusal, now)
                self._trainers.changed(run)
            return answer(protocol.refusal(refusal, run.name))
        if prediction is not None:
            return answer(prediction)
        if run.record.cleared != cleared and (retired := self._files.retire(run)):
            run.record.tickets[-1].notes = (retired,)
        self._trainers.changed(run)
        self._registry.save()
        return self._await_update(run, command, request, answer)

    def _ask_trainer_first(self, run: Run, command: Command, answer: Answer) -> None:
        again = partial(self._command, command, answer, fresh=True)
        self._wait(_FRESH_REPORT_SECONDS, self._trainers.poll(run), again, answer)

    def _await_update(self, run: Run, command: Command, request: str, answer: Answer) -> None:
        def pending() -> Reply | None:
            ticket = next((t for t in reversed(run.record.tickets) if t.request == request), None)
            return commands.pending_reply(run, ticket) if ticket else None

        def result() -> Reply:
            reply = pending() or (self._registry.earlier_answer(request) or (run, None))[1]
            if reply is None:
                raise Refused(f"{run.name} was forgotten")
            if problem := reply.outcome != "refused" and self._registry.journal.write_problem:
                note = f"not saved: {problem}. The trainer and its checkpoints still hold what it has taken"
                return replace(reply, saved=False, notes=(*reply.notes, note))
            return reply

        first = pending()
        patience = first.patience if first and command.wait else 0.0
        seconds = patience if command.timeout is None or not patience else command.timeout
        self._wait(
            seconds, lambda: run.record.state != "running" or not pending(), lambda: answer(result()), answer
        )

    def _view(self, request: Request, run: Run) -> object:
        journal = self._registry.journal
        if isinstance(request, protocol.GetHistory):
            return self._registry.history(run.name)
        if isinstance(request, protocol.GetCurve):
            return protocol.Curve(run.name, journal.points(run), views.marks(journal.timeline(run)))
        if isinstance(request, protocol.GetExport):
            run = run if request.lineage is None else self._earlier_lineage(run.name, request.lineage)
            return export(run.name, run.record.lineage, run.record.facts.step, journal.timeline(run))
        daemon = self._describe()
        return views.status(
            run, [p for p in (journal.write_problem, journal.loss, daemon.watch_problem) if p], time.time()
        )

    def _earlier_lineage(self, name: str, prefix: str) -> Run:
        self._registry.save()
        lineages = self._registry.journal.lineages(name)
        found = [lineage for lineage in lineages if lineage.startswith(prefix)]
        if len(found) == 1 and (run := self._registry.by_lineage(found[0])):
            return run
        raise Refused(f"{name} has no one lineage {quoted(prefix)}", f"It has: {', '.join(lineages[:20])}.")

    def _look(self, request: Request) -> object:
        registry, now = self._registry, time.time()
        if isinstance(request, protocol.Ping):
            return self._describe()
        if isinstance(request, protocol.GetRuns):
            return [views.summary(record, overrides, now) for record, overrides in registry.listing()]
        if isinstance(request, protocol.GetPath):
            if request.run is not None and registry.by_name(request.run) is None:
                return protocol.SignalPath(
                    request.run, self._files.default_path(protocol.run_name(request.run))
                )
            run = self._select(request, looking=True)
            return protocol.SignalPath(run.name, run.record.signal_file)
        if request.run is None:
            raise Refused("forget needs a run's name", "lrctl runs lists them.")
        run = self._select(request)
        lineages = registry.forget(run.name, now)
        if self._files.is_left_behind(run.record):  # nothing is left to tell a fresh start so
            self._files.retire(run)
        log.info("run_forgotten", run=run.name)
        return protocol.Forgotten(run.name, lineages)


def failure(error: Exception) -> Reply:
    """The answer to a request that raised. Call it while handling the error."""
    if isinstance(error, Refused):
        return protocol.refusal(error)
    log.exception("request_failed")
    text = f"the daemon failed on this request ({quoted(error)}). See its log, and check `lrctl status`."
    return Reply("refused", error=text, message=text)
