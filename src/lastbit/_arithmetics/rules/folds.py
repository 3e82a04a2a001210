"""Reductions over windows, and those under an operation that the user wrote."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit import _compat
from lastbit._arithmetics.rules.indexing import destinations
from lastbit._arithmetics.rules.table import rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, arithmetic, loops, order
from lastbit._words.container import move, tree_map
from lastbit._words.exact import constant
from lastbit._words.reduce import Combine, rearrange, reduce, scatter
from lastbit._words.windows import Windows


def _choose(condition: Array, first: Any, second: Any) -> Any:
    def pick(a: Value, b: Value) -> Value:
        return (order.where if isinstance(a, Words) else jnp.where)(condition, a, b)

    return tree_map(pick, first, second)


def _skipping(combine: Combine) -> Combine:
    """`combine` on (present, values) pairs, which gives it a neutral element."""

    def masked(a: Any, b: Any) -> Any:
        return a[0] | b[0], _choose(a[0] & b[0], combine(a[1], b[1]), _choose(a[0], a[1], b[1]))

    return masked


def _absent(values: Any, shape: Sequence[int] = ()) -> Any:
    return jnp.zeros(shape, bool), rearrange(lambda x: jnp.zeros(shape, x.dtype), values)


def _elementwise(call: Call, jaxpr: Any) -> Callable[..., Any]:
    """A scalar jaxpr as a function on lists of arrays of one shape."""

    def apply(*lists: Sequence[Value]) -> Any:
        operands = [x for values in lists for x in values]
        flat = rearrange(jnp.ravel, operands)
        results = jax.vmap(lambda xs: call.interpret(_compat.closed(jaxpr), xs))(flat)
        return rearrange(lambda x: x.reshape(operands[0].shape), results)

    return apply


def _from_initial(combine: Combine, initial: Any, folded: Any) -> Any:
    present, _ = folded
    start = rearrange(lambda x: jnp.broadcast_to(x, present.shape), initial)
    return _skipping(combine)((jnp.ones_like(present), start), folded)[1]


def _fold_windows(call: Call, combine: Combine, values: Sequence[Value], shape: Any) -> Any:
    """For each window, whether it holds any element, and their combination."""
    ones = (1,) * len(shape)
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    windows = Windows(values[0].shape, *(call.params.get(name, ones) for name in names))
    if not math.prod(shape) or not math.prod(windows.shape):
        return _absent(values, shape)

    def summarize(positions: Array) -> Any:
        places = windows.places(shape, positions)
        patches = rearrange(lambda x: x.ravel()[places], values)
        return reduce(_skipping(combine), (places >= 0, patches), _absent(values), [0])

    return windows.fold(summarize, _skipping(combine), _absent(values, shape), math.prod(shape))


def _window_rule(kernel: Callable[[Words, Words], Words], identity: float) -> Any:
    def run(call: Call) -> Sequence[Value]:
        (x,), shape = widened(call), call.site.out_avals[0].shape
        present, (result,) = _fold_windows(call, lambda a, b: [kernel(a[0], b[0])], [x], shape)
        return stored(call, order.where(present, result, constant(identity, x.format)))

    return run


rule("reduce_window_sum", domain="both")(_window_rule(arithmetic.add, 0.0))
rule("reduce_window_max", domain="both")(_window_rule(order.maximum, -math.inf))
rule("reduce_window_min", domain="both")(_window_rule(order.minimum, math.inf))


def _operands_and_initial(call: Call) -> tuple[list[Value], list[Value]]:
    count = len(call.operands) // 2
    return list(call.operands[:count]), list(call.operands[count:])


@rule("reduce_window", domain="both")
def _reduce_window(call: Call) -> Sequence[Value]:
    (values, initial), combine = (
        _operands_and_initial(call),
        _elementwise(call, call.params["jaxpr"]),
    )
    folded = _fold_windows(call, combine, values, call.site.out_avals[0].shape)
    return list(_from_initial(combine, initial, folded))


@rule("reduce", domain="both")
def _reduce(call: Call) -> Sequence[Value]:
    (values, initial), combine = (
        _operands_and_initial(call),
        _elementwise(call, call.params["jaxpr"]),
    )
    present = jnp.ones(values[0].shape, bool)
    folded = reduce(
        _skipping(combine), (present, values), _absent(values), call.params["dimensions"]
    )
    return list(_from_initial(combine, initial, folded))


def _selected(call: Call, x: Words, shape: Any) -> Array:
    """The flat place of each window's first extreme, or one past the end for an empty window."""
    largest, size = call.params["select_prim"].name == "ge", math.prod(x.shape)

    def better(a: Any, b: Any) -> Any:
        wins = order.less(b[0], a[0]) if largest else order.less(a[0], b[0])
        return _choose(wins | (order.equal(a[0], b[0]) & (a[1] < b[1])), a, b)

    places = jnp.arange(size, dtype=np.int32).reshape(x.shape)
    present, (_, place) = _fold_windows(call, better, [x, places], shape)
    return jnp.where(present, place, size)


@rule("select_and_gather_add")
def _select_and_gather(call: Call) -> Sequence[Value]:
    tangents, x = widened(call)
    places = _selected(call, x, call.site.out_avals[0].shape)
    return stored(
        call, move(lambda t: t.ravel().at[places].get(mode="fill", fill_value=0), tangents)
    )


@rule("select_and_scatter_add")
def _select_and_scatter(call: Call) -> Sequence[Value]:
    source, x = widened(call)
    places, zeros = _selected(call, x, source.shape), arithmetic.full_like(x, 0).map(jnp.ravel)
    result = scatter(arithmetic.add, zeros, places.ravel(), move(jnp.ravel, source))
    return stored(call, move(functools.partial(jnp.reshape, shape=x.shape), result))


@rule("scatter", domain="both")
def _apply_at(call: Call) -> Sequence[Value]:
    """`x.at[...].apply(fun)`: `fun` acts once for each time that a place is named."""
    x, indices, updates = call.operands
    params, fun = call.params, _elementwise(call, call.params["update_jaxpr"])
    places = destinations(
        x.shape, indices, updates.shape, params["dimension_numbers"], params["mode"]
    )
    counts = jnp.zeros(math.prod(x.shape), np.int32).at[places].add(1, mode="drop").reshape(x.shape)

    def step(i: Array, x: Words) -> Words:
        return order.where(i < counts, fun([x], [x])[0], x)

    return [loops.fori_loop(0, counts.max(initial=0), step, x)]
