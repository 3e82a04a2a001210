"""Linear algebra. Where signs or orders are free, a case checks what does not depend on them."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from tools.truth.arrays import ONE, sqrt
from tools.truth.cases import cases, grid, mp
from tools.truth.signals import dft

_NOISE = np.random.default_rng(1).normal(size=(2, 4, 4))
_SCALES = np.array([1, 1e-4, 1e-8, 1e-12])
_HILBERT = 1 / (np.arange(4)[:, None] + np.arange(4) + 6)
_ORDINARY = _NOISE[0] @ _NOISE[0].T + np.eye(4)
_SHEAR = np.diag([-1.0, -1.1, -1.2, -1.3]) + np.diag([30.0] * 3, 1) + np.diag([1e-3] * 3, -1)
# Ordinary, ill-conditioned and graded; and one whose determinant is outside float64's range.
_DEFINITE = [_ORDINARY, _HILBERT + 1e-7 * np.eye(4), _ORDINARY * np.outer(_SCALES, _SCALES)]
_SQUARE = [_NOISE[1], *_DEFINITE[1:], _SHEAR, 1e-100 * _NOISE[1]]
DEFINITE, SQUARE, _TAME = grid(_DEFINITE), grid(_SQUARE), grid([_NOISE[1], _SHEAR + 9 * np.eye(4)])
_SYSTEMS, _DEFINITE_SYSTEMS = (grid(some, [_NOISE[0, 0]]) for some in (_SQUARE, _DEFINITE))
_FLOWS = grid([_NOISE[1], _SHEAR, 300 * (_NOISE[1] - _NOISE[1].T), -30 * _ORDINARY])


def _on_matrices(fun: Any) -> Any:
    return lambda *xs: np.array(fun(*map(mp.matrix, xs)).tolist())


def _determinant(a: Any) -> Any:
    minors = (np.delete(a[1:], j, 1) for j in range(len(a)))
    return sum((-1) ** j * a[0, j] * _determinant(m) for j, m in enumerate(minors)) if len(a) else 1


def _eigenvalues(a: Any) -> Any:
    return sorted(map(mp.re, mp.eig(mp.matrix(a), right=False)))


def _eigenvectors(a: Any) -> Any:
    values, vectors = mp.eigh(mp.matrix(a))
    return list(values), abs(np.array(vectors.tolist()))


def _singular_values(a: Any) -> Any:
    return sqrt(_eigenvalues(a.T @ a))[::-1]


def _lu(a: Any) -> Any:
    a = a.copy()
    for j in range(len(a)):
        pivot = j + np.argmax(abs(a[j:, j]))
        a[[j, pivot]] = a[[pivot, j]]
        a[j + 1 :, j] /= a[j, j]
        a[j + 1 :, j + 1 :] -= np.outer(a[j + 1 :, j], a[j, j + 1 :])
    return a


def _qr(a: Any) -> Any:
    r = _cholesky(a.T @ a).T
    return abs(a @ _inverse(r)), abs(r)


def _hessenberg_corner(a: Any) -> Any:
    return [a[0, 0], mp.norm(a[1:, 0])]


def _root(a: Any) -> Any:
    values, vectors = mp.eigh(a)
    return vectors * mp.diag(values.apply(mp.sqrt)) * vectors.T


def _frechet(a: Any, e: Any) -> Any:
    return _expm(np.block([[a, e], [0 * a, a]]))[:4, 4:]


def _sylvester(a: Any, c: Any) -> Any:
    eye = np.eye(4, dtype=int)
    return _inverse(np.kron(a, eye) + np.kron(eye, a.T)) @ c.ravel()


def _sizes(results: Any) -> Any:
    return tuple(map(abs, results))


def _solved(a: Any, b: Any) -> Any:
    return _inverse(a) @ b


_inverse, _expm = _on_matrices(lambda a: a**-1), _on_matrices(mp.expm)
_cholesky = _on_matrices(lambda a: mp.cholesky(a, tol=0))
_SHARED = [
    ("det", _determinant, SQUARE + grid([_HILBERT[:2, :2], _HILBERT[:3, :3]])),
    ("inv", _inverse, SQUARE),
    ("solve", _solved, _SYSTEMS),
    ("qr", _qr, SQUARE, lambda f, a: _sizes(f(a))),
    ("eigh", _eigenvectors, DEFINITE, lambda f, a: (f(a)[0], abs(f(a)[1]))),
    ("svd", _singular_values, SQUARE, lambda f, a: f(a)[1]),
]
NUMPY = cases("numpy.linalg", [
    *_SHARED,
    ("cholesky", _cholesky, DEFINITE),
    ("slogdet", lambda a: (mp.sign(_determinant(a)), mp.log(abs(_determinant(a)))), SQUARE),
    ("pinv", _inverse, _TAME + SQUARE[1:3]),
    ("lstsq", _solved, _SYSTEMS[:3], lambda f, a, b: f(a, b)[0]),
    ("tensorinv", _inverse, SQUARE, lambda f, a: f(a, 1)),
    ("tensorsolve", _solved, _SYSTEMS),
    ("matrix_power", lambda a: _inverse(a @ a @ a), SQUARE[:4], lambda f, a: f(a, -3)),
    ("eigvalsh", _eigenvalues, DEFINITE),
    ("eigvals", _eigenvalues, SQUARE, lambda f, a: f(a).real.sort()),
    ("eig", _eigenvalues, SQUARE, lambda f, a: f(a)[0].real.sort()),
    ("svdvals", _singular_values, SQUARE),
    ("cond", lambda a: _singular_values(a)[0] / _singular_values(a)[-1], SQUARE),
    ("norm vector_norm", mp.norm, ONE),
    ("matrix_norm", lambda a: mp.norm(a.ravel()), SQUARE),
])  # fmt: skip
SCIPY = cases("scipy.linalg", [
    *_SHARED,
    ("cholesky", lambda a: _cholesky(a).T, DEFINITE),
    ("cho_factor", lambda a: _cholesky(a).T, DEFINITE, lambda f, a: f(a)[0]),
    ("cho_solve", _solved, _DEFINITE_SYSTEMS,
     lambda f, a, b: f(jax.scipy.linalg.cho_factor(a), b)),
    ("lu", lambda a: np.triu(_lu(a)), SQUARE, lambda f, a: f(a)[2]),
    ("lu_factor", _lu, SQUARE, lambda f, a: f(a)[0]),
    ("lu_solve", _solved, _SYSTEMS, lambda f, a, b: f(jax.scipy.linalg.lu_factor(a), b)),
    ("solve_triangular", lambda a, b: _solved(np.triu(a), b), _SYSTEMS),
    ("qr_multiply", lambda a: _qr(a)[0], SQUARE, lambda f, a: abs(f(a, jnp.eye(4))[0])),
    ("expm", _expm, _FLOWS),
    ("expm_frechet", _frechet, grid([_NOISE[1]], [_NOISE[0]]), lambda f, a, e: f(a, e)[1]),
    ("funm", _expm, _TAME, lambda f, a: f(a, jnp.exp).real),
    ("sqrtm", _on_matrices(_root), DEFINITE, lambda f, a: f(a).real),
    ("polar", lambda a: _on_matrices(_root)(a.T @ a), SQUARE[:4], lambda f, a: f(a)[1]),
    ("schur", _eigenvalues, SQUARE, lambda f, a: jnp.diag(f(a)[0]).sort()),
    ("rsf2csf", _eigenvalues, SQUARE,
     lambda f, a: jnp.diag(f(*jax.scipy.linalg.schur(a))[0]).real.sort()),
    ("hessenberg", _hessenberg_corner, SQUARE,
     lambda f, a: jnp.stack([f(a)[0, 0], abs(f(a)[1, 0])])),
    ("eigh_tridiagonal", lambda d: _eigenvalues(np.diag(d) + np.eye(4, k=1) + np.eye(4, k=-1)),
     grid([_NOISE[0, 0]]), lambda f, d: f(d, jnp.ones(3), eigvals_only=True)),
    ("solve_sylvester", _sylvester, grid([_ORDINARY, _SHEAR], [_NOISE[1]]),
     lambda f, a, c: f(a, a, c)),
    ("companion", lambda p: -p[1:] / p[0], ONE, lambda f, p: f(p)[0]),
    ("fiedler_companion", lambda p: -p[1] / p[0], ONE, lambda f, p: f(p)[0, 0]),
    ("fiedler", lambda x: abs(x[:, None] - x), ONE),
    ("dft", lambda x: x * dft(5) / mp.sqrt(5), [(1.0,)], lambda f, x: x * f(5, "sqrtn")),
    ("hilbert", lambda x: x / np.arange(1, 5), [(1.0,)], lambda f, x: x * f(4)[0]),
    ("invhilbert", lambda x: [16, -120, 240, -140], [(1.0,)], lambda f, x: x * f(4)[0]),
    ("pascal", lambda x: [1, 4, 10, 20], [(1.0,)], lambda f, x: x * f(4)[3]),
    ("invpascal", lambda x: [4, -6, 4, -1], [(1.0,)], lambda f, x: x * f(4)[0]),
    ("helmert", lambda x: [x / mp.sqrt(3)] * 3, [(1.0,)], lambda f, x: x * f(3, full=True)[0]),
])  # fmt: skip
