"""A few figures of a value's error, weighted by its cotangent."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit._engine.arrays import LARGE, by_blocks, is_readable
from lastbit._engine.values import Pair, error_of, exact_of, finite_or_zero, in_float64, terms_of

_UNROLLED = 4  # terms, up to which XLA on CPU vectorizes a reduction with several results


class Summary(NamedTuple):
    flow: float
    weighted_size: float
    weighted_error: float
    wrong: float  # elements that are NaN or infinite on one side only
    largest_error: float = 0.0
    largest: float = 0.0
    smallest: float = math.inf  # of those that are not zero

    @property
    def relative_error(self) -> float:
        return ratio(self.weighted_error, self.weighted_size)

    @property
    def normwise_error(self) -> float:
        return 1.0 if self.wrong else min(ratio(self.largest_error, self.largest), 1.0)


def ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _sizes(xp: Any, x: Any, wrong: Any) -> Any:
    sizes = xp.abs(in_float64(xp, terms_of(exact_of(x))[0]))
    return sizes if wrong is None else finite_or_zero(xp, sizes)


def _inner(xp: Any, a: Any, b: Any) -> Any:
    return np.einsum("i,i", a.ravel(), b.ravel()) if xp is np else (a * b).sum()


@by_blocks
def _summary(xp: Any, cotangent: Any, x: Pair) -> Any:
    error, wrong = error_of(xp, x)
    gaps, sizes = xp.abs(error), _sizes(xp, x, wrong)
    row = [0.0, 0.0, 0.0, 0.0 if wrong is None else wrong.sum()]
    if cotangent is not None:
        cotangent = cotangent.astype(error.dtype, copy=False)
        weights = xp.abs(cotangent)
        row[0] = _inner(xp, cotangent, error).real
        row[1:3] = _inner(xp, weights, sizes), _inner(xp, weights, gaps)
    smallest = sizes.min(initial=np.inf) if xp is np else 0
    if smallest == 0:
        smallest = xp.where(sizes > 0, sizes, np.inf).min(initial=np.inf)
    return xp.array([*row, gaps.max(initial=0), sizes.max(initial=0), smallest], float)


@jax.jit
def _fused_summary(cotangent: Any, x: Pair) -> Any:
    """Twice as fast as NumPy, once compiled. Unlike NumPy's blocks, it stores partial sums."""
    cotangent, x = jax.tree.map(lambda y: y.reshape(_UNROLLED, -1), (cotangent, x))
    error, wrong = error_of(jnp, x)
    gaps, sizes = jnp.abs(error), _sizes(jnp, x, wrong)
    weights = jnp.zeros_like(gaps) if cotangent is None else cotangent
    sums = (weights * error).real, abs(weights) * sizes, abs(weights) * gaps, wrong.astype(float)
    columns: Any = (*sums, gaps, sizes, jnp.where(sizes > 0, -sizes, -np.inf))

    def merge(a: Any, b: Any) -> Any:
        largest = (jnp.where(p > q, p, q) for p, q in zip(a[4:], b[4:], strict=True))
        return (*map(jnp.add, a[:4], b), *largest)

    for _ in range(2):
        columns = lax.reduce(columns, (0.0,) * 6 + (-np.inf,), merge, (0,))
    return jnp.array([*columns[:-1], -columns[-1]])


def summary_of(cotangent: Any, x: Pair) -> Summary:
    size = x.program.size
    is_long = 2 * LARGE <= size <= 16 * LARGE and size % _UNROLLED == 0
    if is_long and all(map(is_readable, jax.tree.leaves((cotangent, x)))):
        return Summary._make(_fused_summary(cotangent, x).tolist())
    return merged(_summary(cotangent, x).tolist())


def merged(parts: Sequence[Sequence[float]]) -> Summary:
    figures = list(zip(*parts, strict=True))
    return Summary._make([*map(sum, figures[:4]), *map(max, figures[4:6]), min(figures[6])])


def extent_of(x: Pair) -> tuple[float, float]:
    """The largest error, which is infinite for a wrong NaN, and the largest true size."""
    summary = summary_of(None, x)
    return math.inf if summary.wrong else summary.largest_error, summary.largest
