"""A run as text for a terminal, and the phrases that the other renderers share."""

import math
from collections import Counter

from lastbit._render.tables import table
from lastbit._text import printable
from lastbit.conformance._cases import BAD
from lastbit.conformance._results import STATUSES, Result, Run
from lastbit.conformance._workers import REFERENCE_LOST

_MOST_NAMED = 20
_DETAIL_WIDTH = 200


def render(run: Run) -> str:
    counts = {name: run.counts(name) for name in run.backends}
    shown = [s for s in STATUSES if s in ("pass", "fail") or any(c[s] for c in counts.values())]
    rows = [[name, *(str(count[s]) for s in shown)] for name, count in counts.items()]
    sections = [
        [heading(run)],
        table(["backend", *shown], rows).splitlines(),
        notes(run),
        _failures(run),
        _named("Fixed since the baseline", [r for r in run.results if r.change == "fixed"]),
        _named("New since the baseline", [r for r in run.results if r.change == "new"]),
        _named("Passing despite a limitation", [r for r in run.results if r.status == "xpass"]),
        [verdict(run)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def heading(run: Run) -> str:
    cases = len(run.by_case())
    sampled = f" of {run.matching} (--all runs every one)" if run.matching > cases else ""
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    return f"{counted(cases, 'case')}{sampled}; {versions}"


def notes(run: Run) -> list[str]:
    absent = [f"{name} is absent, and was not tested. {how}" for name, how in run.absent.items()]
    lost = dict.fromkeys(r.case for r in run.results if REFERENCE_LOST in r.detail)
    unchecked = [f"{case} had no reference, which crashed or hung." for case in lost]
    return (
        absent
        + unchecked
        + [
            f"No longer needed on {entry.backend} by the {counted(entry.cases, 'case')} that ran: "
            f"{entry.source} ({entry.reason})"
            for entry in run.unneeded
        ]
    )


def verdict(run: Run) -> str:
    failing = Counter(result.backend for result in run.results if run.fails(result))
    where = ", ".join(f"{count} on {name}" for name, count in failing.items())
    noun = "failure" if run.baseline is None else "regression"
    line = f"{counted(failing.total(), noun)}: {where}." if failing else f"No {noun}s."
    if all(result.status in ("absent", "skip") for result in run.results) and not failing:
        return "Nothing ran."
    if run.baseline is None:
        return line
    others = sum(result.status in BAD and not run.fails(result) for result in run.results)
    return f"{line} Against {run.baseline}, with {counted(others, 'other failure')}."


def summary(result: Result) -> str:
    """One line on what went wrong."""
    line = result.detail.strip().partition("\n")[0]
    line = line if len(line) <= _DETAIL_WIDTH else f"{line[:_DETAIL_WIDTH]}..."
    if result.judged_ulps is None or "ulp" in line:
        return line
    return f"{ulps(result.judged_ulps)} ulps. {line}".strip()


def ulps(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}" if math.isfinite(value) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _failures(run: Run) -> list[str]:
    lines = []
    for (suite, case), results in run.by_case().items():
        wrong = [r for r in results if r.status in BAD and (run.fails(r) or r.change == "new")]
        right = [r.backend for r in results if r.measured == "pass"]
        if wrong:
            lines.append(f"{suite}: {case}" + (f" (passes on {', '.join(right)})" if right else ""))
        for result in wrong:
            change = f" ({result.change})" if result.change else ""
            lines.append(f"  {result.status} on {result.backend}{change}: {summary(result)}")
            # A run of one case is how a failure is looked into.
            if len(results) == len(run.results):
                lines += [f"    {line}" for line in result.detail.splitlines()[1:]]
            lines.append(f"    {result.command}")
    return lines


def _named(title: str, results: list[Result]) -> list[str]:
    if not results:
        return []
    lines = [f"  {r.case} on {r.backend}: {r.status}" for r in results[:_MOST_NAMED]]
    more = len(results) - _MOST_NAMED
    return [f"{title}: {len(results)}", *lines, *[f"  and {more} more (see --json)"] * (more > 0)]
