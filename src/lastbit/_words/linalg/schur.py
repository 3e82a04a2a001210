"""The Schur form, by Newton's method from the platform's own float64 one.

Each round makes the basis orthonormal and projects the matrix onto it, in full precision. What is
left below the diagonal is small, so float64 is enough to solve for the next rotation. After
Bujanović, Kressner and Schröder (2022). A real matrix keeps LAPACK's 2×2 blocks.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp, scale
from lastbit._words.container import Words, move
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import adjoint, dagger, identity, indices
from lastbit._words.linalg.spectral import normalized, orthonormal_product, phases_toward
from lastbit._words.matmul import gemm, matmul
from lastbit._words.order import where

_MOST_ROUNDS = 24
_SETTLED = 8  # in units of 2**-bits times the order: the largest entry that may stay
_SAME = 2.0**-44  # a gap below which two eigenvalues count as one


def _band(x: Any, offset: int) -> Any:
    """For each i but the last, the entry at (i, i + 1) for `offset` 1, or at (i + 1, i) for -1."""
    return move(lambda w: jnp.diagonal(w, offset, 1, 2), x)


def _in_blocks(opens: Array, first: Array, second: Array) -> Array:
    """The unitary matrix with the first column (first, second) in each 2×2 block that `opens`."""
    first, second = jnp.where(opens, first, 1), jnp.where(opens, second, 0)
    diagonal = jnp.pad(first, [(0, 0), (0, 1)], constant_values=1)
    diagonal *= jnp.pad(first.conj(), [(0, 0), (1, 0)], constant_values=1)
    along = jnp.vectorize(jnp.diag, excluded={1}, signature="(m)->(n,n)")
    return along(diagonal, 0) + along(second, -1) - along(second.conj(), 1)


def _newton_step(t: Array, residual: Array) -> Array:
    """The strictly lower L for which TL - LT is -residual below the diagonal. T is triangular."""
    n, (rows, columns) = t.shape[1], indices(t)
    values = jnp.diagonal(t, axis1=1, axis2=2)[:, :, None]

    def column(j: Array, lower: Array) -> Array:
        gaps = values - lax.dynamic_slice_in_dim(values, j, 1, 1)
        is_free = (rows > j) & (jnp.abs(gaps) > _SAME)
        system = jnp.where(rows == columns, jnp.where(is_free, gaps, 1), jnp.where(is_free, t, 0))
        own, left = (lax.dynamic_slice_in_dim(x, j, 1, 2) for x in (t, residual))
        wanted = jnp.where(is_free, gemm(lower, own) - left, 0)
        found = lax.linalg.triangular_solve(system, wanted, left_side=True)
        return lax.dynamic_update_slice_in_dim(lower, found, j, 2)

    return lax.fori_loop(0, n - 1, column, jnp.zeros_like(t))


def _next_rotation(t: Words, opens: Array, is_kept: Array, noise: float) -> tuple[Words, Array]:
    """A rotation within the blocks and a small skew matrix; and how far `t` is from its form."""
    upper, residual = jnp.where(is_kept, t.head, 0), jnp.where(is_kept, 0, t.head)
    diagonal, above, below = matrices.diagonal(t), _band(t, 1), _band(t, -1)
    apart = jnp.where(opens, (diagonal[:, :-1] - diagonal[:, 1:]).head, 0)
    # An eigenvector of each block makes the form triangular.
    root = jnp.sqrt(apart * apart / 4 + above.head * below.head + 0j) + apart / 2
    length = jnp.hypot(jnp.abs(root), jnp.abs(below.head))
    u = _in_blocks(opens, root / length, below.head / length + 0j)
    step = _newton_step(*(gemm(dagger(u), gemm(x.astype(u.dtype), u)) for x in (upper, residual)))
    lower = jnp.where(is_kept, 0, gemm(u, gemm(step, dagger(u))))
    lower = lower if t.is_complex else lower.real
    # LAPACK gives each block equal diagonal entries.
    slopes = -apart.real / (above + below).head.real
    angles = jnp.where(jnp.abs(apart) > noise, jnp.arctan(slopes), 0)
    turn = _in_blocks(opens, jnp.cos(angles / 2), jnp.sin(angles / 2)).astype(t.dtype)
    excess = jnp.maximum(jnp.abs(residual).max((1, 2)), jnp.abs(apart).max(1))
    return Words([turn], t.count) + gemm(lower - dagger(lower), turn), excess


@kernel
def schur(a: Words, start: Array, plain: Array, *, bits: int) -> tuple[Words, Words]:
    """T and Z. `start` is `a` in float64, and `plain` is `a` as the program has it."""
    batch, n, _ = a.shape
    if n == 1:
        return a, identity(a, 1, 1)
    a, power, is_finite = normalized(a)
    form, basis = lax.linalg.schur(start)
    basis *= phases_toward(basis, lax.linalg.schur(plain)[1])
    rows, columns = indices(a)
    is_kept, opens = (rows <= columns) | (form != 0), jnp.diagonal(form, -1, 1, 2) != 0
    noise = _SETTLED * n * 2.0**-bits

    def step(state: Any) -> Any:
        old, rotation, old_t, old_excess, rounds = state
        z = orthonormal_product(old, rotation, bits)

        def half(x: Words, _: None) -> tuple[Words, None]:
            return matmul(adjoint(x), z, bits=bits, entrywise=False), None

        t = fence(loops.scan(half, a, None, length=2)[0])  # (aᴴz)ᴴz, with one product to compile
        rotation, excess = _next_rotation(t, opens, is_kept, noise)
        is_done = (old_excess <= noise)[:, None, None]
        rotation = where(is_done, identity(a, n, n), rotation)
        excess = jnp.where(old_excess <= noise, old_excess, excess)
        return where(is_done, old, z), rotation, where(is_done, old_t, t), excess, rounds + 1

    z, _, t, excess, _ = loops.while_loop(
        lambda state: jnp.any(state[3] > noise) & (state[4] < _MOST_ROUNDS),
        step,
        (Words([basis], a.count), identity(a, n, n), a, jnp.full(batch, np.inf), np.int32(0)),
    )
    places = jnp.arange(n) + jnp.pad(opens, [(0, 0), (0, 1)]) - jnp.pad(opens, [(0, 0), (1, 0)])
    diagonal = matrices.diagonal(t)
    means = scale(diagonal + matrices.pick(diagonal, places, 1), 0.5)
    t = ldexp(where(rows == columns, means[:, None], where(is_kept, t, 0)), power[:, None])
    is_settled = is_finite & (excess <= noise)
    return matrices.nan_unless(is_settled, t), matrices.nan_unless(is_settled, z)
