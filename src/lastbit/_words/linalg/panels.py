"""Blocked elimination: a panel of columns at a time, then one product for the rest."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.container import Words, move
from lastbit._words.fusion import fence
from lastbit._words.linalg.matrices import indices, take
from lastbit._words.matmul import matmul
from lastbit._words.order import where

PANEL = 32
_BLOCKED_FROM = 1 << 23  # products of elements; below it, panels do not repay their compile time
_TILES = 4  # along each side; a static shape cannot shrink, but finished tiles can be skipped
_SMALLEST_TILE = 112


def is_worth_blocking(rows: int, columns: int, steps: int) -> bool:
    return min(rows, columns, steps) >= 2 * PANEL and rows * columns * steps >= _BLOCKED_FROM


def whole_panels(size: int) -> int:
    return -(-size // PANEL) * PANEL


def subtract_product(
    a: Words, left: Words, right: Words, corner: tuple[Array, Array | int], lower: bool = False
) -> Words:
    """a - left @ right from `corner` on; if `lower`, tiles above the diagonal are left out."""
    batch, m, n = a.shape
    height, width = (min(size, max(_SMALLEST_TILE, -(-size // _TILES))) for size in (m, n))
    top, side = (jnp.asarray(x, jnp.int32) for x in corner)
    down, across = -((top - m) // height), -((side - n) // width)

    def update(i: Array, j: Array, a: Words) -> Words:  # counted from the last row and column
        bottom, end = m - i * height, n - j * width
        start = 0 * i, jnp.maximum(bottom - height, 0), jnp.maximum(end - width, 0)
        tile = move(lambda w: lax.dynamic_slice(w, start, (batch, height, width)), a)
        rows, columns = (first + x for first, x in zip(start[1:], indices(tile), strict=True))
        in_rows = (rows >= top) & (rows < bottom)
        in_columns = (columns >= side) & (columns < end)
        product = matmul(
            where(in_rows, take(left, start[1], 1, height), 0),
            where(in_columns, take(right, start[2], 2, width), 0),
        )
        tile = fence(where(in_rows & in_columns, tile - product, tile))
        updated: Words = move(lambda w, new: lax.dynamic_update_slice(w, new, start), a, tile)
        return updated

    def update_row(i: Array, a: Words) -> Any:
        return loops.fori_loop(i if lower else 0, across, functools.partial(update, i), a)

    result: Words = loops.fori_loop(0, down, update_row, a)
    return result
