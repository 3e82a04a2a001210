"""Reports for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from lastbit._render import phrases, ranges
from lastbit._render.excerpts import SourceLine, Sources, excerpt
from lastbit._render.styled import Styled
from lastbit._render.tables import table
from lastbit._report.findings import Finding
from lastbit._text import printable

if TYPE_CHECKING:
    from lastbit._report.report import ReportData, SweepRow

ALARM = "bold red"
COLOURS = {"good": "bold green", "fair": "bold yellow", "poor": ALARM}
_INDENT = "   "
_LABEL = 10  # columns
_WIDTH = 96  # of prose


def report(report: ReportData, repair: str | None = None) -> Styled:
    """The whole report. `repair` takes the place of the Python call that ends it."""
    out = findings(report, report._name)
    budget = [phrases.layers_table(report), phrases.loop_table(report)]
    if not report.findings:
        budget.insert(0, phrases.lines_table(report))
    for header, rows in budget if report.verdict != "accurate" or budget[-2][1] else ():
        if rows:
            out.add()
            out.add_table(table(header, rows))
    if report.outputs:
        out.add()
        out.add_table(table(*phrases.outputs_table(report)))
    for note in phrases.notes(report):
        out.add(note)
    if placement := phrases.placement(report):
        out.add((placement, "dim"))
    if limits := report._diagnosis.limits:
        out.add()
        out.add((f"Limits of the reference, which ran in {report._diagnosis.reference}:", "bold"))
        for limit in limits:
            out.add(f"- {limit}")
    out.extend(repairs([phrases.repair_call(report) if repair is None else repair]))
    return out


def repairs(calls: Sequence[str]) -> Styled:
    """A paragraph of the calls that are not empty, or nothing."""
    out = Styled()
    if any(calls):
        out.add()
    for call in filter(None, calls):
        out.add(phrases.TO_REPAIR, (call, "green"))
    return out


def findings(report: ReportData, name: str) -> Styled:
    """The verdict and the findings, without the table."""
    out = Styled()
    if not report.trusted:
        out.add((phrases.warning(report), ALARM))
    out.add((name, "bold"), (phrases.headline(report), COLOURS[phrases.grade(report)]))
    for line in (
        *wrapped(phrases.reason(report)),
        *wrapped(phrases.metric(report)),
        *wrapped(ranges.summary(report._diagnosis.survey)),
    ):
        out.add(line)
    for rank, finding in enumerate(report.findings, 1):
        out.add()
        _finding(out, rank, finding, report._diagnosis.sources)
    return out


def sweep(rows: Sequence[SweepRow]) -> Styled:
    out = Styled()
    for row in rows:
        if not row.report.trusted:
            out.add((f"{row.dtype.name}: {phrases.warning(row.report)}", ALARM))
    out.add_table(table(*phrases.sweep_table(rows)))
    return out


def _finding(out: Styled, rank: int, finding: Finding, sources: Sources) -> None:
    out.add(
        (f"{rank}. {finding.kind}", ALARM),
        " ",
        (phrases.subject(finding), "cyan"),
        f": {phrases.share(finding)}, {phrases.direction(finding.backward)}",
    )
    _excerpt(out, excerpt(finding.location, sources))
    for line in wrapped(finding.detail):
        out.add(_INDENT, line)
    for label, words, code in phrases.facts(finding):
        out.add(_INDENT, (label.ljust(_LABEL), "dim"), words, (code and f"  {code}", "dim"))
    for i, line in enumerate(wrapped(finding.advice, _WIDTH - _LABEL)):
        out.add(_INDENT, (("" if i else "advice").ljust(_LABEL), "dim"), (line, "green"))


def _excerpt(out: Styled, lines: Sequence[SourceLine]) -> None:
    width = max((len(str(line.number)) for line in lines), default=0)
    for number, before, marked, after in lines:
        out.add(_INDENT, (f"{number:>{width}} | ", "dim"), before, (marked, ALARM), after)
        if marked:
            carets = " " * cell_len(before) + "^" * cell_len(marked)
            out.add(_INDENT, (f"{'':{width}} | ", "dim"), (carets, ALARM))


def wrapped(prose: str, width: int = _WIDTH) -> list[str]:
    return textwrap.wrap(printable(prose), width, break_long_words=False, break_on_hyphens=False)
