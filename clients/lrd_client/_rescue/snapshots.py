"""What a snapshot holds: the weights that move, the buffers, the optimizers' state and any average."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lrd_client._rescue.attributes import attributes_of, restore_attributes
from lrd_client._rescue.averages import Averaged, Averages
from lrd_client._rescue.copies import Copier, Copy, Parts, await_copies, paired, restored, size_of
from lrd_client._rescue.frozen import FrozenWeights
from lrd_client._rescue.one_tensor import OneTensor, goes_along
from lrd_client._rescue.sharing import Sharing, Split
from lrd_client._rescue.skip import NO_STATE, Written
from lrd_client._torch import averaged
from lrd_client._torch.backup import reshard
from lrd_client._torch.members import Members
from lrd_client._torch.readback import local
from lrd_client._torch.weights import nested, weights_of

_Tensors = dict[object, Tensor]  # a weight by its id, and an average's tensor by its key
_Buffers = dict[tuple[str, str], Tensor]  # by the module's path and the buffer's name


class _Contents(NamedTuple):
    weights: dict[int, Tensor]
    buffers: _Buffers


@dataclass
class _Snapshot:
    tensors: dict[object, Copy] = field(default_factory=dict)
    buffers: dict[tuple[str, str], Copy] = field(default_factory=dict)
    states: list[Any] = field(default_factory=list)  # one for each table of `Members.state_tables`
    attributes: dict[int, Any] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)
    scale: Any = None
    splits: list[Split] = field(default_factory=list)
    ema_counts: dict[int, tuple[int, float]] = field(default_factory=dict)  # by the EMA's id
    others: list[Any] = field(default_factory=list)  # the state of each of `also`
    added: dict[object, Copy] = field(default_factory=dict)  # whole, and perhaps in other snapshots too

    def copy_of(self, key: object) -> Copy | None:
        return self.tensors.get(key) or self.added.get(key)


class Snapshots:
    """The snapshots, by the number of updates made. The training thread uses it, and every rank alike.

    `take` is called as an update ends, and `seal` before the next changes anything. In between, a GPU copies
    the optimizers' state beside the forward and backward pass. Averages and target networks are copied by
    `seal`, as only then has the script updated them.
    """

    def __init__(self, model: nn.Module, members: Members, also: Sequence[Any], sharing: Sharing) -> None:
        self.written = Written(set(), set())
        self.scaler: Any = None
        self.sharing = sharing
        self.steps: tuple[int, ...] = ()  # of those that are kept, in order
        self.size = 0  # the bytes in one: a guess until `measure`, and then those of the largest
        self._model, self._members = model, members
        self._also = [other for other in also if not any(other is ema for ema in averaged.of(model))]
        self.averages = Averages(model, self._also)
        self._frozen = FrozenWeights()
        self._kept: dict[int, _Snapshot] = {}
        self._open: _Snapshot | None = None
        self._spare = _Snapshot()  # the last one dropped, whose memory serves the next
        self._copier = Copier()

    def guess(self, ranks: int) -> None:
        """Before an optimizer's first update. At best, all `ranks` hold the same."""
        weights, buffers = self._contents()
        whole = size_of([self._early(weights, buffers), self._late(weights)], {})
        if not size_of(self._members.state_tables, {}):
            for group in self._members.param_groups:
                whole += _moments(group) * size_of([w for w in group["params"] if w.requires_grad], {})
        self.size = whole // ranks

    def measure(self) -> None:
        """As an update ends."""
        weights, buffers = self._contents()
        things = [self._early(weights, buffers), self._late(weights)]
        parts = self.sharing.split(nested(Tensor, things)).by_id if self.sharing.meet() else {}
        self.size = size_of(things, parts)

    def retain(self, steps: Collection[int]) -> None:
        for step in [step for step in self._kept if step not in steps]:
            self.seal()
            self._spare = self._kept.pop(step)
            self._spare.added = {}
            self.steps = tuple(sorted(self._kept))

    def clear(self) -> None:
        """It needs no other rank."""
        self._copier.join()
        self._open = None
        self._kept = {}
        self._spare = _Snapshot()
        self.steps = ()
        self._frozen = FrozenWeights()
        self._copier.release()

    def take(self, step: int) -> None:
        self.before_write()
        weights, buffers = self._contents()
        self._frozen.begin_look(weights, step)
        early = trained, _, states, attributes = self._early(weights, buffers)
        splits = []
        if self.sharing.meet():
            more_follow = bool(self._also or self._frozen.moving or next(self.averages.tensors(), None))
            splits.append(self.sharing.split(nested(Tensor, early), more_follow=more_follow))
        parts = splits[0].by_id if splits else {}
        take, spare = self._copier.take, self._spare
        self._copier.taken = 0
        # Scripts write weights through `.data`, which leaves no trace, so those go ahead of all later work.
        self._open = self._kept[step] = _Snapshot(
            tensors=take(trained, parts, spare.tensors),
            buffers=take(buffers, parts, spare.buffers),
            attributes=take(attributes, parts, spare.attributes),
            scale=take(getattr(self.scaler, "_scale", None), {}, spare.scale),
            groups=take(list(map(_settings, self._members.param_groups)), {}, spare.groups),
            states=take(states, parts, spare.states, aside=True),
            splits=splits,
        )
        self.steps = tuple(sorted(self._kept))

    def join(self) -> None:
        """Before anything may write the optimizers' state."""
        self._copier.join()

    def seal(self) -> None:
        if (snapshot := self._open) is None:
            return
        self._open = None
        self._copier.join()
        frozen = self._frozen
        frozen.end_look()
        weights = self._contents().weights if frozen.moving or frozen.undecided else {}
        late = self._late(weights)
        parts: Parts = {}
        if snapshot.splits and snapshot.splits[0].more_follow:
            snapshot.splits.append(self.sharing.split(nested(Tensor, late)))
            parts = snapshot.splits[1].by_id
        tensors, snapshot.others = self._copier.take(late, parts, (self._spare.tensors, self._spare.others))
        snapshot.tensors |= tensors
        snapshot.ema_counts = {id(ema): ema._counts() for ema in averaged.of(self._model)}
        self.size = max(self.size, self._copier.taken)
        self._spare = _Snapshot()
        if frozen.undecided:
            undecided = frozen.undecided.intersection(weights).difference(snapshot.tensors)
            snapshot.added |= self._copier.take({key: weights[key] for key in undecided}, {})
            return
        for other in self._kept.values():  # those that stood still need no copy after all
            for key in [key for key in other.added if isinstance(key, int)]:
                if key not in frozen.trained and key not in frozen.moving:
                    del other.added[key]

    def before_write(self) -> None:
        """A weight that was frozen until now is still as it was at each snapshot."""
        if self._open is not None:
            self.seal()
        if self._frozen.frozen and (weights := self._frozen.newly_trained()):
            unfrozen = {id(weight): weight for weight in weights}
            averages = {one.key: one.tensor for one in self.averages.tensors() if id(one.weight) in unfrozen}
            self._add({**unfrozen, **averages})  # type: ignore[dict-item]

    def keep_new_weights(self) -> None:
        """Before the first update of a new group. Else no snapshot could mend it for the next few."""
        self.before_write()
        self._add({id(weight): weight for weight in weights_of(self._members) if weight.requires_grad})

    def keep_new_average(self, tensors: list[Averaged]) -> None:
        """Before its first update, likewise."""
        self._add({one.key: one.tensor for one in tensors if self._is_kept(one)})

    def copies(self, step: int) -> dict[int, Tensor]:
        """What each tensor would hold after a rewind, or this rank's part of that, by the tensor's id."""
        snapshot = self._arrived(step)
        weights, buffers = self._contents()
        copies = dict(paired([snapshot.buffers, snapshot.states], [buffers, self._members.state_tables]))
        for key, weight in weights.items():
            copies[key] = saved.values if (saved := snapshot.copy_of(key)) else weight
        return copies

    def has_same_shapes(self, step: int) -> bool:
        """Whether the optimizers' state in that snapshot still fits the weights."""
        snapshot = self._kept[step]
        pairs = ((snapshot.copy_of(id(weight)), local(weight)) for weight in weights_of(self._members))
        return all((saved.part or saved.values).shape == shard.shape for saved, shard in pairs if saved)

    def restore(self, step: int, only: int | None = None) -> None:
        """`only` is a place among the optimizers' weights. The model's other tensors then stay as they are,
        but for BatchNorm's statistics."""
        snapshot = self._arrived(step)
        weights = all_weights = self._contents().weights
        if only is not None:
            weights = {id(weight): weight for weight in weights_of(self._members)[only : only + 1]}
        alone = [] if only is None else list(map(OneTensor, weights.values()))
        averages = [(one.key, one.tensor) for one in self.averages.tensors()]
        for key, tensor in [*weights.items(), *averages]:
            if (saved := snapshot.copy_of(key)) and (old := restored(saved, tensor)) is not tensor:
                tensor.data = old
        self._restore_buffers(snapshot, only_statistics=only is not None)
        self._restore_optimizers(snapshot)
        for ema in averaged.of(self._model):
            ema._go_back(*snapshot.ema_counts.get(id(ema), (0, 0.0)))  # one that was made since starts anew
        states = [
            restored(old, one.state_dict()) for old, one in zip(snapshot.others, self._also, strict=True)
        ]
        for split in snapshot.splits:
            self.sharing.gather(split)
        for state, other in zip(states, self._also, strict=True):
            other.load_state_dict(state)
        for one in alone:
            one.finish(all_weights.values(), self._members.state_tables)
        torch.clear_autocast_cache()

    def _restore_buffers(self, snapshot: _Snapshot, *, only_statistics: bool) -> None:
        modules = dict(self._model.named_modules())
        for (path, name), saved in snapshot.buffers.items():
            if path not in modules or name not in (buffers := modules[path]._buffers):
                continue
            module = modules[path]
            if only_statistics and not goes_along(module, name, saved.values):
                continue
            # A cache that has grown stays, since a plain attribute may record its length.
            is_cache = name in getattr(module, "_non_persistent_buffers_set", ())
            if (old := restored(saved, buffers[name])) is not buffers[name] and not is_cache:
                buffers[name] = old

    def _restore_optimizers(self, snapshot: _Snapshot) -> None:
        for saved, state in zip(snapshot.states, self._members.state_tables, strict=False):
            restored(saved, state)
        for saved, group in zip(snapshot.groups, self._members.param_groups, strict=False):
            for key in self.written.keys:
                if key in saved:
                    group[key] = restored(saved[key], group.get(key))
                else:
                    group.pop(key, None)
        restore_attributes(self._members, snapshot.attributes, self.written.attributes)
        if snapshot.scale is not None:  # each NaN has halved it, and it takes 2,000 updates to double
            restored(snapshot.scale, self.scaler._scale)

    def _arrived(self, step: int) -> _Snapshot:
        self.seal()
        await_copies(list(vars(snapshot := self._kept[step]).values()))
        return snapshot

    def _add(self, tensors: _Tensors) -> None:
        taken = self._copier.taken
        for key, tensor in tensors.items():
            if lacking := [snapshot for snapshot in self._kept.values() if snapshot.copy_of(key) is None]:
                saved = self._copier.take(tensor, {})
                for snapshot in lacking:
                    snapshot.added[key] = saved
        self._copier.taken = taken

    def _early(self, weights: dict[int, Tensor], buffers: _Buffers) -> tuple[_Tensors, Any, Any, Any]:
        """The trained weights, the buffers, and the optimizers' state and attributes."""
        trained: _Tensors = {
            key: weight for key, weight in weights.items() if self._frozen.is_trained(weight)
        }
        return trained, buffers, self._members.state_tables, attributes_of(self._members)

    def _late(self, weights: dict[int, Tensor]) -> tuple[_Tensors, list[Any]]:
        """What the script updates after the optimizer's step."""
        moving = self._frozen.moving - self._frozen.trained
        tensors: _Tensors = {key: weight for key, weight in weights.items() if key in moving}
        tensors.update((one.key, one.tensor) for one in self.averages.tensors() if self._is_kept(one))
        return tensors, [other.state_dict() for other in self._also]

    def _is_kept(self, one: Averaged) -> bool:
        """The average of a weight that stands still is that weight."""
        return _has_values(one.tensor) and (one.weight is None or not self._frozen.is_left_out(one.weight))

    def _contents(self) -> _Contents:
        """An optimizer may hold weights that the model lacks, such as a loss's temperature."""
        modules = list(self._model.named_modules())
        reshard(module for _, module in modules)
        own = [weight for _, module in modules for weight in module._parameters.values()]
        weights = {id(weight): weight for weight in (*own, *weights_of(self._members)) if weight is not None}
        buffers = {
            (path, name): buffer
            for path, module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None and _has_values(buffer)
        }
        return _Contents({key: weight for key, weight in weights.items() if _has_values(weight)}, buffers)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """Any of them may yet turn out to be `written`."""
    return {key: value for key, value in group.items() if key not in NO_STATE}


def _moments(group: dict[str, Any]) -> int:
    """How many tensors an optimizer will probably keep for each weight."""
    return 2 if "betas" in group else int(bool(group.get("momentum", "eps" in group)))


def _has_values(tensor: Tensor) -> bool:
    if type(tensor) is nn.Parameter:
        return not tensor.is_meta
    return not (is_lazy(tensor) or local(tensor).is_meta)
