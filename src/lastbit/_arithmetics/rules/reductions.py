"""Reductions, running reductions and `dot_general`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lastbit._arithmetics.rules.table import as_floats, computes, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._reductions.pieces import in_blocks
from lastbit._words import Words, arithmetic, order
from lastbit._words.container import move
from lastbit._words.exact import constant
from lastbit._words.matmul import matmul
from lastbit._words.reduce import accumulate, reduce, total


def local_first(x: Words, axes: Sequence[int], devices: int) -> Words:
    """`total`, in blocks that no sharding can split, so that only their sums cross devices."""
    for axis in sorted(axes) if devices > 1 and 0 not in x.shape else ():
        x = total(move(functools.partial(in_blocks, axis=axis, devices=devices), x), [axis + 1])
    return total(x, axes)


@rule("reduce_sum", domain="both")
def _sum(call: Call) -> Sequence[Value]:
    return stored(call, local_first(widened(call)[0], call.params["axes"], call.run.devices))


@computes("reduce_prod", domain="both")
def _product(x: Words, *, axes: Sequence[int], **_: Any) -> Any:
    return reduce(arithmetic.multiply, x, constant(1, x.format), axes)


def _extreme(largest: bool, x: Words, *, axes: Sequence[int], **_: Any) -> Words:
    if x.is_complex:
        combine, worst = (order.maximum, -math.inf) if largest else (order.minimum, math.inf)
        result: Words = reduce(combine, x, constant(worst, x.format), axes)
        return result
    return order.extreme_mask(x, axes, largest)[0]


def _place_of_extreme(largest: bool, x: Words, *, axes: Sequence[int], index_dtype: Any) -> Array:
    return lax.argmax(order.extreme_mask(x, axes, largest)[1], axes[0], index_dtype)


for _name, _largest in (("max", True), ("min", False)):
    computes(f"reduce_{_name}", domain="both")(functools.partial(_extreme, _largest))
    computes(f"arg{_name}")(functools.partial(_place_of_extreme, _largest))


def running(combine: Callable[[Words, Words], Words]) -> Callable[..., Any]:
    return lambda x, *, axis, reverse: accumulate(combine, x, axis, reverse)


computes("cumsum", domain="both")(running(arithmetic.add))
computes("cumprod", domain="both")(running(arithmetic.multiply))
computes("cummax", domain="both")(running(order.maximum))
computes("cummin", domain="both")(running(order.minimum))


def dot_general(matmul: Callable[[Words, Words], Words], call: Call) -> Sequence[Value] | None:
    if call.out_formats[0] is None:
        return None
    a, b = as_floats(call)
    (a_summed, b_summed), (a_batch, b_batch) = call.params["dimension_numbers"]
    a_free = [i for i in range(len(a.shape)) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(len(b.shape)) if i not in (*b_summed, *b_batch)]

    def as_matrices(x: Words, *groups: Sequence[int]) -> Any:
        sizes = [math.prod(x.shape[i] for i in axes) for axes in groups]
        return move(lambda w: w.transpose([i for axes in groups for i in axes]).reshape(sizes), x)

    product = matmul(
        as_matrices(a, a_batch, a_free, a_summed), as_matrices(b, b_batch, b_summed, b_free)
    )
    return stored(call, move(lambda w: jnp.reshape(w, call.site.out_avals[0].shape), product))


rule("dot_general", domain="both")(functools.partial(dot_general, matmul))
