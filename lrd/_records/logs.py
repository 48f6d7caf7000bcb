"""Reading a training log in one pass and constant memory: CSV, JSON lines, or trainer_state.json."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TextIO, TypeAlias

from lrd._errors import Refused, suggest
from lrd._text import number, plain, quoted

Row: TypeAlias = tuple[int, float | None, float | None]  # step, loss, gradient norm
_Cells: TypeAlias = tuple[str, int, Any, Any, Any]  # "line" or "entry", its number, and the three values

_LONGEST = 2**20  # characters in a line or an entry
_TITLE_LINES = 200
# Each column's usual names, the likeliest first, as `_key` spells them.
_NAMES = {
    "step": "step globalstep trainglobalstep trainerglobalstep trainstep steps iteration iter update",
    "loss": "loss trainloss trainingloss losstrain trainlossstep lmloss",
    "norm": "gradnorm traingradnorm gradientnorm totalgradnorm gnorm norm",
}
_GAPS = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "null", "none", "<na>"}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f’]\d{3})+")
_HISTORY = re.compile(r'\A\s*\[(?=\s*[{\]])|"log_history"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")


@dataclass
class Log:
    """Iterate over it once. Afterwards `skipped` counts the lines that had no step."""

    file: TextIO
    chosen: Mapping[str, str | None] = field(default_factory=dict)  # the user's own names for the columns
    skipped: int = 0
    first_skipped: str = ""
    _decimal_comma: bool = False
    _whole_steps: bool = False  # a step was written as a plain integer, so 1.000 is a thousand

    def __iter__(self) -> Iterator[Row]:
        last, count, back = -1, 0, 0
        for unit, index, step_cell, loss_cell, norm_cell in self._cells():
            try:
                if (step := self._step(step_cell)) is None:
                    self._skip(f"{unit} {index:,}")
                    continue
                loss, norm = self._value(loss_cell, "the loss"), self._value(norm_cell, "the gradient norm")
            except Refused as refusal:
                raise refusal._at(f"{unit} {index:,}") from None
            if loss is not None or norm is not None:
                count, back, last = count + (loss is not None), back + (step < last), step
                yield step, loss, norm
        if not count:
            raise Refused("it holds no loss", "Give a log with a step and a training loss in each row.")
        if back > max(2, count // 5):
            raise Refused(
                f"its steps go backwards {back:,} times in {count:,} points",
                "Sort it by step, and give each run a file of its own.",
            )

    def _cells(self) -> Iterator[_Cells]:
        """The header is the last line before the numbers to name both columns, as a title may too."""
        titles: list[str] = []
        found: tuple[list[str], str] | None = None
        for line in islice(self._lines(cut=True), _TITLE_LINES):
            if "\0" in line:
                raise Refused("it is not UTF-8 text", "Save it as UTF-8, and unpack it if it is compressed.")
            if line.lstrip().startswith(("{", "[{")) or line.strip() == "[":
                return self._json(line, len(titles) + 1)
            if header := self._header(line):
                found = header
            elif found and re.search(rf'(^|{re.escape(found[1])})[ "]*\d', line):
                return self._table(*found, chain([line], self._lines()), len(titles))
            titles.append(line[:2000])
        if found:
            return self._table(*found, self._lines(), len(titles))
        raise self._no_columns(titles)

    def _header(self, line: str) -> tuple[list[str], str] | None:
        """The line's cells and their separator, if they name a step and a loss."""
        for delimiter in ",;\t| ":
            with suppress(csv.Error):
                cells: list[str] = next(_rows([line], delimiter), [])
                if all(self._column(role, cells) is not None for role in ("step", "loss")):
                    return cells, delimiter
        return None

    def _table(
        self, header: list[str], delimiter: str, lines: Iterable[str], before: int
    ) -> Iterator[_Cells]:
        self._decimal_comma = delimiter != ","
        step, loss, norm = (self._column(role, header) for role in _NAMES)
        assert step is not None
        assert loss is not None
        if norm is None and (name := self.chosen.get("norm")):
            raise Refused(f"it has no column {quoted(name)}", plain(suggest(name, header)))
        rows, width = _rows(lines, delimiter), len(header)
        try:
            for row in rows:
                line = before + rows.line_num
                if len(row) != width:
                    if any(map(str.strip, row[width:])) and not row[0].startswith("#"):
                        raise Refused(
                            f"line {line:,} has {len(row)} cells, and the header has {width}",
                            "If a number holds the separator, as in 2,5, quote it or write 2.5.",
                        )
                    row += [""] * (width - len(row))
                if any(row) and row[step] != header[step] and not row[0].startswith("#"):
                    yield "line", line, row[step], row[loss], None if norm is None else row[norm]
        except csv.Error as error:
            raise Refused(f"line {before + rows.line_num:,}: {error}", "Check its quotes.") from None

    def _json(self, line: str, first: int) -> Iterator[_Cells]:
        entries: Iterable[tuple[int, Any]]
        if _entry(line) is None or _HISTORY.search(line):
            unit, entries = "entry", enumerate(self._history(line), start=1)
        else:
            lines = enumerate(chain([line], self._lines()), start=first)
            unit, entries = "line", ((index, _entry(text)) for index, text in lines if text.strip())
        # Each name is settled by the first entry that has one: a later train_loss is the whole run's mean.
        keys: dict[str, str] = {}
        seen: dict[str, None] = {}
        for index, entry in entries:
            if not isinstance(entry, dict):
                self._skip(f"{unit} {index:,}")
                continue
            if len(keys) < len(_NAMES) and not entry.keys() <= seen.keys():
                names = list(entry)
                seen |= dict.fromkeys(names[: max(0, 1000 - len(seen))])
                for role in _NAMES.keys() - keys.keys():
                    if (column := self._column(role, names)) is not None:
                        keys[role] = names[column]
            values = [entry.get(keys.get(role)) for role in _NAMES]
            if values[1:] != [None, None]:
                yield unit, index, values[0], values[1], values[2]
        for role in "step", "loss", "norm":
            if role not in keys and seen and (role != "norm" or self.chosen.get(role)):
                raise self._lacks(role, seen)

    def _history(self, text: str) -> Iterator[Any]:
        """The entries of `log_history`, or of a plain list, through a window that slides over the file."""
        while not (found := _HISTORY.search(text)):
            if not (more := self.file.read(_LONGEST)):
                raise Refused(
                    "it is neither JSON lines nor a trainer_state.json, since it has no log_history",
                    "Give one JSON object a line, each with a step and a loss.",
                )
            text = text[-100:] + more
        at, decode = found.end(), json.JSONDecoder().raw_decode
        while True:
            if len(text) - at < _LONGEST and (more := self.file.read(_LONGEST)):
                text, at = text[at:] + more, 0
            at = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]  # it matches nothing too
            if text.startswith("]", at):
                return
            try:
                entry, at = decode(text, at)
            except (ValueError, RecursionError):
                raise Refused(
                    f"its list of entries breaks off at {quoted(text[at : at + 40])}",
                    "If the file was being written, read it again.",
                ) from None
            yield entry

    def _lines(self, cut: bool = False) -> Iterator[str]:
        while line := self.file.readline(_LONGEST):
            if len(line) == _LONGEST and not cut:
                raise Refused("one of its lines is over a million characters long", "Give one point a line.")
            yield line

    def _column(self, role: str, header: list[str]) -> int | None:
        chosen = self.chosen.get(role)
        if chosen in header:
            return header.index(chosen)
        keys = list(map(_key, header))
        for name in [_key(chosen)] if chosen else _NAMES[role].split():
            if len(rivals := {cell for cell, key in zip(header, keys, strict=True) if key == name}) > 1:
                names = ", ".join(map(quoted, sorted(rivals)))
                raise Refused(f"several columns could be the {role}: {names}", f"Name one with --{role}.")
            if rivals:
                return keys.index(name)
        return None

    def _no_columns(self, lines: list[str]) -> Refused:
        headers = [
            [cell.strip(' \n"') for cell in re.split("[,;\t|]", line)] for line in lines if line.strip()
        ]
        if not headers:
            return Refused("it is empty", "Give a log with a step and a loss in each row.")
        for role, other in ("loss", "step"), ("step", "loss"):
            for header in headers:
                if len(header) > 1 and self._column(other, header) is not None:
                    return self._lacks(role, header)
        return Refused(
            f"it has no header that names a step and a loss; it begins with {quoted(','.join(headers[0]))}",
            "Add a first line such as step,loss,grad_norm, or name the columns with --step and --loss.",
        )

    def _lacks(self, role: str, names: Iterable[str]) -> Refused:
        name = self.chosen.get(role) or role
        choices = plain(suggest(name, list(names)[:40]))
        return Refused(f"it has no column {quoted(name)}", f"Name the right one with --{role}. {choices}")

    def _step(self, cell: Any) -> int | None:
        """None for a row that is no point, such as a total at the foot."""
        if type(cell) is int and 0 <= cell < 2**63:
            return cell
        text = str(cell).strip()
        if text.isdecimal() and len(text) < 19:
            self._whole_steps = True
            return int(text)
        if _THOUSANDS.fullmatch(text) and (self._whole_steps or not re.fullmatch(r"\d+[.,]000", text)):
            return int(re.sub(r"\D", "", text))
        if not any(map(str.isdigit, text[:2])):
            return None
        step = self._value(text, "the step")
        if step is None or not 0 <= step < 2**63 or step % 1:
            raise Refused(f"the step {quoted(cell)} is not a whole number", "Name its column with --step.")
        return int(step)

    def _value(self, cell: Any, name: str) -> float | None:
        if cell is None:
            return None
        try:
            return float(cell)  # nan and inf too
        except (ValueError, TypeError, OverflowError):
            text = str(cell).strip()
        if text.lower() in _GAPS:
            return None
        return number(text.replace(",", ".") if self._decimal_comma else text, name)

    def _skip(self, place: str) -> None:
        self.skipped, self.first_skipped = self.skipped + 1, self.first_skipped or place


def _rows(lines: Iterable[str], delimiter: str) -> Any:
    trimmed = map(str.strip, lines) if delimiter == " " else lines
    return csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True)


def _key(name: str) -> str:
    """A column's name without its case, punctuation, unit, or the run's name that W&B puts before it."""
    return re.sub(r"\(.*\)|[^a-z0-9]", "", name.rpartition(" - ")[2].lower())


def _entry(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
