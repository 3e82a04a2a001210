"""The complex Schur form of one matrix, by the shifted QR algorithm with Givens rotations.

It is backward stable whatever the eigenvalues are, so it needs no good start, as refinement would.
See Golub and Van Loan, Matrix Computations, sections 7.4 and 7.5.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp, sqrt
from lastbit._words.container import Words
from lastbit._words.fusion import fence
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import conjugate, join, put, take
from lastbit._words.order import where

_SWEEPS = 60  # at most, for each eigenvalue and word; a Jordan block converges only linearly
_STALLED = 10  # sweeps, after which one takes another shift


def _rotated(both: Words, row: Array, column: Array, shift: Words) -> Words:
    """`both` is the matrix above its basis. The rotation clears the entry below (row, column)."""
    rows = take(both, row, 1, 2)
    pair = take(rows, column, 2) - where(jnp.arange(2)[:, None] == 0, shift, 0)
    pair = ldexp(pair, -matrices.peak_exponent(pair.head))
    pair = fence(where(pair.head[:, 1:] == 0, jnp.array([[1], [0]]), pair))
    squares = fence(pair.real * pair.real + pair.imag * pair.imag)
    unit = fence(pair * fence(1 / sqrt(fence(squares[:, :1] + squares[:, 1:]))))
    cosine, sine = unit[:, :1], unit[:, 1:]
    rotation = join([unit, join([-conjugate(sine), conjugate(cosine)], 1)], 2)

    def times(columns: Words, by: Words) -> Words:
        terms = fence(columns[..., None] * by[:, None])
        return fence(terms[:, :, 0] + terms[:, :, 1])

    turned = times(matrices.transpose(rows), conjugate(rotation))
    both = put(both, matrices.transpose(turned), row, 1)
    return put(both, times(take(both, row, 2, 2), rotation), row, 2)


def _wilkinson_shift(corner: Words, is_stalled: Array) -> Words:
    """As a float64 step from the last diagonal entry, so that it resolves a tight cluster."""
    last = corner[:, 1:, 1:]
    half, below = (corner[:, :1, :1] - last).head / 2, corner.head[:, 1:, :1]
    product = corner.head[:, :1, 1:] * below
    root = jnp.sqrt(half * half + product)
    far = half + jnp.where((half.conj() * root).real < 0, -root, root)
    step = jnp.where(far == 0, 0, -product / far)
    return fence(last + jnp.where(is_stalled, (0.75 + 0.3j) * jnp.abs(below), step))


def triangular_form(a: Words, bits: int) -> tuple[Words, Words, Array]:
    """T, Q and whether a = QTQᴴ was reached. `a` is a stack of one, with its peak near 1."""
    n = a.shape[1]
    rows, columns = matrices.indices(jnp.zeros((1, 2 * n, n)))
    places, reducing = jnp.arange(n, dtype=np.int32), max(n - 2, 0)

    def links(both: Words) -> Array:
        """For each row, whether the entry left of the diagonal still counts."""
        return jnp.pad(jnp.abs(jnp.diagonal(both.head[0, :n], -1)) > 2.0**-bits, (1, 0))

    def sweep(state: Any) -> Any:
        both, done = state
        is_reducing, linked = done < reducing, links(both)
        is_kept = (rows >= n) | (rows <= columns) | ((rows == columns + 1) & jnp.roll(linked, -1))
        both = where(is_reducing | is_kept, both, 0)
        last = jnp.where(linked, places, 1).max()
        first = jnp.where(~linked & (places < last), places, 0).max()
        corner = take(take(both, last - 1, 1, 2), last - 1, 2, 2)
        shift = _wilkinson_shift(corner, (done - reducing) % _STALLED == _STALLED - 1)
        start = jnp.where(is_reducing, n - 2, first)

        def rotate(k: Array, both: Words) -> Words:
            row = start + jnp.where(is_reducing, -k, k)
            column = jnp.where(is_reducing, done, jnp.maximum(row - 1, first))
            return _rotated(both, row, column, where(~is_reducing & (k == 0), shift, 0))

        count = jnp.where(is_reducing, n - 2 - done, last - first)
        return loops.fori_loop(0, count, rotate, both), done + 1

    def goes_on(state: Any) -> Array:
        both, done = state
        return (done < reducing) | (links(both).any() & (done < _SWEEPS * n * a.count))

    both = join([a, matrices.identity(a, n, n)], 1)
    if n > 1:
        both, _ = loops.while_loop(goes_on, sweep, (both, np.int32(0)))
    return where(rows[:, :n] <= columns, both[:, :n], 0), both[:, n:], ~links(both).any()
