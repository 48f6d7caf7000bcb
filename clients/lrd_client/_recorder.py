"""`hook.record`: turning values into plain numbers for the detector and the curve, with no wait for a GPU."""

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, SupportsFloat, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lrd._errors import Refused
from lrd._text import quoted
from lrd.protocol import Point
from lrd_client._daemon.metrics import JUDGED, Value
from lrd_client._daemon.samples import Update
from lrd_client._daemon.shared_state import SharedState, finite
from lrd_client._torch.compiler import uncompiled
from lrd_client._torch.readback import HostCopy, is_capturing, is_lazy, local

_MOST_IN_FLIGHT = 1024
_FLUSH_SECONDS = 10.0
_LONG_STREAM = 2**16  # a quarter of what the curve's stream holds
_LAZY_STEPS = 2  # by then a lazy device has run the step's graph, so reading starts no computation
_Value: TypeAlias = SupportsFloat | None


class _Counter(Protocol):
    step: int
    paused: bool


class Recording:
    """The part of a `Hook` that records. It is a base class because passing the call on would cost 0.5 µs."""

    _stepper: _Counter
    _recorder: "Recorder"
    _listeners: list[Callable[[Mapping[str, Any]], None]]

    def record(self, /, *, loss: _Value = None, grad_norm: _Value = None, **others: _Value) -> None:
        """Record numbers or one-element tensors. It never waits for a GPU, and keeps no graph.

        `loss` and `grad_norm` are watched for spikes, NaN and divergence. They and up to 64 other names are
        shown by `lrctl status` with their best values, and drawn by `lrctl plot`. A value of None is left
        out. Any rank may record a name. Where several do, the lowest rank's values count.
        """
        if is_dynamo_compiling():
            return self._record_uncompiled(loss, grad_norm, others)
        stepper, recorder = self._stepper, self._recorder
        if stepper.paused:
            return None
        try:
            if type(loss) is Tensor and loss.is_cpu:
                loss = loss.item()
            if type(grad_norm) is Tensor and grad_norm.is_cpu:
                grad_norm = grad_norm.item()
        except RuntimeError:
            pass  # it is not one number, and the recorder says so
        if others or type(loss) is not float or (type(grad_norm) is not float and grad_norm is not None):
            recorder.take(stepper.step, loss, grad_norm, others)
        else:  # the short way, for plain floats. It must stay in step with `Recorder._pass_on`
            step, stream = stepper.step, recorder.shared_state.samples.stream
            stream.extend((step, loss) if grad_norm is None else (step, loss, "grad_norm", grad_norm))
            monitor = recorder.health_monitor
            monitor.waiting.extend((step, loss, grad_norm))
            if len(monitor.waiting) > monitor.backlog:
                monitor.catch_up()
        if self._listeners:
            values = {"loss": loss, "grad_norm": grad_norm, **others}
            if others or loss is None or grad_norm is None:
                values = {name: value for name, value in values.items() if value is not None}
            for on_record in self._listeners:
                on_record(values)
        return None

    def record_loss(self, loss: SupportsFloat) -> None:
        """The same as `record(loss=loss)`."""
        if is_dynamo_compiling():
            self._record_uncompiled(loss, None, {})
        else:
            self.record(loss=loss)

    @uncompiled
    def _record_uncompiled(self, loss: _Value, grad_norm: _Value, others: dict[str, _Value]) -> None:
        self.record(loss=loss, grad_norm=grad_norm, **others)


class _InFlight(NamedTuple):
    step: int
    values: dict[str, float | HostCopy]
    due: int  # the step from which it may be read
    last: Update
    on_command: bool

    def has_arrived(self, step: int) -> bool:
        copies = (value for value in self.values.values() if isinstance(value, HostCopy))
        return self.due <= step and all(copy.has_arrived() for copy in copies)


class Recorder:
    """Takes what one session's script records. Only the training thread uses it."""

    def __init__(
        self, shared_state: SharedState, warn: Callable[[str], None], wake: Callable[[], None]
    ) -> None:
        self.shared_state = shared_state
        self.health_monitor = shared_state.health_monitor
        self.exchange: Callable[[bool], None] | None = None  # with the other ranks: at once, or if it is time
        self.awaits_device = False  # for a value that no later call may come to fetch
        self._metrics = shared_state.metrics
        self._warn = warn
        self._wake = wake
        self._in_flight = deque[_InFlight]()

    def take(self, step: int, loss: Any, norm: Any, others: Mapping[str, Any]) -> None:
        """Values of any kind and on any device. Those on an accelerator count once they have arrived."""
        aliases = self._metrics.aliases
        values: dict[str, Any] = {}
        due = -1
        for given, value in ("loss", loss), ("grad_norm", norm), *others.items():
            if value is None or (given not in aliases and not self._admit(given)):
                continue
            name = aliases[given]
            if type(value) is float:
                values[name] = value
            elif not isinstance(value := local(value), Tensor) or value.is_cpu or value.numel() != 1:
                values[name] = scalar(value, name)
            elif not (value.is_meta or is_capturing() or len(self._in_flight) >= _MOST_IN_FLIGHT):
                values[name] = HostCopy(value)
                due = max(due, step + _LAZY_STEPS if is_lazy(value) else step)
        last, on_command = self.shared_state.last, self._metrics.on_command
        if self._in_flight or due >= 0:
            if values:
                self._in_flight.append(_InFlight(step, values, due, last, on_command))
            self._take_arrived(step)
            if self._in_flight and not all(
                name in JUDGED or self._metrics.is_frequent(name) for name in values
            ):
                self.awaits_device = True
                self.shared_state.action_state.alert()
        elif values:
            self._pass_on(step, values, last, on_command)

    def take_from(self, rank: int, values: Mapping[str, list[Value]], last: Update) -> None:
        """On rank 0, what another rank has recorded. `last` was its latest update then."""
        metrics, samples = self._metrics, self.shared_state.samples
        for name in sorted(
            values, key=lambda name: name not in JUDGED
        ):  # a validation loss is judged by these
            frequent = values[name]
            if name in JUDGED:
                metrics.add_judged(
                    name, [one.step for one in frequent], [one.value for one in frequent], rank
                )
            elif metrics.aliases.get(name) == name or (self._admit(name) and metrics.aliases[name] == name):
                frequent = []
                for one in values[name]:
                    seldom = metrics.add(one.step, {name: one.value}, one.on_command, rank)
                    if not (seldom and self._keep_exact(one.step, seldom, last)):
                        frequent.append(one)
                self.health_monitor.latest[name] = values[name][-1].value
            else:
                continue
            if frequent:
                samples.remote.append((name, [one.step for one in frequent], [one.value for one in frequent]))

    def poll(self, step: int) -> None:
        """In an update that is not routine."""
        if self.awaits_device:
            self._take_arrived(step)
            if self.awaits_device:
                self.shared_state.action_state.alert()
        if self.exchange is not None:
            self.exchange(False)

    def settle(self) -> None:
        """Before a checkpoint or a rewind, and after an action: no evaluation is left on its way."""
        if self.awaits_device:
            self.flush()
        if self.exchange is not None:
            self.exchange(True)

    def flush(self) -> None:
        """At the run's end. It waits for the last values, but not for ever: a device may have hung."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        with suppress(RuntimeError):
            self._take_arrived(sys.maxsize)
            while self._in_flight and not is_capturing() and time.monotonic() < deadline:
                time.sleep(0.001)
                self._take_arrived(sys.maxsize)
        self.health_monitor.catch_up()

    def _take_arrived(self, step: int) -> None:
        in_flight = self._in_flight
        while in_flight and not is_capturing() and in_flight[0].has_arrived(step):
            sent_at, values, _, last, on_command = in_flight.popleft()
            numbers = {k: float(v.read()) if isinstance(v, HostCopy) else v for k, v in values.items()}
            self._pass_on(sent_at, numbers, last, on_command)
        if self.awaits_device:
            names = {name for waiting in in_flight for name in waiting.values}
            self.awaits_device = not all(name in JUDGED or self._metrics.is_frequent(name) for name in names)

    def _pass_on(self, step: int, values: dict[str, float], last: Update, on_command: bool) -> None:
        monitor, stream = self.health_monitor, self.shared_state.samples.stream
        loss, norm = values.pop("loss", None), values.pop("grad_norm", None)
        stream.extend((step,) if loss is None else (step, loss))
        if norm is not None:
            stream.extend(("grad_norm", norm))
        monitor.waiting.extend((step, loss, norm))
        if len(monitor.waiting) > monitor.backlog:
            monitor.catch_up()
        if not values:
            return
        monitor.latest.update(values)
        if (seldom := self._metrics.add(step, values, on_command)) and self._keep_exact(step, seldom, last):
            values = {name: value for name, value in values.items() if name not in seldom}
        for pair in values.items():
            stream.extend(pair)
        if len(stream) > _LONG_STREAM:
            self._wake()

    def _keep_exact(self, step: int, values: dict[str, float], last: Update) -> bool:
        """They are about the weights that the `last` update has left. False if there has been none."""
        _, beneath, rates = last
        if step < 1 or not rates:
            return False
        point = Point(step - 1, max(finite(rates)), max(finite(beneath), default=None), metrics=values)
        self.shared_state.samples.seldom.append(point)
        return True

    def _admit(self, name: str) -> bool:
        if (problem := self._metrics.admit(name)) is not None:
            self._warn(problem)
        return problem is None


def scalar(value: Any, name: str) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise Refused(
            f"a {name} must be one number, not {quoted(value)}", "Reduce it, as with .mean()."
        ) from None
