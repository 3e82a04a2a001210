"""A product with a huge weight matrix, such as a language model's last, a block at a time.

Widened whole, that matrix would take four times its memory, and longer to write than to use.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lastbit._engine.values import in_float64
from lastbit._formats import FLOAT32, FLOAT64
from lastbit._interpreter.sites import Site
from lastbit._words import Words, loops

_HUGE, _BLOCK = 1 << 22, 1 << 16  # elements


def is_huge_product(site: Site, operands: Sequence[Any]) -> bool:
    return has_weights(site, operands) and operands[1].size > _HUGE


def has_weights(site: Site, operands: Sequence[Any]) -> bool:
    """Whether it is a real product whose second factor is a narrow matrix on one device."""
    if site.name != "dot_general" or any(isinstance(x, Words) for x in operands):
        return False
    (_, summed), (batch, _) = site.params["dimension_numbers"]
    matrix = operands[1]
    is_real = all(jnp.issubdtype(y.dtype, jnp.floating) for y in operands)
    is_narrow = is_real and matrix.dtype != FLOAT64 and jax.typeof(matrix).sharding.mesh.empty
    return is_narrow and matrix.ndim == 2 and len(summed) == 1 and not batch


def _over_blocks(site: Site, matrix: Any, step: Callable[..., Any], initial: Any) -> Any:
    """`step(state, block, start, fresh)`. The last block overlaps: `fresh` marks what is new."""
    axis = 1 - site.params["dimension_numbers"][0][1][0]
    length = matrix.shape[axis]
    width = min(max(_BLOCK * length // matrix.size, 64), length)
    movable = loops.movable(matrix)

    def on_block(i: Any, state: Any) -> Any:
        start = jnp.minimum(i * width, length - width)
        block = lax.dynamic_slice_in_dim(movable, start, width, axis).view(matrix.dtype)
        return step(state, block, start, start + jnp.arange(width) >= i * width)

    return loops.fori_loop(0, math.ceil(length / width), on_block, initial)


def in_blocks(product: Callable[[Any, Any], Any], site: Site, operands: Sequence[Any]) -> Any:
    def step(result: Any, block: Any, start: Any, _: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(result, product(operands[0], block), start, -1)

    return _over_blocks(site, operands[1], step, jnp.zeros(site.out_avals[0].shape, FLOAT64))


def transposed(site: Site, matrix: Any, cotangent: Any) -> Any:
    """The cotangent of the first factor. Beside a 16-bit product's errors, float32's are slight."""
    ((summed,), (along,)), _ = site.params["dimension_numbers"]
    is_short = max(matrix.dtype.itemsize, site.out_avals[0].dtype.itemsize) <= 2
    scale = jnp.abs(cotangent).max(-1, keepdims=True, initial=0) if is_short else 1.0
    scaled = (cotangent / scale).astype(FLOAT32 if is_short else FLOAT64)

    def product(part: Any, block: Any) -> Any:
        block = block.astype(FLOAT32) if is_short else in_float64(jnp, block)
        return jnp.tensordot(part, block, (-1, 1 - along), precision="highest")

    def step(total: Any, block: Any, start: Any, fresh: Any) -> Any:
        part = jnp.where(fresh, lax.dynamic_slice_in_dim(scaled, start, fresh.size, -1), 0)
        return total + product(part, block)

    zeros = jnp.zeros((*scaled.shape[:-1], matrix.shape[along]), scaled.dtype)
    is_huge = matrix.size > _HUGE
    found = _over_blocks(site, matrix, step, zeros) if is_huge else product(scaled, matrix)
    return jnp.moveaxis(found.astype(FLOAT64) * scale, -1, summed)
