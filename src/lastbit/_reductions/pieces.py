"""Ways along an axis that neither copy nor gather the data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words.error_free import from_bits
from lastbit._words.loops import movable

_CHUNK = 1 << 14  # elements whose scratch stays in cache
_OUTPUT_BYTES = 800  # of scratch for an output, at most
_LEAST_SLAB = 1 << 12  # outputs


def in_blocks(x: Array, axis: int, devices: int) -> Array:
    """`axis` as two, of which no sharding can split the second."""
    blocks = math.gcd(x.shape[axis], devices)
    return x.reshape(*x.shape[:axis], blocks, x.shape[axis] // blocks, *x.shape[axis + 1 :])


def from_blocks(x: Array, axis: int) -> Array:
    return lax.collapse(x, axis, axis + 2)


def slice_in_blocks(tree: Any, start: Any, size: int, axis: int, blocks: int = 1) -> Any:
    """The same `size` places from each of the `blocks` of `axis`, so that no data moves.

    An array that is merely broadcast along `axis` stays as it is.
    """

    def take(x: Array, axis: int) -> Array:
        if isinstance(start, int | np.integer):
            return lax.slice_in_dim(x, int(start), int(start + size), 1, axis)
        return lax.dynamic_slice_in_dim(x, start, size, axis)

    def cut(x: Array) -> Array:
        if not jnp.ndim(x) or x.shape[axis] == 1:
            return x
        if blocks == 1:
            return from_bits(take(movable(x), axis), x.dtype)
        part = take(in_blocks(movable(x), axis, blocks), axis + 1)
        return from_bits(from_blocks(part, axis), x.dtype)

    return jax.tree.map(cut, tree)


def over_slabs(
    step: Callable[[Array, Array, Any], Any], initial: Any, length: int, size: int
) -> Any:
    """`step(start, done, state)` for each slab. The last overlaps the places that are `done`."""

    def slab(i: Array, state: Any) -> Any:
        return step(jnp.minimum(i * size, length - size), i * size, state)

    return lax.fori_loop(0, -(length // -size), slab, initial)


def in_chunks(
    step: Callable[..., Any],
    initial: Any,
    trees: Sequence[Any],
    axes: Sequence[int],
    devices: int,
) -> Any:
    """`step(state, *pieces)` along one axis of each tree, so that its scratch stays in cache."""
    length = jax.tree.leaves(trees)[0].shape[axes[0]]
    size = max(1, _CHUNK * length // max(1, *map(jnp.size, jax.tree.leaves(trees))))
    if devices > 1 or length < 2 * size:  # each step would need a collective
        return step(initial, *trees)

    def piece(state: Any, start: Any, size: int) -> Any:
        pairs = zip(trees, axes, strict=True)
        return step(state, *(slice_in_blocks(tree, start, size, axis) for tree, axis in pairs))

    state = lax.fori_loop(0, length // size, lambda i, s: piece(s, i * size, size), initial)
    return piece(state, length - length % size, length % size) if length % size else state


def two_sums(
    total: Callable[[Callable[[Array], Array]], Array], *values: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """`total` of each of two kinds of float64 values, where that is a scatter.

    A CPU scatters a complex number about as fast as a real one. A GPU has no atomic addition
    of that width.
    """

    def as_one() -> tuple[Array, Array]:
        both = total(lambda x: lax.complex(values[0](x), values[1](x)))
        return both.real, both.imag

    return lax.platform_dependent(cpu=as_one, default=lambda: (total(values[0]), total(values[1])))


def slab_length(length: int, outputs: int, inputs: Any, blocks: int = 1) -> int:
    """How much of an axis to take at a time, for the outputs' scratch to be about the inputs' size.

    It is `length` if that needs no loop.
    """
    size = sum(jnp.size(x) * jnp.result_type(x).itemsize for x in jax.tree.leaves(inputs))
    at_once = max(_LEAST_SLAB * blocks, size // _OUTPUT_BYTES)
    return max(1, length * at_once // outputs) if outputs > 2 * at_once else length


def in_slabs(
    fun: Callable[..., Any],
    trees: Sequence[Any],
    axes: Sequence[int],
    shape: Sequence[int],
    axis: int,
    devices: int,
    most: int | None = None,
) -> Any:
    """`fun(*trees)`, whose result has `shape`, and is independent along `axis`, as are the trees'.

    An exact sum keeps some words for each output, so many outputs are made a few at a time.
    `most` overrides how many places of the axis that is, on each device.
    """
    blocks = math.gcd(shape[axis], devices)
    length = shape[axis] // blocks
    size = min(most, length) if most else slab_length(length, math.prod(shape), trees, blocks)
    if size == length:
        return fun(*trees)

    def slab(start: Any) -> Any:
        pairs = zip(trees, axes, strict=True)
        return fun(*(slice_in_blocks(tree, start, size, own, blocks) for tree, own in pairs))

    def step(at: Array, _: Array, results: Any) -> Any:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(
                whole, in_blocks(movable(part), axis, blocks), at, axis + 1
            )

        return jax.tree.map(put, results, slab(at))

    like = jax.eval_shape(slab, 0)
    empty = jax.tree.map(
        lambda x: in_blocks(movable(jnp.zeros(shape, x.dtype)), axis, blocks), like
    )
    results = over_slabs(step, empty, length, size)
    return jax.tree.map(lambda x, y: from_bits(from_blocks(x, axis), y.dtype), results, like)
