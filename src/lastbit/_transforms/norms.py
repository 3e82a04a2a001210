"""The norms that are more than one sum. They run in twice the bits, on scaled values."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.statistic import Statistic
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT32, FLOAT64, real_dtype
from lastbit._formats.names import at_least
from lastbit._transforms.staging import extend


def _scale(sizes: Array, axes: tuple[int, ...], names: tuple[Hashable, ...], sign: int) -> Array:
    """The largest size, or the smallest if `sign` is -1; or 1 where that cannot divide."""
    end = jnp.max(sign * lax.stop_gradient(sizes), axes, keepdims=True, initial=-np.inf)
    end = sign * (lax.pmax(end, names) if names else end)
    return jnp.where((end > 0) & (end < np.inf), end, 1)


def _scaled_norm(
    x: Array, ord: float | str, axes: tuple[int, ...], names: tuple[Hashable, ...]
) -> Array:
    result_dtype, x = real_dtype(x.dtype), x.astype(at_least(x.dtype, FLOAT32))
    sizes = jnp.abs(x)
    if len(axes) == 2 and ord not in (2, "nuc"):
        summed = axes[0] if ord in (1, -1) else axes[1]
        sums = jnp.expand_dims(Statistic("sum", (summed,), sizes.dtype)(sizes), summed)
        end = sums.max(axes, initial=0) if ord in (1, np.inf) else sums.min(axes)
        return end.astype(result_dtype)
    if len(axes) == 1 and ord in (0, np.inf, -np.inf):
        return jnp.linalg.norm(sizes, ord, axes[0]).astype(result_dtype)
    if len(axes) == 2:
        scale = _scale(sizes, axes, names, 1)
        values = jnp.linalg.svdvals(jnp.moveaxis(x / scale.astype(x.dtype), axes, (-2, -1)))
        root = values.sum(-1) if ord == "nuc" else values.max(-1, initial=0)
    else:
        scale = _scale(sizes, axes, names, 1 if float(ord) > 0 else -1)
        head = sizes.dtype.type(ord)
        power = jnp.add(head, sizes.dtype.type(float(ord) - float(head)))
        root = Statistic("sum", axes + names, sizes.dtype)((sizes / scale) ** power) ** (1 / power)
    return (root * scale.squeeze(axes)).astype(result_dtype)


_IN_WORDS = {
    words: extend(_scaled_norm, Widened.reference(words), None, (1, 2, 3)) for words in (1, 2)
}


def general_norm(
    x: Array, ord: float | str, axes: tuple[int, ...], names: tuple[Hashable, ...], is_wide: bool
) -> Array:
    """Any of `jax.numpy.linalg.norm`, but a matrix's -2 and its Frobenius norm."""
    run = _IN_WORDS[1 + (real_dtype(x.dtype) == FLOAT64)] if is_wide else _scaled_norm
    result: Array = run(x, ord, axes, names)
    return result
