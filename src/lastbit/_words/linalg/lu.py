"""Gaussian elimination with partial pivoting."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import indices, pick, put, take
from lastbit._words.linalg.panels import PANEL, is_worth_blocking, subtract_product, whole_panels
from lastbit._words.linalg.triangular import substitute
from lastbit._words.linalg.update import minus_product
from lastbit._words.order import where

Factors = tuple[Words, Array, Array]  # L and U in one matrix, the swaps, and their permutation


def _unmoved(batch: int, size: int) -> Array:
    return lax.broadcasted_iota(np.int32, (batch, size), 1)


def _eliminate(a: Words, swaps: Array, start: Array | int, steps: Array | int) -> Factors:
    """Eliminate the first `steps` columns of a panel whose diagonal begins in row `start`."""
    rows, columns = indices(a)

    def step(j: Array, factors: Factors) -> Factors:
        (a, swaps, order), k = factors, start + j
        column = take(a, j, 2)
        size = jnp.abs(column.head.real) + jnp.abs(column.head.imag)  # LAPACK's measure
        best = lax.argmax(jnp.where(rows >= k, size, -1), 1, np.int32)
        displaced, pivot_row = take(a, k, 1), pick(a, best, 1)
        at_best, pivot = rows == best[:, None], pick(column, best, 1)
        column = where(at_best, take(column, k, 1), column)
        multipliers = column / where(pivot.head == 0, 1, pivot)
        displaced, pivot_row, multipliers = fence((displaced, pivot_row, multipliers))

        a = where(rows == k, pivot_row, where(at_best, displaced, a))
        below = where(columns == j, multipliers, minus_product(a, multipliers, pivot_row))
        moved = jnp.where(at_best[..., 0], lax.dynamic_slice_in_dim(order, k, 1, 1), order)
        return (
            where((rows > k) & (columns >= j), below, a),
            lax.dynamic_update_slice_in_dim(swaps, best, k, 1),
            jnp.where(rows[..., 0] == k, pick(order, best, 1), moved),
        )

    result: Factors = loops.fori_loop(0, steps, step, (a, swaps, _unmoved(*a.shape[:2])))
    return result


@kernel
def lu(a: Words) -> Factors:
    """As `lax.linalg.lu`: each entry of LU - PA is of order n·u²·|L||U|."""
    batch, m, n = a.shape
    steps = min(m, n)
    swaps = _unmoved(batch, steps)
    if not is_worth_blocking(m, n, steps):
        return _eliminate(a, swaps, 0, steps)
    a = matrices.pad(a, whole_panels(m), whole_panels(n))
    _, columns = indices(a)

    def step(number: Array, factors: Factors) -> Factors:
        (a, swaps, order), start = factors, number * PANEL
        width = jnp.minimum(PANEL, steps - start)
        panel, swaps, moves = _eliminate(take(a, start, 2, PANEL), swaps, start, width)
        a = put(pick(a, moves, 1), panel, start, 2)
        top, end = take(a, start, 1, PANEL), start + PANEL
        upper = substitute(take(panel, start, 1, PANEL), top, unit_diagonal=True)
        a = put(a, fence(where(columns >= end, upper, top)), start, 1)
        return subtract_product(a, panel, upper, (end, end)), swaps, pick(order, moves, 1)

    start = a, swaps, _unmoved(*a.shape[:2])
    a, swaps, order = loops.fori_loop(0, -(-steps // PANEL), step, start)
    return a[:, :m, :n], swaps, order[:, :m]
