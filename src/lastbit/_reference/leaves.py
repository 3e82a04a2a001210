"""One float result and its reference, as exact sums of float64 terms.

The functions that take `xp` run in NumPy, or on the devices of a large array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lastbit._engine.arrays import anywhere
from lastbit._engine.shards import to_host
from lastbit._engine.values import finite_or_zero, in_float64
from lastbit._formats import is_complex
from lastbit._words import Words

Terms = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Leaf:
    """A result of `dtype`. `value` and `reference` have an item for each of its words."""

    path: str
    dtype: np.dtype
    value: Sequence[Any]
    reference: Sequence[Words]
    reference_bits: int
    noise: float  # an estimate of the reference's own largest error


def widen(arrays: Sequence[Any], xp: Any = np) -> Terms:
    """Each array in float64 or complex128, with its subnormals."""
    if xp is not np:
        return tuple(in_float64(xp, a) for a in arrays)
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return tuple(
            to_host(a).astype(np.complex128 if is_complex(a.dtype) else np.float64, copy=False)
            for a in arrays
        )


def total(terms: Sequence[np.ndarray], xp: Any = np) -> np.ndarray:
    """The sum of `terms`, to float64's precision however much they cancel.

    Ogita, Rump and Oishi's SumK: each pass of error-free additions gains a word.
    """
    terms = list(terms)
    for _ in range(len(terms) - 2):
        for i in range(1, len(terms)):
            a, b = terms[i - 1], terms[i]
            terms[i] = s = a + b
            b_part = s - a
            terms[i - 1] = xp.where(xp.isfinite(s), (a - (s - b_part)) + (b - b_part), 0)
    return xp.asarray(sum(terms[1:], terms[0]))


def distance(a: Terms, b: Terms, xp: Any = np) -> np.ndarray:
    """|a - b| by element: 0 where both are the same NaN or infinity, inf where only one is."""
    with np.errstate(all="ignore"):
        gap = xp.abs(total([*a, *(-term for term in b)], xp))
    if xp is np and np.isfinite(gap).all():
        return gap
    finite = xp.isfinite(a[0]) & xp.isfinite(b[0]) & xp.isfinite(gap)
    same = (a[0] == b[0]) | (xp.isnan(a[0]) & xp.isnan(b[0]))
    return xp.where(finite, gap, xp.where(same, 0.0, np.inf))


def largest(x: np.ndarray) -> float:
    return float(np.max(x, initial=0.0))


def reference_terms(exact: Sequence[Words], xp: Any = np) -> tuple[np.ndarray, ...]:
    """The terms of a reference, the first of which is within rounding of their sum."""
    terms = widen([part for word in exact for part in word.parts], xp)
    if len(exact) == 1:
        return terms
    with np.errstate(all="ignore"):
        head = total(terms, xp)
        negated = xp.where(xp.isfinite(head), -head, 0)
    return (head, negated, *terms)


def sizes_of(reference: Terms, xp: Any = np) -> np.ndarray:
    """|reference|, with 0 for NaNs and infinities, which must not set the scale."""
    return finite_or_zero(xp, xp.abs(reference[0]))


@anywhere
def _equal(xp: Any, a: Any, b: Any) -> Any:
    return xp.array_equal(a, b)


def identical(a: Any, b: Any) -> bool:
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return a.dtype == jax.dtypes.float0 or bool(to_host(_equal(a, b)))
