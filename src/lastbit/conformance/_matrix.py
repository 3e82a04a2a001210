"""A run as a web page: primitive by dtype by backend, with no script and nothing to fetch."""

import re
from collections import Counter
from dataclasses import dataclass

from lastbit._render.page import environment
from lastbit.conformance import _table
from lastbit.conformance._cases import BAD
from lastbit.conformance._results import STATUSES, Result, Run

# Worst first. Each has a sign as well as a colour.
_SIGNS = {
    "crash": "C",
    "timeout": "T",
    "fail": "✗",
    "error": "E",
    "xfail": "k",
    "absent": "–",
    "skip": "s",
    "xpass": "!",
    "pass": "✓",
}
_MEANINGS = {
    "crash": "crashed",
    "timeout": "hung",
    "fail": "wrong result",
    "error": "raised an error",
    "xfail": "known limitation",
    "absent": "backend absent",
    "skip": "skipped",
    "xpass": "passes despite a limitation",
    "pass": "passes",
}


@dataclass(frozen=True)
class _Cell:
    status: str  # the worst
    title: str
    anchor: str
    listed: list[Result]


def render(run: Run) -> str:
    grouped: dict[tuple[str, str, str, str], list[Result]] = {}
    for r in run.results:
        grouped.setdefault((r.suite, r.group, r.dtype, r.backend), []).append(r)
    cells = {place: _cell(results, f"c{i}") for i, (place, results) in enumerate(grouped.items())}
    suites = {
        suite: (
            sorted({r.group for r in run.results if r.suite == suite}),
            sorted({r.dtype for r in run.results if r.suite == suite}, key=_natural),
        )
        for suite in dict.fromkeys(result.suite for result in run.results)
    }
    return (
        environment("lastbit.conformance")
        .get_template("matrix.html")
        .render(
            run=run,
            counts={name: run.counts(name) for name in run.backends},
            statuses=STATUSES,
            suites=suites,
            cells=cells,
            signs=_SIGNS,
            meanings=_MEANINGS,
            phrases=_table,
        )
    )


def _cell(results: list[Result], anchor: str) -> _Cell:
    counts = Counter(result.status for result in results)
    present = [status for status in _SIGNS if counts[status]]
    words = [f"{counts[status]} {status}" for status in present]
    errors = [result.judged_ulps for result in results if result.judged_ulps is not None]
    words += [f"at most {_table.ulps(max(errors))} ulps"] if errors else []
    one = results[0]
    title = f"{one.group} in {one.dtype} on {one.backend}: {', '.join(words)}"
    listed = [r for r in results if r.status in {*BAD, "xfail", "xpass", "skip"}]
    return _Cell(present[0], title, anchor, listed)


def _natural(name: str) -> list[str]:
    """So that int8 comes before int16."""
    return [part.zfill(4) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
