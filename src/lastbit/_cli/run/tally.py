"""What `lastbit run` has learned about each function, and its table."""

from __future__ import annotations

import enum
import threading
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from lastbit._cli.collected import Collected, Entry, remarks
from lastbit._cli.run.ownership import Origin
from lastbit._render import phrases
from lastbit._render.timeline import Timeline

if TYPE_CHECKING:
    from lastbit._audit.report import Report

MAKERS = frozenset({"nan", "overflow"})  # the kinds of finding that make a result non-finite
_MOST_BROKEN, _MOST_EXCUSES, _MOST_NOTES = 4, 4, 48
_NOTHING = "lastbit: the script called no function of its own through jax.jit."


class Role(enum.Enum):
    """What a call had to do with the new NaNs or infinities in its result."""

    MADE = "its result turned non-finite at call {}"
    RECEIVED = "its result turned non-finite at call {}, where an argument already was"


class Audited(NamedTuple):
    call: int
    report: Report
    role: Role | None = None


@dataclass
class Row:
    """The calls of one function with one set of float dtypes."""

    origin: Origin
    dtypes: frozenset[str]
    timeline: Timeline | None
    calls: int = 0
    audits: int = 0
    worst: Audited | None = None
    broken: list[Audited] = field(default_factory=list)  # the first call of each cause
    unaudited_nan: str = ""  # the call that returned a new NaN and had no audit
    warning: str = ""  # from any call, not only the worst
    fewest_digits: float = float("inf")
    hidden_fault: str = ""  # of the call that had those
    notes: dict[str, None] = field(default_factory=dict)
    excuses: dict[str, None] = field(default_factory=dict)  # of the verdict "expected"
    reason: str = ""  # why a call that was due an audit had none

    def add(self, audited: Audited) -> None:
        report = audited.report
        self.audits += 1
        if report.verdict == "expected" and len(self.excuses) < _MOST_EXCUSES:
            self.excuses[phrases.reason(report)] = None
        if not (self.broken or audited.role):  # with a NaN, every leaf would have a remark
            for note in remarks(report)[: max(0, _MOST_NOTES - len(self.notes))]:
                self.note(note)
        self.warning = self.warning or phrases.warning(report)
        if report._fewest_digits < self.fewest_digits:
            self.fewest_digits, self.hidden_fault = report._fewest_digits, report._hidden_fault
        self.worst = max(self.worst or audited, audited, key=_severity)
        if audited.role:
            firsts: dict[object, Audited] = {}
            for each in sorted([*self.broken, audited], key=lambda each: each.call):
                firsts.setdefault(_cause(each), each)
            self.broken = list(firsts.values())[:_MOST_BROKEN]
        if self.timeline:
            self.timeline.add(audited.call, report)

    def note(self, note: str) -> None:
        self.notes[note] = None

    def missed(self, first: int, last: int, has_nan: bool, reason: str) -> None:
        """One of these calls turned non-finite, and cannot be audited."""
        calls = f"call {first}" if first == last else f"one of calls {first} to {last}"
        self.reason = reason
        if not self.unaudited_nan:  # later calls are likely to have received it
            self.note(f"its result turned non-finite at {calls}, which was not audited: {reason}")
            self.unaudited_nan = calls * has_nan

    @property
    def shown(self) -> Audited | None:
        """The first call that made a NaN or an infinity comes before any other."""
        made = [each for each in self.broken if each.role is Role.MADE]
        return next(iter(made + self.broken), self.worst)


def _severity(audited: Audited) -> tuple[float, ...]:
    report = audited.report
    return report.verdict == "faulty", *(report._worst._severity if report._worst else ())


def _cause(audited: Audited) -> object:
    findings = [f for f in audited.report.findings if f.kind in (*MAKERS, "input")]
    return audited.role, frozenset((f.location, f.argument) for f in findings)


class Tally:
    """The rows of one run, in the order of their first calls."""

    def __init__(self, keeps_values: bool, keeps_timelines: bool) -> None:
        self._keeps_values, self._keeps_timelines = keeps_values, keeps_timelines
        self.lock = threading.RLock()
        self._rows: dict[tuple[Origin, frozenset[str]], Row] = {}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def row(self, origin: Origin, dtypes: frozenset[str]) -> Row:
        timeline = Timeline() if self._keeps_timelines else None
        return self._rows.setdefault((origin, dtypes), Row(origin, dtypes, timeline))

    def count(self, row: Row) -> int:
        """The number of a new call."""
        with self.lock:
            row.calls += 1
            return row.calls

    def add(self, row: Row, audited: Audited) -> None:
        if not self._keeps_values:  # they may be a whole model's parameters
            light = replace(audited.report, value=None, accurate=None, _local=None)
            audited = audited._replace(report=light)
        with self.lock:
            row.add(audited)

    def collected(self, title: str) -> Collected:
        rows = self.rows
        header = ("function", "calls", "audited", *phrases.OUTPUT_COLUMNS, "verdict", "at", "leaf")
        notes = [f"{row.origin}: {note}" for row in rows for note in _notes(row)]
        return Collected(
            title,
            (header, [_cells(row) for row in rows]),
            [_entry(row) for row in rows],
            [f"{row.origin}: {row.warning}" for row in rows if row.warning],
            notes if rows else [_NOTHING],
        )


def _entry(row: Row) -> Entry:
    shown = row.shown
    facts = {"dtypes": sorted(row.dtypes), "calls": row.calls, "audited": row.audits}
    facts |= {"reason": row.reason, "call": shown and shown.call, "notes": _notes(row)}
    others = {each.call: each.report for each in row.broken if each is not shown}
    report, call = (shown.report, shown.call) if shown else (None, None)
    return Entry(str(row.origin), report, facts, call, others, row.timeline)


def _cells(row: Row) -> list[str]:
    cells = [str(row.origin), str(row.calls), str(row.audits)]
    if not (shown := row.shown):
        return [*cells, f"not audited: {row.reason}"]
    report = shown.report
    with_nan = (output for output in report.outputs if output._reference_has_nan)
    if output := next(with_nan, report._worst) if shown.role else report._worst:
        ending = report.verdict, f"call {shown.call}", output.path
        return [*cells, *phrases.output_cells(output), *ending]
    if not report._diagnosis.reference:
        return [*cells, "unknown: the time ran out"]
    return [*cells, "returns no floats" + f": {report.verdict}" * (report.verdict == "faulty")]


def _notes(row: Row) -> list[str]:
    notes = [each.role.value.format(each.call) for each in row.broken if each.role]
    notes = [*(notes or row.excuses), *row.notes]
    if row.audits and row.reason and not any(note.endswith(row.reason) for note in notes):
        notes.append(f"some calls were not audited: {row.reason}")
    return notes
