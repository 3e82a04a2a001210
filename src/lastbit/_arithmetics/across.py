"""The primitive for a product, a segment sum or a running sum that also adds over mapped axes.

As `statistic_p`, it appears only inside `transformed_p`, and is rounded once.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching

from lastbit import _compat
from lastbit._reductions.over import Over

across_p = core.Primitive("lastbit_across")

PRODUCT = (((2,), (1,)), ((0,), (0,)))
SEGMENTS = lax.ScatterDimensionNumbers((2,), (1,), (1,), (0,), (0,))


@dataclass(frozen=True)
class Across:
    """Each operand and result has three axes, of which the first is a batch.

    | kind | operands | result |
    |---|---|---|
    | dot | (batch, m, k) and (batch, k, n) | (batch, m, n) |
    | segment_sum | (batch, k, n) and indices (batch, k, 1) | (batch, segments, n) |
    | cumsum | (batch, k, n) | the same |

    The axis `k` goes on through the mapped axes, in the order of their indices.
    """

    kind: Literal["dot", "segment_sum", "cumsum"]
    names: tuple[Any, ...]
    dtype: np.dtype
    segments: int = 0
    mode: Any = None
    precision: Any = None
    reverse: bool = False

    def __call__(self, *operands: Array) -> Array:
        return across_p.bind(*operands, of=self)

    def plain(self, x: Array, other: Any = None) -> Array:
        """In ordinary primitives."""
        over = Over((1,), self.names)
        if self.kind == "dot":
            return over.across(lax.dot_general(x, other, PRODUCT, self.precision, self.dtype))
        x = x.astype(self.dtype)
        if self.kind == "segment_sum":
            zeros = jnp.zeros((x.shape[0], self.segments, x.shape[2]), x.dtype)
            return over.across(lax.scatter_add(zeros, other, x, SEGMENTS, mode=self.mode))
        totals = over.spread(lax.reduce_sum(x, (1,)))
        return lax.cumsum(x, 1, self.reverse) + over.before(totals, self.reverse)


@across_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, of: Across) -> tuple[Any, Any]:
    jaxpr = _compat.trace(lambda *operands: [of.plain(*operands)], avals)
    return jaxpr.out_avals[0], jaxpr.effects


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, of: Across) -> tuple[Array, Array]:
    changes = [
        of(*primals[:i], tangent, *primals[i + 1 :])
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
    ]
    return of(*primals), functools.reduce(ad.add_jaxvals, changes)


def _transpose(cotangent: Any, *operands: Any, of: Across) -> list[Any]:
    seed = ad.instantiate_zeros(cotangent)
    (i,) = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    aval = operands[i].aval
    if of.kind == "cumsum":
        return [replace(of, dtype=aval.dtype, reverse=not of.reverse)(seed)]

    def linear(x: Array) -> list[Array]:
        return [of.plain(*(x if j == i else y for j, y in enumerate(operands)))]

    (result,) = _compat.transpose(linear, [aval], [seed])
    return [result if j == i else None for j in range(len(operands))]


def _batch(
    axis_data: Any, operands: Sequence[Array], dims: Sequence[int | None], *, of: Across
) -> tuple[Array, int | None]:
    size, is_summed = axis_data.size, axis_data.name in of.names
    if not is_summed and all(dim is None for dim in dims):
        return of(*operands), None
    moved = [
        batching.bdim_at_front(x, dim, size, axis_data.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    ]
    if not is_summed:
        result = of(*(lax.collapse(x, 0, 2) for x in moved))
        return result.reshape(*moved[0].shape[:2], *result.shape[1:]), 0
    if of.kind == "cumsum" and axis_data.name != of.names[-1]:
        raise ValueError(f"The axis_name of cumsum must list the vmap's {axis_data.name!r} last.")
    summed = (2, 1) if of.kind == "dot" else (1, 1)
    joined = (
        lax.collapse(jnp.moveaxis(x, 0, k), k, k + 2) for x, k in zip(moved, summed, strict=False)
    )
    result = replace(of, names=tuple(name for name in of.names if name != axis_data.name))(*joined)
    if of.kind != "cumsum":
        return result, None
    return result.reshape(jnp.moveaxis(moved[0], 0, 1).shape), 1


ad.primitive_jvps[across_p] = _jvp
ad.primitive_transposes[across_p] = _transpose
batching.fancy_primitive_batchers[across_p] = _batch
