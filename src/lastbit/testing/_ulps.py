"""Errors in units in the last place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._formats import precision
from lastbit._formats.ulps import ulp
from lastbit._reference.leaves import Terms, distance, sizes_of, total
from lastbit.testing._leaves import Leaf, is_whole, paired

__tracebackhide__ = __unittest = True


def ulps(actual: Any, expected: Any) -> Any:
    """By element, how many steps of `actual`'s dtype lead from it to `expected`, in float64.

    Neighbouring floats are 1 apart, and a wider `expected` gives fractions. The same NaN
    or infinity is 0 away, and any other is infinitely far. Pytrees give a pytree.
    """
    results: list[Any] = []
    for path, a, e in paired(actual, expected):
        if a.source is None and e.source is None:
            results.append(None)
            continue
        if any(x.dtype is None or x.is_key for x in (a, e)):
            raise TypeError(f"{path}: ulps needs numbers, not {a.source!r} and {e.source!r}.")
        results.append(leaf_ulps(a, e)[()])
    return jax.tree.unflatten(jax.tree.structure(actual, is_leaf=is_whole), results)


def leaf_ulps(actual: Leaf, expected: Leaf) -> np.ndarray:
    with np.errstate(all="ignore"):
        a, e = actual.terms(), expected.terms()
        errors = distance(a, e)
        if not actual.is_float:
            return np.asarray(errors)
        if len(actual.words) > 1 or np.iscomplexobj(a[0]) or np.iscomplexobj(e[0]):
            return np.asarray(errors / ulp(sizes_of(e), actual.dtype, len(actual.words)))
        steps = np.abs(total([*_place(a, actual.dtype), *(-x for x in _place(e, actual.dtype))]))
        finite = np.isfinite(a[0]) & np.isfinite(e[0])
        return np.where(finite, steps, np.where(_overflows_rightly(actual, a, e), 0, errors))


def _place(x: Terms, dtype: Any) -> list[np.ndarray]:
    """Terms that add up to the signed number of floats between 0 and `x`."""
    sign, size = np.sign(x[0]), sizes_of(x)
    if len(x) > 1:  # a tail may reach down from a power of two, to where steps are shorter
        size = np.where(sign * total(x[1:]) < 0, np.nextafter(size, 0), size)
    step = ulp(size, dtype)
    binades = np.frexp(step)[1] - np.frexp(ulp(np.zeros(()), dtype))[1]
    return [sign * binades * 2.0 ** (precision(dtype) - 1), *(term / step for term in x)]


def _overflows_rightly(actual: Leaf, a: Terms, e: Terms) -> np.ndarray:
    top = np.float64(jnp.finfo(actual.dtype).max)
    beyond = np.abs(e[0]) >= top + ulp(np.asarray(top), actual.dtype) / 2
    return beyond & np.isinf(a[0]) & (np.sign(a[0]) == np.sign(e[0]))
