"""`dot`, `segment_sum` and `cumsum` over mapped axes, in the shapes that `Across` takes.

Each has the type of its plain result, `like`, which is a float.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lastbit._arithmetics.across import Across
from lastbit._formats import is_inexact


def _as_float(x: Array, like: Any) -> Array:
    return x if is_inexact(x.dtype) else x.astype(like.dtype)


def dot(a: Any, b: Any, like: Any, names: Any, precision: Any) -> Array:
    a, b = (_as_float(jnp.asarray(x, jnp.result_type(a, b)), like) for x in (a, b))
    if not (a.ndim and b.ndim):
        a, b = a.reshape(-1, 1), b.reshape(1, -1)
    b = jnp.moveaxis(b, max(b.ndim - 2, 0), 0)
    rows, columns = math.prod(a.shape[:-1]), math.prod(b.shape[1:])
    of = Across("dot", names, like.dtype, precision=precision)
    return of(a.reshape(1, rows, len(b)), b.reshape(1, len(b), columns)).reshape(like.shape)


def segment_sum(data: Array, ids: Array, like: Any, names: Any, mode: Any) -> Array:
    mode = lax.GatherScatterMode.from_any(mode or "drop")
    of = Across("segment_sum", names, like.dtype, segments=len(like), mode=mode)
    rows = data.reshape(1, len(data), math.prod(data.shape[1:]))
    return of(rows, jnp.broadcast_to(ids, len(data)).reshape(1, len(data), 1)).reshape(like.shape)


def cumsum(x: Array, like: Any, names: Any, axis: int | None) -> Array:
    """It takes integers too."""
    shape, axis = like.shape, (axis or 0) % like.ndim
    x = jnp.where(lax.axis_index(names) < 0, x, x)  # it must differ by device, as its result does
    blocks = x.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    of = Across("cumsum", names, like.dtype)
    result = of(_as_float(blocks, like)) if is_inexact(like.dtype) else of.plain(blocks)
    return result.reshape(shape)
