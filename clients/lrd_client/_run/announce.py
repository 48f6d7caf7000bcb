"""The lines that a trainer prints: one when it starts, and one for each change."""

from collections.abc import Mapping

from lrd._net.endpoint import home
from lrd._steering.stack import aimed_at
from lrd._text import rate_text
from lrd.protocol import Change, Override, Snapshot
from lrd_client._log import log
from lrd_client._run.options import Options


def start(name: str, step: int, welcome: Snapshot | None, absence: str | None, options: Options) -> None:
    at = f"from step {step:,}"
    if options.replay is not None:
        log.info("run %s, %s: replaying the changes of %s, with no daemon", name, at, options.replay.run)
        if step < options.replay.first_step:
            log.warning("the export lacks any changes made before step %s", f"{options.replay.first_step:,}")
    elif welcome is not None:
        log.info("run %s, %s: the daemon answered; signal file %s", welcome.name, at, welcome.signal_file)
    else:
        path = options.signal_file or home() / "signals" / f"{name}.lr"
        why = (absence or "").removesuffix(".")
        log.info("run %s, %s: %s; training goes on, and signal file %s needs a daemon", name, at, why, path)


def missing(name: str, step: int, ranks: tuple[int, ...]) -> None:
    if ranks:
        log.warning(
            "%s: %d other rank%s, such as rank %d, did not begin at step %s with this one. Until they do, "
            "overrides are refused and rates may differ. Attach, and load checkpoints, on every rank.",
            *(name, len(ranks), "s" * (len(ranks) > 1), ranks[0], f"{step:,}"),
        )


def change(name: str, change: Change, overrides: Mapping[str, Override]) -> None:
    parts = []
    for drop in change.drop:
        if drop.message:
            verb = "ended by the guard" if drop.cause == "guard" else "refused"
            log.warning(
                "%s: override %s %s at step %s: %s", name, drop.id, verb, f"{change.step:,}", drop.message
            )
        if drop.id in overrides:
            parts.append(f"{overrides[drop.id].text} ended")
    for key, link in change.started.items():
        parts.append(f"{overrides[key].text} ({overrides[key].via}{f', hidden by {link}' if link else ''})")
    parts += [f"{o.text} scheduled" for o in change.put if o.start is not None and o.start > change.step]
    if change.cut is not None:
        parts.append("plateau cut")
    if parts:
        subject = overrides[next(iter(change.started))] if len(change.started) == 1 else None
        rates = [rate_text(aimed_at(subject, rates)) for rates in (change.previous_lrs, change.lrs)]
        listed = ", ".join(parts[:5]) + f" and {len(parts) - 5} more" * (len(parts) > 5)
        log.info("%s: step %s, %s -> %s: %s", name, f"{change.step:,}", *rates, listed)
