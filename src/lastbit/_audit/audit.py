"""`lastbit.audit`."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Real
from typing import Any, ParamSpec

from lastbit._audit import memory
from lastbit._audit.calls import caller_for, require_concrete, title_of
from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import RangedCall, has_range
from lastbit._audit.domain.search import Search
from lastbit._audit.domain.survey import surveyed
from lastbit._audit.paths import Labelled
from lastbit._audit.program import Options
from lastbit._audit.report import Report
from lastbit._audit.state import ObjectShape, names_of, split_call
from lastbit._engine.deadline import Deadline
from lastbit._engine.shards import spans_processes
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._reference.metrics import metric_of, require_picker
from lastbit._render.progress import progress

P = ParamSpec("P")


def require_number(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")


def audit(
    fun: Callable[P, Any],
    *,
    metric: str | Callable[[Any, Any], Any] | None = None,
    outputs: Callable[[Any], Any] | None = None,
    seconds: float | None = None,
    blame: bool = True,
    elementwise: bool = False,
    max_bytes: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, Report]:
    """Make `fun` return a `Report` of its rounding error, with a verdict.

    The result of `jax.jit(fun)` is compared with the reference: the same program on
    the same input values, run in float64 or wider, until its own rounding does not matter.
    The floats that `fun` changes in a flax nnx argument are judged too, unless `metric` or
    `outputs` is given. The argument itself stays as it is.

    If an argument is a `lastbit.between`, the report is that of the worst input that a search
    finds, which is `report.args`. Each element is then judged by its own size.

    Args:
        fun: a function that `jax.jit` accepts.
        metric: "kl", "top1", "rms", or a function of `(value, reference)` that returns a
            scalar. Smaller is better. It gives `report.metric`.
        outputs: a function that picks the part of the result to judge. The report is of that part.
        seconds: after which the audit returns what it knows. `fun` itself always runs to its end.
        blame: follow the error to the lines that made it. Without that, the verdict on lost
            digits is "unknown".
        elementwise: judge each element by its own size, not by the largest of its array.
        max_bytes: raise MemoryError, before anything runs, if the audit is estimated to
            need more. By default 16 GiB.
        static_argnums, static_argnames: as in `jax.jit`. Arguments that are neither
            arrays nor Python numbers are always static.
    """
    memory.limit_of(max_bytes)
    require_number(seconds, "seconds")
    require_picker(outputs)
    options = Options(elementwise, blame, max_bytes, metric_of(metric))
    statics = statics_of([fun], static_argnums, static_argnames)
    caller = caller_for(fun)
    # A metric is of what the function returns, so the state is left out.
    picker = outputs or (_returned if metric else None)
    title = title_of(fun)

    def at(options: Options, seconds: float | None, args: Any, kwargs: dict[str, Any]) -> Report:
        shape, inputs = split_call(fun, statics, args, kwargs)
        require_concrete(inputs)
        deadline = Deadline(seconds, is_shared=any(map(spans_processes, inputs)))
        part = picker if isinstance(shape, ObjectShape) else outputs
        value, program = caller.picking(part).call(shape, inputs, max_bytes)
        names = functools.partial(names_of, fun, shape, len(inputs))
        report = program.report(title, inputs, value, options, deadline, names)
        value, accurate = _returned(report.value), _returned(report.accurate)
        local = report._local and (_returned(report._local[0]), _returned(report._local[1]))
        return replace(report, value=value, accurate=accurate, _local=local, args=args)

    @functools.wraps(fun, updated=())
    def audited(*args: P.args, **kwargs: P.kwargs) -> Report:
        if not has_range((args, kwargs)):
            return at(options, seconds, args, kwargs)
        half = seconds and seconds / 2  # and the rest is for the report
        with progress(title) as step:
            step("searching the range", 0.1)
            search = Search(Ranged(fun, RangedCall(args, kwargs), statics, outputs), Deadline(half))
            search.batch.single.require_memory(max_bytes)
            errors = search.run()

        def at_point(is_at_a_root: bool, *call: Any) -> Report:
            return at(replace(options, elementwise=True, is_at_a_root=is_at_a_root), half, *call)

        return surveyed(search, errors, at_point)

    return audited


def statics_of(funs: Iterable[Callable[..., Any]], numbers: Any, names: Any) -> tuple[Any, Any]:
    """It refuses wrong ones now, and not at the first call."""
    statics = _listed(numbers), _listed(names)
    for fun in funs:
        ArgumentSplitter(fun, *statics)
    return statics


def _listed(option: Any) -> Any:
    return tuple(option) if isinstance(option, Iterable) and not isinstance(option, str) else option


def _returned(result: Any) -> Any:
    return result.parts[0] if isinstance(result, Labelled) else result
