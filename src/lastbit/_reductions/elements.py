"""An array that is computed from others wherever it is read, and so is never stored."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lastbit._reductions.over import Over
from lastbit._reductions.terms import Term, terms_of
from lastbit._reductions.windows import Addends


def _themselves(*words: Array) -> Sequence[Array]:
    return words


@dataclass(frozen=True)
class Elements:
    """`compute(*sources)` gives the words of each element, of which only the first is special.

    The sources are pytrees of arrays that broadcast together. The first has every summed axis.
    """

    sources: Sequence[Any]
    compute: Callable[..., Sequence[Array]] = _themselves

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(self.sources)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def dtypes(self) -> list[Any]:
        return [word.dtype for word in jax.eval_shape(self.compute, *self.sources)]

    def addends(self, over: Over) -> Addends:
        arrays, structure = jax.tree.flatten(self.sources)

        def terms(*arrays: Array) -> list[Term]:
            return terms_of(*self.compute(*jax.tree.unflatten(structure, arrays)))

        return Addends(arrays, over, terms)
