"""The actions that a trainer holds: which are ahead, which is due, and what became of the others.

Each function takes an `Agenda` and returns the next. Every rank calls them with the same arguments, and so
finds the same action due after the same update. No I/O, no torch.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from lrd._errors import Refused
from lrd._steering.held import past_step
from lrd.protocol import Abilities, Action, ActionReport, Agenda, Override

_REPORTS_KEPT = 128  # twice the number that can lie ahead, so that none is lost while the daemon is away


def adopt(agenda: Agenda, offered: Iterable[Action], revision: int, step: int, earliest: int) -> Agenda:
    """Take the daemon's list, once `step` updates are made. No action can run before step `earliest`."""
    if revision < agenda.revision:  # a paused run has heard a later list meanwhile
        return agenda
    new = {action.id: action for action in offered}
    for action in agenda.ahead:
        if new.pop(action.id, None) is None and action.via is not None:
            agenda = record(agenda, ActionReport(action, "cancelled", step))
    for action in new.values():
        agenda = add(agenda, action, step, earliest)
    return replace(agenda, revision=revision)


def add(agenda: Agenda, action: Action, step: int, earliest: int) -> Agenda:
    if state_of(agenda, action.id):
        return agenda
    if action.at is not None and action.at < earliest and not action.taken:
        return record(agenda, refusal(action, step, past_step(action.at, earliest)))
    at = step + action.delay if action.delay else action.at
    return replace(agenda, ahead=(*agenda.ahead, replace(action, at=at, delay=0, taken=True)))


def state_of(agenda: Agenda, key: str) -> str | None:
    """None for an action that it has never heard of."""
    if any(action.id == key for action in agenda.ahead):
        return "ahead"
    return next((report.state for report in agenda.reports if report.action.id == key), None)


def follow_overrides(agenda: Agenda, held: Mapping[str, Override], step: int) -> Agenda:
    """Give each `--then` the step at which its change ends, or cancel it if that change was cut off."""
    for action in agenda.ahead:
        if action.after is not None and action.after in held:
            moved = replace(action, at=end_of(held[action.after]))
            agenda = replace(agenda, ahead=tuple(moved if a is action else a for a in agenda.ahead))
        elif action.after is not None and (action.at is None or action.at > step):
            agenda = record(agenda, ActionReport(action, "cancelled", step, trouble="its change has ended"))
    return agenda


def end_of(override: Override) -> int | None:
    """How many updates are made when its window, or else its ramp, is over."""
    return None if override.start is None else override.start + (override.duration or override.over or 0)


def due_step(agenda: Agenda) -> float:
    return min(map(_step_of, agenda.ahead), default=math.inf)


def first_due(agenda: Agenda, step: int, *, rewinds: bool = True, others: bool = True) -> Action | None:
    """A stop comes last, so that it cuts off nothing that is due with it."""
    due = (a for a in agenda.ahead if _step_of(a) <= step and (rewinds if a.name == "rewind" else others))
    return min(due, key=lambda action: action.name == "stop", default=None)


def record(agenda: Agenda, report: ActionReport) -> Agenda:
    key = report.action.id
    return replace(
        agenda,
        ahead=tuple(action for action in agenda.ahead if action.id != key),
        reports=(*(r for r in agenda.reports if r.action.id != key), report)[-_REPORTS_KEPT:],
    )


def refusal(action: Action, step: int, why: Refused) -> ActionReport:
    return ActionReport(action, "refused", step, trouble=why.cause, remedy=why.remedy)


def for_checkpoint(agenda: Agenda) -> Agenda | None:
    """An action with no step stays out: it is about to run, and a resume elsewhere would repeat it."""
    ahead = tuple(action for action in agenda.ahead if action.has_step)
    return Agenda(ahead=ahead, reports=agenda.reports) if ahead or agenda.reports else None


def after_load(present: Agenda, saved: Agenda | None) -> Agenda:
    """What this process has done stays done, even if the checkpoint is from before it."""
    saved = saved or Agenda()
    agenda = Agenda(ahead=saved.ahead, reports=tuple(replace(r, inherited=True) for r in saved.reports))
    for report in present.reports:
        agenda = record(agenda, report)
    still_ahead = tuple(action for action in present.ahead if not state_of(agenda, action.id))
    return replace(agenda, ahead=(*agenda.ahead, *still_ahead))


def check_able(abilities: Abilities, action: Action) -> None:
    """Refuse an action that the script cannot carry out, with the lines that it lacks."""
    if abilities.obstacle is not None:
        raise Refused(*abilities.obstacle)
    if action.name == "rewind" and not abilities.rewinds:
        raise Refused(
            "the script keeps no snapshots to rewind to",
            "Attach with `rescue=Rescue(model)`, or with `Rescue(model, automatic=False)` for rewinds by "
            "hand alone. On a callback, pass `rescue=True`.",
        )
    stops, name = action.name == "stop", function_of(action)
    loop = "`hook.run_actions()`" + " and `if hook.should_stop: break`" * stops
    in_loop = f"end each pass of the training loop with {loop}"
    if name is not None and name not in abilities.functions:
        declared = f" It declares: {', '.join(abilities.functions)}." * bool(abilities.functions)
        raise Refused(
            f"the script declares no action {name!r}",
            f'Add `hook = attach(optimizer, actions={{"{name}": function}})`, and {in_loop}.{declared}'
            + " To stop without a checkpoint, use `stop --no-save`." * stops,
        )
    if action.name in ("stop", "pause") and abilities.runs_actions is False:
        raise Refused("the script has not called hook.run_actions()", f"In the script, {in_loop}.")
    if stops and abilities.reads_should_stop is False:
        raise Refused("the script has not read hook.should_stop", f"In the script, {in_loop}.")


def function_of(action: Action) -> str | None:
    """The name of the script's function that it calls, if any."""
    if action.name == "stop":
        return "save" if action.save else None
    return None if action.name in ("pause", "unpause", "rewind") else action.name


def _step_of(action: Action) -> float:
    if action.at is None:
        return math.inf if action.after else 0
    return action.at
