"""One program for every experiment: each site is off, as in the reference, or on, as traced."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from lastbit import _compat
from lastbit._audit.blame.ledger import Key
from lastbit._audit.blame.shadow import as_traced, narrowed, unfoldable, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._transforms.reference import Reference
from lastbit._words import Words, loops, order
from lastbit._words.fusion import guard_fan_out

OFF, ON, CONTRACTED = range(3)


@dataclass(frozen=True, eq=False)
class Switched(Reference):
    """A site that is on rounds its operands, and runs in the program's dtypes.

    A contracted sum takes its product unrounded, as an FMA does.
    """

    observes: ClassVar[bool] = True

    modes: Array
    numbers: Mapping[Key, int]
    products: Mapping[int, int]  # for each sum of a product, which operand that is

    def constant(self, value: Any, aval: Any) -> Value:
        return unfoldable(super().constant(value, aval), self.modes)

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        reference = Reference(self.words)

        def off(operands: Sequence[Value]) -> list[Value]:
            return list(compute(call.under(reference, operands)))

        def on(operands: Sequence[Value]) -> list[Value]:
            return as_traced(call, compute, operands, self.words)

        number = self.numbers.get(call.site.key)
        if number is None:
            return off(call.operands)
        mode, operands = self.modes[number], list(call.operands)
        if not _compat.is_elementwise(call.site.equation):  # too dear to run both ways
            return list(loops.cond(mode == ON, on, off, operands))
        (narrow,) = on(operands)
        if number in self.products:
            other = 1 - self.products[number]
            rounded = widened(
                narrowed(operands[other], call.site.in_avals[other].dtype), self.words
            )
            operands[other] = order.where(mode == CONTRACTED, rounded, operands[other])
        (wide,) = off(operands)
        where: Any = order.where if isinstance(wide, Words) else jnp.where
        # The next site reads this twice, and XLA copies the chain behind it into each reader.
        return [guard_fan_out(where(mode == ON, narrow, wide))]
