"""The shadow run: each float as the program computes it, beside its reference.

The program's value rides as one more word after the reference's, so that all data
movement carries it. Integers, and so all decisions, are the reference's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._audit.blame.ledger import Ledger
from lastbit._audit.blame.observation import (
    SMALL,
    Compared,
    Sighting,
    normwise_error,
    shown_operands,
)
from lastbit._formats import precision
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._interpreter.walk import CALLBACKS, CARRIER_NAME, is_sampler
from lastbit._transforms.reference import Reference
from lastbit._words import Format, Words
from lastbit._words.error_free import rounded
from lastbit._words.fusion import fence, guard_fan_out


def is_input(site: Site) -> bool:
    """Callbacks and samplers give the reference what they give the program."""
    return site.name in CALLBACKS or is_sampler(site)


def own_arithmetic(site: Site) -> Arithmetic:
    """JAX's, or that of the policy, plan or upcast which `site` runs under."""
    if site.caller is None:
        return Plain()
    outer = own_arithmetic(site.caller)
    is_nested = site.caller.name == CARRIER_NAME
    return outer.around(site.caller.params["arithmetic"]) if is_nested else outer


def as_traced(
    call: Call, compute: Callable[[Call], Sequence[Value]], operands: Sequence[Value], words: int
) -> list[Value]:
    """The site's results in the program's own dtypes, from and to the reference's format."""
    own = own_arithmetic(call.site)

    def held(x: Words, aval: Any) -> Words:
        # One that mixes formats rounds each operand as its site needs.
        return Words([x.head if own.mixes else narrowed(x, own.format(aval.dtype).dtype)], 1)

    pairs = zip(operands, call.site.in_avals, strict=True)
    narrow = [held(x, aval) if isinstance(x, Words) else x for x, aval in pairs]
    results = own.at_site(call.under(own, narrow), compute)
    return [widened(_kept(x.head), words) if isinstance(x, Words) else x for x in results]


def unfoldable(x: Value, modes: Array) -> Value:
    """A scalar constant that the compiler cannot see, as no mode is negative.

    XLA on CPU fails with "Unknown MLIR failure" on a long chain of choices between constants.
    """
    if not isinstance(x, Words) or x.shape or not modes.size:
        return x
    return x.map(lambda word: jnp.where(modes[0] < 0, jnp.ones_like(word) / 3, word))


def _stored(x: Value) -> Value:
    """XLA copies the chain behind a value into each reader, and here every value has an observer.

    That makes a chain quadratic to compile. Storing a small value is free, so it is always done.
    """
    return fence(x) if math.prod(x.shape) <= SMALL else guard_fan_out(x)


def _kept(x: Array) -> Array:
    return x if jnp.iscomplexobj(x) else rounded(x)


def narrowed(x: Words, dtype: np.dtype) -> Array:
    """Cheap to compile: it may round twice, and flushes subnormals as their reader would."""
    return _kept(x.head.astype(dtype))


def widened(x: Array, words: int) -> Words:
    return Words([x.astype(Reference(words).format(x.dtype).dtype)], words)


@dataclass(frozen=True, eq=False)
class Shadow(Arithmetic):
    observes: ClassVar[bool] = True

    words: int

    def format(self, dtype: np.dtype) -> Format:
        return Format(Reference(self.words).format(dtype).dtype, self.words // 2 * 2 + 2)

    def _join(self, exact: Value, value: Value) -> Value:
        if not isinstance(exact, Words):
            return exact
        count = self.format(exact.dtype).count
        return Words(Words([*exact.padded(), value.head], count).padded(), count)

    def _exact(self, x: Value) -> Value:
        return Words(x.parts[: self.words], self.words) if isinstance(x, Words) else x

    def _value(self, x: Value) -> Value:
        return Words([x.parts[self.words]], 1) if isinstance(x, Words) else x

    def _compared(self, x: Value) -> Compared:
        return x.parts[self.words], *x.parts[: min(self.words, 2)]

    def enter(self, array: Any) -> Value:
        exact = Reference(self.words).enter(array)
        return self._join(exact, exact)

    def constant(self, value: Any, aval: Any) -> Value:
        reference = Reference(self.words)
        return self._join(
            reference.constant(value, aval), Arithmetic.constant(reference, value, aval)
        )

    def rule(self, call: Call, function: str | None) -> Rule | None:
        return Reference(self.words).rule(call, function)

    def unsupported(self, call: Call) -> Sequence[Value]:
        return Reference(self.words).unsupported(call)

    def around(self, inner: Arithmetic) -> Arithmetic:
        return self

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        exact = compute(call.under(Reference(self.words), [self._exact(x) for x in call.operands]))
        if is_input(call.site):
            return [self._join(x, x) for x in exact]
        values = as_traced(call, compute, [self._value(x) for x in call.operands], self.words)
        results = list(map(self._join, exact, values))
        assert isinstance(call.run.notes, Ledger)
        for i, (value, aval) in enumerate(zip(values, call.site.out_avals, strict=True)):
            if math.prod(aval.shape) and isinstance(aval.dtype, np.dtype):
                results[i] = _stored(results[i])
                call.run.notes.write(self._sighting(call, results[i], value))
        return results

    def _sighting(self, call: Call, result: Value, value: Value) -> Sighting:
        operands = [self._compared(call.operands[i]) for i in shown_operands(call.site)]
        if isinstance(result, Words):
            return Sighting(call.site, operands, self._compared(result))
        return Sighting(call.site, operands, (value.astype(float), result.astype(float)))

    def lost_in(self, x: Value, aval: Any) -> Array | None:
        """The normwise error of a float, in unit roundoffs."""
        if not has_float_dtype(aval) or not math.prod(aval.shape):
            return None
        return normwise_error(self._compared(x)) * 2.0 ** precision(aval.dtype)
