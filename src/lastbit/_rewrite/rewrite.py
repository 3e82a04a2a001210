"""`lastbit.rewrite`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lastbit._audit.audit import require_number, statics_of
from lastbit._audit.calls import name_of, require_concrete
from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import RangedCall
from lastbit._audit.domain.search import Search
from lastbit._engine.deadline import Deadline
from lastbit._formats import is_complex, precision
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._patches.files import NoPatch
from lastbit._patches.versions import Trace, Version, diff_of
from lastbit._render import ranges as words
from lastbit._render.progress import progress
from lastbit._rewrite import standalone
from lastbit._rewrite.formulas.population import Population
from lastbit._rewrite.improving import LONGEST, Improver, searched
from lastbit._rewrite.judging import FormulaJudge, Judge, Marks, RangeJudge, SampleJudge
from lastbit._rewrite.placing import Placer, with_shape_of
from lastbit._rewrite.reading import Reading
from lastbit._rewrite.result import Rewrite
from lastbit._rewrite.spelling import namer_of

_WORST_CALLS, _RANDOM_CALLS = 6, 18  # of a range, at which to watch a function's formulas
_WIDEN = "lastbit.repair can widen it instead."


class _Candidate(NamedTuple):
    function: Callable[..., Any]
    source: str
    files: dict[str, tuple[bytes, bytes]] | None = None
    why_no_patch: str = ""


class _Attempt(NamedTuple):
    """The `candidates` are the same rewriting, written in different ways, the best way first."""

    judge: Judge
    candidates: list[_Candidate]
    obstacles: Sequence[str]


def _of_a_trace(edited: Trace) -> _Candidate:
    version, source = edited.version, standalone.written(edited)
    try:
        return _Candidate(version.fun, source, version.changes)
    except NoPatch as why:
        return _Candidate(version.fun, source, None, str(why))


def _is_a_formula(reading: Reading) -> bool:
    dtypes = {aval.dtype for aval in reading.jaxpr.in_avals + reading.jaxpr.out_avals}
    is_real = len(dtypes) == 1 and all(
        has_float_dtype(a) and not is_complex(a.dtype) for a in reading.jaxpr.out_avals
    )
    roots = reading.outputs
    is_closed = all(
        x.leaves and x.leaves <= set(reading.arguments) and x.size <= LONGEST for x in roots
    )
    return bool(roots) and is_real and is_closed and dtypes.pop().itemsize > 1


def _as_a_formula(
    trace: Trace,
    reading: Reading,
    population: Population,
    sources: Sequence[Any],
    judges_gradient: bool,
    deadline: Deadline,
) -> _Attempt:
    found = (
        searched(x, population, True, judges_gradient, deadline)
        for x in dict.fromkeys(reading.outputs)
        if x.args
    )
    faults = list(filter(None, found))
    changes = [change for change in faults if change.new is not change.old]
    obstacles = ["The search found no better form of it."] * (len(changes) < len(faults))
    judge, candidates, why = FormulaJudge(trace, reading.outputs, population, sources), [], ""
    if changes:
        try:
            edits = Placer(trace, reading, changes[0].points).edits(*(x[:2] for x in changes))
            candidates.append(_of_a_trace(trace.edited(edits)))
        except NoPatch as error:
            why = str(error)
        forms = {old: with_shape_of(old, new, reading) for old, new, _ in changes}
        try:
            source, function = standalone.generated(
                trace, reading.arguments, [forms.get(x, x) for x in reading.outputs]
            )
        except NoPatch as error:
            obstacles += [why, str(error)] * (not candidates)
        else:
            if candidates and not standalone.is_a_definition(trace.version.original):
                candidates[0] = candidates[0]._replace(source=source)
            why = why or "An edit of the source did not give the same formula."
            candidates.append(_Candidate(function, source, None, why))
    return _Attempt(judge, candidates, obstacles)


def _as_a_program(
    trace: Trace,
    call: RangedCall,
    statics: tuple[Any, Any],
    judges_gradient: bool,
    deadline: Deadline,
) -> _Attempt:
    fun, calls = trace.version.original, [trace.inputs]
    if call.ranges:
        search = Search(Ranged(fun, call, statics))
        errors = search.run()
        kinds = ["needless", "lost"][not errors.needless.any() :]
        points = [
            *(p for kind in kinds for p in search.worst(errors, kind, _WORST_CALLS).points),
            *errors.points[errors.is_judged][:_RANDOM_CALLS],
        ]
        calls = [
            ArgumentSplitter(fun, *statics).split(*search.call_at(point))[1] for point in points
        ]
    improver = Improver(calls, judges_gradient, deadline)
    edited = improver.improved(trace)
    candidates = [_of_a_trace(edited)] if edited is not trace else []
    # A product may underflow even in the reference, where the sum of its logarithms does not.
    if call.ranges:
        if candidates and search.has_doubts(errors):
            other = Search(Ranged(candidates[0].function, call, statics))
            search = search if other.has_doubts(other.run()) else other
        return _Attempt(
            RangeJudge(trace, search, calls * improver.has_where), candidates, improver.obstacles
        )
    judge = SampleJudge(trace, fun, statics, improver.has_where)
    if candidates and judge.doubt:
        judge = SampleJudge(trace, candidates[0].function, statics, improver.has_where)
    doubts = [f"The digits cannot be measured. {judge.doubt}"] * bool(judge.doubt)
    return _Attempt(judge, candidates * (not doubts), doubts or improver.obstacles)


def _notes(before: Marks, after: Marks, full: float, has_ranges: bool) -> list[str]:
    what = "points" if after.slope_digits is not None or has_ranges else "calls"
    notes = [f"It was judged at {after.points:,} {what} that the search did not use."]
    if has_ranges and after.digits < full - 2:
        notes.append(words.shares(before.lossy, after.lossy, after.profiles))
    if after.root_digits is not None:
        notes.append(
            "The digits leave out the inputs near a root, where the problem is ill-conditioned: "
            f"rounding the input would cost half of them. There it has {after.root_digits:.1f}."
        )
    if after.broken:
        notes.append(
            f"Its gradient is not finite at {max(after.broken, 0.001):.1%} of them, where the true one is."
        )
    elif after.slope_digits is not None:
        notes.append(
            f"Its gradient has {min(after.slope_digits, full):.1f} digits or more, where conditioning allows."
        )
    return notes


def _unchanged(
    trace: Trace, before: Marks, full: float, obstacles: Sequence[str], judges_gradient: bool
) -> Rewrite:
    reason, notes = " ".join(dict.fromkeys(filter(None, obstacles))), []
    why = reason
    if math.isnan(before.digits):
        reason = why = reason or "Its true value is not a finite number at these inputs."
    elif before.digits > full - 1 and not before.broken:
        reason = "It loses no digit there."
        if (
            (before.slope_digits or 0) < full - 2
            and before.slope_digits is not None
            and not judges_gradient
        ):
            notes.append(
                f"Its gradient has only {before.slope_digits:.1f} digits. To mend that, pass gradient=True."
            )
    else:
        why = reason or "It has no formula that another form would mend."
        reason = f"{why} {_WIDEN}"
    source = ""
    with contextlib.suppress(NoPatch):
        source = standalone.written(trace)
    fun = trace.version.original
    return Rewrite(
        source,
        None,
        before.digits,
        before.digits,
        reason,
        name_of(fun),
        tuple(notes),
        why,
        before.profiles,
        before.profiles,
        fun,
    )


def _result(trace: Trace, attempt: _Attempt, has_ranges: bool, judges_gradient: bool) -> Rewrite:
    fun, floats = trace.version.original, filter(has_float_dtype, trace.jaxpr.out_avals)
    full = min((precision(aval.dtype) for aval in floats), default=math.inf) * math.log10(2)
    before = attempt.judge(fun)
    for function, source, files, why in attempt.candidates:
        if (after := attempt.judge(function)).is_better_than(before, judges_gradient):
            notes = _notes(before, after, full, has_ranges)
            notes += dict.fromkeys(attempt.obstacles) if after.digits < full - 1 else ()
            patch = diff_of(files) if files else None
            return Rewrite(
                source,
                patch,
                before.digits,
                after.digits,
                "",
                name_of(fun),
                tuple(notes),
                why,
                before.profiles,
                after.profiles,
                function,
                files,
            )
    worse = ["The best form that the search found is no better at other points."] * bool(
        attempt.candidates
    )
    return _unchanged(trace, before, full, [*worse, *attempt.obstacles], judges_gradient)


def rewrite(
    fun: Callable[..., Any],
    *,
    gradient: bool = False,
    seconds: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Rewrite]:
    """Make `fun` return a `Rewrite`: the same mathematics, in a form that keeps its digits.

    The arguments are arrays of sample points, or `lastbit.between`. The result is plain JAX code in
    the same dtype, with an accurate gradient. It is returned only if it is better at points that
    the search did not use. Otherwise `fun` comes back unchanged, with the reason.

    Args:
        gradient: also rewrite a function whose values are accurate, if its gradient is not.
            A gradient that is NaN is always mended.
        seconds: after which the search stops, and judges the best form so far.
        static_argnums, static_argnames: as in `jax.jit`.
    """
    require_number(seconds, "seconds")
    statics = statics_of([fun], static_argnums, static_argnames)

    @functools.wraps(fun, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Rewrite:
        deadline, call = Deadline(seconds), RangedCall(args, kwargs)
        stand_ins = [np.full(x.shape, x.ends[1]) for x in call.ranges]
        shape, inputs = ArgumentSplitter(fun, *statics).split(*call.at(stand_ins))
        require_concrete(inputs)
        ranges = dict(zip(map(id, stand_ins), call.ranges, strict=True))
        with progress(name_of(fun), "rewriting") as step:
            step("searching for a better form", 0.1)
            trace = Version(fun).trace(shape, inputs)
            reading, attempt = Reading(trace.jaxpr, namer_of(trace)), None
            if _is_a_formula(reading):
                pairs = zip(inputs, trace.jaxpr.in_avals, strict=True)
                sources = [
                    ranges.get(id(x)) or np.asarray(x).astype(aval.dtype) for x, aval in pairs
                ]
                if not (population := Population(reading.arguments, sources)).is_empty:
                    attempt = _as_a_formula(trace, reading, population, sources, gradient, deadline)
            attempt = attempt or _as_a_program(trace, call, statics, gradient, deadline)
            step("judging it", 0.8)
            return _result(trace, attempt, bool(call.ranges), gradient)

    return rewritten
