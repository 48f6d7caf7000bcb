"""What rank 0 prints about actions."""

from collections.abc import Iterator, Mapping

from lrd._text import rate_text
from lrd.protocol import Action, ActionReport, Agenda, Override
from lrd_client._log import log


def due(run: str, action: Action) -> None:
    log.info("%s: %s is due at step %s (action %s)", run, action.text, f"{action.at:,}", action.id)


def ended(run: str, report: ActionReport) -> None:
    action = report.action
    what = f"{run}: {action.text} {report.state} at step {report.step:,}"
    if report.state == "done":
        log.info("%s", ": ".join(filter(None, [what, report.result or action.reason])))
    else:
        log.warning("%s: %s. %s", what, report.trouble, report.remedy)


def finished_cooldowns(run: str, agenda: Agenda, held: Mapping[str, Override]) -> Iterator[str]:
    """Warnings for a resume from the checkpoint that a `--then stop` wrote. A rate of 0 has its own."""
    stopped = {r.action.after for r in agenda.reports if r.inherited and r.action.name == "stop"}
    for override in held.values():
        if override.id in stopped and override.kind == "set" and override.value and not override.duration:
            yield (
                f"{run}: {override.text} has stopped this run once, and now the rate stays at "
                f"{rate_text(override.value)}. To end it: lrctl clear {override.id} --run {run}"
            )
