"""Linear systems by iterative refinement of a float64 factorization (Wilkinson, 1963)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import lu_solve

from lastbit._words import loops
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.matmul import gemm, matmul

_SETTLED = 4  # the backward error to reach in every row, in units of 2**-bits
_LEAST_GAIN = 16  # for each step; a slower one means that float64 cannot resolve the matrix


@kernel
def solve(a: Words, b: Words, *, bits: int) -> tuple[Words, Array]:
    """a⁻¹b, and whether each entry of its residual came within 4·2**-bits of |a||x| + |b|."""
    factors, swaps, _ = lax.linalg.lu(a.head)
    sizes = jnp.abs(a.head)

    def step(state: Any) -> Any:
        x, residual, error, _ = state
        x = fence(x + lu_solve((factors, swaps), residual))
        residual = (b - matmul(a, x, bits=bits)).head
        scale = gemm(sizes, jnp.abs(x.head)) + abs(b.head)
        # Near either end of the range, a small residual proves nothing.
        telling = (scale > 2.0 ** (bits - 1020)) & (scale < np.inf)
        relative = jnp.where(telling, jnp.abs(residual) / scale, jnp.where(scale == 0, 0, np.inf))
        return x, residual, jnp.max(relative), error

    goal = _SETTLED * 2.0**-bits
    x, _, error, _ = loops.while_loop(
        lambda state: (state[2] > goal) & (state[2] * _LEAST_GAIN < state[3]),
        step,
        (Words([jnp.zeros_like(b.head)], b.count), b.head, np.float64(1), np.float64(np.inf)),
    )
    return x, error <= goal
