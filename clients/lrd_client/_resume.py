"""Where a session begins: afresh, from a checkpoint, or as a fork of one."""

import math
from typing import Any

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._text import rate_text
from lrd.chain._plateau import Counters
from lrd.chain._stack import ratios_of
from lrd.protocol import without_suffix
from lrd_client import _state
from lrd_client._log import log
from lrd_client._optimizer import own_counter
from lrd_client._rates import FOREIGN_WRITER, checked_rates
from lrd_client._setup import Setup, script_name
from lrd_client._state import State, new_lineage


def fresh(setup: Setup, optimizer: Any) -> State:
    base, ratios = setup.bases(optimizer.param_groups)
    return State(
        version=_state.VERSION,
        step=setup.start_step or 0,
        name=setup.name or script_name(),
        lineage=None,
        counter=None,
        base=base,
        ratios=tuple(ratios),
        peak=0.0,
        chain=setup.chain_digest,
        chain_lr=setup.chain.lr if setup.chain else None,
        scheduled=(),
        lrs=(),
        elapsed=0.0,
        cut=1.0,
        plateau=Counters(),
        overrides=(),
        lines={},
        head=None,
        unsent=(),
    )


def read_saved(text: object) -> State | None:
    """The state in a checkpoint. Trouble with it is reported, and never stops the weights from loading."""
    if text is None or (isinstance(text, str) and text == _state.ATTACHED):
        return None
    try:
        return _state.decode(text)
    except Refused as refusal:
        log.warning("%s. The optimizer's own state is loaded without it. %s", refusal.cause, refusal.remedy)
        return None


def resume(
    setup: Setup, optimizer: Any, present: State, saved: State | None, loaded: bool
) -> tuple[State, str | None]:
    """The state to go on from, and the lineage that it forks from. `present` is the state before the load."""
    counter = own_counter(optimizer)
    if saved is not None and saved.base and present.chain_lr in (None, saved.chain_lr):
        present = replace(present, base=saved.base)
    if saved is None or saved.lineage is None:
        return _without_record(setup, present, saved, counter, loaded), None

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

    groups = optimizer.param_groups
    ratios = saved.ratios if len(saved.ratios) == len(groups) and any(saved.ratios) else None
    state = replace(
        saved,
        step=step,
        name=setup.name or saved.name,
        base=present.base,
        ratios=ratios or tuple(ratios_of(checked_rates(groups, "initial_lr"))),
        chain=present.chain,
        chain_lr=present.chain_lr,
    )
    if saved.chain and setup.chain is not None and _was_edited(checked_rates(groups), saved):
        log.warning("%s", FOREIGN_WRITER)
    if setup.replay is not None:
        return replace(
            state, lineage=new_lineage(), overrides=(), lines={}, head=None, unsent=(), cut=1.0
        ), None
    if without_suffix(state.name, saved.lineage) != without_suffix(saved.name, saved.lineage):
        return replace(state, lineage=new_lineage()), saved.lineage
    return state, None


def _was_edited(rates: list[float], saved: State) -> bool:
    """Whether the groups hold other rates than a chain left there. A tensor rate may have rounded."""
    return len(rates) == len(saved.lrs) and not any(
        all(math.isclose(rate, other, rel_tol=0.01) for rate, other in zip(rates, left, strict=False))
        for left in (saved.scheduled, saved.lrs)
    )


def _without_record(
    setup: Setup, present: State, saved: State | None, counter: int | None, loaded: bool
) -> State:
    """The checkpoint has no lrd state, or only that of a hook which had made no update."""
    unused = saved is not None and saved.counter == counter
    if setup.start_step is not None:
        step, source = setup.start_step, "start_step"
    elif saved is not None and unused:
        step, source = saved.step, ""
    elif counter is not None:
        step, source = counter, "the optimizer's own counter"
    else:
        step, source = 0, "as the optimizer keeps no count; start_step= sets another"
    if loaded and not unused:
        message = f"the optimizer's state has no lrd record, so the run is at step {step:,} ({source})"
        if setup.chain is not None and setup.chain.lr is None:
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
