"""What the framework callbacks share: holding `attach`'s arguments until there is an optimizer."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypedDict, Unpack

from lrd._errors import Refused, suggest
from lrd._positions import count
from lrd._records.export import read_export
from lrd._text import quoted
from lrd.chain import Chain, Plateau
from lrd.config import load_chain
from lrd.protocol import run_name
from lrd_client._attach import _positive, _signal_path, attach
from lrd_client._hook import Hook
from lrd_client._torch.optimizers import hookable


class Keywords(TypedDict, total=False):
    run: str | None
    steps_per_epoch: int | None
    total_steps: int | None
    start_step: int | None
    max_lr: float | None
    signal_file: str | os.PathLike[str] | None
    process_group: Any
    replay: str | os.PathLike[str] | None


_CHECKS: dict[str, Callable[[Any], object]] = {
    "run": run_name,
    "steps_per_epoch": lambda value: count(value, "steps_per_epoch"),
    "total_steps": lambda value: count(value, "total_steps"),
    "start_step": lambda value: count(value, "start_step", least=0),
    "max_lr": _positive,
    "signal_file": _signal_path,
    "process_group": lambda value: None,  # only `attach` can tell, once the ranks have met
    "replay": lambda value: read_export(Path(value).expanduser()),
}


class BaseCallback:
    def __init__(
        self,
        chain: Chain | str | os.PathLike[str] | None = None,
        *,
        monitor: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        for name, value in keywords.items():
            if name not in _CHECKS:
                raise TypeError(f"unknown keyword {name!r}. {suggest(name, ['monitor', *_CHECKS])}")
            if value is not None:
                _CHECKS[name](value)
        self._chain = _checked_chain(chain)
        self._monitor = _checked_monitor(monitor, self._chain)
        self._keywords = {name: value for name, value in keywords.items() if value is not None}
        self._hook: Hook | None = None

    @property
    def hook(self) -> Hook | None:
        """The hook of the latest training in this process. None until one begins."""
        return self._hook

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hook": None}

    def _attach(
        self, optimizer: Any, *, start_step: int | None, steps_per_epoch: int | None, total_steps: int | None
    ) -> Hook:
        """Attach. The framework's numbers count only where neither the keywords nor the chain give one."""
        try:
            hookable(optimizer)
        except Refused as refusal:
            raise unsteerable(refusal.cause) from None
        known = {"start_step": start_step, "steps_per_epoch": steps_per_epoch, "total_steps": total_steps}
        defaults = {name: value for name, value in known.items() if getattr(self._chain, name, None) is None}
        keywords: dict[str, Any] = defaults | self._keywords
        self._hook = attach(optimizer, self._chain, **keywords)
        return self._hook

    # A wrong metric shows only after hours of training, so it is reported and the run goes on.

    def _record_metric(self, hook: Hook, value: Any) -> None:
        try:
            hook.record_metric(value)
        except Refused:
            self._report(hook, f"is a {type(value).__name__}", "Monitor a metric that is one number.")

    def _report_missing(self, hook: Hook, metrics: Mapping[str, object]) -> None:
        remedy = suggest(self._monitor, sorted(metrics)) if metrics else "No metric was logged at all."
        self._report(hook, "was not logged", remedy)

    def _report(self, hook: Hook, trouble: str, remedy: str) -> None:
        start = f"monitor={quoted(self._monitor)} {trouble}, so the plateau link was not fed."
        session = hook._stepper.session
        if not any(problem.startswith(start) for problem in session.problems):
            session.warn(f"{start} {remedy}")


def unsteerable(cause: str) -> Refused:
    return Refused(
        f"LrdCallback cannot steer this run: {cause}",
        "Use a torch optimizer. Or, in place of the callback, use attach(optimizer, manual=True) and call "
        "hook.before_step() and hook.after_step() around each update.",
    )


def _checked_chain(chain: object) -> Chain | None:
    if isinstance(chain, str | os.PathLike):
        return load_chain(chain)
    if chain is None or isinstance(chain, Chain):
        return chain
    raise Refused(
        f"chain must be a Chain or the path of a schedule file, not {quoted(chain)}",
        "Wrap links in Chain([...]). To keep the framework's scheduler, pass no chain.",
    )


def _checked_monitor(monitor: object, chain: Chain | None) -> str | None:
    if monitor is None:
        return None
    if not isinstance(monitor, str) or not monitor:
        raise Refused(f"monitor cannot be {quoted(monitor)}", "Give the name of a logged metric.")
    if chain is None or not any(isinstance(link, Plateau) for link in chain.links):
        raise Refused(
            "monitor feeds the chain's plateau link, and there is none",
            "Pass a chain such as Chain([Plateau()]), or leave monitor out.",
        )
    return monitor
