"""What an operator's commands do to a run. No I/O."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from lrd import protocol
from lrd._errors import Refused
from lrd._steering import guard, stack
from lrd._steering.held import past_step
from lrd._text import quoted, rate_text
from lrd.chain._door import Progress
from lrd.daemon.core.draft import check_reason, draft_of
from lrd.daemon.core.run import Entry, Run, Ticket
from lrd.protocol import Override, Reply

_MAX_SCHEDULE_BYTES = 2**21  # so that a run's state fits one value of torch's store
_MAX_TICKETS = 2000


def carry_out(run: Run, command: protocol.Command, request: str, now: float) -> Reply | None:
    """Open a ticket for `command`, or answer it at once if it is a dry run."""
    check_reason(command.reason)
    if isinstance(command, protocol.Timed):
        return _add(run, command, request, now)
    return _withdraw(run, command, request, now)


def needs_latest_update(run: Run, command: protocol.Command) -> bool:
    """Whether it depends on what the trainer has just done: ended a window, passed a step, used its twin."""
    if command.dry_run or isinstance(command, protocol.Undo) or getattr(command, "at", None) is not None:
        return True
    try:
        last = run.record.tickets[-1].text if run.record.tickets else None
        return last is not None and isinstance(command, protocol.Timed) and draft_of(command).text == last
    except Refused:
        return False


def note_refusal(run: Run, command: protocol.Command, refusal: Refused, now: float) -> None:
    who = {"author": command.author, "reason": command.reason and command.reason[: protocol.MAX_REASON]}
    what = {"text": command.__struct_config__.tag, "message": str(refusal)}
    if isinstance(command, protocol.Timed):
        with suppress(Refused):
            what["text"] = draft_of(command).text
    run.note(now, "refused", None, step=run.record.facts.step, via="socket", **who, **what)


def override_id(*seed: object) -> str:
    return hashlib.blake2b(protocol.encode(seed), digest_size=4).hexdigest()


def check_additions(run: Run, kept: Sequence[Override], added: Sequence[Override]) -> None:
    """Refuse unless `added` may join `kept`."""
    facts, everything = run.record.facts, [*kept, *added]
    if len(everything) > protocol.MAX_OVERRIDES:
        raise Refused(f"{run.name} would hold more than the limit of 1,000 overrides", "Clear some first.")
    if any(override.schedule for override in added):
        size = sum(len(protocol.encode(override.schedule)) for override in everything if override.schedule)
        if size > _MAX_SCHEDULE_BYTES:
            raise Refused(f"the schedules that {run.name} follows would exceed 2 MiB", "Clear some first.")
    fresh = {override.id for override in added}
    starts = sorted({max(facts.step, stack.start_of(stack.placed(o, facts.step))) for o in added})
    for step in starts[:100]:  # the trainer checks again at every start
        acting = [o for o in run.acting(everything, step) if (o.group or 0) < len(facts.ratios)]
        for key, refusal in guard.offenders(acting, fresh, step, facts.peak, facts.ratios).items():
            if key in fresh:
                raise refusal


def _add(run: Run, command: protocol.Timed, request: str, now: float) -> Reply | None:
    record, facts = run.record, run.record.facts
    draft = draft_of(command)
    if facts.missing_ranks and record.state == "running":
        raise Refused(
            missing_ranks(facts),
            "Attach, and load checkpoints, on every rank, or give the right process_group=.",
        )
    # The id follows from the request, so a retry is known even if the journal was lost in between.
    keys = (override_id(request, attempt) for attempt in count())
    key = next(k for k in keys if k not in run.live or run.live[k].override.text == draft.text)
    override = draft.fit(facts, key=key, via="socket", order=record.arrivals + 1, author=command.author)
    if override.at is not None and override.at < facts.step and record.state == "running":
        raise past_step(override.at, facts.step)
    same = run.live.get(key) or _still_pending(run, override)
    if same is None:
        check_additions(run, run.overrides, [override])
    notes = _superseding(run, override)
    if draft.schedule is not None:
        notes = (*notes, *stack.bind_followed(override.schedule, Progress()).buried())
        if "lr" not in draft.schedule:
            notes = (*notes, f"the schedule sets no lr; in this run it peaks at {rate_text(override.value)}")
    if command.dry_run:
        return _predict(run, run.overrides if same else [*run.overrides, override], override, notes)
    if same is None:
        record.arrivals, record.problems = record.arrivals + 1, []
        run.keep(same := Entry(override, run.revise()))
        run.note(now, "accepted", override, step=facts.step)
    else:
        notes = ("the same change was already on its way, and counts once", *notes)
        if same.override.start is not None:
            run.revise()  # the trainer has it; a new revision makes it say so again
    _open(run, Ticket(request, draft.text, record.revision, same.override.id, adds=True, notes=notes))
    return None


def _withdraw(run: Run, command: protocol.Command, request: str, now: float) -> Reply | None:
    target = None
    if isinstance(command, protocol.Undo):
        if (target := _last_arrival(run)) is None:
            raise Refused(f"{run.name} has no socket override to undo", "lrctl status lists its overrides.")
    elif isinstance(command, protocol.Clear) and command.override is not None:
        target = _find(run, command.override)
    elif request in run.live:  # {"op": "clear", "id": …} surely means that override, not all of them
        target = run.live[request]
    text = "undo" if isinstance(command, protocol.Undo) else "clear"
    ending = list(run.live.values()) if target is None else [target]
    notes = () if ending else ("there was no override to clear",)
    if command.dry_run:
        ended = {entry.override.id for entry in ending}
        return _predict(run, [o for o in run.overrides if o.id not in ended], None, notes)
    revision, key = run.revise(), target.override.id if target else None
    for entry in ending:
        run.end(entry, "undo" if text == "undo" else "clear", command.author, command.reason)
    if target is None:
        run.record.cleared, run.record.lines, run.record.problems = revision, {}, []
    who = {"via": "socket", "author": command.author, "reason": command.reason}
    what = f"{text} of {target.override.text}" if target else text
    run.note(now, "withdrawn", None, id=key, step=run.record.facts.step, text=what, **who)
    _open(run, Ticket(request, what, revision, key, notes=notes))
    return None


def missing_ranks(facts: protocol.Facts) -> str:
    listed = ", ".join(map(str, facts.missing_ranks[:32])) + ", ..." * (len(facts.missing_ranks) > 32)
    return f"of {facts.ranks} ranks, these have not attached, or are at another step: {listed}"


def pending_reply(run: Run, ticket: Ticket) -> Reply:
    record = run.record
    if record.state == "running":
        why = f"no update has used it yet (the run last reported step {record.facts.step:,})"
        patience = max(10.0, 4 * record.facts.step_seconds)
    else:
        why, patience = f"the run is {record.state}; it applies when its trainer returns or resumes", 0.0
    withdraw = f" To withdraw it: lrctl clear {ticket.override} --run {run.name}" if ticket.adds else ""
    return Reply(
        "pending",
        run.name,
        ticket.override,
        previous_lr=max(record.facts.lrs, default=None),
        message=f"pending: {ticket.text} is stored, but {why}.{withdraw}",
        notes=ticket.notes,
        patience=patience,
    )


def _open(run: Run, ticket: Ticket) -> None:
    run.record.tickets = [*run.record.tickets, ticket][-_MAX_TICKETS:]
    run.unsaved.replies[ticket.request] = replace(pending_reply(run, ticket), patience=0.0)
    run.unsaved.record = True


def _last_arrival(run: Run) -> Entry | None:
    unexpired = (
        entry for entry in run.live.values() if stack.stop_of(entry.override) > run.record.facts.step
    )
    from_socket = [entry for entry in unexpired if entry.override.via == "socket"]
    return max(from_socket, key=lambda entry: entry.override.order, default=None)


def _still_pending(run: Run, override: Override) -> Entry | None:
    last = _last_arrival(run)
    if last is None or last.revision <= run.record.confirmed or last.override.start is not None:
        return None
    return (
        last if (last.override.text, last.override.schedule) == (override.text, override.schedule) else None
    )


def _find(run: Run, prefix: str) -> Entry:
    found = [entry for key, entry in run.live.items() if prefix and key.startswith(prefix.lower())]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(
        f"{e.override.id} ({e.override.text})" for e in (found or list(run.live.values()))[:10]
    )
    if found:
        raise Refused(f"several ids start with {quoted(prefix)}", f"Give one of: {listed}.")
    raise Refused(
        f"{run.name} has no live override {quoted(prefix)}",
        f"It has: {listed}." if listed else "It has none.",
    )


def _superseding(run: Run, override: Override) -> tuple[str, ...]:
    step, links, groups = run.record.facts.step, run.live_links, len(run.record.facts.ratios)
    own = stack.placed(override, step)
    return tuple(
        f"{later.text} (override {later.id}) supersedes it at step {later.start:,}"
        for later in (stack.placed(other, step) for other in run.overrides)
        if stack.start_of(own) < stack.start_of(later) < stack.stop_of(own)
        and stack.in_force([later, own], stack.start_of(later), links)[-1] is later
        and stack.covers(later, own, groups)
    )[:10]


def hidden_now(run: Run, override: Override, acting: Sequence[Override]) -> str | None:
    """The link that hides `override`, going by the trainer's last report."""
    facts = run.record.facts
    answering = [
        (k.kind, k.lr is not None and k.kind not in ("file", "socket", "plateau")) for k in facts.links
    ]
    return stack.hidden_by(override, acting, answering, len(facts.ratios))


def _predict(run: Run, overrides: list[Override], added: Override | None, notes: tuple[str, ...]) -> Reply:
    """A dry run's answer, supposing that the schedule stays at its last rate."""
    facts = run.record.facts
    step = facts.step if added is None else stack.start_of(stack.placed(added, facts.step))
    acting = [o for o in run.acting(overrides, step) if (o.group or 0) < len(facts.ratios)]
    guarded = guard.offenders(acting, (), step, facts.peak, facts.ratios)
    notes = (*notes, *(f"the guard would end override {key}" for key in guarded))
    acting, rates = [override for override in acting if override.id not in guarded], list(facts.scheduled)
    for override in acting:
        progress = Progress(facts.elapsed)
        followed = stack.bind_followed(override.schedule, progress) if override.schedule else None
        rates = stack.apply(override, step, rates, facts.ratios, followed)
    if acting and (limited := stack.clamped(rates, facts.max_lr, acting)) != rates:
        rates, notes = limited, (*notes, f"max_lr would clamp it to {rate_text(facts.max_lr)}")
    if added is not None and (link := hidden_now(run, added, acting)):
        rates, notes = list(facts.lrs or rates), (*notes, f"the {link} link would hide it")
    if step > facts.step:
        notes = (*notes, "the rate beneath it may have moved by then")
    lr, previous = stack.aimed_at(added, rates), stack.aimed_at(added, facts.lrs)
    change = f"at step {step:,} the rate would go {rate_text(previous)} -> {rate_text(lr)}"
    return Reply("dry_run", run.name, None, step, lr, previous, f"dry run: {change}. Nothing changed.", notes)
