"""Collectives that compute: the words cross devices, and each device combines them."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from lastbit._transforms.rules.table import computes
from lastbit._words import Words, order
from lastbit._words.container import move
from lastbit._words.reduce import total


def _all_reduce(
    combine: Callable[[Words], Words], *operands: Words, axes: Any, axis_index_groups: Any = None
) -> list[Words]:
    gather = functools.partial(lax.all_gather, axis_name=axes, axis_index_groups=axis_index_groups)
    return [combine(move(gather, x)) if axes else x for x in operands]


computes("psum", "psum_invariant", domain="both")(
    functools.partial(_all_reduce, lambda x: total(x, [0]))
)
computes("pmax")(functools.partial(_all_reduce, lambda x: order.extreme_mask(x, [0], True)[0]))
computes("pmin")(functools.partial(_all_reduce, lambda x: order.extreme_mask(x, [0], False)[0]))


@computes("reduce_scatter", domain="both")
def _reduce_scatter(
    x: Words,
    *,
    axis_name: Any,
    scatter_dimension: int,
    axis_index_groups: Any,
    axis_size: int,
    tiled: bool,
) -> Words:
    axis = scatter_dimension

    def exchange(leaf: Any) -> Any:
        if tiled:
            leaf = jnp.stack(jnp.split(leaf, axis_size, axis), axis)
        return lax.all_to_all(leaf, axis_name, axis, axis, axis_index_groups=axis_index_groups)

    return total(move(exchange, x), [axis])
