"""Reports as HTML, with no script and nothing to fetch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from lastbit._render import excerpts, layers, phrases
from lastbit._render import ranges as range_words
from lastbit._render.timeline import Timeline
from lastbit._text import printable

if TYPE_CHECKING:
    from lastbit._report.comparison import ComparisonData
    from lastbit._report.report import ReportData

_MOST_LOOPS, _MOST_RANGES, _MOST_SCOPES = 4, 8, 150


def document(title: str, parts: Sequence[Markup], kind: str = "audit") -> str:
    return str(_render("document", title=title, kind=kind, body=Markup(fragment(parts))))


def fragment(parts: Sequence[Markup]) -> str:
    """One element, whose styles reach nothing outside it."""
    return str(_render("fragment", parts=parts))


def summary(
    title: str,
    table: phrases.Table,
    warnings: list[str],
    notes: list[str],
    timelines: Sequence[tuple[str, Timeline]] = (),
) -> Markup:
    """The table that leads a page of several reports, and each row's course over its calls."""
    courses = [(label, _plots(line)) for label, line in timelines if len(line.moments) > 1]
    return _render(
        "summary", title=title, table=table, warnings=warnings, notes=notes, courses=courses
    )


def _plots(timeline: Timeline) -> Any:
    from lastbit._render import charts

    return charts.over_calls(timeline.in_order())


def plan(lines: Sequence[str], warning: str, usage: Sequence[str], patch: str | None) -> Markup:
    """A plan as it prints, how to apply it, and its patch."""
    return _render("plan", lines=lines, warning=warning, usage=usage, patch=patch)


def rewrite(
    headline: str, notes: Sequence[str], plots: Sequence[Any], source: str, patch: str | None
) -> Markup:
    return _render(
        "rewrite",
        headline=headline,
        notes=notes,
        plots=plots[:_MOST_RANGES],
        source=source,
        patch=patch,
    )


def comparison(compared: ComparisonData) -> Markup:
    from lastbit._render import charts
    from lastbit._render import comparison as words

    outcome = compared._outcome
    context = {"comparison": compared, "outcome": outcome, "words": words, "phrases": phrases}
    plot = charts.agreement(outcome.depth, outcome.verdict == "different")
    return _render("comparison", plot=plot, **context)


def section(report: ReportData, name: str | None = None) -> Markup:
    # These load JAX, which a page with no report does not need.
    from lastbit._render import charts
    from lastbit._render.listings import listings

    diagnosis = report._diagnosis
    loops = [loop for loop in diagnosis.loops if loop.steps]
    loops.sort(key=lambda loop: max(loop.digits_lost), reverse=True)
    files, hidden_lines = listings(diagnosis)
    ranges, hidden_tensors = charts.ranges(diagnosis.tensors)
    tree = layers.tree_of(diagnosis.scopes)
    hidden_scopes = layers.pruned(tree, _MOST_SCOPES)
    return _render(
        "report",
        tree=tree,
        hidden_scopes=hidden_scopes,
        depth=charts.depth(layers.layers_of(diagnosis.scopes)),
        name=report._name if name is None else name,
        report=report,
        diagnosis=diagnosis,
        files=files,
        hidden_lines=hidden_lines,
        bins=charts.histogram(report.outputs),
        curves=[charts.curve(loop) for loop in loops[:_MOST_LOOPS]],
        hidden_loops=len(loops[_MOST_LOOPS:]),
        ranges=ranges,
        hidden_tensors=hidden_tensors,
        search=range_words.summary(diagnosis.survey),
        domain=[
            range_words.plot(x, (x.typical, "blue"), (x.fewest, "red"))
            for x in (diagnosis.survey.arguments[:_MOST_RANGES] if diagnosis.survey else ())
        ],
        heat=charts.heat,
        phrases=phrases,
        excerpts=excerpts,
    )


def _render(template: str, **context: Any) -> Markup:
    return Markup(environment("lastbit._render").get_template(f"{template}.html").render(context))


@functools.cache
def environment(package: str) -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        # A file's name may hold a lone surrogate, which no page can be saved with.
        finalize=lambda x: "\n".join(map(printable, x.split("\n"))) if type(x) is str else x,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
