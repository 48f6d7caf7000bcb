"""Finding the optimizers of a script that has no framework, and making runs of them."""

import json
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lrd._errors import Refused
from lrd._records.checkpoint import ATTACHED
from lrd_client._attach import attach
from lrd_client._hook import Hook, open_hooks
from lrd_client._log import log
from lrd_client._torch import distributed_checkpoint
from lrd_client._torch.carrier import Carrier
from lrd_client._torch.compiler import uncompiled_hook
from lrd_client._torch.optimizers import is_fake_step, step_frames


class Optimizers:
    """Attaches at an optimizer's first step, when it shows which others belong with it.

    Those are the ones that hold gradients at that moment, as Muon and AdamW do after one backward pass, and
    any that makes its first step before the run's second. The training thread uses it.
    """

    def __init__(self, steered: Callable[[], None]) -> None:
        self._steered = steered
        self._waiting = weakref.WeakValueDictionary[int, Any]()  # by id: built, and not yet stepped
        self._settled = weakref.WeakValueDictionary[int, Any]()
        self._runs: dict[Hook, tuple[list[weakref.ref[Any]], int]] = {}  # its optimizers and its first step
        self._held_off = 0
        self._joining: tuple[Any, ExitStack] | None = None
        register_optimizer_step_pre_hook(uncompiled_hook(self._before_step))
        register_optimizer_step_post_hook(uncompiled_hook(self._after_step))

    def note(self, optimizer: Any) -> None:
        if id(optimizer) not in self._settled and id(optimizer) not in self._waiting:
            self._waiting[id(optimizer)] = optimizer
            optimizer.register_state_dict_pre_hook(_make_room_for_state)

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Inside, something else decides what to attach to."""
        self._held_off += 1
        try:
            yield
        finally:
            self._held_off -= 1

    def take_engine(self, engine: Any) -> None:
        if not self._held_off and not self._script_attached():
            self._attach(engine, [engine.basic_optimizer], "a DeepSpeed engine")

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if id(optimizer) not in self._settled and not is_fake_step():
            self._settle([optimizer])
            try:
                self._first_step(optimizer)
            except Exception as error:  # the script did not ask for lrd, and must not fail because of it
                log.warning("%s trains on unsteered: %r", type(optimizer).__name__, error)

    def _settle(self, optimizers: list[Any]) -> None:
        for optimizer in optimizers:
            self._settled[id(optimizer)] = optimizer
            self._waiting.pop(id(optimizer), None)

    def _first_step(self, optimizer: Any) -> None:
        if self._script_attached() or self._held_off or self._is_steered_from_outside(optimizer):
            return
        for hook, (references, first_step) in self._runs.items():
            members = [reference() for reference in references]
            if hook.step_count <= first_step + 1 and not any(
                _weights(optimizer) & _weights(m) for m in members
            ):
                return self._join(hook, members, optimizer, first_step)
        together = self._with_companions(optimizer)
        self._attach(together if len(together) > 1 else optimizer, together)
        return None

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._joining is not None and self._joining[0] is optimizer:
            self._joining[1].close()
            self._joining = None

    def _script_attached(self) -> bool:
        """A script's own `attach` wins, and so does a framework's callback."""
        hooks = open_hooks()
        self._runs = {hook: run for hook, run in self._runs.items() if hook in hooks}
        if attached := any(hook not in self._runs for hook in hooks):
            self._steered()
        return attached

    def _is_steered_from_outside(self, optimizer: Any) -> bool:
        """Whether it is a part of an optimizer that is stepping now."""
        return any(other is not optimizer and any(step_frames(other)) for other in self._settled.values())

    def _with_companions(self, optimizer: Any) -> list[Any]:
        built = list(self._waiting.values())
        inner = {id(part) for other in built for part in vars(other).values()}
        together, taken = [optimizer], _weights(optimizer)
        resumed_with = max(map(_saved_size, [optimizer, *built]))
        for other in built:
            groups = getattr(other, "param_groups", ())
            has_gradients = any(weight.grad is not None for group in groups for weight in group["params"])
            belongs = has_gradients or len(together) < resumed_with
            if belongs and id(other) not in inner and not taken & _weights(other):
                together.append(other)
                taken |= _weights(other)
        return together

    def _join(self, hook: Hook, members: list[Any], latecomer: Any, first_step: int) -> None:
        """The step that `latecomer` is making has been counted already, so the new hook lets it pass."""
        del self._runs[hook]
        if (
            joined := self._attach([*members, latecomer], [*members, latecomer], name=hook._name)
        ) is not None:
            self._runs[joined] = self._runs[joined][0], first_step
            self._joining = latecomer, (stack := ExitStack())
            stack.enter_context(joined._paused())

    def _attach(
        self, given: Any, optimizers: list[Any], what: str = "", name: str | None = None
    ) -> Hook | None:
        what = what or " and ".join(type(optimizer).__name__ for optimizer in optimizers[:8])
        what += f" and {len(optimizers) - 8} more" * (len(optimizers) > 8)
        self._settle(optimizers)
        try:
            hook = attach(given, run=name or self._free_name(optimizers))
        except Refused as refusal:
            log.warning("%s cannot be steered, and trains on as it is: %s", what, refusal)
            return None
        self._runs[hook] = [weakref.ref(optimizer) for optimizer in optimizers], hook.step_count
        self._steered()
        if hook._session.leads:
            log.info("attached to %s, as run %s", what, hook._name)
        return hook

    def _free_name(self, optimizers: list[Any]) -> str | None:
        """An optimizer that takes another's weights over takes its name. Any other needs one of its own."""
        weights = set().union(*map(_weights, optimizers))
        for hook, (references, _) in list(self._runs.items()):
            if any(weights & _weights(reference()) for reference in references):
                hook.close()
                del self._runs[hook]
                return hook._name
        return f"{next(iter(self._runs))._name[:58]}.{len(self._runs) + 1}" if self._runs else None


def _make_room_for_state(optimizer: Any) -> None:
    """torch.distributed.checkpoint loads only the keys that it finds, and it loads before the first step."""
    if "torch.distributed.checkpoint" in sys.modules and not open_hooks():
        distributed_checkpoint.prepare()
        optimizer.param_groups[0].setdefault(Carrier(optimizer).key, ATTACHED)


def _weights(optimizer: Any) -> set[int]:
    return {id(weight) for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]}


def _saved_size(optimizer: Any) -> int:
    """How many optimizers the run had, if this one was loaded with a run's state."""
    try:
        return int(json.loads(Carrier(optimizer).stored).get("optimizers", 1))  # type: ignore[arg-type]
    except (TypeError, ValueError, AttributeError):
        return 1
