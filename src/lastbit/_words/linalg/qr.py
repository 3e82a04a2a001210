"""QR by Householder reflectors, stored and signed as in LAPACK."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp, scale, sqrt
from lastbit._words.container import Words
from lastbit._words.error_free import power_of_two
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import conjugate, indices, join, pick, put, take
from lastbit._words.linalg.update import minus_product
from lastbit._words.order import where
from lastbit._words.reduce import total

_PEAK = 900  # the exponent that the matrix is scaled to: sums have room above, and tails below

Reflectors = tuple[Words, Words, Array]  # R with the vectors under it, the taus, the column order


def _column_products(v: Words, a: Words) -> Words:
    """vᴴa as a row."""
    return total(fence(conjugate(v) * a), [1])[:, None]


def _near_one(x: Array) -> tuple[Array, Array]:
    """The power of two that brings each matrix's peak near 1, and its reciprocal."""
    power = jnp.clip(matrices.peak_exponent(x), -1022, 1022)
    return power_of_two(-power, np.dtype(float)), power_of_two(power, np.dtype(float))


def _bring_forward(a: Words, order: Array, first: Array, k: Array) -> tuple[Words, Array]:
    """Swap column `k` with the next one marked `first`, or else with the longest that is left."""
    rows, columns = indices(a)
    rest = jnp.where((rows >= k) & (columns >= k), a.head, 0)
    lengths = jnp.sum(jnp.abs(rest * _near_one(rest)[0]) ** 2, 1)
    places = columns[0]
    merit = jnp.where(places < k, -1, jnp.where(pick(first, order, 1), np.inf, lengths))
    best = lax.argmax(merit, 1, np.int32)[:, None]
    moves = jnp.where(places == k, best, jnp.where(places == best, k, places))
    return pick(a, moves, 2), pick(order, moves, 1)


def _reflect(a: Words, k: Array) -> tuple[Words, Words]:
    """Clear column `k` under the diagonal; `a` with the reflector's vector there, and its tau."""
    rows, columns = indices(a)
    x = where(rows >= k, take(a, k, 2), 0)
    down, up = _near_one(x.head)
    is_clear = jnp.all(jnp.where(rows == k, x.head.imag, x.head) == 0, 1, keepdims=True)
    x, top = fence((scale(x, down), take(a, k, 1)))
    # One pass gives the column's squared length and its products with the others.
    products = fence(_column_products(x, where(columns == k, x, where(rows >= k, a, 0))))
    alpha, length = take(x, k, 1), sqrt(take(products, k, 2).real)
    beta = fence(where(jnp.signbit(alpha.head.real), length, -length))
    wide_beta = matrices.as_dtype_of(beta, a)
    lead = fence(alpha - wide_beta)
    # The reflector takes x to beta times a unit vector, so row k becomes xᴴa / beta.
    ratios = fence(join([-lead, products], 2) / beta)
    tau, new_top = ratios[:, :, :1], ratios[:, :, 1:]
    v, change = fence((x / lead, top - new_top))
    reflected = where(rows == k, new_top, minus_product(a, v, change))
    stored = where(rows == k, scale(wide_beta, up), v)
    active = (rows >= k) & (columns >= k) & ~is_clear
    return where(active, where(columns == k, stored, reflected), a), where(is_clear, 0, tau)


@kernel
def householder(a: Words, first: Array | None = None) -> Reflectors:
    """LAPACK's geqrf, or its geqp3 if `first` marks the columns that must lead."""
    batch, m, n = a.shape
    rows, columns = indices(a)
    finite = jnp.where(jnp.isfinite(a.head), a.head, 0)
    shift = _PEAK - matrices.peak_exponent(finite)

    def step(k: Array, state: Reflectors) -> Reflectors:
        a, taus, order = state
        if first is not None:
            a, order = _bring_forward(a, order, first, k)
        a, tau = _reflect(a, k)
        return a, put(taus, tau[:, 0], k, 1), order

    taus = Words([jnp.zeros((batch, min(m, n)), a.dtype)], a.count)
    start = ldexp(a, shift), taus, lax.broadcasted_iota(np.int32, (batch, n), 1)
    a, taus, order = loops.fori_loop(0, min(m, n), step, start)
    return ldexp(a, jnp.where(rows <= columns, -shift, 0)), taus, order


@kernel
def apply_reflectors(vectors: Words, taus: Words, c: Words, *, adjoint: bool = False) -> Words:
    """Qc or Qᴴc, where Q is the product of the reflectors."""
    count = taus.shape[1]
    rows, _ = indices(c)

    def step(number: Array, c: Words) -> Words:
        k = number if adjoint else count - 1 - number
        v = fence(where(rows > k, take(vectors, k, 2), rows == k))
        tau = take(conjugate(taus) if adjoint else taus, k, 1)[:, None]
        weights = fence(tau * _column_products(v, where(rows >= k, c, 0)))
        return where((rows >= k) & (tau.head != 0), minus_product(c, v, weights), c)

    result: Words = loops.fori_loop(0, count, step, c) if count else c
    return result


def upper_triangle(a: Words, height: int) -> Words:
    rows, columns = indices(a)
    return where(rows <= columns, a, 0)[:, :height]
