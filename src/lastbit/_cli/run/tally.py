"""What `lastbit run` has learned about each function, and its table."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from lastbit._cli.collected import Collected, Entry, remarks
from lastbit._cli.run.ownership import Origin
from lastbit._render import phrases

if TYPE_CHECKING:
    from lastbit._audit.report import Report


@dataclass
class Row:
    """The calls of one function with one set of float dtypes."""

    origin: Origin
    dtypes: frozenset[str]
    calls: int = 0
    audits: int = 0
    worst: Report | None = None
    warning: str = ""  # from any call, not only the worst
    fewest_digits: float = float("inf")
    notes: dict[str, None] = field(default_factory=dict)
    reason: str = ""  # why a call that was due an audit had none

    def add(self, report: Report) -> None:
        self.audits += 1
        reasons = [phrases.reason(report)] * (report.verdict == "expected")
        self.notes.update(dict.fromkeys(reasons + remarks(report)))
        self.warning = self.warning or phrases.warning(report)
        self.fewest_digits = min(self.fewest_digits, report._fewest_digits)
        self.worst = max(self.worst or report, report, key=_severity)


def _severity(report: Report) -> tuple[float, ...]:
    return report.verdict == "faulty", *(report._worst._severity if report._worst else ())


class Tally:
    """The rows of one run, in the order of their first calls."""

    def __init__(self, keeps_values: bool) -> None:
        self._keeps_values = keeps_values
        self.lock = threading.RLock()
        self._rows: dict[tuple[Origin, frozenset[str]], Row] = {}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def count(self, origin: Origin, dtypes: frozenset[str]) -> Row:
        with self.lock:
            row = self._rows.setdefault((origin, dtypes), Row(origin, dtypes))
            row.calls += 1
        return row

    def add(self, row: Row, report: Report) -> None:
        if not self._keeps_values:  # they may be a whole model's parameters
            report = replace(report, value=None, accurate=None, _local=None)
        with self.lock:
            row.add(report)

    def collected(self, title: str) -> Collected:
        rows = self.rows
        header = ("function", "calls", "audited", *phrases.OUTPUT_COLUMNS, "verdict", "leaf")
        notes = [f"{row.origin}: {note}" for row in rows for note in _notes(row)]
        return Collected(
            title,
            (header, [_cells(row) for row in rows]),
            [_entry(row) for row in rows],
            [f"{row.origin}: {row.warning}" for row in rows if row.warning],
            notes
            if rows
            else ["lastbit: the script called no function of its own through jax.jit."],
        )


def _entry(row: Row) -> Entry:
    facts = {"dtypes": sorted(row.dtypes), "calls": row.calls, "audited": row.audits}
    return Entry(str(row.origin), row.worst, {**facts, "reason": row.reason})


def _cells(row: Row) -> list[str]:
    cells = [str(row.origin), str(row.calls), str(row.audits)]
    if row.worst and (output := row.worst._worst):
        return [*cells, *phrases.output_cells(output), row.worst.verdict, output.path]
    if not row.worst:
        return [*cells, f"not audited: {row.reason}"]
    return [
        *cells,
        "returns no floats" if row.worst._diagnosis.reference else "unknown: the time ran out",
    ]


def _notes(row: Row) -> list[str]:
    notes = list(row.notes)
    if row.audits and row.reason:
        notes.append(f"some calls were not audited: {row.reason}")
    return notes
