"""How the engine holds floats, and the error between two ways of computing one.

A float is an array of any float dtype, or `Words` of float64. Arguments stay in their own dtype,
and each kernel widens what it reads, so that the wide copy of the weights is never all alive.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._engine.arrays import LARGE, anywhere
from lastbit._formats import FLOAT64, is_complex
from lastbit._words import Words
from lastbit._words.subnormals import to_float64


class Pair(NamedTuple):
    """One value as the program computes it, and without rounding."""

    program: Any
    exact: Any


def program_of(x: Any) -> Any:
    return x.program if type(x) is Pair else x


def exact_of(x: Any) -> Any:
    return x.exact if type(x) is Pair else x


def terms_of(x: Any) -> tuple[Any, ...]:
    return x.parts if isinstance(x, Words) else (x,)


@functools.cache
def wide_dtype(dtype: Any) -> np.dtype:
    return np.dtype(complex) if is_complex(dtype) else FLOAT64


def in_float64(xp: Any, x: Any) -> Any:
    dtype = wide_dtype(x.dtype)
    return x if x.dtype == dtype else x.astype(dtype) if xp is np else to_float64(x)


@anywhere
def _padded(xp: Any, terms: Any, *, words: int) -> list[Any]:
    wide = [in_float64(xp, term) for term in terms]
    return wide + [xp.zeros_like(wide[0])] * (words - len(wide))


def widened(x: Any, words: int) -> Any:
    """`x` in the one form that a loop or a branch can carry."""
    terms = terms_of(x)
    if len(terms) < words or x.dtype != wide_dtype(x.dtype):
        terms = _padded(terms, words=words)
    return terms[0] if words == 1 else Words(terms, words)


def shortened(x: Words, words: int) -> Any:
    return x.head if words == 1 else Words(x.parts[:words], words)


@anywhere
def cast(xp: Any, x: Any, *, dtype: Any) -> Any:
    return x.astype(dtype)


def error_of(xp: Any, x: Pair) -> tuple[Any, Any]:
    """The program's error, and a mask (or None) of the NaNs and infinities that only one side has.

    Each of those counts as an error of the true value's size, so that it can be followed too.
    """
    head, *tail = (in_float64(xp, term) for term in terms_of(x.exact)[:2])
    value = in_float64(xp, x.program)
    error = value - head - tail[0] if tail else value - head
    finite = xp.isfinite(error)
    if xp is np and finite.all():
        return error, None
    wrong = ~(finite | (value == head) | ((value != value) & (head != head)))
    size = xp.where(xp.isfinite(head) & (head != 0), head, 1)
    return xp.where(finite, error, xp.where(wrong, size, 0)), wrong


def finite_or_zero(xp: Any, x: Any) -> Any:
    finite = xp.isfinite(x)
    return x if xp is np and finite.all() else xp.where(finite, x, 0)


@anywhere
def added(xp: Any, a: Any, b: Any) -> Any:
    return a + b


@anywhere
def taken(xp: Any, x: Any, index: Any, *, axis: int) -> Any:
    if xp is np:
        return x.take(index, axis)
    return lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _blank(x: Any, zero: Any, length: int, axis: int) -> Any:
    """It reads `x`, so that it is spread over the devices as `x` is."""
    shape = (*x.shape[:axis], length, *x.shape[axis:])
    rows = lax.broadcast_in_dim(x, shape, [i + (i >= axis) for i in range(x.ndim)])
    return lax.select(zero, lax.full_like(rows, 0), rows)


def blank(shape: tuple[int, ...], dtype: Any) -> Any:
    is_small = np.prod(shape) < LARGE and isinstance(dtype, np.dtype)
    return (np if is_small and not _compat.is_tracing() else jax.numpy).zeros(shape, dtype)


_put_in_place = jax.jit(lax.dynamic_update_index_in_dim, static_argnums=3, donate_argnums=0)


def put(stack: Any, x: Any, index: Any, length: int, axis: int) -> Any:
    """`stack`, which is used up and may be None at first, with `x` in row `index`."""
    if _compat.is_tracing():
        return lax.dynamic_update_index_in_dim(stack, x, index, axis)
    is_spread = isinstance(x, jax.Array) and len(x.sharding.device_set) > 1
    if stack is None and is_spread:
        stack = _blank(x, np.True_, length, axis)
    elif stack is None:
        stack = blank((*x.shape[:axis], length, *x.shape[axis:]), x.dtype)
    elif stack.dtype != x.dtype:  # a row that could not be held as narrow as the others
        stack, x = (cast(y, dtype=wide_dtype(x.dtype)) for y in (stack, x))
    if is_spread or not isinstance(stack, np.ndarray):
        return _put_in_place(stack, x, index, axis)
    stack[(slice(None),) * axis + (index,)] = x
    return stack


def byte_count(values: Any) -> int:
    """With an allowance for the objects that hold small arrays."""
    arrays = (x for x in jax.tree.leaves(values) if hasattr(x, "dtype"))
    return sum(x.size * x.dtype.itemsize + 200 for x in arrays)
