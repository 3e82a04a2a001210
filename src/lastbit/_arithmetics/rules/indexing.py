"""Scatters that combine, sorting and `top_k`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.rules.table import computes, rule
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, arithmetic, order
from lastbit._words.container import move
from lastbit._words.convert import convert, working_format
from lastbit._words.error_free import to_bits
from lastbit._words.reduce import rearrange, scatter, scatter_once


def destinations(
    shape: tuple[int, ...], indices: Array, updates: tuple[int, ...], numbers: Any, mode: Any
) -> Array:
    """The flat place that a scatter sends each update to; one past the end for a dropped one."""
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if i in single else updates[next(windows)] for i in range(len(shape))]
    inverse = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    size = math.prod(shape)
    places = lax.iota(np.int32 if size < 2**31 else np.int64, size).reshape(shape)
    mode = "clip" if mode == lax.GatherScatterMode.CLIP else "fill"
    return lax.gather(places, indices, inverse, tuple(sizes), mode=mode, fill_value=size).ravel()


def scatter_with(
    combine: Callable[[Words, Words], Words],
    target: Words,
    indices: Array,
    updates: Words,
    *,
    dimension_numbers: Any,
    unique_indices: bool,
    mode: Any,
    **_: Any,
) -> Any:
    if not math.prod(target.shape) or not math.prod(updates.shape):
        return target
    places = destinations(target.shape, indices, updates.shape, dimension_numbers, mode)
    flat_target, flat_updates = (move(lambda w: w.ravel(), x) for x in (target, updates))
    result = (scatter_once if unique_indices else scatter)(
        combine, flat_target, places, flat_updates
    )
    return move(lambda w: w.reshape(target.shape), result)


computes("scatter-add", domain="both")(functools.partial(scatter_with, arithmetic.add))
computes("scatter-mul", domain="both")(functools.partial(scatter_with, arithmetic.multiply))
computes("scatter-max", domain="both")(functools.partial(scatter_with, order.maximum))
computes("scatter-min", domain="both")(functools.partial(scatter_with, order.minimum))


@computes("scatter-sub", domain="both")
def _scatter_sub(target: Words, indices: Array, updates: Words, **params: Any) -> Any:
    return scatter_with(arithmetic.add, target, indices, -updates, **params)


def sort_keys(x: Value) -> list[Array]:
    """Arrays whose lexicographic order is that of `x`."""
    if not isinstance(x, Words):
        return [x]
    if x.is_complex:
        return sort_keys(x.real) + sort_keys(x.imag)
    return list(order.canonical(convert(x, working_format(x.format))).parts)


def _sorting_order(keys: Sequence[Array], axis: int) -> Array:
    places = lax.broadcasted_iota(np.int32, keys[0].shape, axis)
    return lax.sort((*keys, places), axis, is_stable=True, num_keys=len(keys))[-1]


def _take(values: Any, source: Array, axis: int) -> Any:
    return rearrange(lambda x: jnp.take_along_axis(x, source, axis, mode="clip"), values)


@rule("sort", domain="both")
def _sort(call: Call) -> Sequence[Value]:
    axis = call.params["dimension"]
    keys = [key for x in call.operands[: call.params["num_keys"]] for key in sort_keys(x)]
    return list(_take(call.operands, _sorting_order(keys, axis), axis))


@rule("top_k", "approx_top_k")
def _top_k(call: Call) -> Sequence[Value]:
    (x,), (_, places), params = call.operands, call.site.out_avals, call.params
    axis = params["axis" if "axis" in params else "reduction_dimension"] % len(x.shape)
    head, *tail = sort_keys(x)
    # The bits order NaNs and signed zeros as XLA does here.
    bits = to_bits(head)
    keys = [jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits), *tail]
    if params.get("is_max_k", True):
        keys = [~keys[0], *(-word for word in tail)]
    source = lax.slice_in_dim(_sorting_order(keys, axis), 0, places.shape[axis], axis=axis)
    return [_take(x, source, axis), source.astype(places.dtype)]
