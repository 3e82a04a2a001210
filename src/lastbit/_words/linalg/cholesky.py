"""Cholesky's factorization, and its update by one vector."""

import jax.numpy as jnp
from jax import Array

from lastbit._words import loops
from lastbit._words.arithmetic import hypot, sqrt
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import adjoint, indices, put, take
from lastbit._words.linalg.panels import PANEL, is_worth_blocking, subtract_product, whole_panels
from lastbit._words.linalg.update import minus_product
from lastbit._words.order import where


def _factor_panel(a: Words, start: Array | int) -> Words:
    """The factor's columns, from a panel whose diagonal begins in row `start`."""
    rows, columns = indices(a)
    width = a.shape[2]

    def step(j: Array, a: Words) -> Words:
        column, k = take(a, j, 2), start + j
        pivot = take(column, k, 1).real
        root = fence(sqrt(where(pivot.head < 0, 0, pivot)))  # a zero marks the failure
        column = fence(where(rows > k, column / root, 0))
        rest = minus_product(a, column, adjoint(take(column, start, 1, width)))
        finished = where(rows == k, matrices.as_dtype_of(root, a), column)
        return where(columns > j, rest, where(columns == j, finished, a))

    result: Words = loops.fori_loop(0, width, step, a)
    return result


def _factor_by_panels(a: Words) -> Words:
    n = a.shape[1]
    size = whole_panels(n)
    a = matrices.pad(a, size, size)

    def step(number: Array, a: Words) -> Words:
        start = number * PANEL
        panel = _factor_panel(take(a, start, 2, PANEL), start)
        corner = start + PANEL, start + PANEL
        return subtract_product(put(a, panel, start, 2), panel, adjoint(panel), corner, lower=True)

    result: Words = loops.fori_loop(0, size // PANEL, step, a)
    return result[:, :n, :n]


@kernel
def cholesky(a: Words) -> Words:
    """L from the lower triangle of `a`, or NaN: LLᴴ - A is of order n·u²·|L||Lᴴ| in each entry."""
    n = a.shape[1]
    factor = _factor_by_panels(a) if is_worth_blocking(n, n, n) else _factor_panel(a, 0)
    return matrices.nan_unless(jnp.all(matrices.diagonal(factor).head != 0, 1), factor)


@kernel
def cholesky_update(upper: Words, vector: Words) -> Words:
    """The real upper factor of RᵀR + wwᵀ, for `vector` as a row, by Givens rotations."""

    def step(k: Array, state: tuple[Words, Words]) -> tuple[Words, Words]:
        upper, vector = state
        both = matrices.join([take(upper, k, 1), vector], 1)
        sides = take(both, k, 2)
        ratios = fence(sides / hypot(sides[:, :1], sides[:, 1:]))
        cosine, sine = ratios[:, :1], ratios[:, 1:]
        rotated = cosine * both + matrices.join([sine, -sine], 1) * both[:, ::-1]
        both = fence(where(sides.head[:, 1:] == 0, both, rotated))
        return put(upper, both[:, :1], k, 1), where(indices(vector)[1] == k, 0, both[:, 1:])

    result: Words = loops.fori_loop(0, upper.shape[1], step, (upper, vector))[0]
    return result
