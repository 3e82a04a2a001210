"""The float64 reference with its rounding errors exaggerated, in few operations a site.

Every audit compiles this, so it is `Perturbed` made cheap: it moves bits, and takes
some exact results for inexact ones. The doubt that follows is settled in pairs.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._arithmetics.perturbed import Perturbed, rounds
from lastbit._arithmetics.reference import Reference
from lastbit._arithmetics.rules.exact_sums import stated_exact_rule
from lastbit._formats import FLOAT64
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.walk import TRANSFORMED
from lastbit._words import Words
from lastbit._words.error_free import from_bits, to_bits, two_sum

_GOLDEN = np.uint64(0x9E3779B97F4A7C15).view(np.int64)
_SHORT = (1 << 27) - 1  # two floats without these bits have an exact product
_PRODUCTS = frozenset({"mul", "square", "integer_pow", "div", "sqrt"})


def _hash(x: Array) -> Array:
    bits = to_bits(x)
    return bits ^ (bits >> 29)


def shake(x: Array, moves: Any, seed: Array, bits: int = 9) -> Array:
    """`x` moved by about 2**bits unit roundoffs, where it `moves` and is finite and nonzero."""
    if jnp.iscomplexobj(x):
        return lax.complex(shake(x.real, moves, seed, bits), shake(x.imag, moves, ~seed, bits))
    # One bit of the hash gives the direction, and some lower ones vary the distance.
    direction, spread = 1 << bits, (1 << (bits - 2)) - 1
    draw = ((seed * _GOLDEN) >> (63 - bits)) & (direction | spread)
    moved = from_bits(to_bits(x) + draw - (direction + spread) // 2, FLOAT64)
    return jnp.where(moves & (x + x != x) & (x == x), moved, x)


def shake_alone(x: Words, moves: Any, bits: int = 9) -> Words:
    seed = _hash(x.head.real) + 3 * _hash(x.head.imag) if x.is_complex else _hash(x.head)
    return Words([shake(x.head, moves, seed, bits)], 1)


@dataclass(frozen=True, eq=False)
class Shaken(Perturbed):
    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        site, name, reference = call.site, call.site.name, Reference(1)
        if name == TRANSFORMED:
            return compute(call)
        if not rounds(call):
            return compute(call.under(reference, call.operands))
        if stated_exact_rule(call):  # which rounds only its result
            return [shake_alone(x, self.on) for x in compute(call.under(reference, call.operands))]
        floats = [x for x in call.operands if isinstance(x, Words)]
        is_real = not any(x.is_complex for x in floats)
        if not (is_real and _compat.is_elementwise(site.equation)):
            moved = [shake_alone(x, self.on) if isinstance(x, Words) else x for x in call.operands]
            return [
                self.in_range(name, [], shake_alone(x, self.on)) if isinstance(x, Words) else x
                for x in compute(call.under(reference, moved))
            ]
        (result,) = compute(call.under(reference, call.operands))
        a, b, value = floats[0].head, floats[-1].head, result.head
        if name in ("add", "add_any", "sub"):
            b = -b if name == "sub" else b
            inexact, seed = two_sum(a, b)[1] != 0, _hash(a) + _hash(b)
        elif name in _PRODUCTS:  # the error does not depend on the signs
            inexact = (to_bits(a) | to_bits(b) | to_bits(value)) & _SHORT != 0
            seed = _hash(jnp.abs(value))
        else:
            inexact, seed = a != 0, _hash(a) + zlib.crc32(name.encode())
        result = Words([shake(value, self.on & inexact, seed)], 1)
        return [self.in_range(name, floats, result)]
