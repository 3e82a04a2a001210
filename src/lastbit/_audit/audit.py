"""`lastbit.audit`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec

from lastbit._audit import memory
from lastbit._audit.calls import caller_for, name_of
from lastbit._audit.report import Report
from lastbit._interpreter.arguments import ArgumentSplitter

P = ParamSpec("P")


def audit(
    fun: Callable[P, Any],
    *,
    blame: bool = True,
    elementwise: bool = False,
    max_bytes: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, Report]:
    """Make `fun` return a `Report` of its rounding error.

    The result of `jax.jit(fun)` is compared with the reference: the same program on
    the same input values, run in float64 or wider, until its own rounding does not matter.

    Args:
        fun: a function that `jax.jit` accepts.
        blame: where digits are lost, find the lines that lost them.
        elementwise: judge each element by its own size, not by the largest of its array.
        max_bytes: raise MemoryError, before anything runs, if the audit is estimated to
            need more. By default 16 GiB.
        static_argnums, static_argnames: as in `jax.jit`. Arguments that are neither
            arrays nor Python numbers are always static.
    """
    memory.limit_of(max_bytes)
    splitter = ArgumentSplitter(fun, static_argnums, static_argnames)
    caller = caller_for(fun)

    @functools.wraps(fun, updated=())
    def audited(*args: P.args, **kwargs: P.kwargs) -> Report:
        shape, inputs = splitter.split(args, kwargs)
        value, program = caller.call(shape, inputs, max_bytes)
        return program.report(name_of(fun), inputs, value, elementwise, blame, max_bytes)

    return audited
