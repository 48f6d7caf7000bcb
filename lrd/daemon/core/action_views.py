"""Actions as operators see them: in replies, and in `status`."""

from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._steering import conditions
from lrd._steering.action_queue import doubted, end_of, function_of, opinion_of
from lrd._steering.action_text import afterword, last_save_text
from lrd._steering.rewind import snapshot_for
from lrd._text import plain, span
from lrd.daemon.core.run import PlannedAction, Run, Ticket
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
        how_long = f"has been running for {span(seconds)}" if seconds >= 0.5 else "is running"
        why = f"{busy.action.text} {how_long}"
        why += f", and {plain(busy.running.trouble)}" if busy.running.trouble else ""
    else:
        why = f"the script has yet to come to it (the run last reported step {record.facts.step:,})"
        if record.facts.stacks is not None and record.facts.health != "paused":
            why += f". `lrctl why {run.name}` shows where it waits. A job that hangs can only be killed"
    if record.state != "running":
        why, patience = f"the run is {record.state}; it waits for the trainer to return or resume", 0.0
    message = f"pending: {why}." if busy is planned else f"pending: {ticket.text} is stored, but {why}."
    if ticket.adds and planned is not None and planned.is_ahead:
        message += f" To cancel it: lrctl clear {ticket.override} --run {run.name}"
    reply = Reply("pending", run.name, ticket.override, message=message, patience=patience)
    notes = _unseen(run, planned.action) if planned and ticket.adds else ()
    return replace(reply, action=ticket.action, notes=notes)


def scheduled_reply(run: Run, action: Action) -> Reply:
    step = step_of(run, action)
    message = f"scheduled: it {doing(action)} {_when(run, action)} (action {action.id})"
    reply = Reply("scheduled", run.name, action.id, step, message=message, action=action.name)
    return replace(reply, notes=_past_the_end(run, step or 0) + _unseen(run, action))


def step_of(run: Run, action: Action) -> int | None:
    """For one that waits for a time, it is a guess from the run's pace."""
    facts = run.record.facts
    if action.time is None or action.at is not None:
        return action.at
    seconds = max(0.0, action.time - run.record.heard)
    return facts.step + round(seconds / facts.pace) if facts.pace else None


def _when(run: Run, action: Action) -> str:
    if action.is_waiting:
        return f"when {action.when}"
    step = step_of(run, action)
    if action.time is not None:
        guess = "" if step is None else f", at about step {step:,}"
        return f"in {span(max(0.0, action.time - run.record.heard))}{guess}"
    eta = _seconds_until(run, step)
    return f"at step {step:,}" + (f", in about {span(eta)}" if eta else "")


def last_save(run: Run) -> str:
    if run.record.last_save is None:
        return "lrd has seen no save of this run. Resume from the script's last good checkpoint."
    return last_save_text(*run.record.last_save)


def final_reply(run: Run, report: ActionReport) -> Reply:
    action = report.action
    trouble = plain(report.trouble or "")
    if report.state in ("refused", "cancelled"):
        why = Refused(trouble or f"{action.text} was cancelled before it ran", plain(report.remedy))
        return replace(refusal(why, run.name), id=action.id, action=action.name)
    reply = Reply("done", run.name, action.id, report.step, action=action.name, result=report.result)
    if report.state == "failed":
        text = f"{action.text} failed at step {report.step:,}: {trouble}. {plain(report.remedy)}".strip()
        return replace(reply, outcome="failed", message=text, error=text, cause=trouble, remedy=report.remedy)
    ranks = run.record.facts.ranks
    message = f"{action.text} done at step {report.step:,}" + (f" on {ranks} ranks" if ranks > 1 else "")
    if report.withheld:
        message += f". {afterword(report)}"
        return replace(reply, message=message, withheld=plain(report.withheld))
    if action.name != "rewind" and (more := afterword(report)):
        reply = replace(reply, to_step=report.to_step, notes=(more,))
    if action.name == "rewind" and report.to_step is not None:
        reply = replace(reply, to_step=report.to_step, notes=_short(action, report.step - report.to_step))
        message += f": the weights are those of step {report.to_step:,} again"
    elif action.name == "pause":
        message += f". To go on: lrctl unpause --run {run.name}"
    elif action.name not in ("unpause", "new_stage"):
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
    facts = run.record.facts
    is_timed = action.at is not None or action.time is not None or action.is_waiting
    timed = action if is_timed else replace(action, at=facts.step + action.delay)
    step = step_of(run, timed)
    when = _when(run, timed) if action.time or action.when else f"at step {step:,}"
    message = (
        f"dry run: the script can {action.text.partition(' --when ')[0]}, and would {when}. Nothing changed."
    )
    notes = _past_the_end(run, step or 0) + _doubts(run, action) + _unseen(run, action)
    if (to_step := rewind_target(run, action)) is not None:
        message = f"dry run: it would put back the weights of step {to_step:,}, {when}. Nothing changed."
        notes += _short(action, facts.step - to_step)
    reply = Reply("dry_run", run.name, None, step, message=message, notes=notes, action=action.name)
    return replace(reply, to_step=to_step)


def rewind_target(run: Run, action: Action) -> int | None:
    """Where a rewind would go, as far as is known now. It refuses one that the trainer would refuse."""
    if action.name != "rewind" or action.is_scheduled:
        return action.to
    facts = run.record.facts
    return snapshot_for(action, facts.step, facts.snapshots)


def _doubts(run: Run, action: Action) -> tuple[str, ...]:
    """What the check before a save will probably find. Only the trainer can see the weights."""
    facts = run.record.facts
    opinion = opinion_of(facts.health)
    if opinion is None or action.force or function_of(action) != "save" or not action.is_attended:
        return ()
    if facts.abilities.rescues:
        return (f"{opinion}, so rescue may rewind it first",)
    if facts.health == "non_finite" and action.name == "stop":
        return (f"{opinion}. If the weights are too, it stops and saves nothing",)
    raise doubted(action, opinion)


def doing(action: Action) -> str:
    if action.name == "stop":
        return "saves and stops" if action.save else "stops without a save"
    if action.name == "pause":
        return "pauses" + (f" for {span(action.seconds)}" if action.seconds else "")
    if action.name == "rewind":
        return "rewinds"
    if action.name == "new_stage":
        return "begins a new stage"
    return "saves" if action.name == "save" else f"runs {action.name}"


def then_notes(actions: Sequence[Action]) -> tuple[str, ...]:
    return tuple(f"then it {doing(action)} (action {action.id})" for action in actions)


def still_ahead(run: Run) -> tuple[str, ...]:
    """Notes for a `clear` of all overrides, which one might expect to cancel the actions too."""
    ahead = [p.action for p in run.record.actions.values() if p.is_ahead and p.action.after is None]
    notes = [f"{a.text} is still ahead. To cancel it: lrctl clear {a.id} --run {run.name}" for a in ahead]
    return (*notes[:_NAMED], "lrctl status lists more actions") if len(notes) > _NAMED else tuple(notes)


def halts_ahead(run: Run, override: Override) -> tuple[str, ...]:
    """You extend `cooldown 2h --then stop` by sending a longer one. That outranks the first."""
    if override.kind == "scale" or override.duration:
        return ()
    ahead = (p.action for p in run.record.actions.values() if p.is_ahead)
    return tuple(
        f"the --then {action.name} of {entry.override.text} does not happen if this newer change is in force "
        "by then"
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


def _status(run: Run, planned: PlannedAction, now: float) -> ActionStatus:
    action, running = planned.action, planned.running
    state: Literal["pending", "scheduled", "running"] = "pending"
    step = step_of(run, action)
    waiting: Action | Override = action
    if step is None and (entry := run.live.get(action.after or "")):
        step = end_of(entry.override)
        waiting = entry.override
    seconds = _seconds_until(run, step) if action.time is None else max(0.0, action.time - now)
    if running is not None:
        state = "running"
        step = running.step
        seconds = max(0.0, now - planned.began)
    elif action.taken and (step is not None or action.time is not None or waiting.is_waiting):
        state = "scheduled"
    message = running.trouble if running else action.after and f"after override {action.after}"
    who = action.via, action.author, action.reason
    status = ActionStatus(action.id, action.name, action.text, state, step, seconds, *who, message)
    return replace(status, **condition_fields(run, action))


def condition_fields(run: Run, waiting: Override | Action) -> dict[str, str | None]:
    """What `status` says of the condition that it waits for, if any."""
    if not waiting.is_waiting:
        return {}
    facts = run.record.facts
    progress = "".join(conditions.unseen(waiting.when, facts)) or facts.conditions.get(waiting.id, "")
    return {"when": str(waiting.when), "progress": plain(progress[:2000]) or None}


def _unseen(run: Run, action: Action) -> tuple[str, ...]:
    return tuple(f"warning: {text}" for text in conditions.unseen(action.when, run.record.facts))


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
    if back >= rewind.steps or rewind.to is not None:
        return ()
    return (f"warning: the nearest snapshot is only {back:,} steps back, not {rewind.steps:,}",)
