"""The audit of a range: which of the search's points to report on, and what to say of the rest."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._audit.domain.search import Errors, Search
from lastbit._audit.domain.space import Axis, Points
from lastbit._audit.report import Report
from lastbit._formats import FLOAT64
from lastbit._render import ranges as words
from lastbit._report.findings import Profile, Survey

# Of whether conditioning explains the error, and the arguments.
Audit = Callable[[bool, tuple[Any, ...], dict[str, Any]], Report]

_BINS = 96
_MOST_KEPT = 64  # elements of an argument
_EVEN = 100  # the ratio of the bounds, up to which a plot's axis is by value


def digits_of(lost: np.ndarray, bits: int) -> np.ndarray:
    return np.clip(math.log10(2) * bits - np.log10(np.maximum(lost, 1)), 0, None)


def binned(profile: Profile, axis: Axis, column: Points, digits: np.ndarray) -> Profile:
    """With the `digits` at these values of the range."""
    sizes = sorted(map(abs, (axis.low, axis.high)))
    shares = np.linspace(0, 1, _BINS + 1)
    if axis.low * axis.high > 0 and sizes[1] <= _EVEN * sizes[0]:
        edges = axis.index(axis.low * (1 - shares) + axis.high * shares)
    else:
        edges = np.array([int(axis.last) * i // _BINS for i in range(_BINS + 1)], np.uint64)
    bins = np.searchsorted(edges[1:-1], column, side="right")
    groups = [digits[bins == i] for i in range(_BINS)]
    return replace(
        profile,
        edges=tuple(axis.values(edges).astype(FLOAT64).tolist()),
        fewest=tuple(round(float(x.min()), 2) if len(x) else math.nan for x in groups),
        typical=tuple(round(float(np.median(x)), 2) if len(x) else math.nan for x in groups),
    )


def arguments_at(search: Search, point: Points) -> list[Profile]:
    rows = zip(search.batch.names, search.space.axes, search.space.values(point[None]), strict=True)
    return [
        Profile(
            name,
            a.given.low,
            a.given.high,
            a.dtype.name,
            a.given.shape,
            tuple(x.astype(FLOAT64).ravel()[:_MOST_KEPT].tolist()),
        )
        for name, a, x in rows
    ]


def profiles(search: Search, errors: Errors, point: Points) -> tuple[Profile, ...]:
    judged, space = errors.is_judged, search.space
    digits = digits_of(errors.lost[judged], search.bits)
    rows = zip(arguments_at(search, point), space.axes, space.starts, strict=True)
    return tuple(binned(of, axis, errors.points[judged, start], digits) for of, axis, start in rows)


def candidates(search: Search, errors: Errors, worst: Points) -> Iterator[Points]:
    """A fault comes before a greater loss that conditioning explains."""
    if errors.needless.any():
        yield search.worst(errors, "needless").points[0]
    yield from errors.points[errors.is_undefined][:1]
    yield worst
    if search.has_doubts(errors):
        doubtful = errors.points[errors.is_unsettled]
        yield doubtful[np.argsort(doubtful[:, 0])[len(doubtful) // 2]]


def surveyed(search: Search, errors: Errors, audit: Audit) -> Report:
    """The report of the first fault, or else of a doubt, or else of the largest error."""
    top = search.worst(errors)
    reports: dict[bytes, tuple[Report, Points]] = {}
    for point in candidates(search, errors, top.points[0]):
        if point.tobytes() not in reports:
            is_at_a_root = np.array_equal(point, top.points[0]) and top.is_at_a_root[0]
            report = audit(bool(is_at_a_root), *search.call_at(point))
            reports[point.tobytes()] = report, point
            if report.verdict == "faulty":
                break

    def badness(item: tuple[Report, Points]) -> tuple[bool, bool, float]:
        return item[0].verdict == "faulty", not item[0].trusted, item[0].digits_lost

    report, point = max(reports.values(), key=badness)
    notes = search.notes(errors)
    if errors.is_undefined.any() and not any(x._reference_has_nan for x in report.outputs):
        undefined = arguments_at(search, errors.points[errors.is_undefined][0])
        notes.append(words.undefined(undefined))
    fewest = float(digits_of(top.lost, search.bits)[0])
    if (
        report.verdict == "faulty"
        and top.is_at_a_root[0]
        and top.lost[0] > 10 ** (report.digits_lost + 1)
    ):
        notes.append(words.ill_conditioned(arguments_at(search, top.points[0]), fewest))
    survey = Survey(
        profiles(search, errors, point),
        errors.distinct,
        search.is_complete,
        search.is_cut,
        float((errors.lost[: search.sampled] > 10).mean()),
    )
    diagnosis = replace(report._diagnosis, survey=survey, notes=(*report._diagnosis.notes, *notes))
    if search.is_cut and report.verdict in ("accurate", "expected"):
        diagnosis = replace(diagnosis, verdict="unknown", reason=words.OUT_OF_TIME)
    return replace(report, _diagnosis=diagnosis)
