"""Where a session begins: afresh, from a checkpoint, or as a fork of one."""

import math
import os
from typing import Any

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._records import checkpoint
from lrd._records.checkpoint import SavedState
from lrd._steering.stack import ratios_of
from lrd._text import rate_text
from lrd.chain._door import Counters
from lrd.protocol import without_suffix
from lrd_client._log import log
from lrd_client._run.options import Options, script_name
from lrd_client._torch.members import Members
from lrd_client._torch.optimizers import own_counter
from lrd_client._torch.rates import FOREIGN_WRITER, base_rates, checked_rates


def new_lineage() -> str:
    return os.urandom(8).hex()  # not from `random`, whose state belongs to the run


def fresh(options: Options, members: Members) -> SavedState:
    base, ratios = options.bases(members.param_groups)
    return SavedState(
        version=checkpoint.VERSION,
        step=options.start_step or 0,
        name=options.name or script_name(),
        lineage=None,
        counter=None,
        base=base,
        ratios=tuple(ratios),
        peak=0.0,
        chain=options.chain_digest,
        chain_lr=options.chain.lr if options.chain else None,
        scheduled=(),
        lrs=(),
        elapsed=0.0,
        cut=1.0,
        plateau=Counters(),
        overrides=(),
        lines={},
        head=None,
        unsent=(),
        optimizers=len(members),
    )


def read_saved(text: object) -> SavedState | None:
    """The state in a checkpoint. Trouble with it is reported, and never stops the weights from loading."""
    if text is None or (isinstance(text, str) and text == checkpoint.ATTACHED):
        return None
    try:
        return checkpoint.decode(text)
    except Refused as refusal:
        log.warning("%s. The optimizer's own state is loaded without it. %s", refusal.cause, refusal.remedy)
        return None


def resume(
    options: Options, members: Members, present: SavedState, saved: SavedState | None, loaded: bool
) -> tuple[SavedState, str | None]:
    """The state to go on from, and the lineage that it forks from. `present` is the state before the load."""
    counter = own_counter(members.first)
    if saved is not None and saved.optimizers != len(members):  # two runs have become one, or one two
        saved = replace(saved, base=present.base, ratios=present.ratios, optimizers=len(members), lrs=())
    if saved is not None and saved.base and present.chain_lr in (None, saved.chain_lr):
        present = replace(present, base=saved.base)
    if saved is None or saved.lineage is None:
        return _without_record(options, present, saved, counter, loaded), None

    step = saved.step
    if counter is not None and saved.counter is not None and counter > saved.counter:
        step += counter - saved.counter
        log.warning(
            "the checkpoint's lrd state is from step %s, but the optimizer went on without lrd; "
            "resuming at step %s",
            f"{saved.step:,}",
            f"{step:,}",
        )
    if saved.chain != present.chain:
        log.info(
            "the chain differs from the checkpoint's; the one in the code applies from step %s", f"{step:,}"
        )

    groups = members.param_groups
    ratios = saved.ratios if len(saved.ratios) == len(groups) and any(saved.ratios) else None
    state = replace(
        saved,
        step=step,
        name=options.name or saved.name,
        base=present.base,
        ratios=ratios or tuple(ratios_of(base_rates(groups))),
        chain=present.chain,
        chain_lr=present.chain_lr,
    )
    if saved.chain and options.chain is not None and _was_edited(members, saved):
        log.warning("%s", FOREIGN_WRITER)
    if options.replay is not None:
        return replace(
            state, lineage=new_lineage(), overrides=(), lines={}, head=None, unsent=(), cut=1.0
        ), None
    if without_suffix(state.name, saved.lineage) != without_suffix(saved.name, saved.lineage):
        return replace(state, lineage=new_lineage()), saved.lineage
    return state, None


def _was_edited(members: Members, saved: SavedState) -> bool:
    """Whether the groups hold other rates than a chain left there. A tensor rate may have rounded."""
    rates = checked_rates(members[0].saved_groups)  # the other optimizers may not be loaded yet
    return len(members.param_groups) == len(saved.lrs) and not any(
        all(math.isclose(rate, other, rel_tol=0.01) for rate, other in zip(rates, left, strict=False))
        for left in (saved.scheduled, saved.lrs)
    )


def _without_record(
    options: Options, present: SavedState, saved: SavedState | None, counter: int | None, loaded: bool
) -> SavedState:
    """The checkpoint has no lrd state, or only that of a hook which had made no update."""
    unused = saved is not None and saved.counter == counter
    if options.start_step is not None:
        step, source = options.start_step, "start_step"
    elif saved is not None and unused:
        step, source = saved.step, ""
    elif counter is not None:
        step, source = counter, "the optimizer's own counter"
    else:
        step, source = 0, "as the optimizer keeps no count; start_step= sets another"
    if loaded and not unused:
        message = f"the optimizer's state has no lrd record, so the run is at step {step:,} ({source})"
        if options.chain is not None and options.chain.lr is None:
            message += (
                f". The chain's peak is {rate_text(present.base)}; if that is a decayed rate, set its lr="
            )
        log.warning("%s", message)
    forgotten: dict[str, Any] = {
        "overrides": (),
        "lines": {},
        "head": None,
        "unsent": (),
        "lrs": (),
        "scheduled": (),
    }
    return replace(present, step=step, cut=1.0, plateau=Counters(), **forgotten)
