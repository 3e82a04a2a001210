"""The primitive for a sum, mean, variance or norm that is rounded once.

It appears only inside `transformed_p`, so it needs no lowering: each arithmetic has a rule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching

from lastbit import _compat
from lastbit._formats import FLOAT32, is_complex, is_inexact, real_dtype

statistic_p = core.Primitive("lastbit_statistic")


@dataclass(frozen=True)
class Statistic:
    """Its operands have one shape: x, then a mask if it is `masked`, then perhaps a centre."""

    kind: Literal["sum", "mean", "var", "std", "norm"]
    axes: tuple[Any, ...]  # positions, and names of mapped axes
    dtype: np.dtype
    masked: bool = False  # x must be zero outside the mask
    ddof: float = 0

    def __call__(self, *operands: Array) -> Array:
        return statistic_p.bind(*operands, of=self)

    def unpack(self, operands: Sequence[Any]) -> tuple[Any, Any, Any]:
        """x, the mask or None, and the centre or None."""
        x, *rest = operands
        mask = rest.pop(0) if self.masked else None
        return x, mask, rest[0] if rest else None

    @property
    def own_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.axes if isinstance(axis, int))

    @property
    def names(self) -> tuple[Any, ...]:
        return tuple(axis for axis in self.axes if not isinstance(axis, int))

    def plain_sum(self, x: Array) -> Array:
        local = lax.reduce_sum(x, self.own_axes)
        return lax.psum(local, self.names) if self.names else local

    def plain_count(self, shape: Sequence[int], mask: Array | None, dtype: np.dtype) -> Array:
        if mask is not None:
            return self.plain_sum(mask.astype(np.int32)).astype(dtype)
        count = math.prod([*(shape[i] for i in self.own_axes), *map(lax.axis_size, self.names)])
        # In two parts, which extended precision adds without rounding.
        return jnp.asarray(float(count >> 24 << 24), dtype) + count % (1 << 24)


def _derivative_dtype(*dtypes: np.dtype) -> np.dtype:
    """Wide enough for a count, and for a square's range."""
    wide = [dtype if is_inexact(dtype) and dtype.itemsize >= 4 else FLOAT32 for dtype in dtypes]
    return np.result_type(*wide)


def _linear(of: Statistic, x: Array, mask: Array | None) -> Array:
    """The sum or the mean in ordinary primitives."""
    if of.kind == "sum":
        return of.plain_sum(x.astype(of.dtype))
    wide = _derivative_dtype(x.dtype, of.dtype)
    return (of.plain_sum(x.astype(wide)) / of.plain_count(x.shape, mask, wide)).astype(of.dtype)


@statistic_p.def_effectful_abstract_eval
def _abstract_eval(*avals: Any, of: Statistic) -> tuple[Any, Any]:
    def alike(*operands: Array) -> list[Array]:
        zeros = (x.real.astype(FLOAT32) for x in operands)
        return [of.plain_sum(sum(zeros, jnp.float32(0))).astype(of.dtype)]

    jaxpr = _compat.trace(alike, avals)
    return jaxpr.out_avals[0], jaxpr.effects


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, of: Statistic) -> tuple[Any, Any]:
    result = of(*primals)
    (x, mask, centre), (dx, _, dcentre) = of.unpack(primals), of.unpack(tangents)
    masks = primals[1 : 1 + of.masked]
    if of.kind in ("sum", "mean"):
        return result, of(ad.instantiate_zeros(dx), *masks)
    wide = _derivative_dtype(x.dtype, of.dtype)
    real = real_dtype(wide)

    def inside(values: Array) -> Array:
        return values if mask is None else jnp.where(mask, values, 0)

    def spread(per_output: Array) -> Array:
        return jnp.expand_dims(per_output, of.own_axes)

    gap = x.astype(wide) if centre is None else inside(x.astype(wide) - centre.astype(wide))
    if of.kind != "norm" and centre is None:
        for _ in range(2):  # the second removes the rounding of the first mean
            gap = inside(gap - spread(replace(of, kind="mean", dtype=wide)(gap, *masks)))
    slope = (
        2 * gap
        if of.kind == "var"
        else gap / spread(replace(of, dtype=real)(*primals)).astype(wide)
    )
    if of.kind != "norm":
        degrees = of.plain_count(x.shape, mask, real) - of.ddof
        slope /= (degrees if mask is None else spread(degrees)).astype(wide)
    moves = [
        sign * t.astype(wide)
        for sign, t in ((1, dx), (-1, dcentre))
        if t is not None and type(t) is not ad.Zero
    ]
    change = inside(slope).conj() * sum(moves[1:], moves[0])
    return result, of.plain_sum(change.real if is_complex(wide) else change).astype(of.dtype)


def _transpose(cotangent: Any, x: Any, *masks: Array, of: Statistic) -> list[Any]:
    mask = masks[0] if masks else None
    seeds = [ad.instantiate_zeros(cotangent)]
    return _compat.transpose(lambda t: [_linear(of, t, mask)], [x.aval], seeds) + [None] * of.masked


def _batch(
    axis_data: Any, operands: Sequence[Array], dims: Sequence[int | None], *, of: Statistic
) -> tuple[Array, int | None]:
    is_reduced = axis_data.name in of.names
    if not is_reduced and all(dim is None for dim in dims):
        return of(*operands), None
    moved = [
        batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    ]
    axes = [0] * is_reduced + [axis + 1 for axis in of.own_axes]
    axes += [name for name in of.names if name != axis_data.name]
    return replace(of, axes=tuple(axes))(*moved), None if is_reduced else 0


ad.primitive_jvps[statistic_p] = _jvp
ad.primitive_transposes[statistic_p] = _transpose
batching.fancy_primitive_batchers[statistic_p] = _batch
