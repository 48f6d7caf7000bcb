"""Which of a run's events belong to one incident. No I/O. `incident_text` puts the result into words.

An incident begins with a trouble, something that rescue did, a save that was not made, a silence or a failed
ending. It then takes in what answers it. Events are matched by their steps and not only by their order: a
trainer that was cut off from the daemon reports all its rewinds first, and its alarms after them.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from lrd.protocol import AROUND, Event, Evidence, Row, Stack, event_kind, maker_of

Save: TypeAlias = tuple[int, str | None]  # its step and its path

FIRST_KEPT, LAST_KEPT = 50, 150  # of one run's incidents
BEFORE_FIRST_UPDATE = "before its first update, "  # how the reason of a failed start begins
IN_MEMORY = 32  # the latest, which may still take in events
_ROWS_KEPT = 1024  # that wait for an event, which may come in a later report than they do
_REWINDS_KEPT = 100
_SPIKE_STEPS = 400  # how long a jump of the loss may take to be called a divergence
_STACKS, _FRAMES, _NUMBERS, _CHARACTERS = 16, 40, 32, 300
_BY_RESCUE = ("skipped", "judged", "rewound", "stood_down")
_RUINS = ("diverged", "non_finite")
_AFTER_A_RESUME = ("resumed", "recovered", "command", "cut_ended")  # their steps may be earlier ones
_WARNINGS = ("slow", "overfit")  # nothing answers or ends these
_HALTS = ("stalled", "silent")


class Case(Struct, omit_defaults=True):
    """An incident as the journal stores it. Of each part that events play in it, it keeps the first and last.

    A part is an event's name, or what `_part` makes of it. So a case has a bounded size.
    """

    number: int  # from 1, within its lineage
    session: int  # how many resumes came before it
    named_by: str  # the part that gives it its name, step and time
    low: int  # the steps over which it goes, in the session that it was last heard of
    high: int
    first: dict[str, Event] = {}
    last: dict[str, Event] = {}
    counts: dict[str, int] = {}
    open: list[str] = []  # its troubles that are not over
    rewinds: list[tuple[int, int]] = []  # the step at which training went on, and that of its weights
    lossless: list[int] = []  # the steps of those that lost no update, as only one tensor went back
    evidence: Evidence = Evidence()
    last_save: Save | None = None  # the last of sound weights that came before it
    around: list[Row] = []

    @property
    def event(self) -> Event:
        return self.first[self.named_by]

    @property
    def step(self) -> int:
        return self.event.step or 0

    @property
    def began(self) -> int:
        """The first step at which anything was amiss."""
        steps = [event.step or 0 for part, event in self.first.items() if part not in _AFTER_A_RESUME]
        since = self.evidence.numbers.get("since")
        return min(steps if since is None else [*steps, int(since) + 1])

    @property
    def is_about_weights(self) -> bool:
        return self.named_by in _BY_RESCUE or (event_kind(self.named_by).lasts and self.named_by != "stalled")

    @property
    def gave_up(self) -> bool:
        return "rewound" in self.last and "gives up" in (self.last["rewound"].message or "")

    @property
    def lost_updates(self) -> int:
        """Those that rewinds took out of the weights. One rewind may undo another, or go back past it."""
        lost = 0
        kept_until = None
        for step, to_step in reversed(self.rewinds):
            if step not in self.lossless and (kept_until is None or step < kept_until):
                lost += step - to_step
                kept_until = to_step
        return lost


class Tally(Struct, omit_defaults=True):
    """The part of a run's incidents that is in its record."""

    count: int = 0
    session: int = 0
    is_kept: bool = False  # false in a journal of version 1, whose history must be read for them


@dataclass
class Incidents:
    """One lineage's latest incidents. What it changes waits in `unsaved`, by number, for the journal."""

    _tally: Tally
    cases: list[Case] = field(default_factory=list)
    unsaved: dict[int, Case] = field(default_factory=dict)
    _rows: dict[float, Row] = field(default_factory=dict)
    _spike: Event | None = None

    def note(self, event: Event, troubles: Collection[str], last_save: Save | None, reached: int = 0) -> None:
        """Take any event. `troubles` last once it has happened. `reached` is the run's last known step."""
        self._tally.is_kept = True
        match part := _part(event):
            case None:
                pass
            case "spike":
                self._spike = event
            case "resumed":
                self._resume(event, reached)
            case "recovered":
                for case in self.cases:
                    if over := [t for t in case.open if t not in troubles and t != "silent"]:
                        case.open = [trouble for trouble in case.open if trouble not in over]
                        self._add(case, part, event)
            case "command":
                for case in self.cases:
                    if case.open and case.is_about_weights:
                        self._add(case, part, event)
            case "cut":
                if rewound := [case for case in self.cases if case.rewinds]:
                    self._add(rewound[-1], part, event)
            case "cut_ended":
                for case in self.cases:
                    if "cut" in case.last and case.last["cut"].id == event.id:
                        self._add(case, part, event)
            case "ended" | "died" | "failed":
                self._end(part, event, last_save)
            case _:
                for (
                    case
                ) in self.cases:  # it is back after a resume, before any report could say that it was over
                    if part in case.open and case.session != self._tally.session:
                        case.open.remove(part)
                        self.unsaved[case.number] = case
                self._add(self._case_of(part, event) or self._begin(part, event, last_save), part, event)

    def retell(self, history: Iterable[Event]) -> None:
        """Find the incidents in a history that was written without them."""
        troubles = set[str]()
        last_save = None
        for event in history:
            message = event.message or ""
            if event.event == "recovered":  # it does not name what it is the end of
                troubles -= {"stalled"} if message.startswith("the stall") else troubles - {"stalled"}
            elif event_kind(event.event).lasts:
                troubles.add(event.event)
            elif event.event == "lost" and message in ("its process ended", "it ended with an error"):
                event = replace(event, ending="failed")
            elif event.event == "done" and event.action == "save" and not troubles:
                last_save = event.step or 0, event.result
            if event.event != "lost" or event.ending:  # such a history does not say when a silence ended
                self.note(event, troubles, last_save)

    def hear_again(self, event: Event) -> None:
        """A run that was silent has spoken. That is no event of the history."""
        for case in self.cases:
            if "silent" in case.open:
                case.open.remove("silent")
                self._add(case, "returned", event)

    def add_rows(self, rows: Iterable[Row]) -> None:
        new = {step: row for row in rows if (step := row.get("step")) is not None}
        self._rows = dict(list((self._rows | new).items())[-_ROWS_KEPT:])
        for case in self.cases:
            self._fill(case, new)

    def _case_of(self, part: str, event: Event) -> Case | None:
        for case in reversed(self.cases) if part not in _WARNINGS else ():
            if part in _HALTS:
                fits = any(halt in case.open for halt in _HALTS)
            elif part == "unsaved":
                fits = _is_ruined(case) or (self._is_near(case, event) and not _has_healed(case))
            else:
                answers = part in (*_BY_RESCUE, *_RUINS) and "stood_down" not in case.last
                fits = case.is_about_weights and (
                    self._is_near(case, event) or (answers and _is_ruined(case))
                )
            if fits:
                return case
        return None

    def _is_near(self, case: Case, event: Event) -> bool:
        is_present = case.session == self._tally.session and "resumed" not in case.last
        return is_present and case.low - AROUND <= (event.step or 0) <= case.high + AROUND

    def _begin(self, part: str, event: Event, last_save: Save | None) -> Case:
        self._tally.count += 1
        step = event.step or 0
        case = Case(self._tally.count, self._tally.session, part, step, step)
        if last_save is not None and (last_save[0] <= step or not case.is_about_weights):
            case.last_save = last_save
        self.cases.append(case)
        if len(self.cases) > IN_MEMORY:
            self.cases.remove(next((old for old in self.cases[:-1] if not old.open), self.cases[0]))
        return case

    def _add(self, case: Case, part: str, event: Event) -> None:
        step = event.step or 0
        if event.evidence is not None:
            case.evidence = _joined(case.evidence, event.evidence)
        case.last[part] = replace(event, evidence=None)
        case.first.setdefault(part, case.last[part])
        case.counts[part] = case.counts.get(part, 0) + 1
        if "resumed" not in case.last and (self._is_near(case, event) or case.open or part == "recovered"):
            case.low = min(case.low, step)
            case.high = max(case.high, step)
        if (event_kind(part).lasts or part == "silent") and part not in case.open:
            case.open.append(part)
        if part == "rewound" and event.to_step is not None:
            case.rewinds = [*case.rewinds, (step, event.to_step)][-_REWINDS_KEPT:]
            if event.evidence is not None and event.evidence.numbers.get("rewound_updates") == 0:
                case.lossless = [*case.lossless, step][-_REWINDS_KEPT:]
        elif part == "judged" and case.rewinds:  # the updates that were withheld since are lost too
            case.rewinds[-1] = max(step + 1, case.rewinds[-1][0]), case.rewinds[-1][1]
        if _weight(part) > _weight(case.named_by):
            case.named_by = part
        spike = self._spike
        if spike and part in (*_RUINS, "rewound") and 0 <= step - (spike.step or 0) <= _SPIKE_STEPS:
            self._spike = None
            if part == "diverged" or step - (spike.step or 0) <= AROUND:
                case.first.setdefault("spike", replace(spike, evidence=None))
        self._fill(case, self._rows)
        self.unsaved[case.number] = case

    def _fill(self, case: Case, rows: dict[float, Row]) -> None:
        """After a resume, a step is another update than the one that the incident saw."""
        if case.session != self._tally.session or not rows:
            return
        steps = range(case.step - AROUND, case.step + AROUND + 1)
        known = {row["step"]: row for row in case.around}
        around = [row for step in steps if (row := rows.get(step) or known.get(step))]
        if around != case.around:
            case.around = around
            self.unsaved[case.number] = case

    def _resume(self, event: Event, reached: int) -> None:
        for case in self.cases:
            is_latest = case.session == self._tally.session
            if case.open or (is_latest and case.last.keys() & {"died", "failed", "ended"}):
                case.open = [trouble for trouble in case.open if trouble not in _HALTS]
                case.high = max(case.high, reached) if is_latest else case.high
                self._add(case, "resumed", event)
        self._tally.session += 1
        self._rows = {}
        self._spike = None

    def _end(self, part: str, event: Event, last_save: Save | None) -> None:
        """Each incident that lasts ends with the run. A failure that none of them explains is one itself."""
        is_explained = part == "ended"
        if part == "died" and not (event.message or "").startswith(BEFORE_FIRST_UPDATE):
            for case in self.cases:
                if "died" in case.last and "resumed" not in case.last:  # its cause is told late
                    del case.first["died"]
                    self._add(case, part, event)
                    is_explained = True
            if is_explained:
                return
        for case in self.cases:
            is_near = self._is_near(case, event)
            is_halted = any(halt in case.open for halt in _HALTS)
            is_cause = (is_near and not _has_healed(case)) or (
                case.gave_up and case is self.cases[-1] and "resumed" not in case.last
            )
            if not (case.open or is_cause):
                continue
            if is_halted or is_cause or part == "failed":
                is_explained = True
            case.open = [trouble for trouble in case.open if trouble not in _HALTS]
            self._add(case, part, event if is_halted or is_cause else replace(event, evidence=None))
        if not is_explained:
            self._add(self._begin(part, event, last_save), part, event)


def bounded(evidence: Evidence | None) -> Evidence | None:
    """Cut to a size that the journal can keep. The stacks that few ranks share matter most, so they stay."""
    if evidence is None:
        return None
    rarest = sorted(evidence.stacks, key=lambda stack: len(stack.ranks))[:_STACKS]
    return replace(
        evidence,
        tensor=evidence.tensor and evidence.tensor[:_CHARACTERS],
        before=evidence.before and evidence.before[:_CHARACTERS],
        numbers={name[:_CHARACTERS]: value for name, value in list(evidence.numbers.items())[:_NUMBERS]},
        stacks=tuple(
            Stack(stack.ranks, tuple(frame[:_CHARACTERS] for frame in stack.frames[:_FRAMES]))
            for stack in evidence.stacks
            if stack in rarest
        ),
    )


def _part(event: Event) -> str | None:
    """What an event can be in an incident."""
    name, message = event.event, event.message or ""
    if name in ("lost", "finished"):
        if event.ending == "failed":
            return "died" if name == "lost" else "failed"
        return "silent" if name == "lost" and event.ending is None else "ended"
    if event.action == "new_stage" and name == "done":
        return "command"
    if event.action is not None:
        is_withheld = (
            name == "done" and message.startswith("Nothing was saved") and "--no-save" not in message
        )
        # A stop that a dead or finished run never came to has not tried to save.
        has_failed = name == "failed" and event.action in ("save", "stop") and " came to " not in message
        return "unsaved" if is_withheld or has_failed else None
    if name in ("applied", "outranked", "ended") and maker_of(event.id or "") == "rescue":
        return "cut_ended" if name == "ended" else "cut"
    if name == "applied":
        return "command"
    if name == "skipped" and "withheld" in message:
        return "judged"
    return (
        name
        if event_kind(name).lasts or name in (*_BY_RESCUE, *_WARNINGS, "spike", "resumed", "recovered")
        else None
    )


def _weight(part: str) -> int:
    """An incident is named by its first trouble, else by its first rewind, else by what it began with."""
    return 2 if event_kind(part).lasts else 1 if part == "rewound" else 0


def _is_ruined(case: Case) -> bool:
    return any(ruin in case.open for ruin in _RUINS)


def _has_healed(case: Case) -> bool:
    """So what follows it closely has another cause."""
    return not (case.open or case.gave_up or "unsaved" in case.last)


def _joined(old: Evidence, new: Evidence) -> Evidence:
    """What was seen first is nearest to the cause. But the latest stacks say where the ranks stayed."""
    latest = new if new.stacks else old
    return Evidence(
        tensor=old.tensor or new.tensor,
        ranks=old.ranks if old.tensor or (old.ranks and not new.stacks) else new.ranks or old.ranks,
        stacks=latest.stacks,
        silent_ranks=latest.silent_ranks or new.silent_ranks,
        numbers=dict(list((old.numbers | new.numbers | old.numbers).items())[:_NUMBERS]),
        before=old.before or new.before,
    )
