"""The reference with its rounding errors exaggerated, to check itself.

Each inexact result moves by some hundreds of unit roundoffs, as in the stochastic arithmetic of
Vignes (1993). Exact operations do not move, and the amount is a hash of the operands, so quantities
that are equal by construction stay equal.

Every audit runs this in one word. There it takes some exact results for inexact ones, to save
time, and the doubt that follows is settled in pairs.
"""

import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit import _compat
from lastbit._arithmetics.rules.exact_sums import stated_exact_rule
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT64
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.walk import CALLBACKS, TRANSFORMED, is_sampler
from lastbit._words import Words, order
from lastbit._words.container import make_complex
from lastbit._words.error_free import from_bits, rounded, to_bits

AMPLITUDE = 512

_GOLDEN = np.uint64(0x9E3779B97F4A7C15).view(np.int64)  # spreads a hash into its top bits
_EXACT = CALLBACKS | frozenset(
    """
    abs approx_top_k argmax argmin bitcast_convert_type ceil clamp complex conj convert_element_type
    copysign cummax cummin empty empty2 floor frexp imag iota lastbit_cast ldexp max min neg
    nextafter pmax pmin real reduce_max reduce_min reduce_precision reduce_window_max
    reduce_window_min rem round scatter-max scatter-min select_and_gather_add sign sort top_k
    zeros_like
    """.split()
)
_LEAVES_THE_RANGE = frozenset(
    "cosh div erfc exp exp2 expm1 integer_pow mul pow reduce_prod sinh square".split()
)


def _rounds(call: Call) -> bool:
    """Whether a site's float results can be inexact."""
    floats = [x for x in call.operands if isinstance(x, Words)]
    name = _compat.rule_name(call.site.equation) or call.site.name
    if not floats or not any(call.out_formats) or is_sampler(call.site):
        return False
    return name not in _EXACT or (name == "abs" and floats[0].is_complex)


def _fingerprint(x: Words) -> Array:
    """An int64 hash of each element."""
    words = x.real.parts + x.imag.parts if x.is_complex else x.parts
    first, *others = (bits ^ (bits >> 29) for bits in map(to_bits, words))
    return sum((other * (2 * i + 3) for i, other in enumerate(others)), first)


def _nudge(x: Words, moves: Any, seed: Array, scale: Array | None = None) -> Words:
    """Where it `moves`, `x` is off by up to `AMPLITUDE` roundoffs of itself, or of a `scale`."""
    if x.is_complex:
        return make_complex(_nudge(x.real, moves, seed, scale), _nudge(x.imag, moves, ~seed, scale))
    head, draw = x.head, seed * _GOLDEN
    if x.count == 1:  # one bit gives the direction, and seven vary the distance
        steps = ((draw >> 54) & (AMPLITUDE | 127)) - (AMPLITUDE + 127) // 2
        moved = from_bits(to_bits(head) + steps, FLOAT64)  # a NaN, if it passes the largest float
        is_ordinary = (head + head != head) & (head == head) & (moved == moved)
        return Words([jnp.where(moves & is_ordinary, moved, head)], 1)
    draw = (draw >> 32).astype(FLOAT64) * 2.0**-31
    size = AMPLITUDE * 2.0 ** (-53 * x.count) * (jnp.sign(draw) + 3 * draw) / 4
    step = (head if scale is None else scale) * size
    return x + jnp.where(moves & jnp.isfinite(step) & (step != 0), step, -0.0)


def _has_bits(x: Words, bits: int) -> Any:
    """Whether so many leading bits hold all of `x`. They are under one word, or whole words."""
    words = max(bits // 53, 1)
    has_no_tail = x.parts[words] == 0 if len(x.parts) > words else True
    if bits >= 53:
        return has_no_tail
    return (to_bits(x.head) & ((1 << (53 - bits)) - 1) == 0) & has_no_tail


def _is_tame(x: Words) -> Array:
    """Small integers and the like, whose sums and products are exact."""
    if x.is_complex:
        return _is_tame(x.real) & _is_tame(x.imag)
    size = jnp.abs(x.head)
    return (size == 0) | (_has_bits(x, 12) & (size >= 2.0**-6) & (size <= 2.0**12))


def _is_exact(name: str, operands: Sequence[Words], result: Words) -> Any:
    a, b, half = operands[0], operands[-1], 53 * result.count // 2

    def multiply_exactly(a: Words, b: Words) -> Any:
        return (_has_bits(a, half) & _has_bits(b, half)) | _has_bits(a, 1) | _has_bits(b, 1)

    def gives(operation: Callable[[Any, Any], Any], x: Words, y: Words, z: Words) -> Any:
        if result.count == 1:
            return operation(rounded(x.head), y.head) == z.head  # or XLA cancels (a + 1) - 1
        return order.equal(operation(x, y), z)

    if name == "add":
        return gives(operator.sub, result, a, b) & gives(operator.sub, result, b, a)
    if result.is_complex or a.is_complex:
        return _is_tame(a) & _is_tame(b) & _is_tame(result)
    if name == "mul":
        return multiply_exactly(a, b)
    if name in ("div", "sqrt"):
        other = b if name == "div" else result
        return multiply_exactly(result, other) & gives(operator.mul, result, other, a)
    if name in ("pow", "integer_pow", "exp2", "log2", "rsqrt", "cbrt"):
        return (_has_bits(a, 26) & _is_tame(b) & _has_bits(result, 40)) | (a.head == 0)
    return (a.head == 0) | jnp.isinf(a.head)


@dataclass(frozen=True, eq=False, kw_only=True)
class Perturbed(Widened):
    """With `on` false it is the reference, so that one compiled program serves both runs."""

    on: Array

    __eq__, __hash__ = object.__eq__, object.__hash__  # `on` may be a tracer

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        site, name = call.site, call.site.label
        if name == TRANSFORMED:
            return compute(call)

        def exact(operands: Sequence[Value] = call.operands) -> Sequence[Value]:
            return compute(call.under(Widened.reference(self.words), operands))

        if not _rounds(call):
            return exact()
        if stated_exact_rule(call):  # which rounds only its result
            return [_nudge(x, self.on, _fingerprint(x)) for x in exact()]
        floats = [x for x in call.operands if isinstance(x, Words)]
        is_real, is_thorough = not any(x.is_complex for x in floats), self.words > 1
        if _compat.is_elementwise(site.equation) and (is_real or is_thorough):
            return [self._in_range(name, floats, self._elementwise(call, floats, *exact()))]
        if name == "reduce_sum" and is_real and is_thorough:
            return [self._sum(floats[0], call.params["axes"], *exact())]
        # A stable algorithm's error is that of moving its operands.
        operands, seed = list(call.operands), jnp.int64(0)
        for i, x in enumerate(operands):
            if isinstance(x, Words) and is_thorough:
                marks = jnp.where(_is_tame(x), 0, _fingerprint(x))
                operands[i], seed = _nudge(x, self.on & (marks != 0), marks), seed + marks.sum()
            elif isinstance(x, Words):
                operands[i] = _nudge(x, self.on, _fingerprint(x))
        moves = self.on & (seed != 0) if is_thorough else self.on
        return [
            self._in_range(name, [], _nudge(x, moves, _fingerprint(x) + seed))
            if isinstance(x, Words)
            else x
            for x in exact(operands)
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
        seed = sum(map(_fingerprint, hashed), jnp.int64(zlib.crc32(name.encode())))
        return _nudge(result, self.on & ~_is_exact(name, operands, result), seed)

    def _sum(self, x: Words, axes: Sequence[int], result: Words) -> Words:
        sizes, axes = jnp.abs(x.head), tuple(axes)
        whole = sizes.sum(axes, keepdims=True)
        # The sum is exact if no term's last place is below the total's.
        fits = _has_bits(x, 53) & ((sizes == 0) | (sizes > whole * 2.0 ** (56 - 53 * x.count)))
        moves = self.on & ~jnp.all(fits, axes)
        return _nudge(result, moves, _fingerprint(x).sum(axes), whole.reshape(result.shape))

    def _in_range(self, name: str, operands: Sequence[Words], result: Words) -> Words:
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
