"""One float result and its reference, held in NumPy as exact sums of float64 terms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lastbit._audit.shards import to_host
from lastbit._formats import is_complex
from lastbit._words import Words

Terms = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Leaf:
    """A result of `dtype`. `value` has a term for each of its words, largest first."""

    path: str
    dtype: np.dtype
    value: Terms
    reference: Terms
    reference_bits: int
    noise: float  # an estimate of the reference's own largest error


def widen(arrays: Sequence[Any]) -> Terms:
    """Each array in float64 or complex128. NumPy converts, since XLA would flush subnormals."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return tuple(
            to_host(a).astype(np.complex128 if is_complex(a.dtype) else np.float64, copy=False)
            for a in arrays
        )


def total(terms: Sequence[np.ndarray]) -> np.ndarray:
    """The sum of `terms`, to float64's precision however much they cancel.

    Ogita, Rump and Oishi's SumK: each pass of error-free additions gains a word.
    """
    terms = list(terms)
    for _ in range(len(terms) - 2):
        for i in range(1, len(terms)):
            a, b = terms[i - 1], terms[i]
            terms[i] = s = a + b
            b_part = s - a
            terms[i - 1] = np.where(np.isfinite(s), (a - (s - b_part)) + (b - b_part), 0)
    return np.asarray(sum(terms[1:], terms[0]))


def distance(a: Terms, b: Terms) -> np.ndarray:
    """|a - b| by element: 0 where both are the same NaN or infinity, inf where only one is."""
    with np.errstate(all="ignore"):
        gap = np.abs(total([*a, *(-term for term in b)]))
    if np.isfinite(gap).all():
        return gap
    finite = np.isfinite(a[0]) & np.isfinite(b[0]) & np.isfinite(gap)
    same = (a[0] == b[0]) | (np.isnan(a[0]) & np.isnan(b[0]))
    return np.where(finite, gap, np.where(same, 0.0, np.inf))


def largest(x: np.ndarray) -> float:
    return float(np.max(x, initial=0.0))


def reference_terms(exact: Sequence[Words]) -> tuple[np.ndarray, ...]:
    """The terms of a reference, the first of which is within rounding of their sum."""
    terms = widen([part for word in exact for part in word.parts])
    if len(exact) == 1:
        return terms
    with np.errstate(all="ignore"):
        head = total(terms)
        negated = np.where(np.isfinite(head), -head, 0)
    return (head, negated, *terms)


def sizes_of(reference: Terms) -> np.ndarray:
    """|reference|, with 0 for NaNs and infinities, which must not set the scale."""
    size = np.abs(reference[0])
    return size if np.isfinite(largest(size)) else np.where(np.isfinite(size), size, 0.0)


def identical(a: Any, b: Any) -> bool:
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return a.dtype == jax.dtypes.float0 or np.array_equal(to_host(a), to_host(b))
