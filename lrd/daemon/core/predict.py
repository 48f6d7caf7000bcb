"""What a command would do, said before any update has used it."""

from collections.abc import Sequence

from lrd._steering import guard, stack
from lrd._text import rate_text
from lrd.chain._door import Progress
from lrd.daemon.core.run import Run
from lrd.protocol import Override, Reply


def superseding(run: Run, override: Override) -> tuple[str, ...]:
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


def dry_run(run: Run, overrides: list[Override], added: Override | None, notes: tuple[str, ...]) -> Reply:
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
