"""`lastbit.sweep`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._audit.calls import Caller, caller_for, name_of, require_concrete
from lastbit._audit.domain.between import has_range
from lastbit._audit.program import Options, float64_words, results_of, rounded_like
from lastbit._audit.report import Sweep
from lastbit._engine.shards import placed_like, to_host
from lastbit._formats import FLOAT32, FLOAT64, complex_dtype, is_complex, is_inexact
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape
from lastbit._reference.leaves import Terms, distance, largest, reference_terms
from lastbit._report.report import SweepRow
from lastbit._transforms.number import DoubleDouble

P = ParamSpec("P")


def sweep(
    fun: Callable[P, Any],
    dtypes: Iterable[Any] = ("float32", "float16", "bfloat16"),
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[P, Sweep]:
    """Make `fun` return its error in each of `dtypes`, split by cause.

    For each dtype, every float argument is rounded to it and the call is audited. A row
    has `dtype`, `report`, and four absolute errors: `total_error`, `input_error`,
    `computation_error` and `least_error`. The rows print as a table.

    Args:
        fun: a function that `jax.jit` accepts.
        dtypes: real float dtypes. The row of float64 runs with x64 on, and the others with it off.
        static_argnums, static_argnames: as in `jax.jit`.
    """
    splitter = ArgumentSplitter(fun, static_argnums, static_argnames, whole=(DoubleDouble,))
    chosen = [
        float_dtype(d)
        for d in (
            dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
        )
    ]
    if not chosen:
        raise ValueError("A sweep needs at least one dtype.")
    widest = FLOAT64 if FLOAT64 in chosen else FLOAT32
    caller = caller_for(fun)

    @functools.wraps(fun, updated=())
    def swept(*args: P.args, **kwargs: P.kwargs) -> Sweep:
        if has_range((args, kwargs)):
            raise TypeError("A sweep takes arrays. Audit a range in each dtype instead.")
        shape, inputs = splitter.split(args, kwargs)
        if any(isinstance(x, DoubleDouble) for x in inputs):
            raise TypeError("A sweep rounds plain arrays. Pass x.to_array() for a DoubleDouble.")
        require_concrete(inputs)
        if not any(map(_is_float, inputs)):
            raise ValueError(f"{name_of(fun)} has no float argument for a sweep to round.")
        with jax.enable_x64(widest == FLOAT64 or jax.enable_x64.value):
            baseline = _Baseline(caller, name_of(fun), shape, inputs, widest)
            return Sweep(baseline.row(dtype) for dtype in chosen)

    return swept


def float_dtype(name: Any) -> np.dtype:
    """The real float dtype that `name` stands for."""
    try:
        dtype = jnp.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if (
        name is None
        or dtype is None
        or not jnp.issubdtype(dtype, jnp.floating)
        or dtype.itemsize > 8
    ):
        raise ValueError(
            f"{name!r} is not a real float dtype. Use float64, float32, float16 or bfloat16."
        )
    return dtype


class _Baseline:
    """The exact results of one call, against which each dtype is judged.

    They all come from one trace, at the widest dtype, so that a constant that a narrow
    dtype damages counts against its computation and not against its inputs.
    """

    def __init__(
        self, caller: Caller, name: str, shape: CallShape, inputs: Sequence[Any], widest: np.dtype
    ) -> None:
        self._caller, self._name, self._shape, self._inputs = caller, name, shape, inputs
        traced = _rounded(inputs, widest)
        self._program = caller.program(shape, traced)
        self._others = self._program.subject.as_traced(traced)
        self._truth = self._exact(inputs)

    def _exact(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """The references for `inputs`, whose floats enter with all their digits."""
        pairs = zip(_rounded(inputs, FLOAT64), self._others, strict=True)
        with jax.enable_x64(True):
            wide = [jnp.asarray(x) if _is_float(x) else other for x, other in pairs]
        return self._program.references(wide)

    def row(self, dtype: np.dtype) -> SweepRow:
        inputs = _rounded(self._inputs, dtype)
        with jax.enable_x64(dtype == FLOAT64 or any(map(is_long_integer, inputs))):
            value, program = self._caller.call(self._shape, inputs)
            report = program.report(self._name, inputs, value, Options(blame=False))
        errors, correctly_rounded = np.zeros(4), True
        results = zip(results_of(value), self._exact(inputs), self._truth, strict=True)
        for result, on_rounded, on_original in results:
            if not is_inexact(result.dtype):
                continue
            got, best = float64_words(result), float64_words(rounded_like(result, on_original))
            moved, truth = reference_terms(on_rounded), reference_terms(on_original)
            gaps = [_gap(got, truth), _gap(moved, truth), _gap(got, moved), _gap(best, truth)]
            errors = np.maximum(errors, gaps)
            correctly_rounded = correctly_rounded and _gap(got, best) == 0
        total, from_inputs, from_computation, least = errors.tolist()
        return SweepRow(
            dtype, report, total, from_inputs, from_computation, least, correctly_rounded
        )


def _gap(a: Terms, b: Terms) -> float:
    return largest(distance(a, b))


def _is_float(x: Any) -> bool:
    return is_inexact(x.dtype) if hasattr(x, "dtype") else isinstance(x, float | complex)


def is_long_integer(x: Any) -> bool:
    """Whether 32 bits cannot hold all of it."""
    dtype = getattr(x, "dtype", np.dtype(int) if type(x) is int else None)
    if dtype not in (np.int64, np.uint64):
        return False
    held = to_host(x)
    return not np.array_equal(held, held.astype(f"{dtype.kind}4"))


def _rounded(inputs: Sequence[Any], dtype: np.dtype) -> list[Any]:
    return [placed_like(round_input(to_host(x), dtype), x) if _is_float(x) else x for x in inputs]


def round_input(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`x` in `dtype`, or in the complex dtype whose parts are `dtype`."""
    if is_complex(x.dtype):
        if dtype not in (FLOAT32, FLOAT64):
            raise ValueError(f"There is no complex {dtype}. Use float32 or float64.")
        dtype = complex_dtype(dtype)
    with np.errstate(over="ignore"):
        return x.astype(dtype)
