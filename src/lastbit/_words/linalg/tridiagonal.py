"""Tridiagonal systems, by elimination with partial pivoting."""

import jax.numpy as jnp
from jax import Array

from lastbit._words import loops
from lastbit._words.container import Words, move
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import join
from lastbit._words.linalg.update import minus_product
from lastbit._words.order import where


def _size(x: Words) -> Array:
    return jnp.abs(x.head.real) + jnp.abs(x.head.imag)


@kernel
def tridiagonal_solve(bands: Words, b: Words, *, perturbation: float, tiny: float) -> Words:
    """The solution, for `bands` of shape (batch, n, 3); NaN where a pivot is zero.

    Given a `perturbation`, that much of the largest entry replaces a pivot that is zero,
    or whose quotient would pass 1 / `tiny`.
    """
    rows, columns = matrices.indices(bands)
    bands = where((rows + columns == 0) | (rows + columns == b.shape[1] + 1), 0, bands)
    # An equation holds the coefficients of three successive unknowns, then its right sides.
    equations = move(lambda w: jnp.moveaxis(w, 1, 0), join([bands, b], 2))
    zero = Words([jnp.zeros((b.shape[0], 1), b.dtype)], b.count)

    def shifted(equation: Words) -> Words:
        return join([equation[:, 1:3], zero, equation[:, 3:]], 1)

    def eliminate(current: Words, following: Words) -> tuple[Words, Words]:
        swap = _size(following[:, :1]) > _size(current[:, :1])
        kept, other = where(swap, following, current), where(swap, current, following)
        multiplier = fence(other[:, :1] / where(kept.head[:, :1] == 0, 1, kept[:, :1]))
        return shifted(fence(minus_product(other, multiplier, kept))), kept

    last, upper = loops.scan(eliminate, shifted(equations[0]), equations[1:])
    upper = join([upper, last[None]], 0)
    peak = jnp.max(matrices.magnitude(bands.head), (1, 2))[:, None]

    def substitute(later: Words, equation: Words) -> tuple[Words, Words]:
        known = fence(equation[:, 1:3, None] * later)
        rest, pivot = fence(equation[:, 3:] - known[:, 0] - known[:, 1]), equation[:, :1]
        if perturbation:
            nudge = jnp.copysign(jnp.maximum(perturbation * peak, tiny), pivot.head.real)
            pivot = where(_size(pivot) <= _size(rest) * tiny, nudge, pivot)
        solved = fence(rest / pivot)
        return join([solved[:, None], later[:, :1]], 1), solved

    nothing = Words([jnp.zeros((b.shape[0], 2, b.shape[2]), b.dtype)], b.count)
    _, x = loops.scan(substitute, nothing, upper, reverse=True)
    x = move(lambda w: jnp.moveaxis(w, 0, 1), x)
    return x if perturbation else matrices.nan_unless(jnp.all(upper.head[..., 0] != 0, 0), x)
