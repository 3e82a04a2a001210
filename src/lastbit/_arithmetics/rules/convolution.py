"""Convolution, as matrix products with the gathered windows."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._arithmetics.rules.table import as_floats, rule, stored
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, arithmetic
from lastbit._words.container import move
from lastbit._words.matmul import matmul
from lastbit._words.windows import Windows


def _take(x: Array, places: Array, valid: Array) -> Array:
    return jnp.where(valid, x[..., places], 0)


@rule("conv_general_dilated", domain="both")
def _convolve(call: Call) -> Sequence[Value] | None:
    params, out_shape = call.params, call.site.out_avals[0].shape
    if call.out_formats[0] is None:
        return None
    image, kernel = as_floats(call)
    if not math.prod(image.shape) * math.prod(kernel.shape) * math.prod(out_shape):
        return stored(call, Words([jnp.zeros(out_shape, image.dtype)], image.count))
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    batch, features, *extent = (out_shape[axis] for axis in out_axes)
    channels = kernel.shape[kernel_axes[1]]
    groups = params["feature_group_count"] * params["batch_group_count"]
    windows = Windows(
        [image.shape[axis] for axis in image_axes[2:]],
        [kernel.shape[axis] for axis in kernel_axes[2:]],
        *(params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")),
    )

    def by_group(x: Array) -> Array:  # (group, batch, channel, place)
        x = x.transpose(image_axes)
        if params["batch_group_count"] > 1:
            return x.reshape(groups, batch, channels, -1)
        return x.reshape(batch, groups, channels, -1).swapaxes(0, 1)

    image = move(by_group, image)
    kernel = move(
        lambda w: w.transpose(kernel_axes).reshape(groups, features // groups, channels, -1), kernel
    )
    columns = batch * math.prod(extent)

    def summarize(positions: Array) -> Words:
        places = windows.places(extent, positions).reshape(positions.size, -1)
        patches = move(
            lambda x: jnp.moveaxis(_take(x, places, places >= 0), 1, 3).reshape(
                groups, -1, columns
            ),
            image,
        )
        weights = move(
            lambda w: _take(w, positions, positions < windows.size).reshape(*w.shape[:2], -1),
            kernel,
        )
        return matmul(weights, patches)

    def as_output(x: Array) -> Any:
        x = x.reshape(features, batch, *extent).swapaxes(0, 1)
        return x.transpose(np.argsort(out_axes))

    zeros = Words([jnp.zeros((groups, features // groups, columns), image.dtype)], image.count)
    result = windows.fold(summarize, arithmetic.add, zeros, groups * channels * columns)
    return stored(call, move(as_output, result))
