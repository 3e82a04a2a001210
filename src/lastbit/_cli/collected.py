"""What is shown and saved when a command makes several reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lastbit._render import phrases, terminal
from lastbit._render.styled import Styled
from lastbit._render.tables import table
from lastbit._render.timeline import Timeline
from lastbit._report import storage

if TYPE_CHECKING:
    from lastbit._audit.report import Report


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    report: Report | None
    facts: dict[str, Any]  # for the JSON
    call: int | None = None  # the number of the one that `report` is of
    others: Mapping[int, Report] = dataclasses.field(default_factory=dict)  # by call
    timeline: Timeline | None = None

    def reports(self) -> list[tuple[str, Report]]:
        """Each with its heading."""
        pairs = [(self.call, self.report), *self.others.items()]
        return [(self.label + f", call {n}" * bool(n), report) for n, report in pairs if report]

    def stored(self) -> dict[str, Any]:
        stored = {"label": self.label, **self.facts}
        stored["report"] = self.report and storage.store(self.report)
        if self.others:
            others = self.others.items()
            stored["others"] = [{"call": n, "report": storage.store(x)} for n, x in others]
        if self.timeline:
            stored["history"] = self.timeline.stored()
        return stored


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
        for heading, report in self._reports():
            if report.findings:
                out.add()
                out.extend(terminal.findings(report, heading))
                out.extend(terminal.repairs([phrases.repair_call(report)]))
        return out

    def _reports(self) -> list[tuple[str, Report]]:
        return [pair for entry in self.entries for pair in entry.reports()]

    def to_json(self) -> str:
        return storage.dumps(storage.collection([entry.stored() for entry in self.entries]))

    def to_html(self) -> str:
        from lastbit._render import page

        timelines = [(e.label, e.timeline) for e in self.entries if e.timeline]
        summary = page.summary(self.title, self.table, self.warnings, self.notes, timelines)
        sections = [page.section(report, heading) for heading, report in self._reports()]
        return page.document(self.title, [summary, *sections])


def remarks(report: Report) -> list[str]:
    """What a row of a table cannot show."""
    limits = [f"a limit of the reference: {limit}" for limit in report._diagnosis.limits]
    return phrases.notes(report) + limits
