"""What a trainer's messages do to a run: confirmations, resumes and rollbacks. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

from lrd._errors import Refused
from lrd._steering import stack
from lrd._text import plain
from lrd.daemon.core import health, tickets
from lrd.daemon.core.run import Entry, Gone, Run
from lrd.protocol import Change, Drop, EventName, Facts, Hello, Override

_ENDINGS = {"clear": "cleared", "undo": "undone", "file": "removed from the signal file"}


def check_facts(facts: Facts) -> None:
    groups = len(facts.ratios)
    if not groups or len(facts.scheduled) != groups or len(facts.groups) != groups or facts.step < 0:
        raise Refused("the trainer's report does not add up", "Use the same lrd release on both sides.")


def register(run: Run, hello: Hello, past: Mapping[str, Entry], known_run: bool, now: float) -> None:
    """Merge what a trainer holds with what the daemon has: the union, less what an operator ended.

    `past` has ended entries: those that the trainer still holds, and those whose window ran out, which a
    rollback to before their end brings back.
    """
    record = run.record
    resumed = hello.session != record.session
    record.revision = max(record.revision, hello.revision)
    revision = run.revise()
    held = {override.id: override for override in hello.held}
    if record.file_stamp is None:
        inherited = {k: i for k, i in hello.lines.items() if not known_run or (i in held and i not in past)}
        record.lines = inherited | record.lines

    expired = [e for e in past.values() if resumed and e.ended == "expired" and _ran_out(run, e)]
    candidates = [*run.overrides, *(entry.override for entry in expired)]
    moved = stack.restacked(candidates, hello.first_step) if resumed else []

    for key, override in held.items():
        if key in run.live:
            run.amend(key, start=override.start, origin=override.origin)
        elif key not in past or (resumed and _ran_out(run, past[key])):
            run.keep(Entry(override, revision))
            if override.via == "socket":
                record.arrivals = max(record.arrivals, override.order)
    if resumed:
        for entry in [*run.live.values(), *expired]:
            if entry.override.id not in held and stack.stop_of(entry.override) > hello.first_step:
                run.keep(Entry(stack.rewound(entry.override, hello.first_step), revision))
        for override in moved:
            run.amend(override.id, restacked=override.restacked)
        for place, key in enumerate(record.lines.values()):  # a revived line may have moved in the file
            run.amend(key, order=place)
        earlier = run.unsaved.points_from
        run.unsaved.points_from = hello.first_step if earlier is None else min(earlier, hello.first_step)
        run.unsaved.points = [point for point in run.unsaved.points if point.step < hello.first_step]
        record.problems = []
    else:
        for entry in list(run.live.values()):
            if entry.override.id not in held and entry.revision <= hello.revision:
                run.end(
                    entry, "clear"
                )  # the trainer was offered it and dropped it; our record of that was lost

    if resumed:
        _note_start(run, hello, known_run, now)
    record.session, record.serial, record.process = hello.session, hello.serial, hello.process
    record.head, record.registered, record.capabilities = hello.head, now, hello.capabilities
    hear(run, hello.facts, now)


def hear(run: Run, facts: Facts, now: float) -> None:
    record, facts = run.record, health.timed(run.record, facts, now)
    if record.state != "running":
        record.state, run.unsaved.record = "running", True
    record.facts, record.heard = facts, now


def leave(run: Run, state: Gone, now: float, why: str | None = None) -> None:
    if run.record.state != state:
        run.record.state = state
        run.note(now, state, step=run.record.facts.step, message=why)


def summarise(run: Run, held: Iterable[Override], step: int) -> None:
    """Start the timeline afresh, for a run whose earlier changes this journal does not have."""
    if head := run.record.head:
        run.unsaved.changes[head] = Change(head, None, step, put=tuple(held), summary=True)


def confirm(run: Run, change: Change, past: Mapping[str, Entry], now: float) -> None:
    """Record what an update changed, and answer the commands that waited for it."""
    record = run.record
    record.head, record.confirmed = change.id, max(record.confirmed, min(change.revision, record.revision))
    run.unsaved.changes[change.id] = change
    run.unsaved.record = True
    when = min(now, max(change.time, record.heard))  # the trainer's clock may be off
    overrides = {override.id: override for override in change.put}
    for override in change.put:
        if entry := run.live.get(override.id):
            run.amend(override.id, start=override.start, origin=override.origin)
            if entry.override.start is None and (override.start or 0) > change.step:
                run.note(when, "scheduled", override, step=override.start)
    for drop in change.drop:
        if entry := run.live.get(drop.id) or past.get(drop.id):
            overrides[drop.id] = entry.override
            _note_drop(run, entry, drop, change, when)
    for key, link in change.started.items():
        entry = run.live.get(key) or past.get(key)
        if about := entry.override if entry else overrides.get(key):
            overrides[key] = about
            event: EventName = "outranked" if link else "applied"
            why = f"the {link} link hides it" if link else None
            run.note(when, event, about, step=change.step, message=why, **_rates(about, change))
    if change.cut is not None:
        run.note(when, "cut", step=change.step, text="plateau cut", **_rates(None, change))
    tickets.settle(run, change, overrides)


def _ran_out(run: Run, entry: Entry) -> bool:
    """Whether it ended by itself, and no operator has ended it since."""
    return (
        entry.ended in ("expired", "guard")
        and entry.revision > run.record.cleared
        and (entry.override.via == "socket" or entry.override.id in run.record.lines.values())
    )


def _note_start(run: Run, hello: Hello, known_run: bool, now: float) -> None:
    event: EventName = "resumed" if hello.resumed else "started"
    message = None
    if known_run and run.record.facts.step > hello.first_step:
        message = f"rolled back from step {run.record.facts.step:,}"
    elif not known_run and run.record.forked_from:
        event, message = "forked", f"from lineage {run.record.forked_from[:8]}"
    elif hello.facts.step > hello.first_step:
        message = f"this daemon first heard of it at step {hello.facts.step:,}"
    run.note(now, event, step=hello.first_step, message=message)


def _note_drop(run: Run, entry: Entry, drop: Drop, change: Change, when: float) -> None:
    override, why = entry.override, plain(drop.message[:1000])
    fields: dict[str, object] = {"step": change.step, **_rates(override, change)}
    if drop.cause == "withdrawn":
        fields |= {"author": entry.ended_by, "reason": entry.ended_because}
        fields["via"] = "file" if entry.ended == "file" else "socket"
        why = _ENDINGS.get(entry.ended or "", "withdrawn")
    elif drop.cause == "expired":
        why = "its window ended"
    else:
        verb = "was ended by the guard" if drop.cause == "guard" else "was refused"
        run.complain(f"override {override.id} {verb} at step {change.step:,}: {why}")
    if entry.ended is None and drop.cause != "withdrawn":
        run.end(entry, drop.cause)
    run.note(when, "refused" if drop.cause == "refused" else "ended", override, message=why, **fields)


def _rates(override: Override | None, change: Change) -> dict[str, Any]:
    return {
        "lr": stack.aimed_at(override, change.lrs),
        "previous_lr": stack.aimed_at(override, change.previous_lrs),
    }
