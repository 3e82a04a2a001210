"""`lastbit.compare`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ParamSpec

import jax

from lastbit._audit import memory
from lastbit._audit.audit import require_number, statics_of
from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import RangedCall, has_range
from lastbit._audit.domain.search import Search
from lastbit._audit.locations import sources_of
from lastbit._audit.program import Options
from lastbit._compare.comparison import Comparison
from lastbit._compare.functions import compare_functions
from lastbit._compare.ranges import compared_over
from lastbit._compare.recorded import compare_recorded
from lastbit._compare.recording import Recording
from lastbit._compare.results import require_same_structure
from lastbit._compare.side import Request, Side
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._engine.shards import spans_processes
from lastbit._engine.subject import wide_context
from lastbit._reference.metrics import metric_of, require_picker
from lastbit._render.progress import progress
from lastbit._report.comparison import Outcome

P = ParamSpec("P")


def compare(
    first: Callable[P, Any],
    second: Callable[P, Any] | Mapping[str, Any] | str | os.PathLike[str],
    *,
    jit: bool | tuple[bool, bool] = True,
    metric: str | Callable[[Any, Any], Any] | None = None,
    outputs: Callable[[Any], Any] | None = None,
    seconds: float | None = None,
    max_bytes: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, Comparison]:
    """Make a function that calls both sides, and says whether they differ by more than rounding.

    If the references of two functions agree, their difference is rounding. If they do not, the
    mathematics differs. The `Comparison` also says where the sides part. It needs no tolerance.
    With a `lastbit.between` for an argument, it is that of the input where they are farthest apart.

    Args:
        first: a function that `jax.jit` accepts.
        second: a function of the same arguments, whose result has the same structure and shapes.
            Or a recording from another framework: a mapping of names to arrays, or the path of an
            `.npz` or `.safetensors` file.
        jit: whether each side runs under `jax.jit`. `(True, False)` compares jitted with eager.
        metric, outputs, max_bytes, static_argnums, static_argnames: as in `audit`, for both sides.
        seconds: after which the comparison returns what it knows. The functions run to their end.
    """
    if not callable(first):
        raise TypeError(
            f"The first side must be a function, not a {type(first).__name__}. "
            "A recording goes second."
        )
    if not (callable(second) or isinstance(second, Mapping | str | os.PathLike)):
        raise TypeError(
            "The second side must be a function, a mapping of names to arrays, or the path of an "
            f".npz or .safetensors file, not a {type(second).__name__}."
        )
    jits = (jit, jit) if isinstance(jit, bool) else jit
    if not isinstance(jits, tuple | list) or [type(x) for x in jits] != [bool, bool]:
        raise ValueError(f"jit must be True, False, or a pair such as (True, False), not {jit!r}.")
    memory.limit_of(max_bytes)
    require_number(seconds, "seconds")
    require_picker(outputs)
    funs = [first, second] if callable(second) else [first]
    statics = statics_of(funs, static_argnums, static_argnames)
    request = Request(Options(False, True, max_bytes, metric_of(metric)), outputs, statics)
    recording = None if callable(second) else Recording.of(second)

    def at(seconds: float | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Comparison:
        is_shared = any(map(spans_processes, jax.tree.leaves((args, kwargs))))
        deadline = Deadline(seconds, is_shared)
        rows = zip(funs, jits, strict=False)
        try:
            sides = [Side(f, is_jitted, request, args, kwargs, deadline) for f, is_jitted in rows]
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "Both sides must be JAX functions. To compare with NumPy or another framework, run "
                "it yourself, and pass its arrays as the second side."
            )
            raise
        if not recording:
            _tell_apart(*sides)
            require_same_structure(*sides)
        with progress(sides[0].name, "comparing") as step:
            step("computing the references", 0.05)
            if recording:
                outcome = _with_recording(sides[0], recording)
            else:
                outcome = compare_functions(sides[0], sides[1], request.options.metric, step)
        digits = tuple(side.report.digits for side in sides)
        outcome = replace(_with_sources(outcome), correct_digits=digits)
        audits = tuple(functools.partial(getattr, side, "blamed") for side in sides)
        for audit in audits if deadline.is_set else ():  # while there is time
            audit()
        return Comparison(outcome, audits)

    def compared(*args: P.args, **kwargs: P.kwargs) -> Comparison:
        if not has_range((args, kwargs)):
            return at(seconds, args, kwargs)
        if recording:
            raise TypeError("A recording holds the results for one input, so it takes no range.")
        call, half = RangedCall(args, kwargs), seconds and seconds / 2
        searches = [Search(Ranged(fun, call, statics, outputs)) for fun in funs]
        return compared_over(searches, jits, Deadline(half), functools.partial(at, half))

    return compared


def _tell_apart(first: Side, second: Side) -> None:
    if first.name != second.name:
        return
    for side, ordinal in ((first, "first"), (second, "second")):
        how = "jitted" if side.is_jitted else "eager"
        side.name = f"the {ordinal if first.is_jitted == second.is_jitted else how} {side.name}"


def _with_recording(side: Side, recording: Recording) -> Outcome:
    reason = "The time ran out before a verdict. Allow more seconds."
    side.measure()
    if side.truth and side.truth.doubt:
        reason = f"The reference of {side.name} is not trusted. {side.truth.doubt}"
    elif side.truth:
        try:
            with wide_context():
                return compare_recorded(side, recording)
        except OutOfTime:
            pass
    return Outcome("unknown", (side.name, "the recording"), float("nan"), reason)


def _with_sources(outcome: Outcome) -> Outcome:
    found = filter(None, (outcome.divergence, outcome.parting))
    places = (place for x in found for place in (x.first, x.second, *(x.agreed or ())))
    return replace(outcome, sources=sources_of(place.location for place in places))
