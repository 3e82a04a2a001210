"""Stopping a result at the ends of float64's range, so that whatever depends on it moves.

A zero or an infinity counts as an underflow or an overflow, unless it is known to be exact.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS
from lastbit._formats import FLOAT64
from lastbit._interpreter.arithmetic import Call
from lastbit._words import Words, loops, order
from lastbit._words.container import make_complex
from lastbit._words.error_free import from_bits, to_bits

# Functions that cannot leave the range. Their zeros and infinities are roots and poles.
_STAY_INSIDE = frozenset(
    """
    acos acosh acospi asin asinh atan atanh cbrt cos cospi digamma erf erf_inv log log1p log2 log2p1
    rsqrt sin sinc sinpi sqrt tan tanh tanpi
    """.split()
) | {"fitted erfcinv", "fitted ndtri"}
_HAVE_ROOTS = frozenset({"fma", "fmuladd", "lgamma", "one_minus_square", "polynomial"})
_HAVE_POLES = frozenset({"fitted betaln", "fitted gamma", "lgamma", "polygamma", "zeta"})
# These may multiply so many ordinary numbers that the product leaves the range.
_COMPOUND = frozenset({"expm", "reduce", "reduce_prod", "reduce_window", "scatter-mul"})
_MULTIPLY = frozenset({"cumprod", "reduce_prod", "scatter-mul"})
# These give NaN where their refinement fails.
MAY_FAIL = frozenset({"eig", "eigh", "schur", "svd"})
_ORDINARY = 2.0**340  # a product or quotient of three numbers up to this size stays in range
_QUICK = 1 << 12  # elements, up to which a look at them all is cheaper than a branch

Switches = tuple[Any, Any]  # whether to stop an underflow, and an overflow


def _stopped(x: Words, under: Any, over: Any, seed: Array, factors: Any = None) -> Words:
    """In the lowest or the highest binade, times its factor. The `seed` keeps two values apart."""
    bits, digits = to_bits(x.head), seed & ((1 << 52) - 1)
    is_zero, sign = bits & (2047 << 52) == 0, bits & np.int64(-(2**63))
    edge = from_bits(sign | jnp.where(is_zero, 1 << 52, 2046 << 52) | digits, FLOAT64)
    if factors is not None:
        edge *= jnp.where(is_zero, factors[0], factors[1])
    return order.where((under & is_zero) | (over & ~jnp.isfinite(x.head)), edge, x)


def _all(conditions: Any) -> Any:
    return functools.reduce(operator.and_, conditions)


def of_function(name: str, operands: Sequence[Words], x: Words, on: Switches, seed: Array) -> Words:
    """The result `x` of an elementwise function."""
    if name in _STAY_INSIDE and not any(y.is_complex for y in operands):
        return x
    heads = [y.head for y in operands]
    if name == "add" and not x.is_complex:
        under, over = on[0] & (heads[0] != -heads[1]), on[1] & _all(map(jnp.isfinite, heads))
        return _stopped(x, under, over, seed)
    are_ordinary = _all(jnp.isfinite(head) & (head != 0) for head in heads)
    under, over = on[0] & are_ordinary, on[1] & are_ordinary
    if name in _HAVE_POLES:
        over &= ~functools.reduce(operator.or_, ((h <= 1) & (h == jnp.round(h)) for h in heads))
    if name in _HAVE_ROOTS:
        under = False
    if not x.is_complex:  # a NaN is outside the function's domain
        return _stopped(x, under, over & (x.head == x.head), seed)
    # One part may be zero by right, and a NaN is what an overflow leaves in the other.
    parts = [part for head in heads for part in (head.real, head.imag)]
    is_extreme = functools.reduce(operator.or_, map(_is_extreme, parts))
    is_exact = name in _STAY_INSIDE or name == "add"
    under &= is_extreme | ((x.head == 0) & (not is_exact))
    return _in_parts(x, under, over & (is_extreme | (not is_exact)), seed)


def _in_parts(x: Words, under: Any, over: Any, seed: Array, factors: Any = None) -> Words:
    if not x.is_complex:
        return _stopped(x, under, over, seed, factors)
    parts = zip((x.real, x.imag), (seed, ~seed), strict=True)
    return make_complex(*(_stopped(part, under, over, own, factors) for part, own in parts))


def _is_extreme(x: Array) -> Array:
    size = jnp.abs(x)
    return ((size > 0) & (size < 1 / _ORDINARY)) | ((size > _ORDINARY) & (size < np.inf))


def of_arrays(call: Call, name: str, x: Words, on: Switches, seed: Array) -> Words:
    """A result `x` of any other site. It can leave the range only by way of extreme numbers."""
    heads = [y.head for y in call.operands if isinstance(y, Words)]

    def stopped(x: Words) -> Words:
        # One sum says whether any number is extreme, and keeps apart the edges of two sites.
        seen = heads if name in EXACT_SUMS else [*heads, x.head]
        if sum(y.size for y in seen) <= _QUICK:  # each reduction takes long to compile
            seen = [jnp.concatenate([y.ravel() for y in seen])]
        mark = sum(jnp.where(_is_extreme(y), to_bits(y.real) | 1, 0).sum() for y in seen)
        under = over = mark != 0
        if name == "reduce_prod":
            under = over = (jnp.isfinite(heads[0]) & (heads[0] != 0)).all(call.params["axes"])
            mark = to_bits(heads[0].real).sum(call.params["axes"])
        marks = (mark + seed + jnp.arange(x.head.size).reshape(x.shape)) * 3**31
        if name in MAY_FAIL or (name in _COMPOUND and name != "reduce_prod"):
            over |= _all(jnp.isfinite(head).all() for head in heads)
            under |= name in _COMPOUND
        return _in_parts(x, on[0] & under, on[1] & over, marks, _ways_back(call, name, heads))

    if sum(head.size for head in heads) <= _QUICK:
        return stopped(x)
    parts = (x.head.real, x.head.imag) if x.is_complex else (x.head,)
    is_inside = _all(((part != 0) & jnp.isfinite(part)).all() for part in parts)
    result: Words = loops.cond(is_inside | ~(on[0] | on[1]), lambda x: x, stopped, x)
    return result


def _ways_back(call: Call, name: str, heads: Sequence[Array]) -> tuple[Any, Any]:
    """How far the later steps of a site could bring an underflow up, and an overflow down."""
    sizes = [jnp.abs(head) for head in heads]
    if name in _MULTIPLY:
        factors, axes = jnp.where(sizes[-1] > 0, sizes[-1], 1), call.params.get("axes")
        up, down = jnp.maximum(factors, 1).prod(axes), jnp.minimum(factors, 1).prod(axes)
        return jnp.minimum(up, 2.0**1022), jnp.maximum(down, 2.0**-1022)
    if name in MAY_FAIL:  # ordinary numbers, which will not give a NaN again
        return 1.0, 2.0**-1022
    if name in EXACT_SUMS:  # whose terms may cancel
        return 1.0, 0.25
    largest = (jnp.where(size < np.inf, size, 0).max(initial=1) for size in sizes)
    return functools.reduce(jnp.maximum, largest), 0.25
