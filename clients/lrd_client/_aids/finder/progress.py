"""The finder's progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lrd._text import rate_text
from lrd_client._aids.finder.sweep import Sweep
from lrd_client._torch.backup import random_state_kept

_REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(sweep: Sweep, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each update."""
    if not shown:
        yield lambda: None
        return
    with random_state_kept():  # importing rich draws a random number
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    # With no thread and no hold on stdout, it leaves forked data workers and the user's prints alone.
    bar = Progress(
        TextColumn("lrd: sweep"),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TextColumn("rate {task.fields[rate]}  best {task.fields[best]}"),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=sweep.steps, rate=rate_text(sweep.rate(0)), best=rate_text(None))
    next_redraw = 0.0

    def advance() -> None:
        nonlocal next_redraw
        rate = rate_text(sweep.rate(sweep.updates - 1))
        bar.update(task, completed=sweep.updates, rate=rate, best=rate_text(sweep.best_rate))
        if time.monotonic() >= next_redraw:
            bar.refresh()
            next_redraw = time.monotonic() + _REDRAW_SECONDS

    with bar:
        yield advance
