"""Moving, masking and scaling stacks of matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words.container import Words, move
from lastbit._words.error_free import exponent
from lastbit._words.order import where


def indices(x: Words | Array) -> tuple[Array, Array]:
    """The row and the column numbers, shaped to broadcast against `x`."""
    _, m, n = x.shape
    return lax.iota(np.int32, m)[None, :, None], lax.iota(np.int32, n)[None, None, :]


def transpose(x: Words) -> Words:
    result: Words = move(lambda w: jnp.swapaxes(w, -1, -2), x)
    return result


def conjugate(x: Words) -> Words:
    return x.map(jnp.conj) if x.is_complex else x


def adjoint(x: Words) -> Words:
    return conjugate(transpose(x))


def dagger(x: Array) -> Array:
    return jnp.swapaxes(x, 1, 2).conj()


def identity(like: Words, rows: int, columns: int) -> Words:
    ones = jnp.eye(rows, columns, dtype=like.dtype)
    return Words([jnp.broadcast_to(ones, (like.shape[0], rows, columns))], like.count)


def diagonal(x: Words) -> Words:
    result: Words = move(lambda w: jnp.diagonal(w, axis1=1, axis2=2), x)
    return result


def as_dtype_of(x: Words, like: Words) -> Words:
    return x.map(lambda word: word.astype(like.dtype))


def take(x: Words, start: Any, axis: int, size: int = 1) -> Words:
    result: Words = move(
        lambda w: lax.dynamic_slice_in_dim(w, start, size, axis, allow_negative_indices=False), x
    )
    return result


def put(x: Words, update: Words, start: Any, axis: int) -> Words:
    def write(old: Array, new: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(old, new, start, axis, allow_negative_indices=False)

    result: Words = move(write, x, update)
    return result


def pick(x: Any, places: Array, axis: int) -> Any:
    """For each matrix (or vector) of `x`, the slices at its own `places` along `axis`."""
    if isinstance(x, Words):
        return move(lambda w: pick(w, places, axis), x)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(i for i in range(1, x.ndim) if i != axis),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
    )
    sizes = tuple(1 if i in (0, axis) else size for i, size in enumerate(x.shape))
    return lax.gather(x, places[..., None], numbers, sizes, mode="promise_in_bounds")


def join(parts: list[Words], axis: int) -> Words:
    result: Words = move(lambda *ws: jnp.concatenate(ws, axis), *parts)
    return result


def pad(x: Words, rows: int, columns: int) -> Words:
    """`x` with zeros after it, up to the given size."""
    widths = [(0, 0), (0, rows - x.shape[1]), (0, columns - x.shape[2])]
    result: Words = move(lambda w: jnp.pad(w, widths), x)
    return result


def magnitude(x: Array) -> Array:
    """The larger of the real and the imaginary part's sizes, which cannot overflow."""
    return jnp.maximum(jnp.abs(x.real), jnp.abs(x.imag)) if jnp.iscomplexobj(x) else jnp.abs(x)


def peak_exponent(x: Array) -> Array:
    """For each matrix, floor(log2) of its largest entry."""
    return exponent(jnp.max(magnitude(x), (1, 2), keepdims=True)).astype(np.int32)


def nan_unless(succeeded: Array, x: Words) -> Words:
    """`x`, with NaN throughout each matrix that failed."""
    nan = jnp.asarray(complex(np.nan, np.nan) if x.is_complex else np.nan, x.dtype)
    return where(succeeded.reshape(-1, *[1] * (len(x.shape) - 1)), x, nan)
