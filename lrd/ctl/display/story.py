"""What `lrctl demo` shows: a real run goes wrong, and real commands rescue it."""

import shlex
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean

from rich.text import Text

from lrd._text import plain, rate_text
from lrd.control import curve_of
from lrd.ctl.display import render
from lrd.ctl.display.panels import changes, legend, panels
from lrd.ctl.host.sandbox import Sandbox

_PEAK, _WARMUP, _DROP, _GAMMA = 0.3, 600, 2000, 0.01
_SCHEDULE = f"""\
lr = {_PEAK}
[[chain]]
kind = "warmup"
length = {_WARMUP}
shape = "power"
power = 2
[[chain]]
kind = "multistep"
milestones = [{_DROP}]
gamma = {_GAMMA}
"""
_ACT = 500  # updates between two commands
_MEAN_OF = 100


class Story:
    """Plays the demo in a sandbox, on the main thread, and prints each step."""

    def __init__(self, box: Sandbox) -> None:
        self._began = time.monotonic()
        self._box = box
        self._step = 0
        self._console = render.console()
        schedule = box.home / "schedule.toml"
        schedule.write_text(_SCHEDULE)
        self._trainer = box.start("trainer", "lrd_client._demo", str(schedule))

    def tell(self) -> None:
        self._say(
            "A small network learns the next character of Python's language reference. Its schedule warms up "
            f"to {_PEAK:g}, which is far too high, and does not drop until step {_DROP:,}. "
            "Starting a private daemon and the trainer..."
        )
        self._box.start_daemon()
        self._train_to(_WARMUP // 2)
        worst = self._train_to(_WARMUP + _ACT)

        self._say("\nLower the rate, without stopping the run:")
        self._lrctl("set", "0.03", "--reason", "loss spike")
        self._train_to(self._step + _ACT)

        self._say("\nA file does it too, and acts on top of the command:")
        self._drop_file("scale 0.3")
        self._lrctl("status")
        self._say("")
        self._train_to(max(self._step + _ACT, _DROP))

        self._say("\nThe schedule has dropped by now, so hand the rate back to it:")
        self._lrctl("clear")
        last = self._train_to(self._step + _ACT)

        self._draw()
        self._say(
            f"\nThe loss went from {worst:.2f} to {last:.2f}, with no restart. "
            f"The demo took {time.monotonic() - self._began:.0f} s.\n"
            "To steer your own run, start `lrd` and add this to its script:"
        )
        self._say("\n    from lrd_client import attach\n    attach(optimizer)", "bold")

    def _train_to(self, step: int) -> float:
        """Print how the run stands at `step`, and return its recent loss."""
        assert self._trainer.stdin is not None
        with suppress(BrokenPipeError):  # the wait below says why it stopped
            self._trainer.stdin.write(b"%d\n" % step)
        self._step = int(self._box.until("the trainer", lambda: self._box.read(self._trainer, "the trainer")))
        control = self._box.control
        self._box.until("a report", lambda: control.runs() and control.status().step >= self._step)
        recent = [p for p in curve_of(control).points if self._step - _MEAN_OF < p.step <= self._step]
        loss = fmean(point.loss for point in recent if point.loss is not None)
        line = f"step {self._step:5,}   rate {rate_text(recent[-1].lr)}   mean loss {loss:.2f}"
        self._say(f"  {line}", "dim")
        return loss

    def _lrctl(self, *words: str) -> None:
        self._show(shlex.join(["lrctl", *words]), self._box.lrctl(*words))

    def _drop_file(self, line: str) -> None:
        path = self._box.lrctl("path")
        Path(path).write_text(f"{line}\n")
        self._show(f'echo {shlex.quote(line)} > "$(lrctl path)"', "")
        self._box.until("the file to apply", lambda: self._box.control.status().source == "file")

    def _draw(self) -> None:
        curve = curve_of(self._box.control)
        width = min(self._console.width, 110)
        self._console.print()
        for line in panels(curve, width, 18, self._console.encoding):
            self._console.print(line, no_wrap=True)
        self._console.print(
            legend(curve, self._console.encoding), changes(curve.marks, len(curve.marks)), sep="\n"
        )

    def _show(self, command: str, reply: str) -> None:
        self._console.print(Text(f"$ {command}", "bold cyan"), soft_wrap=True)
        for line in reply.splitlines():
            self._console.print(Text(plain(line)), soft_wrap=True)

    def _say(self, words: str, style: str = "") -> None:
        self._console.print(words, style=style, width=min(self._console.width, 100), markup=False)
