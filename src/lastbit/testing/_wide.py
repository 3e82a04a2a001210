"""A function and its derivative rules in the audit's reference arithmetic, at any point."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.perturbed import Cause, Perturbed
from lastbit._arithmetics.widened import Widened
from lastbit._engine.subject import Subject, compiled
from lastbit._formats import precision
from lastbit._interpreter.arithmetic import Value, has_float_dtype
from lastbit._reference.leaves import Terms, widen
from lastbit._words import Words


@dataclass(frozen=True, kw_only=True)
class _OtherConstants(Widened):
    """Each constant that may have been rounded is off by a rounding, in a direction by `seed`."""

    seed: int
    met: Iterator[int] = field(default_factory=itertools.count)

    def constant(self, value: Any, aval: Any) -> Value:
        if not has_float_dtype(aval) or aval.shape:
            return super().constant(value, aval)
        (traced,) = widen([np.asarray(value).astype(aval.dtype)])
        was_recovered = _compat.as_written(value) not in (None, traced.item())
        if was_recovered or 2 * traced == np.round(2 * traced):
            return super().constant(value, aval)
        sign = 1 if next(self.met) >> self.seed & 1 else -1  # equal ones may have differed
        return Words([jnp.asarray(traced * (1 + sign * 2.0 ** -precision(aval.dtype)))], self.words)


class WideFunction:
    """`fun` takes and returns lists of float arrays. Here each is a tuple of float64 terms."""

    def __init__(self, fun: Callable[..., Sequence[Any]], examples: Sequence[Any]) -> None:
        with _compat.tracing_literals():
            self.subject = Subject(jax.make_jaxpr(fun)(*examples))
        self._constants = self.subject.arrays(examples)[: len(self.subject.constants)]
        self._programs: dict[tuple[int, int | None], Callable[..., Any]] = {}

    def __call__(
        self, words: int, inputs: Sequence[Terms], perturbed: bool = False, seed: int | None = None
    ) -> list[Terms]:
        """`perturbed` exaggerates the arithmetic's rounding, and a `seed` that of the constants."""
        if (words, seed) not in self._programs:
            self._programs[words, seed] = compiled(functools.partial(self._interpret, words, seed))
        results = self._programs[words, seed](np.bool_(perturbed), self._constants, inputs)
        return [widen(parts) for parts in results]

    def _interpret(
        self, words: int, seed: int | None, perturbed: Any, constants: Any, inputs: Any
    ) -> Any:
        arithmetic: Widened = Perturbed.reference(words, causes=perturbed * Cause.ALL.value)
        if seed is not None:
            arithmetic = _OtherConstants.reference(words, seed=seed)
        operands = [*map(arithmetic.enter, constants), *(Words(list(x), words) for x in inputs)]
        return [tuple(x.parts) for x in self.subject.interpret(arithmetic, operands)]
