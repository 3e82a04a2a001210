"""The eigenvalues and vectors of general matrices, in the order and with the signs of plain JAX."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp, scale, sqrt
from lastbit._words.container import Words, make_complex, move
from lastbit._words.error_free import exponent
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.hessenberg_qr import triangular_form
from lastbit._words.linalg.matrices import adjoint, conjugate, join, pick, put, take
from lastbit._words.linalg.spectral import normalized
from lastbit._words.matmul import matmul
from lastbit._words.order import where
from lastbit._words.reduce import total


def _of_triangles(t: Words, bits: int) -> Words:
    """Back substitution for all vectors at once. As in LAPACK, a zero gap counts as a rounding."""
    n, values = t.shape[1], matrices.diagonal(t)[:, None]
    rows, columns = matrices.indices(t)
    above = where(rows < columns, t, 0)

    def step(k: Array, x: Words) -> Words:
        i = n - 2 - k
        gaps = fence(values - take(values, i, 2))
        gaps = where(matrices.magnitude(gaps.head) < 2.0**-bits, 2.0**-bits, gaps)
        row = fence(fence(matmul(take(above, i, 1), x, bits=bits)) / gaps)
        x = put(x, where(columns > i, row, take(x, i, 1)), i, 1)
        return ldexp(x, -exponent(matrices.magnitude(x.head).max(1, keepdims=True)))

    result: Words = loops.fori_loop(0, n - 1, step, matrices.identity(t, n, n))
    return result


def _in_words(a: Words, sides: tuple[bool, bool], bits: int) -> tuple[Words, list[Words], Array]:
    """The values, the left and the right vectors that are asked for, and which matrices settled."""
    a, power, is_finite = normalized(make_complex(a.real, a.imag))

    def one(_: None, matrix: Words) -> Any:
        t, q, is_done = triangular_form(matrix[None], bits)
        return None, (t[0], q[0], is_done)

    t, q, is_done = loops.scan(one, None, a)[1]
    values, vectors = ldexp(matrices.diagonal(t), power), []
    if any(sides):  # the left vectors of T are the right ones of Tᴴ, which is triangular backward
        forms = [(adjoint(t)[:, ::-1, ::-1], q[..., ::-1])] * sides[0] + [(t, q)] * sides[1]
        triangles, bases = (join(list(parts), 0) for parts in zip(*forms, strict=True))
        both, batch = matmul(bases, _of_triangles(triangles, bits), bits=bits), a.shape[0]
        vectors = [both[:batch, :, ::-1]] * sides[0] + [both[-batch:]] * sides[1]
    return values, vectors, is_finite & is_done


def _in_conjugate_pairs(values: Words) -> tuple[Words, Array]:
    """Those of a real matrix, and which of them are real."""
    partners = jnp.abs((values[:, :, None] - conjugate(values)[:, None]).head).argmin(2)
    is_mutual = pick(partners, partners, 1) == jnp.arange(values.shape[1])
    means = scale(values + conjugate(pick(values, partners, 1)), 0.5)
    values = fence(where(is_mutual, means, values))
    return values, values.head.imag == 0


def _order_of(plain: Array, values: Array) -> Array:
    """Each of `plain` takes the nearest value that is left, and of a conjugate pair the upper."""

    def choose(is_taken: Array, wanted: Array) -> tuple[Array, Array]:
        distances = jnp.abs(values - wanted[:, None]) * jnp.where(values.imag > 0, 1 - 1e-9, 1)
        nearest = jnp.where(is_taken, np.inf, jnp.nan_to_num(distances)).argmin(1)
        return is_taken | (jnp.arange(values.shape[1]) == nearest[:, None]), nearest

    return lax.scan(choose, jnp.zeros(values.shape, bool), plain.T)[1].T


def _scaled_like(vectors: Words, plain: Array, is_real: Array) -> Words:
    """Of length 1. LAPACK makes one large entry of each vector real, and so does this."""
    weights = jnp.abs(plain) * jnp.where(plain.imag == 0, 2, 1) * (jnp.abs(vectors.head) > 1e-6)
    is_pivot = matrices.indices(plain)[0] == weights.argmax(1, keepdims=True)
    signs = jnp.where(jnp.where(is_pivot, plain.real, 0).sum(1, keepdims=True) < 0, -1.0, 1.0)
    pivots = move(lambda w: jnp.where(is_pivot, w, 0).sum(1, keepdims=True), vectors)
    turned = fence(vectors * conjugate(where(pivots.head == 0, 1, pivots)))
    real, imag = turned.real, where(is_real[:, None] | is_pivot, 0, turned.imag)
    lengths = fence(sqrt(total(fence(real * real + imag * imag), [1])))[:, None]
    return make_complex(real, imag) * fence(signs / lengths)


@kernel
def eig(a: Words, plain: Array, *, sides: tuple[bool, bool], bits: int) -> tuple[Words, ...]:
    """`plain` is the matrix as the program has it. Up to 53 `bits`, LAPACK does the work."""

    def by_lapack(x: Array) -> Any:
        left, right = sides
        return lax.linalg.eig(x, compute_left_eigenvectors=left, compute_right_eigenvectors=right)

    if bits <= 53:
        values, *vectors = (Words([x], a.count) for x in by_lapack(a.head))
        is_settled = jnp.isfinite(a.head).all((1, 2))
    else:
        values, vectors, is_settled = _in_words(a, sides, bits)
    is_real = jnp.zeros(values.shape, bool)
    if not a.is_complex:
        values, is_real = _in_conjugate_pairs(values)
    plain_values, *plain_vectors = by_lapack(plain)
    order = _order_of(plain_values, values.head)
    results = [
        _scaled_like(pick(x, order, 2), model, pick(is_real, order, 1))
        for x, model in zip(vectors, plain_vectors, strict=True)
    ]
    return tuple(matrices.nan_unless(is_settled, x) for x in (pick(values, order, 1), *results))
