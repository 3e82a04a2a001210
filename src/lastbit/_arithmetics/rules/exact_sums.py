"""The primitives that add, without rounding on the way. They take any number of words."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.across import PRODUCT, SEGMENTS, Across, across_p
from lastbit._arithmetics.statistic import Statistic, statistic_p
from lastbit._formats import FLOAT32
from lastbit._hardware import contractions
from lastbit._hardware.methods import HIGHEST
from lastbit._interpreter.arithmetic import Call, Rule, Value
from lastbit._interpreter.mixing import Mixed
from lastbit._reductions import moments, products, scans, sums
from lastbit._reductions.narrow_products import narrow_product
from lastbit._reductions.over import Over
from lastbit._words import Format, Words


def _over(call: Call, axes: Sequence[Any]) -> Over:
    over = Over.of(axes, call.run.devices, call.params.get("axis_index_groups"))
    return replace(over, has_float64=call.run.has_float64)


def _sum(call: Call) -> Sequence[Value]:
    (x,), over = call.operands, _over(call, call.params["axes"])
    return [over.in_slabs(lambda x: sums.total(x, over, *call.out_formats), x.shape, x)]


def _reduce_scatter(call: Call) -> Sequence[Value]:
    def combine(values: Array) -> Array:
        return call.bind(values)[0]

    over = _over(call, _names(call.params["axis_name"]))
    return [sums.mapped_total(call.operands[0], combine, over.count(()), over, call.out_formats[0])]


def _names(axis_name: Any) -> tuple[Any, ...]:
    return axis_name if isinstance(axis_name, tuple) else (axis_name,)


def _window_sum(call: Call) -> Sequence[Value]:
    (x,), most = call.operands, math.prod(call.params["window_dimensions"])
    over = _over(call, ())
    return [sums.mapped_total(x, lambda v: call.bind(v)[0], most, over, call.out_formats[0])]


def _cumsum(call: Call) -> Sequence[Value]:
    axis, reverse = call.params["axis"], call.params["reverse"]
    return [
        scans.running_total(call.operands[0], axis, reverse, _over(call, ()), *call.out_formats)
    ]


def _scatter(call: Call) -> Sequence[Value]:
    (target, indices, updates), params = call.operands, call.params
    options = {name: params[name] for name in ("indices_are_sorted", "unique_indices", "mode")}
    signed = -updates if call.site.name == "scatter-sub" else updates
    numbers, format = params["dimension_numbers"], call.out_formats[0]
    over = _over(call, ())
    return [sums.scattered_total(target, indices, signed, numbers, over, format, **options)]


def _factors(call: Call) -> list[Words]:
    dtype = call.out_formats[0].dtype
    return [x if isinstance(x, Words) else Words([x.astype(dtype)], 1) for x in call.operands]


def _dot(call: Call) -> Sequence[Value]:
    (a, b), numbers = _factors(call), call.params["dimension_numbers"]
    return [products.contracted(a, b, numbers, _over(call, ()), *call.out_formats)]


def product_to_odd(call: Call) -> Words | None:
    """A product in float32, rounded to odd, where that has a quick way."""
    if call.site.name != "dot_general":
        return None
    (a, b), numbers = _factors(call), call.params["dimension_numbers"]
    return narrow_product(a, b, numbers, _over(call, ()), Format(FLOAT32, 1), to_odd=True)


def _convolution(call: Call) -> Sequence[Value]:
    def native(x: Array, y: Array) -> Array:
        return call.bind(x, y, precision=HIGHEST, preferred_element_type=None)[0]

    def convolve(x: Array, y: Array) -> Array:
        # cuDNN may choose an FFT or Winograd's method, which round.
        direct = functools.partial(contractions.convolved, call.params)
        return lax.platform_dependent(x, y, cpu=native, default=direct)

    image, kernel = _factors(call)
    features = kernel.shape[call.params["dimension_numbers"].rhs_spec[0]]
    count = math.prod(kernel.shape) // max(features, 1)
    return [products.bilinear(convolve, image, kernel, count, _over(call, ()), *call.out_formats)]


def count_of(x: Any, mask: Array | None, over: Over) -> Array:
    return jnp.int64(over.count(x.shape)) if mask is None else over.sum(mask.astype(np.int64))


def _statistic(call: Call) -> Sequence[Value]:
    of: Statistic = call.params["of"]
    (x, mask, centre), (format,) = of.unpack(call.operands), call.out_formats
    x, over = x if isinstance(x, Words) else Words([x], 1), _over(call, of.axes)

    def statistic(x: Words, mask: Array | None, centre: Words | None) -> Words:
        count = None if of.kind in ("sum", "norm") else count_of(x, mask, over)
        if of.kind in ("sum", "mean"):
            return sums.total(x, over, format, count)
        options: Any = {"mask": mask, "centre": centre, "count": count, "ddof": of.ddof}
        return moments.second_moment(x, over, format, root=of.kind != "var", **options)

    return [over.in_slabs(statistic, x.shape, x, mask, centre)]


def _across(call: Call) -> Sequence[Value]:
    of: Across = call.params["of"]
    x, over, (format,) = call.operands[0], _over(call, of.names), call.out_formats
    if of.kind == "dot":
        return [products.contracted(x, call.operands[1], PRODUCT, over, format)]
    if of.kind == "cumsum":
        return [scans.running_total(x, 1, of.reverse, over, format)]
    zeros = Words([jnp.zeros(call.site.out_avals[0].shape, x.dtype)], x.count)
    return [sums.scattered_total(zeros, call.operands[1], x, SEGMENTS, over, format, mode=of.mode)]


OWN_SUMS = frozenset({statistic_p.name, across_p.name})  # which state their own accumulator
EXACT_SUMS: dict[str, Callable[[Call], Sequence[Value]]] = {
    "reduce_sum": _sum,
    "psum": _sum,
    "psum_invariant": _sum,
    "reduce_scatter": _reduce_scatter,
    "reduce_window_sum": _window_sum,
    "cumsum": _cumsum,
    "scatter-add": _scatter,
    "scatter-sub": _scatter,
    "dot_general": _dot,
    "conv_general_dilated": _convolution,
    statistic_p.name: _statistic,
    across_p.name: _across,
}


def stated_exact_rule(call: Call) -> Rule | None:
    """The rule of a sum that the program asks to be exact, which it is in any arithmetic."""
    if call.site.name not in EXACT_SUMS or not any(call.out_formats):
        return None
    outer = (s.params["arithmetic"] for s in call.site.transforms())
    is_exact = any(isinstance(each, Mixed) and each.is_exact(call.site) for each in outer)
    return EXACT_SUMS[call.site.name] if is_exact or call.site.name in OWN_SUMS else None
