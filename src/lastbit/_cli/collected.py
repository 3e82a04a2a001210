"""What is shown and saved when a command makes several reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lastbit._render import phrases, terminal
from lastbit._render.styled import Styled
from lastbit._render.tables import table
from lastbit._report import storage

if TYPE_CHECKING:
    from lastbit._audit.report import Report


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    report: Report | None
    facts: dict[str, Any]  # for the JSON


@dataclasses.dataclass(frozen=True)
class Collected:
    """A table with a row for each entry, and then the entries' own reports."""

    title: str
    table: phrases.Table
    entries: Sequence[Entry]
    warnings: list[str]
    notes: list[str]

    def text(self) -> Styled:
        out = Styled()
        for warning in self.warnings:
            out.add((warning, terminal.ALARM))
        if self.entries:
            out.add_table(table(*self.table))
        for note in self.notes:
            out.add(note)
        placements = (phrases.placement(entry.report) for entry in self.entries if entry.report)
        for placement in dict.fromkeys(placements):
            out.add((placement, "dim"))
        for entry in self.entries:
            if entry.report and entry.report.findings:
                out.add()
                out.extend(terminal.findings(entry.report, entry.label))
                out.extend(terminal.repairs([phrases.repair_call(entry.report)]))
        return out

    def to_json(self) -> str:
        entries = [
            {"label": e.label, **e.facts, "report": e.report and storage.store(e.report)}
            for e in self.entries
        ]
        return storage.dumps(storage.collection(entries))

    def to_html(self) -> str:
        from lastbit._render import page

        summary = page.summary(self.title, self.table, self.warnings, self.notes)
        sections = [page.section(e.report, e.label) for e in self.entries if e.report]
        return page.document(self.title, [summary, *sections])


def remarks(report: Report) -> list[str]:
    """What a row of a table cannot show."""
    limits = [f"a limit of the reference: {limit}" for limit in report._diagnosis.limits]
    return phrases.notes(report) + limits
