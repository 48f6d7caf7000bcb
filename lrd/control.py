"""The operator's Python API. `lrctl` is a thin layer over it."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack

import zmq
from msgspec.structs import replace

from lrd import protocol
from lrd._errors import Refused, Unreachable, suggest
from lrd._net.endpoint import ClientSocket, Endpoint
from lrd._text import non_negative, number, plain, quoted
from lrd.protocol import Reply

if TYPE_CHECKING:
    from lrd.chain import Chain

__all__ = ["Control"]

_T = TypeVar("_T")
_ANSWER_SECONDS = 5.0  # a daemon that is silent for this long counts as unreachable
_HOLD_SECONDS = 1.0  # a long wait is a series of short ones, so it outlives a daemon restart
_CLOCK_SECONDS = 10.0


class _Options(TypedDict, total=False):
    run: str | None
    reason: str | None
    force: bool
    dry_run: bool
    wait: bool
    timeout: float | None
    request_id: str | None


class _Timing(_Options, total=False):
    at: int | str | None
    over: int | str | None
    shape: str | None
    duration: int | str | None
    group: int | str | None


class Control:
    """A connection to the daemon, for one thread.

    A refused request raises `lrd.Refused`; a missing or silent daemon raises `lrd.Unreachable`. Replies
    have the keys of `lrctl --json` as attributes. `run`, `endpoint` and `key` default to `LRD_RUN`,
    `LRD_ENDPOINT` and `LRD_KEY`.

    Every change takes `run`, `reason`, `force`, `dry_run`, `wait`, `timeout` and `request_id`. Those that add
    an override also take `at`, `over`, `shape`, `duration` and `group`.
    """

    def __init__(
        self,
        run: str | None = None,
        *,
        endpoint: str | None = None,
        key: str | os.PathLike[str] | None = None,
    ) -> None:
        self._connection: ClientSocket | None = None
        self._context: zmq.Context[Any] | None = None
        self._pid = os.getpid()
        self._run = run or os.environ.get("LRD_RUN") or None
        self._endpoint = Endpoint(endpoint, key)
        self._clock_offset = 0.0
        self._clock_read = -_CLOCK_SECONDS

    def set(self, lr: float | str, **options: Unpack[_Timing]) -> Reply:
        """Use the rate `lr`."""
        return self._change(protocol.Set(lr=non_negative(lr, "the rate")), options)

    def scale(self, factor: float | str, **options: Unpack[_Timing]) -> Reply:
        """Multiply whatever rate lies beneath by `factor`."""
        return self._change(protocol.Scale(factor=non_negative(factor, "the factor")), options)

    def cooldown(self, length: int | str, to: float | str = 0.0, **options: Unpack[_Timing]) -> Reply:
        """Ramp to the rate `to` over `length`, and hold it. The run does not stop."""
        request = protocol.Cooldown(length=_scalar(length, "length"), to=non_negative(to, "the rate"))
        return self._change(request, options)

    def follow(
        self,
        schedule: "str | os.PathLike[str] | Chain",
        *,
        values: Mapping[str, Any] | None = None,
        **options: Unpack[_Timing],
    ) -> Reply:
        """Use a whole schedule: a `Chain`, or a file that is read now, with `values` as in `load_chain`."""
        from lrd.chain import Chain
        from lrd.chain._door import to_data
        from lrd.config._door import load_followed

        if isinstance(schedule, Chain):
            if values:
                raise Refused("a Chain has no placeholders for values", "Give them to load_chain.")
            return self._change(protocol.Follow(schedule=to_data(schedule)), options)
        name = plain(os.fspath(schedule).rpartition("/")[2])
        notes: list[str] = []
        chain = load_followed(schedule, values, notes.append)
        reply = self._change(protocol.Follow(schedule=to_data(chain), name=name), options)
        return replace(reply, notes=(*notes, *reply.notes))

    def undo(self, **options: Unpack[_Options]) -> Reply:
        """End the last socket override to arrive."""
        return self._change(protocol.Undo(), options)

    def clear(self, id: str | None = None, **options: Unpack[_Options]) -> Reply:
        """End the override `id`. With no id, end them all and retire the signal file."""
        return self._change(protocol.Clear(override=id), options)

    def status(self, run: str | None = None) -> protocol.Status:
        """The run's rate, and why it has that rate."""
        return self._ask(protocol.GetStatus(run=run or self._run), protocol.Status)

    def runs(self) -> list[protocol.RunSummary]:
        return self._ask(protocol.GetRuns(), list[protocol.RunSummary])

    def history(self, run: str | None = None) -> list[protocol.Event]:
        """Everything that happened under the run's name, oldest first."""
        return self._ask(protocol.GetHistory(run=run or self._run), list[protocol.Event])

    def path(self, run: str | None = None) -> str:
        """The run's signal file, on the daemon's host."""
        return self._signal_path(run).path

    def export(self, run: str | None = None, *, lineage: str | None = None) -> dict[str, Any]:
        """What `attach(replay=…)` reads, once written to a file as JSON."""
        return self._ask(protocol.GetExport(run=run or self._run, lineage=lineage), dict[str, Any])

    def forget(self, run: str) -> None:
        """Remove a run that is not running, with its overrides and history."""
        self._forget(run)

    def close(self) -> None:
        if self._pid == os.getpid():  # in a forked child, closing the parent's sockets would hang
            self._disconnect()
            if self._context is not None:
                self._context.term()
        self._connection = self._context = None
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        with suppress(Exception):  # at exit, ZMQ may be gone already
            self.close()

    def _signal_path(self, run: str | None = None) -> protocol.SignalPath:
        return self._ask(protocol.GetPath(run=run or self._run), protocol.SignalPath)

    def _curve(self, run: str | None = None) -> protocol.Curve:
        return self._ask(protocol.GetCurve(run=run or self._run), protocol.Curve)

    def _forget(self, run: str) -> protocol.Forgotten:
        return self._ask(protocol.Forget(run=run), protocol.Forgotten)

    def _ping(self) -> protocol.Pong:
        sent = time.monotonic()
        pong = self._ask(protocol.Ping(), protocol.Pong)
        self._clock_read = time.monotonic()
        # The daemon read its clock before we read ours, so a deadline comes out early, never late.
        self._clock_offset = pong.time - self._clock_read
        if self._clock_read - sent > 1:
            self._clock_read -= _CLOCK_SECONDS  # a slow answer gives a poor offset: ask again next time
        return pong

    def _check_daemon_can(self, request: protocol.Request) -> None:
        if needed := request.needs():
            protocol.require(needed, self._ping().capabilities)

    def _change(self, command: protocol.Command, options: Mapping[str, Any]) -> Reply:
        patience = _fill(command, options)
        command.run = command.run or self._run
        self._check_daemon_can(command)
        began = time.monotonic()
        reply: Reply | None = None
        while True:
            left = _HOLD_SECONDS if patience is None else began + patience - time.monotonic()
            command.timeout = max(0.0, min(left, _HOLD_SECONDS))
            try:
                reply = self._send_change(command, repeated=reply is not None)
            except Unreachable:
                if reply is None:
                    raise
                time.sleep(0.1)  # the change is stored, and the daemon may come back
            command.run = reply.run
            waited = time.monotonic() - began
            if reply.outcome != "pending" or not command.wait or not reply.patience:
                return reply
            if waited >= (reply.patience if patience is None else patience):
                return reply

    def _send_change(self, command: protocol.Command, *, repeated: bool) -> Reply:
        sent = False
        try:
            if time.monotonic() - self._clock_read >= _CLOCK_SECONDS:
                self._ping()
            give_up = time.monotonic() + _ANSWER_SECONDS
            command.deadline = give_up + self._clock_offset - _HOLD_SECONDS
            data = _encode(command)
            # The daemon applies an id once, so a request whose reply was lost is simply sent again.
            while time.monotonic() < give_up - _HOLD_SECONDS:
                try:
                    self._send(data, give_up)
                except Unreachable:
                    if not sent:
                        raise
                    time.sleep(0.1)
                    continue
                sent = True
                if answer := self._receive(min(give_up, time.monotonic() + 2.5 * _HOLD_SECONDS)):
                    return _read(answer, Reply)
                repeated = True
        except Refused as refusal:
            about_a_run = isinstance(refusal, _Answered) and refusal.reply.run is not None
            if about_a_run or not repeated or self._endpoint.key is None:
                raise
            # The key may have been revoked between two attempts. The first may still have been applied.
            raise Unreachable(
                f"the outcome is unknown: {refusal.cause}", "`lrctl status` shows it."
            ) from None
        raise Unreachable(
            f"the daemon did not answer within {_ANSWER_SECONDS:g} s, so the outcome is unknown",
            "The change cannot arrive later. Once the daemon answers, `lrctl status` shows if it was made.",
        )

    def _ask(self, request: protocol.Request, kind: type[_T]) -> _T:
        self._check_daemon_can(request)
        give_up = time.monotonic() + _ANSWER_SECONDS
        self._send(_encode(request), give_up)
        if (answer := self._receive(give_up)) is None:
            raise self._silence()
        return _read(answer, kind)

    def _send(self, data: bytes, give_up: float) -> None:
        if self._pid != os.getpid():
            self.close()
        if self._connection is not None:
            with suppress(zmq.Again):
                return self._connection.socket.send(data, zmq.DONTWAIT)
        self._disconnect()
        self._context = self._context or zmq.Context()
        self._connection = ClientSocket(self._context, self._endpoint, zmq.REQ)
        while self._wait_for(zmq.POLLOUT, give_up):
            with suppress(zmq.Again):
                return self._connection.socket.send(data, zmq.DONTWAIT)
        raise self._silence()

    def _receive(self, give_up: float) -> bytes | None:
        while self._connection is not None and self._wait_for(zmq.POLLIN, give_up):
            with suppress(zmq.Again):  # the late reply to an earlier request
                return self._connection.socket.recv(zmq.DONTWAIT)
        return None

    def _wait_for(self, event: int, give_up: float) -> bool:
        assert self._connection is not None
        try:
            while (left := give_up - time.monotonic()) > 0:
                if self._connection.socket.poll(min(50, 1 + int(left * 1000)), event):
                    return True
                self._connection.check_key()
        except Refused:
            self._disconnect()
            raise
        self._disconnect()
        return False

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _silence(self) -> Unreachable:
        return Unreachable(
            plain(f"the daemon at {self._endpoint.address} did not answer within {_ANSWER_SECONDS:g} s"),
            "Nothing changed, and training goes on. If it stays silent, restart it.",
        )


def _fill(command: protocol.Command, options: Mapping[str, Any]) -> float | None:
    """Put the caller's keywords into `command`, and return the time-out if one was given."""
    known = (_Timing if isinstance(command, protocol.Timed) else _Options).__optional_keys__
    for name, value in options.items():
        if name not in known:
            raise TypeError(f"unknown keyword {name!r}. {suggest(name, sorted(known))}")
        if value is not None and name != "timeout":
            plain_value = _scalar(value, name) if name in ("at", "over", "duration", "group") else value
            setattr(command, "id" if name == "request_id" else name, plain_value)
    command.id = command.id or os.urandom(12).hex()
    command.author = _author()
    return None if options.get("timeout") is None else non_negative(options["timeout"], "the time-out")


def _scalar(value: object, name: str) -> int | float | str:
    if isinstance(value, str):
        return value
    amount = number(value, name)
    return int(amount) if amount.is_integer() and abs(amount) < 2**63 else amount


def _author() -> str:
    import pwd

    try:
        return os.environ.get("SUDO_USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def _encode(request: protocol.Request) -> bytes:
    try:
        return protocol.check_size(protocol.encode(request))
    except (TypeError, UnicodeError) as error:
        raise Refused(f"the request cannot be sent: {quoted(str(error))}", "Use plain UTF-8 text.") from None


def _read(answer: bytes, kind: type[_T]) -> _T:
    if protocol.is_refusal(answer):
        raise _Answered(protocol.decode(answer, Reply))
    return protocol.decode(answer, kind)


class _Answered(Refused):
    """A refusal by the daemon, with its reply."""

    def __init__(self, reply: Reply) -> None:
        refusal = protocol.refusal_in_reply(reply)
        super().__init__(refusal.cause, refusal.remedy)
        self.args = (reply,)  # what pickle passes to `__init__`
        self.reply = reply
