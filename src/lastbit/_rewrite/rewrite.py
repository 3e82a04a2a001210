"""`lastbit.rewrite`."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lastbit._audit.audit import require_number, statics_of
from lastbit._audit.calls import name_of, require_concrete
from lastbit._audit.domain.between import RangedCall
from lastbit._engine.deadline import Deadline
from lastbit._formats import precision
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._patches.files import NoPatch
from lastbit._patches.versions import Trace, Version, diff_of
from lastbit._render import ranges as words
from lastbit._render.progress import progress
from lastbit._rewrite.attempts import Attempt, Rewriter
from lastbit._rewrite.excerpts import source_of
from lastbit._rewrite.judging import Marks
from lastbit._rewrite.result import Rewrite

_NO_BETTER = "The best form that the search found is no better at other points."


def _notes(before: Marks, after: Marks, full: float, has_ranges: bool) -> Iterator[str]:
    what = "points" if after.slope_digits is not None or has_ranges else "nearby calls"
    yield f"It was judged at {after.points:,} {what} that the search did not use."
    if has_ranges and after.digits < full - 2:
        yield words.shares(before.lossy, after.lossy, after.profiles)
    if after.root_digits is not None:
        yield (
            "The digits leave out the inputs near a root, where the problem is ill-conditioned: "
            f"rounding the input would cost half of them. There it has {after.root_digits:.1f}."
        )
    if after.broken:
        share = f"{max(after.broken, 0.001):.1%}"
        yield f"Its gradient is not finite at {share} of the points, where the true one is."
    elif after.slope_digits is not None:
        digits = min(after.slope_digits, full)
        yield f"Its gradient has {digits:.1f} digits or more, where conditioning allows."
        if after.part_digits < digits - 1:
            yield (
                "That is beside its largest component. A far smaller partial derivative may have "
                f"only {after.part_digits:.1f} digits of its own."
            )


def _unchanged(
    trace: Trace, before: Marks, full: float, obstacles: Sequence[str], judges_gradient: bool
) -> Rewrite:
    why, notes = " ".join(dict.fromkeys(obstacles)), []
    if math.isnan(before.digits):
        reason = why = why or "Its true value is not a finite number at these inputs."
    elif before.digits >= full - 1 and not before.broken:
        reason = "It loses no digit there."
        if before.slope_digits is not None and before.slope_digits < full - 2:
            advice = why if judges_gradient else "To mend that, pass gradient=True."
            notes.append(f"Its gradient has only {before.slope_digits:.1f} digits. {advice}")
    else:
        why = why or "It has no formula that another form would mend."
        reason = why + " lastbit.repair can widen it instead." * (before.digits < full - 1)
    source = ""
    with contextlib.suppress(NoPatch):
        source = source_of(trace)
    fun, digits, profiles = trace.version.original, before.digits, before.profiles
    return Rewrite(
        source,
        None,
        digits,
        digits,
        reason,
        name_of(fun),
        tuple(notes),
        why,
        profiles,
        profiles,
        fun,
    )


def _result(trace: Trace, attempt: Attempt, has_ranges: bool, judges_gradient: bool) -> Rewrite:
    fun, floats = trace.version.original, filter(has_float_dtype, trace.jaxpr.out_avals)
    full = min((precision(aval.dtype) for aval in floats), default=math.inf) * math.log10(2)
    before = attempt.judge(fun)
    for function, source, files, why in attempt.candidates:
        if (after := attempt.judge(function)).is_better_than(before, judges_gradient):
            obstacles = dict.fromkeys(attempt.obstacles if after.digits < full - 1 else ())
            return Rewrite(
                source=source,
                patch=diff_of(files) if files else None,
                digits_before=before.digits,
                digits=after.digits,
                reason="",
                function=function,
                _name=name_of(fun),
                _notes=(*_notes(before, after, full, has_ranges), *obstacles),
                _why_no_patch=why,
                _before=before.profiles,
                _after=after.profiles,
                _files=files,
            )
    obstacles = dict.fromkeys([*[_NO_BETTER] * bool(attempt.candidates), *attempt.obstacles])
    return _unchanged(trace, before, full, list(obstacles), judges_gradient)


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
        by_id = dict(zip(map(id, stand_ins), call.ranges, strict=True))
        ranges = [by_id.pop(id(x), None) for x in inputs]
        if by_id:
            raise TypeError("A static argument cannot be a range.")
        with progress(name_of(fun), "rewriting") as step:
            step("searching for a better form", 0.1)
            trace = Version(fun, statics).trace(shape, inputs)
            attempt = Rewriter(trace, call, ranges, statics, gradient, deadline).attempt()
            step("judging it", 0.8)
            return _result(trace, attempt, bool(call.ranges), gradient)

    return rewritten
