"""The terms of a sum, as integers times powers of two, and their digits."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, is_inexact
from lastbit._formats.bits import decode, widen_small
from lastbit._reductions.over import NOTHING

OUTLINE = jnp.bfloat16
_HALF = 27  # two halves of a float64 significand have a product that fits an int64


@dataclass(frozen=True)
class Term:
    """±units · 2**exponent, with units below 2**width.

    `factors` are the floats whose product has the term's class: they may be infinite or NaN.
    """

    negative: Array
    units: Array
    exponent: Array
    width: int
    factors: tuple[Array, ...] = ()

    def __neg__(self) -> "Term":
        return replace(self, negative=~self.negative)

    @property
    def top(self) -> Array:
        return jnp.where(self.units == 0, NOTHING, self.exponent + self.width)

    @property
    def depth(self) -> Array:
        """Minus the lowest place, so that one `max` serves both ends."""
        return jnp.where(self.units == 0, NOTHING, -self.exponent)

    @property
    def is_special(self) -> Array:
        flags = (~jnp.isfinite(widen_small(x)) for x in self.factors)
        return functools.reduce(operator.or_, flags, jnp.zeros(self.units.shape, bool))

    @property
    def outline(self) -> Array:
        """-1, 0, 1, an infinity or NaN, in few bytes: IEEE 754 then gives the class of a sum."""
        sizes = (jnp.abs(widen_small(x)).astype(FLOAT32) for x in self.factors)
        finite = (jnp.isfinite(widen_small(x)) for x in self.factors)
        zero = (decode(x).units == 0 for x in self.factors)
        parts = map(lambda s, f, z: jnp.where(f, ~z, s), sizes, finite, zero)
        size = functools.reduce(operator.mul, parts, jnp.ones(self.units.shape, FLOAT32))
        return jnp.where(self.negative, -size, size).astype(OUTLINE)

    def digit(self, place: Array, bits: int) -> Array:
        """The `bits` bits from 2**place up, with the term's sign."""
        gap = self.exponent - place
        digit = ((self.units >> _as_shift(-gap)) << _as_shift(gap)) & ((1 << bits) - 1)
        return jnp.where(self.negative, -digit, digit)


def _as_shift(n: Array) -> Array:
    return lax.clamp(np.int64(0), n, np.int64(63))


def from_integers(x: Array, exponent: Array | int = 0, width: int = 63) -> Term:
    return Term(x < 0, jnp.abs(x), jnp.broadcast_to(exponent, x.shape).astype(np.int64), width)


def terms_of(*words: Array) -> list[Term]:
    """The terms of real words, of which only the first can be special; or of integers."""
    head, *tail = words
    if is_inexact(head.dtype):
        return [Term(*decode(head), (head,)), *(Term(*decode(word)) for word in tail)]
    if head.dtype.itemsize < 8:
        return [from_integers(head.astype(np.int64), width=33)]
    halves = {0: head & 0xFFFFFFFF, 32: head >> 32}
    return [from_integers(half.astype(np.int64), place, 33) for place, half in halves.items()]


def products(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    """The terms of the product of two sums."""
    return [term for a in left for b in right for term in _product(a, b)]


def _product(a: Term, b: Term) -> list[Term]:
    factors = a.factors + b.factors if a.factors and b.factors else ()
    negative, exponent = a.negative ^ b.negative, a.exponent + b.exponent
    if a.width + b.width < 63:
        return [Term(negative, a.units * b.units, exponent, a.width + b.width, factors)]
    (a1, a0), (b1, b0) = ((x.units >> _HALF, x.units & ((1 << _HALF) - 1)) for x in (a, b))
    return [
        Term(negative, units, exponent + _HALF * i, 2 * _HALF + 1, factors if i == 0 else ())
        for i, units in enumerate((a0 * b0, a1 * b0 + a0 * b1, a1 * b1))
    ]
