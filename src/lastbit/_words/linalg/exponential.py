"""The matrix exponential, by scaling and squaring a Taylor series (Moler and Van Loan, 2003)."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp
from lastbit._words.container import Words
from lastbit._words.error_free import exponent
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg.matrices import identity, nan_unless
from lastbit._words.matmul import matmul
from lastbit._words.order import where


@kernel
def expm(a: Words, *, bits: int) -> Words:
    """The error is about (n + |a|)·2**-bits, unless the powers of the result shrink after a hump.

    It squares at least log2(n) times. Otherwise the series would stop short of the far entries of
    a banded matrix, which are tiny but have digits of their own.
    """
    n, norm = a.shape[1], jnp.abs(a.head).sum(1).max(1)
    degree = next(m for m in itertools.count(1) if math.factorial(m + 1) * 2**m > 2**bits)
    is_finite = norm < np.inf
    squarings = jnp.maximum(jnp.where(is_finite, exponent(norm) + 2, 0), n.bit_length())
    squarings = squarings.astype(np.int32)[:, None, None]
    small, eye = fence(ldexp(a, -squarings)), identity(a, n, n)

    def step(i: Any, x: Words) -> Words:
        """Horner's steps and then the squarings, with one product to compile."""
        is_series = i < degree
        product = fence(matmul(where(is_series, small, x), x, bits=bits))
        term = eye + product / jnp.maximum(degree - i, 1)
        return where(is_series, term, where(i < degree + squarings, product, x))

    return nan_unless(is_finite, loops.fori_loop(0, degree + squarings.max(), step, eye))
