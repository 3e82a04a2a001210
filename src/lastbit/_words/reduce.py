"""Reductions and running reductions under any associative operation on `Words`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.arithmetic import add
from lastbit._words.container import Words, move, pack, tree_map
from lastbit._words.exact import constant
from lastbit._words.fusion import fence, guard_fan_out, kernel
from lastbit._words.order import where

Combine = Callable[[Any, Any], Any]

_RUN = 16  # terms combined in sequence, where errors add up; the runs form a tree
_VECTORIZE_FROM = 1 << 14  # elements; below it, compiling vector code costs more than it saves


def rearrange(fun: Callable[..., Array], *trees: Any) -> Any:
    """`move` on each number of a pytree, and `fun` itself on each array."""
    return tree_map(lambda *xs: move(fun, *xs) if isinstance(xs[0], Words) else fun(*xs), *trees)


def _shape(tree: Any) -> tuple[int, ...]:
    return tuple(jax.tree.leaves(tree)[0].shape)


def _pad(tree: Any, identity: Any, axis: int, length: int) -> Any:
    extra = length - _shape(tree)[axis]
    widths = [(0, extra * (i == axis), 0) for i in range(len(_shape(tree)))]
    return rearrange(lambda x, fill: lax.pad(x, fill, widths), tree, identity) if extra else tree


def _fold_vectorized(combine: Combine, tree: Any, axis: int) -> Any:
    """Shorten `axis` by one fused loop over contiguous slices."""
    length = _shape(tree)[axis]
    words = sum(x.size for x in jax.tree.leaves(pack(tree))) // math.prod(_shape(tree))
    ways = min(length, _RUN if words == 1 else 4)
    step = length // ways

    def part(start: int, stop: int) -> Any:
        return rearrange(lambda x: lax.slice_in_dim(x, start, stop, axis=axis), tree)

    terms = [part(i * step, (i + 1) * step) for i in range(ways)]
    while len(terms) > 1:
        terms = [*terms[2:], combine(terms[0], terms[1])]
    result = fence(terms[0]) if length > ways else terms[0]
    if length % ways:
        return rearrange(lambda *xs: jnp.concatenate(xs, axis), result, part(ways * step, length))
    return result


def _fold_runs(combine: Combine, tree: Any, identity: Any, axis: int) -> Any:
    """Shorten `axis` by a loop, which is quick to compile.

    `lax.reduce` would do, but XLA cannot run its operation across devices.
    """
    shape = _shape(tree)
    runs = -(-shape[axis] // _RUN)
    run = -(-shape[axis] // runs)
    split = (*shape[:axis], run, runs, *shape[axis + 1 :])
    padded = _pad(tree, identity, axis, runs * run)
    terms = rearrange(lambda x: jnp.moveaxis(x.reshape(split), axis, 0), padded)
    start = rearrange(lambda x: jnp.broadcast_to(x, _shape(terms)[1:]), identity)
    return loops.scan(lambda so_far, term: (combine(so_far, term), None), start, terms)[0]


def reduce(combine: Combine, tree: Any, identity: Any, axes: Sequence[int]) -> Any:
    """Reduce a pytree of `Words` and arrays of one shape; `combine` must also commute."""
    shape, axes = _shape(tree), sorted(axes)
    kept = [size for i, size in enumerate(shape) if i not in axes]
    if not math.prod(shape):
        return rearrange(lambda x: jnp.broadcast_to(x, kept), identity)
    while axes:
        axis = axes.pop()
        while axes and axes[-1] == axis - 1:  # neighbours merge for free
            axis, shape = axes.pop(), _shape(tree)
            merged = (*shape[:axis], -1, *shape[axis + 2 :])
            tree = rearrange(functools.partial(jnp.reshape, shape=merged), tree)
        while _shape(tree)[axis] > 1:
            if math.prod(_shape(tree)) >= _VECTORIZE_FROM:
                tree = _fold_vectorized(combine, guard_fan_out(tree), axis)
            else:
                tree = _fold_runs(combine, guard_fan_out(tree), identity, axis)
    return rearrange(lambda x: x.reshape(kept), tree)


@kernel
def _total(x: Words, *, axes: tuple[int, ...]) -> Words:
    result: Words = reduce(add, x, constant(0, x.format), axes)
    return result


def total(x: Words, axes: Sequence[int]) -> Words:
    """The sum along `axes`, within 12·log2(n)·u² of the sum of the magnitudes."""
    return _total(x, axes=tuple(axis % len(x.shape) for axis in axes))


def accumulate(combine: Combine, tree: Any, axis: int, reverse: bool = False) -> Any:
    """Every prefix's reduction, in linear work: runs in step, then the runs' totals."""
    if not math.prod(_shape(tree)):
        return tree
    order = -1 if reverse else 1
    tree = rearrange(lambda x: jnp.moveaxis(x, axis, 0)[::order], tree)
    tree = _accumulate_leading(combine, tree)
    return rearrange(lambda x: jnp.moveaxis(x[::order], 0, axis), tree)


def _accumulate_leading(combine: Combine, tree: Any) -> Any:
    length, *rest = _shape(tree)
    if length <= _RUN:
        first = rearrange(lambda x: x[0], tree)
        _, later = loops.scan(
            lambda so_far, x: (combine(so_far, x),) * 2, first, rearrange(lambda x: x[1:], tree)
        )
        return rearrange(lambda a, b: jnp.concatenate([a[None], b]), first, later)
    runs = -(-length // _RUN)

    def as_runs(x: Array) -> Array:  # what pads the last run reaches no result
        padded = jnp.pad(x, [(0, runs * _RUN - length)] + [(0, 0)] * len(rest))
        return jnp.swapaxes(padded.reshape(runs, _RUN, *rest), 0, 1)

    within = _accumulate_leading(combine, rearrange(as_runs, tree))
    totals = _accumulate_leading(combine, rearrange(lambda x: x[-1, :-1], within))
    before = rearrange(lambda x: jnp.broadcast_to(x, (_RUN, *x.shape)), totals)
    later = combine(before, rearrange(lambda x: x[:, 1:], within))

    def in_order(first: Array, others: Array) -> Array:
        joined = jnp.concatenate([first[:, :1], others], axis=1)
        return jnp.swapaxes(joined, 0, 1).reshape(-1, *rest)[:length]

    return rearrange(in_order, within, later)


def scatter(combine: Combine, target: Words, places: Array, updates: Words) -> Words:
    """Combine `updates` into the flat `target`; a place past its end drops the update.

    Updates to one place are sorted together and reduced as a tree, so the error grows
    with the logarithm of their number.
    """
    size = target.shape[0]
    if not size or not places.size:
        return target
    places, source = lax.sort((places, lax.iota(np.int32, places.size)), num_keys=1)

    def within_place(a: Any, b: Any) -> Any:
        return b[0], where(a[0] == b[0], combine(a[1], b[1]), b[1])

    _, totals = accumulate(within_place, (places, move(lambda x: x[source], updates)), 0)
    last = jnp.append(places[1:] != places[:-1], True)
    return scatter_once(combine, target, jnp.where(last, places, size), totals)


def scatter_once(combine: Combine, target: Words, places: Array, updates: Words) -> Words:
    """`scatter` for places that do not repeat."""
    combined = combine(move(lambda x: x.at[places].get(mode="clip"), target), updates)
    result: Words = move(lambda x, new: x.at[places].set(new, mode="drop"), target, combined)
    return result
