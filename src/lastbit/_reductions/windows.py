"""The exact sum: a pass for each window of bits that the terms reach, from the lowest up.

Only a carry and the leading bits are kept for each output, where a long accumulator
(Kulisch) would need hundreds of bytes.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._reductions.leading import MOST_TERMS, Leading
from lastbit._reductions.over import NOTHING, Over
from lastbit._reductions.terms import OUTLINE, Term, terms_of

Measure = Callable[[Term], Array]

_SPECIAL = -NOTHING


def added(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def highest(values: Iterable[Array]) -> Array:
    return functools.reduce(jnp.maximum, values)


@dataclass(frozen=True)
class Addends:
    """Arrays whose elements are terms, and where each term goes."""

    arrays: Sequence[Array]
    over: Over
    terms: Callable[..., list[Term]] = terms_of
    # In place of the sum `over` the axes: combine(values, *arrays) is a linear map of
    # values(*arrays), and `most` bounds the terms of one output.
    combine: Callable[..., Array] | None = None
    most: int | None = None

    @property
    def count(self) -> int:
        each = self.over.count(self.arrays[0].shape) if self.most is None else self.most
        return each * len(jax.eval_shape(lambda *xs: [0] * len(self.terms(*xs)), *self.arrays))

    def at(self, step: Array) -> "Addends":
        """For use in a loop, out of which XLA would hoist the decoded terms, and store them."""
        return replace(self, arrays=lax.optimization_barrier((self.arrays, step))[0])

    def sum(self, measure: Measure) -> Array:
        def values(*arrays: Array) -> Array:
            return added(map(measure, self.terms(*arrays)))

        return (
            self.combine(values, *self.arrays)
            if self.combine
            else self.over.sum(values(*self.arrays))
        )

    def each(self, measure: Measure) -> Array:
        """The sum for each element, of its own terms."""
        return added(map(measure, self.terms(*self.arrays)))

    def max(self, measure: Measure) -> Array:
        """Over all the outputs."""
        values = highest(map(measure, self.terms(*self.arrays)))
        return self.over.everything(values.ndim).max(values)


def window_bits(count: int) -> int:
    """The widest digits of which `count` have a sum that an int64 holds, with a carry."""
    if count >= MOST_TERMS:
        raise ValueError(f"An exact sum takes fewer than 2**47 terms, and this has {count:,}.")
    return 61 - count.bit_length()


def span(sources: Sequence[Addends]) -> tuple[Array, Array, Array]:
    """The lowest place of any term, one past the highest, and whether any is special."""

    def measure(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, found = state

        def end(term: Term) -> Array:
            top = jnp.where(term.is_special, jnp.where(step == 1, _SPECIAL, NOTHING), term.top)
            return jnp.where(step == 0, term.depth, top)

        return step + 1, found.at[step].set(highest(source.at(step).max(end) for source in sources))

    def go_on(state: tuple[Array, Array]) -> Array:
        step, found = state
        return step < 2 + (found[1] == _SPECIAL)

    # In a loop, since XLA would store the decoded terms that two reductions share.
    step, found = lax.while_loop(go_on, measure, (jnp.int32(0), jnp.zeros(3, np.int64)))
    return -found[0], found[step - 1], step == 3


def carry_through(window: Callable[[Array], Array], low: Array, high: Array, bits: int) -> Leading:
    """The sum of window(place) · 2**place, for every `bits`-th place from `low` to `high`."""

    def step(state: Any) -> Any:
        place, so_far, carry = state
        return place + bits, *so_far.absorb(window(place) + carry, place, bits)

    shape = jax.eval_shape(window, low).shape
    start = (low, Leading.zero(shape), jnp.zeros(shape, np.int64))
    place, so_far, carry = lax.while_loop(lambda state: state[0] < high, step, start)
    return so_far.under(carry, place)


def outline_if(special: Array, outline: Callable[[], Array], shape: tuple[int, ...]) -> Array:
    return lax.cond(special, outline, lambda: jnp.zeros(shape, OUTLINE))


def exact_sum(sources: Sequence[Addends]) -> tuple[Leading, Array]:
    """The sum of the finite terms, and an outline that is infinite or NaN where the sum is."""
    bits = window_bits(sum(source.count for source in sources))

    def window(place: Array) -> Array:
        return added(source.at(place).sum(lambda t: t.digit(place, bits)) for source in sources)

    def outline() -> Array:
        return added(source.sum(lambda term: term.outline) for source in sources)

    low, high, special = span(sources)
    leading = carry_through(window, low, high, bits)
    return leading, outline_if(special, outline, leading.high.shape)
