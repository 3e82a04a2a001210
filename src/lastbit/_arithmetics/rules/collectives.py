"""Collectives that compute: the words cross devices, and each device combines them."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from lastbit._arithmetics.rules.table import computes
from lastbit._words import Words, order
from lastbit._words.container import move
from lastbit._words.reduce import total


def all_reduce(
    combine: Callable[[Words, Any], Words],
    *operands: Words,
    axes: Any,
    axis_index_groups: Any = None,
) -> list[Words]:
    own = [axis for axis in axes if isinstance(axis, int)]  # what a named vmap leaves
    names = tuple(axis for axis in axes if not isinstance(axis, int))
    gather = functools.partial(lax.all_gather, axis_name=names, axis_index_groups=axis_index_groups)
    local = [combine(x, own) if own else x for x in operands]
    return [combine(move(gather, x), [0]) if names else x for x in local]


computes("psum", "psum_invariant", domain="both")(functools.partial(all_reduce, total))
computes("pmax")(
    functools.partial(all_reduce, lambda x, axes: order.extreme_mask(x, axes, True)[0])
)
computes("pmin")(
    functools.partial(all_reduce, lambda x, axes: order.extreme_mask(x, axes, False)[0])
)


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
