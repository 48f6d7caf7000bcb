"""Actions as operators see them: in replies, and in `status`."""

from typing import Literal

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._steering.agenda import end_of
from lrd._text import plain, span
from lrd.daemon.core.run import Planned, Run, Ticket
from lrd.protocol import Action, ActionReport, ActionStatus, Override, Reply, refusal

_PATIENCE_SECONDS = 10.0
_NAMED = 5


def pending_reply(run: Run, ticket: Ticket) -> Reply:
    record = run.record
    planned = record.actions.get(ticket.override or "")
    busy = next((p for p in record.actions.values() if p.running is not None), None)
    patience = max(_PATIENCE_SECONDS, 4 * record.facts.step_seconds)
    if busy is not None and busy.running is not None:
        # Patience counts from the request, and keeps ahead of the clock for as long as a function runs.
        patience += max(0.0, record.heard - (planned or busy).accepted)
        seconds = record.heard - busy.began  # about 0 until its next report
        why = f"{busy.action.text} " + (
            f"has been running for {span(seconds)}" if seconds >= 0.5 else "is running"
        )
        why += f", and {plain(busy.running.trouble)}" if busy.running.trouble else ""
    else:
        why = f"the script has yet to come to it (the run last reported step {record.facts.step:,})"
    if record.state != "running":
        why, patience = f"the run is {record.state}; it waits for the trainer to return or resume", 0.0
    message = f"pending: {why}." if busy is planned else f"pending: {ticket.text} is stored, but {why}."
    if ticket.adds and planned is not None and planned.is_ahead:
        message += f" To cancel it: lrctl clear {ticket.override} --run {run.name}"
    return Reply(
        "pending", run.name, ticket.override, message=message, patience=patience, action=ticket.action
    )


def scheduled_reply(run: Run, action: Action) -> Reply:
    eta = _seconds_until(run, action.at)
    when = f"step {action.at:,}" + (f", in about {span(eta)}" if eta else "")
    message = f"scheduled: it {doing(action)} at {when} (action {action.id})"
    reply = Reply("scheduled", run.name, action.id, action.at, message=message, action=action.name)
    return replace(reply, notes=_past_the_end(run, action.at or 0))


def final_reply(run: Run, report: ActionReport) -> Reply:
    action, trouble = report.action, plain(report.trouble or "")
    if report.state in ("refused", "cancelled"):
        why = Refused(trouble or f"{action.text} was cancelled before it ran", plain(report.remedy))
        return replace(refusal(why, run.name), id=action.id, action=action.name)
    reply = Reply("done", run.name, action.id, report.step, action=action.name, result=report.result)
    if report.state == "failed":
        text = f"{action.text} failed at step {report.step:,}: {trouble}. {plain(report.remedy)}".strip()
        return replace(reply, outcome="failed", message=text, error=text, cause=trouble, remedy=report.remedy)
    ranks = run.record.facts.ranks
    message = f"{action.text} done at step {report.step:,}" + f" on {ranks} ranks" * (ranks > 1)
    if report.to_step is not None:
        reply = replace(reply, to_step=report.to_step, notes=_short(action, report.step - report.to_step))
        message += f": the weights are those of step {report.to_step:,} again"
    elif action.name == "pause":
        message += f". To go on: lrctl unpause --run {run.name}"
    elif action.name != "unpause":
        message += f", in {span(report.seconds)}"
    return replace(reply, message=message + (f": {plain(report.result)}" if report.result else ""))


def cancel_reply(run: Run, report: ActionReport) -> Reply:
    action = report.action
    if report.state in ("done", "failed"):
        late = Refused(f"{action.text} had begun at step {report.step:,}, and is {report.state}")
        return replace(refusal(late, run.name), id=action.id, action=action.name)
    message = f"{action.text} is cancelled (action {action.id})"
    return Reply("applied", run.name, action.id, report.step, message=message, action=action.name)


def forgotten_reply(run: Run, action: Action) -> Reply:
    """For a retry of a request whose answer went with a lost journal."""
    state = run.record.spent_actions[action.id]
    message = f"{action.text} is over ({state}), and is not repeated"
    return Reply(
        "done" if state == "done" else "failed", run.name, action.id, message=message, action=action.name
    )


def dry_run(run: Run, action: Action) -> Reply:
    step = run.record.facts.step + action.delay if action.at is None else action.at
    message = f"dry run: the script can {action.text}, and would at step {step:,}. Nothing changed."
    notes, facts = _past_the_end(run, step), run.record.facts
    if action.name == "rewind" and facts.snapshots and step == facts.step:
        notes += _short(action, step - facts.snapshots[0])
    return Reply("dry_run", run.name, None, step, message=message, notes=notes, action=action.name)


def doing(action: Action) -> str:
    if action.name == "stop":
        return "saves and stops" if action.save else "stops without a save"
    if action.name == "pause":
        return "pauses" + (f" for {span(action.seconds)}" if action.seconds else "")
    if action.name == "rewind":
        return "rewinds"
    return "saves" if action.name == "save" else f"runs {action.name}"


def then_notes(action: Action | None) -> tuple[str, ...]:
    return () if action is None else (f"then it {doing(action)} (action {action.id})",)


def still_ahead(run: Run) -> tuple[str, ...]:
    """Notes for a `clear` of all overrides, which one might expect to cancel the actions too."""
    ahead = [p.action for p in run.record.actions.values() if p.is_ahead and p.action.after is None]
    notes = [f"{a.text} is still ahead. To cancel it: lrctl clear {a.id} --run {run.name}" for a in ahead]
    return (*notes[:_NAMED], *["lrctl status lists more actions"] * (len(notes) > _NAMED))


def halts_ahead(run: Run, override: Override) -> tuple[str, ...]:
    """You extend `cooldown 2h --then stop` by sending a longer one. The first one's stop still comes."""
    if override.kind == "scale" or override.duration:
        return ()
    ahead = (p.action for p in run.record.actions.values() if p.is_ahead)
    return tuple(
        f"the run still {doing(action)} after {entry.override.text}. "
        f"To cancel that: lrctl clear {action.id} --run {run.name}"
        for action in ahead
        if action.name in ("stop", "pause") and action.after != override.id
        if (entry := run.live.get(action.after or ""))
    )[:_NAMED]


def statuses(run: Run, now: float) -> list[ActionStatus]:
    """What is running, and then what is coming, soonest first."""
    record = run.record
    listed = [_status(run, p, now) for p in record.actions.values() if p.running or p.is_ahead]
    if record.state == "running" and record.facts.health == "paused" and record.facts.pause_left is not None:
        left = max(0.0, record.facts.pause_left - (now - record.heard))
        listed.append(ActionStatus("", "unpause", "unpause", "scheduled", record.facts.step, left))
    return sorted(listed, key=lambda status: (status.state != "running", status.step or 0))


def _status(run: Run, planned: Planned, now: float) -> ActionStatus:
    action, running = planned.action, planned.running
    state: Literal["pending", "scheduled", "running"] = "pending"
    step = action.at
    if step is None and (entry := run.live.get(action.after or "")):
        step = end_of(entry.override)
    seconds = _seconds_until(run, step)
    if running is not None:
        state, step, seconds = "running", running.step, max(0.0, now - planned.began)
    elif action.taken and step is not None:
        state = "scheduled"
    message = running.trouble if running else action.after and f"after override {action.after}"
    return ActionStatus(
        action.id,
        action.name,
        action.text,
        state,
        step,
        seconds,
        action.via,
        action.author,
        action.reason,
        message,
    )


def _seconds_until(run: Run, step: int | None) -> float | None:
    record, facts = run.record, run.record.facts
    if step is None or record.state != "running" or facts.health == "paused" or not facts.step_seconds:
        return None
    return max(0, step - facts.step) * facts.step_seconds


def _past_the_end(run: Run, step: int) -> tuple[str, ...]:
    facts = run.record.facts
    if facts.total_steps is None or not facts.step <= facts.total_steps < step:
        return ()
    return (f"warning: the run ends after {facts.total_steps:,} steps, before step {step:,}",)


def _short(rewind: Action, back: int) -> tuple[str, ...]:
    if back >= rewind.steps:
        return ()
    return (f"warning: the oldest snapshot is only {back:,} steps back, not {rewind.steps:,}",)
