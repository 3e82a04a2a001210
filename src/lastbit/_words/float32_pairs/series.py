"""Polynomials and argument reduction, as loops, which are quick to compile."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._formats import FLOAT32
from lastbit._words import loops, order
from lastbit._words.arithmetic import full_like
from lastbit._words.container import Format, Words
from lastbit._words.exact import split_number

PAIR = Format(FLOAT32, 2)


@functools.cache
def _table(coefficients: tuple[Fraction, ...]) -> np.ndarray:
    return np.array([split_number(c, PAIR) for c in reversed(coefficients)], FLOAT32).T


def polynomial(x: Words, coefficients: Sequence[Fraction]) -> Words:
    """Horner's rule; the constant term comes first."""
    table = Words([jnp.asarray(row) for row in _table(tuple(coefficients))], 2)
    result: Words = loops.scan(lambda p, c: (p * x + c, None), full_like(x, 0), table)[0]
    return result


def reduced(x: Words, step: Fraction) -> tuple[Array, Words]:
    """A whole number k near x / step, and x - k·step, by exact products with 96 bits of `step`."""
    k = jnp.round(x.head * float(1 / step))
    words = jnp.asarray(np.array(split_number(step, Format(FLOAT32, 4)), FLOAT32))
    return k, loops.scan(lambda rest, word: (rest - Words([k], 2) * word, None), x, words)[0]


def is_ordinary(x: Words) -> Array:
    """Neither zero, infinite nor NaN."""
    return jnp.isfinite(x.head) & (x.head != 0)


def with_specials(result: Words, x: Words, plain: Callable[[Array], Any]) -> Words:
    """`result`, or `plain` where `x` is zero, infinite or NaN."""
    return order.where(is_ordinary(x), result, plain(x.head))
