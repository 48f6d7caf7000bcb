"""Calling a user's function in the middle of a run, where nothing it does may stop the training."""

import dis
import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any

from lrd._errors import Refused
from lrd._fields import HUGE_RATE
from lrd._text import quoted

FUNCTION_KEY = "python_function"  # in plain data, {FUNCTION_KEY: name} marks where a function stood


def checked_function(value: object, name: str, parameters: tuple[str, ...]) -> Callable[..., Any]:
    remedy = f"Pass a Python function of ({', '.join(parameters)}); a file cannot hold one."
    if isinstance(value, dict) and FUNCTION_KEY in value:
        raise Refused(
            f"{name} was the Python function {quoted(value[FUNCTION_KEY])}, saved by name only", remedy
        )
    if not callable(value):
        raise Refused(f"{name} must be a function, not {quoted(value)}", remedy)
    try:
        inspect.signature(value).bind(*parameters)
    except TypeError as error:
        raise Refused(f"{name} takes the wrong arguments ({error})", remedy) from None
    except ValueError:
        pass  # some built-ins have no signature to check
    return value


def reads_first_argument(function: Callable[..., Any]) -> bool:
    """False only where it is certain that the function never looks at it."""
    if not inspect.isfunction(function) or not function.__code__.co_argcount:
        return True
    name = function.__code__.co_varnames[0]
    operands = (instruction.argval for instruction in dis.get_instructions(function))
    return any(used == name or (isinstance(used, tuple) and name in used) for used in operands)


def try_call(function: Callable[..., Any], *arguments: object, fallback: float = 0.0) -> tuple[float, str]:
    """The function's answer, made finite and ≥ 0, and what was wrong with it, if anything."""
    try:
        result = float(function(*arguments))
    except Exception as error:
        return fallback, f"raised {quoted(error)}"
    if 0 <= result < HUGE_RATE:
        return result, ""
    return 0.0 if result < 0 else fallback, f"returned {result:g}"


class SafeCaller:
    """Calls a function through `try_call`, and logs its first fault. Any thread may use it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.problem = ""

    def call(self, function: Callable[..., Any], *arguments: object, fallback: float) -> float:
        result, fault = try_call(function, *arguments, fallback=fallback)
        if fault and not self.problem:
            self.problem = f"{self._name} {fault}, so {result:g} was used in its place"
            logging.getLogger("lrd").warning("%s. Later faults are not reported.", self.problem)
        return result


class Recurrence(threading.local):
    """A value that follows from its value one step earlier.

    Steps taken in order cost one call each, and any other replays from `origin`. Each thread has its own
    place, so a look from the background never makes the training thread replay.
    """

    def __init__(self, origin: int, first: float, follow: Callable[[int, float], float]) -> None:
        self._origin, self._first, self._follow = origin, first, follow
        self._step, self._value, self._previous = origin, first, first

    def at(self, step: int) -> float:
        if step == self._step - 1:
            return self._previous
        if step < self._step:
            self._step, self._value, self._previous = self._origin, self._first, self._first
        while self._step < step:
            self._previous, self._value = self._value, self._follow(self._step + 1, self._value)
            self._step += 1
        return self._value
