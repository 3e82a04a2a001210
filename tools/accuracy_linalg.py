"""The backward errors of linear algebra, measured with mpmath on a set of hard matrices.

`python tools/accuracy_linalg.py` prints them. An error is the Frobenius norm of the
residual over that of the matrix; for a solve, over ‖A‖·‖x‖; for a product, over ‖A‖·‖B‖.
A factor's distance from orthonormal counts too.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax

import lastbit as lb

SIZE = 12

mp = mpmath.mp.clone()
mp.prec = 400

Run = Callable[..., Any]  # (fun, *stacks): each problem's exact operands, then its exact results
Residuals = Iterator[list[Any]]  # for each problem, its relative residuals


def hard_matrices(m: int, n: int, dtype: Any) -> np.ndarray:
    """Random, scaled, graded, clustered and singular matrices, and the ends of the range."""
    rng, info, k = np.random.default_rng(m * n), jnp.finfo(dtype), min(m, n)
    span = 0.1 * info.maxexp

    def random(*shape: int) -> np.ndarray:
        imaginary = 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
        return rng.normal(size=shape) + imaginary

    def with_singular_values(values: Any) -> np.ndarray:
        return np.linalg.qr(random(m, k))[0] * values @ np.linalg.qr(random(n, k))[0].T

    rows, columns = np.arange(m)[:, None], np.arange(n)
    return np.array(
        [
            random(m, n),
            random(m, n) * 2 ** rng.uniform(-span, span, (m, 1)),
            random(m, n) * 2 ** rng.uniform(-span, span, n),
            random(m, n) * 2 ** (-span * (rows + columns) / (m + n)),
            random(m, n) * 2.0 ** (info.maxexp - 8),
            random(m, n) * 2 ** (-span),
            with_singular_values(1.0),
            with_singular_values(1 + np.arange(k) // 3 + np.arange(k) * 4 * info.eps),
            with_singular_values(2 ** -np.linspace(0, 2 * info.nmant, k)),
            np.round(3 * random(m, 2)) @ np.round(3 * random(2, n)),
            1 / (1 + rows + columns),
            np.ones((m, n)),
            np.eye(m, n)[::-1],
            np.eye(m, n) + random(m, n) * info.eps**1.5,
            np.zeros((m, n)),
        ],
        dtype,
    )


def exact(x: Any) -> np.ndarray:
    """An object array of mpmath's numbers; integers stay as they are."""
    if not isinstance(x, lb.DoubleDouble) and x.dtype.kind == "i":
        return np.asarray(x)
    words = x.words if isinstance(x, lb.DoubleDouble) else [x]
    return sum(np.frompyfunc(mp.convert, 1, 1)(np.asarray(w).astype(object)) for w in words)


def norm(x: np.ndarray) -> Any:
    return mp.norm(list(x.flat))


def relative(residual: np.ndarray, *scales: np.ndarray) -> Any:
    size = norm(residual)
    return size / mp.fprod(map(norm, scales)) if size else size


def dagger(x: Any) -> Any:
    return x.swapaxes(-1, -2).conj()


def unitarity(q: np.ndarray) -> Any:
    eye = np.eye(q.shape[1])
    return relative(dagger(q) @ q - eye, eye)


def hermitian(a: np.ndarray) -> np.ndarray:
    """Matrices like those given, with repeated eigenvalues for repeated singular values."""
    vectors, values, _ = np.linalg.svd(a[6:9])
    alike = vectors * (values * (-1) ** np.arange(a.shape[1]))[:, None] @ dagger(vectors)
    both = np.concatenate([a, alike.astype(a.dtype)])
    return both + dagger(both)


def definite(a: np.ndarray) -> np.ndarray:
    a = a[[0, 1, 2, 3, 5, 6, 7, 8, 9, 10]]
    product = a @ dagger(a)
    product += product * np.eye(a.shape[1], dtype=a.dtype) * 100 * jnp.finfo(a.dtype).eps
    return product + dagger(product)


def regular(a: np.ndarray) -> np.ndarray:
    return a[[0, 1, 2, 3, 5, 6, 7, 8, 10, 13]]


def check_dot_general(run: Run, a: np.ndarray) -> Residuals:
    a = np.tile(regular(a), (1, 1, 3))  # at SIZE, enough work for the sliced product
    for x, y, product in run(jnp.matmul, a, dagger(a[::-1])):
        yield [relative(x @ y - product, x, y)]


def check_symmetric_product(run: Run, a: np.ndarray) -> Residuals:
    fun = functools.partial(lax.linalg.symmetric_product, alpha=0.75, beta=2.0)
    for x, c, result in run(fun, regular(a), definite(a)):
        yield [norm(0.75 * x @ x.T + 2 * c - result) / (norm(x) ** 2 + norm(c))]


def check_cholesky(run: Run, a: np.ndarray) -> Residuals:
    for x, lower in run(jnp.linalg.cholesky, definite(a)):
        yield [relative(lower @ dagger(lower) - x, x)]


def check_cholesky_update(run: Run, a: np.ndarray) -> Residuals:
    def fun(uppers: Any, vectors: Any) -> Any:
        return lax.map(lambda x: lax.linalg.cholesky_update(*x), (uppers, vectors))

    for old, w, new in run(fun, np.triu(a), a[:, -1]):
        expected = old.T @ old + np.outer(w, w)
        yield [relative(np.triu(new).T @ np.triu(new) - expected, expected)]


def check_lu(run: Run, a: np.ndarray) -> Residuals:
    m, n = a.shape[1:]
    for x, both, _, order in run(lax.linalg.lu, a):
        lower, upper = (np.tril(both, -1) + np.eye(m, n))[:, : min(m, n)], np.triu(both)[:n]
        yield [relative(lower @ upper - x[order], x)]


def check_triangular_solve(run: Run, a: np.ndarray) -> Residuals:
    fun = functools.partial(lax.linalg.triangular_solve, left_side=True)
    for t, b, x in run(fun, regular(a), regular(a)[..., ::-4]):
        yield [relative(np.triu(t) @ x - b, np.triu(t), x)]


def check_tridiagonal_solve(run: Run, a: np.ndarray) -> Residuals:
    a = regular(a)
    bands = [np.diagonal(np.roll(a, shift, 2), 0, 1, 2) for shift in (1, 0, -1)]
    for below, middle, above, b, x in run(lax.linalg.tridiagonal_solve, *bands, a[..., :2]):
        t = np.diag(below[1:], -1) + np.diag(middle) + np.diag(above[:-1], 1)
        yield [relative(t @ x - b, t, x)]


def check_qr(run: Run, a: np.ndarray, **options: Any) -> Residuals:
    for x, q, r, *order in run(functools.partial(lax.linalg.qr, **options), a):
        yield [relative(q @ np.triu(r) - (x[:, order[0]] if order else x), x), unitarity(q)]


def reflected(vectors: np.ndarray, taus: np.ndarray, c: np.ndarray) -> np.ndarray:
    vectors = np.tril(vectors, -1) + np.eye(*vectors.shape)
    for v, tau in reversed(list(zip(vectors.T, taus, strict=False))):
        c = c - np.outer(v * tau, v.conj() @ c)
    return c


def reflectors(a: Any) -> tuple[Any, Any]:
    transposed, taus = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, taus


def check_geqrf(run: Run, a: np.ndarray) -> Residuals:
    for x, vectors, taus in run(reflectors, a):
        yield [relative(reflected(vectors, taus, np.triu(vectors)) - x, x)]


def check_householder_product(run: Run, a: np.ndarray) -> Residuals:
    for vectors, taus, q in run(lax.linalg.householder_product, *reflectors(a)):
        yield [relative(reflected(vectors, taus, np.eye(*q.shape)) - q, q)]


def check_ormqr(run: Run, a: np.ndarray) -> Residuals:
    for vectors, taus, c, result in run(lax.linalg.ormqr, *reflectors(a), a[::-1]):
        yield [relative(reflected(vectors, taus, c) - result, c)]


def check_eigh(run: Run, a: np.ndarray) -> Residuals:
    for x, v, w in run(lax.linalg.eigh, hermitian(a)):
        assert list(w) == sorted(w)
        yield [relative(x @ v - v * w, x), unitarity(v)]


def check_svd(run: Run, a: np.ndarray, **options: Any) -> Residuals:
    k = min(a.shape[1:])
    for x, u, s, vh in run(functools.partial(lax.linalg.svd, **options), a):
        assert list(s) == sorted(abs(s), reverse=True)
        yield [relative(u[:, :k] * s @ vh[:k] - x, x), unitarity(u), unitarity(dagger(vh))]


CHECKS: dict[str, Any] = {
    name.removeprefix("check_"): check
    for name, check in list(globals().items())
    if name.startswith("check_")
}
CHECKS["geqp3"] = functools.partial(check_qr, pivoting=True)  # the pivoted `qr` is the same kernel


def errors(name: str, a: np.ndarray, words: int | None, **options: Any) -> np.ndarray:
    """Each problem's backward error in u**words; with no `words`, plain JAX's in u²."""

    def run(fun: Callable[..., Any], *stacks: Any) -> Any:
        compiled = jax.jit(lb.doubledouble(fun, words=words, keep_tail=True) if words else fun)
        if words:  # a third has a full tail
            third = lb.doubledouble(lambda x: x * (jnp.ones((), x.real.dtype) / 3), keep_tail=True)
            stacks = tuple(third(x) for x in stacks)
        results = compiled(*stacks)
        results = results if isinstance(results, tuple | list) else [results]
        return zip(*map(exact, (*stacks, *results)), strict=True)

    unit = mp.mpf(2) ** (-(jnp.finfo(a.dtype).nmant + 1) * (words or 2))
    residuals = CHECKS[name](run, a, **options)
    return np.array([[float(r / unit) for r in problem] for problem in residuals]).max(1)


def measure() -> dict[str, tuple[float, float]]:
    """For each primitive, the worst error in float64 pairs (in u²) and four words (in u⁴)."""
    with jax.enable_x64(True):
        a = hard_matrices(SIZE, SIZE, np.float64)
        return {
            name: (float(errors(name, a, 2).max()), float(errors(name, a, 4).max()))
            for name in CHECKS
        }


if __name__ == "__main__":
    for primitive, (pairs, quads) in measure().items():
        print(f"| `{primitive}` | {pairs:.2g} | {quads:.2g} |")
