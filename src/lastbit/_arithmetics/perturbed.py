"""The multi-word reference with its rounding errors exaggerated, to check itself.

Each inexact result moves by up to `AMPLITUDE` unit roundoffs, as in the stochastic
arithmetic of Vignes (1993). Exact operations do not move, and the amount is a hash
of the operands, so quantities that are equal by construction stay equal.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit import _compat
from lastbit._arithmetics.reference import Reference
from lastbit._arithmetics.rules.exact_sums import stated_exact_rule
from lastbit._formats import FLOAT64
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.walk import CALLBACKS, TRANSFORMED, is_sampler
from lastbit._words import Words, order
from lastbit._words.container import make_complex
from lastbit._words.error_free import from_bits, to_bits

AMPLITUDE = 512

_EXACT = CALLBACKS | frozenset(
    """
    abs approx_top_k argmax argmin bitcast_convert_type ceil clamp complex conj convert_element_type
    copysign cummax cummin empty empty2 floor frexp _frexp imag iota lastbit_cast ldexp max min neg
    nextafter pmax pmin real reduce_max reduce_min reduce_precision reduce_window_max
    reduce_window_min rem round scatter-max scatter-min select_and_gather_add sign sort top_k
    zeros_like
    """.split()
)
_LEAVES_THE_RANGE = frozenset(
    "cosh div erfc exp exp2 expm1 integer_pow mul pow reduce_prod sinh square".split()
)


def rounds(call: Call) -> bool:
    """Whether a site's float results can be inexact."""
    floats, name = [x for x in call.operands if isinstance(x, Words)], call.site.label
    if not floats or not any(call.out_formats) or is_sampler(call.site):
        return False
    return name not in _EXACT or (name == "abs" and floats[0].is_complex)


def fingerprint(x: Value) -> Array:
    """A uint32 hash of each element."""
    if not isinstance(x, Words):
        return x.astype(np.uint32)
    total = jnp.uint32(0)
    for part in (x.real, x.imag) if x.is_complex else (x,):
        for word in part.parts:
            bits = to_bits(word)
            total = _mixed(total + (bits ^ (bits >> 32) * 31).astype(np.uint32))
    return total


def _mixed(h: Array) -> Array:
    h = (h ^ (h >> 15)) * np.uint32(0x9E3779B1)
    return h ^ (h >> 13)


def nudge(x: Words, size: Array, seed: Array, scale: Array | None = None) -> Words:
    """`x` moved by between a quarter of `size * scale` and all of it; `scale` defaults to `x`."""
    if x.is_complex:
        return make_complex(nudge(x.real, size, seed, scale), nudge(x.imag, size, ~seed, scale))
    draw = _mixed(seed * np.uint32(0x85EBCA6B)).astype(np.int32).astype(np.float64) * 2.0**-31
    step = (x.head if scale is None else scale) * (size * (jnp.sign(draw) + 3 * draw) / 4)
    return x + jnp.where(jnp.isfinite(step) & (step != 0), step, -0.0)


def _has_no_tail(x: Words, words: int = 1) -> Any:
    return x.parts[words] == 0 if len(x.parts) > words else True


def _is_short(x: Words, bits: int) -> Array:
    return (to_bits(x.head) & ((1 << (53 - bits)) - 1) == 0) & _has_no_tail(x)


def _is_tame(x: Words) -> Array:
    """Small integers and the like, whose sums and products are exact."""
    if x.is_complex:
        return _is_tame(x.real) & _is_tame(x.imag)
    size = jnp.abs(x.head)
    return (size == 0) | (_is_short(x, 12) & (size >= 2.0**-6) & (size <= 2.0**12))


def _product_is_exact(a: Words, b: Words) -> Any:
    halves = _has_no_tail(a, a.count // 2) & _has_no_tail(b, a.count // 2)
    return halves | _is_short(a, 1) | _is_short(b, 1)


def _factors_exactly(whole: Words, a: Words, b: Words) -> Any:
    return _product_is_exact(a, b) & order.equal(a * b, whole)


def _is_exact(name: str, operands: Sequence[Words], result: Words) -> Any:
    a, b = operands[0], operands[-1]
    if name == "add":
        return order.equal(result - a, b) & order.equal(result - b, a)
    if result.is_complex or a.is_complex:
        return _is_tame(a) & _is_tame(b) & _is_tame(result)
    if name == "mul":
        return _product_is_exact(a, b)
    if name in ("div", "sqrt"):
        return _factors_exactly(a, result, b if name == "div" else result)
    if name in ("pow", "integer_pow", "exp2", "log2", "rsqrt", "cbrt"):
        return (_is_short(a, 26) & _is_tame(b) & _is_short(result, 40)) | (a.head == 0)
    return (a.head == 0) | jnp.isinf(a.head)


@dataclass(frozen=True, eq=False)
class Perturbed(Reference):
    """With `on` false it is the reference, so that one compiled program serves both runs."""

    on: Array

    @property
    def _size(self) -> Array:
        return jnp.where(self.on, AMPLITUDE * 2.0 ** (-53 * self.words), 0)

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        site = call.site
        name = site.label
        if name == TRANSFORMED:
            return compute(call)
        exact = functools.partial(call.under, Reference(self.words))
        if not rounds(call):
            return compute(exact(call.operands))
        if stated_exact_rule(call):  # which rounds only its result
            return [nudge(x, self._size, fingerprint(x)) for x in compute(exact(call.operands))]
        floats = [x for x in call.operands if isinstance(x, Words)]
        if _compat.is_elementwise(site.equation):
            (result,) = compute(exact(call.operands))
            return [self.in_range(name, floats, self._elementwise(call, floats, result))]
        if name == "reduce_sum" and not floats[0].is_complex:
            return [self._sum(floats[0], call.params["axes"], *compute(exact(call.operands)))]
        # A stable algorithm's error is that of moving its operands.
        operands, seed = list(call.operands), jnp.uint32(0)
        for i, x in enumerate(operands):
            if isinstance(x, Words):
                marks = jnp.where(_is_tame(x), 0, fingerprint(x))
                operands[i] = nudge(x, jnp.where(marks == 0, 0, self._size), marks)
                seed += marks.sum(dtype=np.uint32)
        size = jnp.where(seed == 0, 0, self._size)
        return [
            self.in_range(name, [], nudge(x, size, fingerprint(x) + seed))
            if isinstance(x, Words)
            else x
            for x in compute(exact(operands))
        ]

    def _elementwise(self, call: Call, operands: list[Words], result: Words) -> Words:
        name = call.site.name
        if name in ("sub", "add_any"):
            name, operands = "add", [operands[0], -operands[1] if name == "sub" else operands[1]]
        elif name == "square" or (name == "integer_pow" and call.params["y"] == 2):
            name, operands = "mul", operands * 2
        # The error of a product does not depend on its factors' signs.
        signless = name in ("mul", "div") and not result.is_complex
        hashed = [order.absolute(x) if signless else x for x in operands]
        seed = sum(map(fingerprint, hashed), jnp.uint32(zlib.crc32(name.encode())))
        return nudge(result, jnp.where(_is_exact(name, operands, result), 0, self._size), seed)

    def _sum(self, x: Words, axes: Sequence[int], result: Words) -> Words:
        sizes, axes = jnp.abs(x.head), tuple(axes)
        whole = sizes.sum(axes, keepdims=True)
        # The sum is exact if no term's last place is below the total's.
        fits = _has_no_tail(x) & ((sizes == 0) | (sizes > whole * 2.0 ** (56 - 53 * x.count)))
        size = jnp.where(jnp.all(fits, axes), 0, self._size)
        return nudge(result, size, fingerprint(x).sum(axes, np.uint32), whole.reshape(result.shape))

    def in_range(self, name: str, operands: Sequence[Words], result: Words) -> Words:
        """Stop at the ends of float64's range, so that a result that depends on them moves."""
        if name not in _LEAVES_THE_RANGE or result.is_complex:
            return result
        head = result.head
        outside = self.on & ((head + head == head) if operands else jnp.isinf(head))
        for x in operands:
            outside &= jnp.isfinite(x.head) & (x.head != 0)
        # The float below infinity, or the least normal one, with the same sign.
        edge = to_bits(head) + jnp.where(head == 0, 1 << 52, -1)
        return order.where(outside, from_bits(edge, FLOAT64), result)
