"""The one line that a training script needs."""

import os
from pathlib import Path
from typing import Any

from lrd._errors import Refused
from lrd._net.endpoint import Endpoint
from lrd._positions import Units, count
from lrd._records.export import read_export
from lrd._text import non_negative, plain, quoted
from lrd.chain import Chain
from lrd.config import load_chain
from lrd.protocol import run_name
from lrd_client._hook import Hook, hook_of
from lrd_client._run.options import Options
from lrd_client._torch.optimizers import hookable


def attach(
    optimizer: Any,
    chain: Chain | str | os.PathLike[str] | None = None,
    *,
    run: str | None = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    start_step: int | None = None,
    max_lr: float | None = None,
    signal_file: str | os.PathLike[str] | None = None,
    process_group: Any = None,
    replay: str | os.PathLike[str] | None = None,
    manual: bool = False,
) -> Hook:
    """Let `lrctl` and signal files change this optimizer's rate.

    Args:
        optimizer: A torch optimizer, or a wrapper that has one as `.optimizer`.
        chain: A `Chain` or a schedule file, if lrd is to own the rate. With none, your own scheduler or
            hand-written rates go on beneath the overrides.
        run: The run's name. Default: `LRD_RUN`, else the checkpoint's, else the script's.
        steps_per_epoch: Gives "3ep" its meaning. It counts updates, not batches.
        total_steps: Gives "10%" its meaning.
        start_step: The step to start from, unless a checkpoint with lrd state says otherwise.
        max_lr: No override takes the rate above this, even with `--force`.
        signal_file: The file to obey, in place of `signals/<run>.lr` in the daemon's home.
        process_group: The ranks that must share one rate. Default: all. False: this process alone.
        replay: A file from `lrctl export`. Its changes apply at their steps, and no daemon is used.
        manual: For an optimizer that runs no step hooks. Call `before_step` and `after_step` around each
            update, and save the hook's `state_dict` yourself.

    Raises:
        lrd.Refused: An argument is bad. The optimizer, and any hook it has, are as they were.
    """
    target = _steerable(optimizer) if manual else hookable(optimizer)
    chain_file = plain(os.fspath(chain)) if isinstance(chain, str | os.PathLike) else None
    if isinstance(chain, str | os.PathLike):
        chain = load_chain(chain)
    elif not (chain is None or isinstance(chain, Chain)):
        raise Refused(
            f"chain must be a Chain or the path of a schedule file, not {quoted(chain)}",
            "Wrap links in Chain([...]). To keep a torch scheduler, pass no chain and step it as before.",
        )
    earlier = hook_of(target)
    name = run if run is not None else (earlier._name if earlier else os.environ.get("LRD_RUN") or None)
    signal_file = signal_file or (chain.signal_file if chain else None)
    options = Options(
        chain=chain,
        chain_file=chain_file,
        name=None if name is None else run_name(name),
        units=Units(
            None if steps_per_epoch is None else count(steps_per_epoch, "steps_per_epoch"),
            None if total_steps is None else count(total_steps, "total_steps"),
        ),
        start_step=None if start_step is None else count(start_step, "start_step", least=0),
        max_lr=None if max_lr is None else _positive(max_lr),
        signal_file=None if signal_file is None else _signal_path(signal_file),
        replay=None if replay is None else read_export(Path(replay).expanduser()),
        endpoint=_endpoint(),
    )
    return Hook(target, options, process_group, earlier, hooked=not manual)


def _steerable(optimizer: Any) -> Any:
    if not getattr(optimizer, "param_groups", None):
        raise Refused(f"a {type(optimizer).__name__} has no param_groups", "Pass the optimizer first.")
    return optimizer


def _positive(max_lr: float) -> float:
    if (limit := non_negative(max_lr, "max_lr")) == 0:
        raise Refused("max_lr cannot be 0", "Give the highest rate that an override may set.")
    return limit


def _signal_path(given: str | os.PathLike[str]) -> str:
    path = Path(given).expanduser().absolute()
    if not str(path).isprintable() or path.is_dir():
        raise Refused(f"{quoted(str(path))} cannot be a signal file", "Name a file; it need not exist yet.")
    return str(path)


def _endpoint() -> Endpoint | Refused:
    """A wrong address or key is reported, but a job that has waited days in a queue still trains."""
    try:
        return Endpoint()
    except Refused as refusal:
        return refusal
