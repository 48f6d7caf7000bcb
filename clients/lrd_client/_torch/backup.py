"""Remembering training state, and putting it back into the very same objects.

`state_dict()` is no use here: it misses gradients, unsaved buffers and plain attributes, and loading it
replaces an optimizer's groups and tensors, which schedulers and compiled steps hold on to.
"""

import random
import signal
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrd._errors import Refused
from lrd_client._torch.readback import local

# Their attributes mirror state in C++ or on other ranks, which cannot be rewound with them.
_WRAPPER_PACKAGES = ("torch.nn.parallel.", "torch.distributed.", "torch._dynamo.", "torch.jit.")


class Backup:
    """On leaving the `with` block, all that was added is as it was when added. Copies go to the CPU."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.devices: set[torch.device] = set()
        self._seen: dict[int, object] = {}  # holds each object, so that no id is used again
        self._undo = ExitStack()  # runs every step, even if one fails

    def __enter__(self) -> "Backup":
        reshard(self._model.modules())
        return self

    def __exit__(self, *error: object) -> None:
        with _ctrl_c_deferred():
            with self._undo:
                reshard(self._model.modules())
            self._seen.clear()
            torch.clear_autocast_cache()

    def add(self, thing: object) -> None:
        """Remember a tensor, a container or one of torch's stateful objects, and those within it."""
        if id(thing) in self._seen:
            return
        self._seen[id(thing)] = thing
        within: Iterable[object] = ()
        if isinstance(thing, Tensor):
            if thing.is_leaf:  # any other is computed afresh from leaves
                self.add_values(thing)
                self._add_gradient(thing)
        elif isinstance(thing, torch.Generator):
            self._undo.callback(thing.set_state, thing.get_state())
        elif isinstance(thing, dict | list | set | deque):
            self.add_entries(thing)
            within = list(thing.values() if isinstance(thing, dict) else thing)
        elif isinstance(thing, tuple):
            within = thing
        elif isinstance(thing, nn.Module) and type(thing).__module__.startswith(_WRAPPER_PACKAGES):
            within = [*thing.children(), *thing.parameters(recurse=False), *thing.buffers(recurse=False)]
            self._undo.callback(setattr, thing, "training", thing.training)
        elif isinstance(thing, nn.Module | Optimizer | LRScheduler | GradScaler):
            within = [vars(thing)]
        for part in within:
            self.add(part)

    def add_values(self, tensor: Tensor, *, on_its_device: bool = False) -> None:
        if not tensor.is_meta:
            self.devices.add(tensor.device)
            values = tensor.detach().to(tensor.device if on_its_device else "cpu", copy=True)
            self._undo.callback(_put_back, tensor, values, tensor.device)

    def add_entries(self, container: dict[Any, Any] | list[Any] | set[Any] | deque[Any]) -> None:
        """Remember what a container holds, but not the state of what it holds."""
        entries = dict(container) if isinstance(container, dict) else list(container)
        self._undo.callback(_refill, container, entries)

    def _add_gradient(self, tensor: Tensor) -> None:
        gradient = tensor.grad
        if gradient is None:
            self._undo.callback(setattr, tensor, "grad", None)
        else:
            # Held weakly, so that zero_grad() still frees the device's memory.
            values = gradient.detach().to("cpu", copy=True)
            self._undo.callback(_put_back_gradient, tensor, weakref.ref(gradient), values)


def reshard(modules: Iterable[nn.Module]) -> None:
    """After a forward pass FSDP2 may keep gathered weights, which would hide the shards."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is not None:
        for module in modules:
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def check_restorable(model: nn.Module) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise Refused(
            "FullyShardedDataParallel keeps copies of the weights that lrd cannot put back",
            "Shard the model with torch.distributed.fsdp.fully_shard instead.",
        )


def devices_with_room(tensors: Iterable[Tensor]) -> set[torch.device]:
    """The GPUs on which a copy of these would take at most half of the memory that is free.

    A copy there is far quicker than one to the host. The other half is left for the script.
    """
    needed = Counter[torch.device]()
    for tensor in tensors:
        needed[tensor.device] += local(tensor).nbytes if tensor.is_cuda else 0
    return {device for device, size in needed.items() if size and 2 * size <= _free_bytes(device)}


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_plain(tensor: Tensor) -> bool:
    """Whether it is nothing but numbers in strided memory."""
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy values into a tensor. A constant is left alone: it may be expanded, or in read-only memory."""
    may_be_constant = type(tensor) is Tensor and not tensor.requires_grad and tensor.layout == torch.strided
    if may_be_constant and torch.equal(tensor.to(values.device), values.to(tensor.dtype)):
        return
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)


def _put_back(tensor: Tensor, values: Tensor, device: torch.device) -> None:
    if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
        overwrite(tensor, values)
    else:
        tensor.data = values.to(device)


def _put_back_gradient(tensor: Tensor, original: Callable[[], Tensor | None], values: Tensor) -> None:
    gradient = original()
    if gradient is None:
        gradient = values.to(tensor.device)
    else:
        overwrite(gradient, values)
    tensor.grad = gradient


def _refill(container: Any, entries: Any) -> None:
    if isinstance(container, dict):
        # Never emptied: this may be the attributes of an object that another thread reads.
        for key in container.keys() - entries.keys():
            del container[key]
        for key, value in entries.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif list(map(id, container)) != list(map(id, entries)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(entries)


@contextmanager
def random_state_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Rewind the global generators of Python, NumPy and torch, and those of `devices`, afterwards."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if "numpy" in sys.modules:
            numpy_random = sys.modules["numpy"].random
            undo.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        for device in devices:
            if device.type != "cpu":
                backend = torch.get_device_module(device)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """An impatient second Ctrl-C must not leave a model half restored."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
