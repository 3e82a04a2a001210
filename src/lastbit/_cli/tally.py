"""What `lastbit run` has learned about each function, and its table."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lastbit._audit import text
from lastbit._audit.tables import printable, table
from lastbit._cli.ownership import Origin

if TYPE_CHECKING:
    from lastbit._audit.report import Output, Report


@dataclass
class Row:
    """The calls of one function with one set of float dtypes."""

    origin: Origin
    calls: int = 0
    audits: int = 0
    worst: Output | None = None
    fewest_digits: float = float("inf")
    notes: dict[str, None] = field(default_factory=dict)
    reason: str = ""  # why a call that was due an audit had none

    def add(self, report: Report) -> None:
        self.audits += 1
        self.notes.update(dict.fromkeys(text.notes(report)))
        self.fewest_digits = min(self.fewest_digits, report._fewest_digits)
        outputs = filter(None, (self.worst, report._worst))
        self.worst = max(outputs, key=lambda output: output._severity, default=None)


class Tally:
    """The rows of one run, in the order of their first calls."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._rows: dict[tuple[Origin, frozenset[str]], Row] = {}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def count(self, origin: Origin, dtypes: frozenset[str]) -> Row:
        with self.lock:
            row = self._rows.setdefault((origin, dtypes), Row(origin))
            row.calls += 1
        return row

    def __str__(self) -> str:
        if not self._rows:
            return "lastbit: the script called no function of its own through jax.jit."
        header = ("function", "calls", "audited", *text.OUTPUT_COLUMNS, "leaf")
        lines = [table(header, [_cells(row) for row in self.rows])]
        for row in self.rows:
            lines += [printable(f"{row.origin}: {note}") for note in _notes(row)]
        return "\n".join(lines)


def _cells(row: Row) -> list[str]:
    cells = [str(row.origin), str(row.calls), str(row.audits)]
    if row.worst:
        return [*cells, *text.output_cells(row.worst), row.worst.path]
    return [*cells, "returns no floats" if row.audits else f"not audited: {row.reason}"]


def _notes(row: Row) -> list[str]:
    notes = list(row.notes)
    if row.audits and row.reason:
        notes.append(f"some calls were not audited: {row.reason}")
    return notes
