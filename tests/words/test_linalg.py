import functools
import runpy
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
import oracle
from lastbit._words import Words, matmul
from lastbit._words.linalg import panels

tool = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "tools/accuracy_linalg.py"))
)
exact, relative, dagger = tool.exact, tool.relative, tool.dagger

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
U2 = 2.0**-106


def extended(fun, **options):
    return jax.jit(lb.doubledouble(fun, keep_tail=True, **options))


def random(*shape, dtype="float64"):
    rng = np.random.default_rng(shape)
    imaginary = 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
    return (rng.normal(size=shape) + imaginary).astype(dtype)


def assert_like_plain(fun, *args, tolerance=1e-11):
    results, expected = jax.jit(lb.doubledouble(fun))(*args), jax.jit(fun)(*args)
    for x, y in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


# These run the kernels of `qr` or of the tests of products, so two formats are enough.
COVERED_ELSEWHERE = ("dot_general", "geqrf", "geqp3", "householder_product", "ormqr")
FORMATS = [("float64", 2), ("complex128", 2)]
MORE_FORMATS = [("float32", 2), ("complex64", 2), ("float64", 4), ("complex128", 4)]


@pytest.mark.slow_except(
    *(f"{x}-float64-2" for x in "lu cholesky triangular_solve qr eigh".split())
)
@pytest.mark.parametrize(
    ("name", "dtype", "words"),
    [
        (name, *format)
        for name in tool.CHECKS
        for format in FORMATS + MORE_FORMATS * (name not in COVERED_ELSEWHERE)
    ],
)
def test_backward_error(name, dtype, words):
    a = tool.hard_matrices(7, 7, dtype)
    if name in ("cholesky_update", "symmetric_product") and a.dtype.kind == "c":
        with pytest.raises(TypeError):  # JAX has them for real matrices only
            tool.errors(name, a, words)
        return
    assert tool.errors(name, a, words).max() <= 3 * 7 * (16 if words == 4 else 1)
    if (dtype, words) == ("float64", 2):
        assert not tool.errors(name, a, None).max() < 1e10


@slow
@pytest.mark.parametrize("shape", [(9, 4), (4, 9), (1, 3), (1, 1)])
@pytest.mark.parametrize("name", ["lu", "qr", "geqp3", "svd"])
def test_rectangular_backward_error(name, shape):
    options = {} if name == "lu" else {"full_matrices": shape != (9, 4)}
    assert tool.errors(name, tool.hard_matrices(*shape, "float64"), 2, **options).max() <= 27


@slow
@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_large_clusters(name):
    assert tool.errors(name, tool.hard_matrices(40, 40, "float64"), 2).max() <= 40


@slow
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("fun", "shape"),
    [
        (lax.linalg.lu, (2, 3, 5, 4)),
        (lax.linalg.qr, (2, 6, 3)),
        (functools.partial(lax.linalg.qr, pivoting=True), (4, 6)),
        (functools.partial(lax.linalg.eigh, lower=False, symmetrize_input=False), (2, 20, 20)),
        (lax.linalg.svd, (2, 2, 7)),
        (lax.linalg.svd, (29, 29)),
    ],
)
def test_lapacks_conventions(fun, shape, dtype):
    assert_like_plain(fun, random(*shape, dtype=dtype), tolerance=2e-4)


@pytest.mark.slow_except("23")
@pytest.mark.parametrize(
    "flags", [0b10111, 0b01100, *(pytest.param(x, marks=slow) for x in (0, 0b11010, 0b01101))]
)
def test_triangular_options(flags):
    names = "left_side lower transpose_a conjugate_a unit_diagonal".split()
    options = {name: bool(flags >> i & 1) for i, name in enumerate(names)}
    a = random(2, 4, 4, dtype="complex128")
    a += np.triu(np.full((4, 4), np.nan), 1).transpose((0, 1) if options["lower"] else (1, 0))
    b = random(2, *((4, 3) if options["left_side"] else (3, 4)), dtype="complex128")
    assert_like_plain(functools.partial(lax.linalg.triangular_solve, **options), a, b)


@slow
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("transpose", [False, True])
def test_ormqr_options(left, transpose):
    vectors, taus = tool.reflectors(random(5, 3, dtype="complex128"))
    c = random(*((5, 2) if left else (2, 5)), dtype="complex128")
    fun = functools.partial(lax.linalg.ormqr, left=left, transpose=transpose)
    assert_like_plain(fun, vectors, taus, c)


@pytest.mark.slow_except("shape3")
@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (0, 3), (0, 2, 2)])
def test_empty_matrices(shape):
    def fun(a):
        square = a @ a.mT
        return lax.linalg.lu(a), lax.linalg.qr(a), lax.linalg.svd(a), lax.linalg.cholesky(square)

    assert_like_plain(fun, np.zeros(shape))


@slow
def test_failures_look_as_in_plain_jax():
    a = np.array([[[2, 1], [1, last]] for last in (3, -1, np.nan, np.inf)] + [[[1, 1], [1, 1.0]]])
    assert_like_plain(lax.linalg.lu, a)
    # How far a NaN in the matrix spreads in plain JAX depends on the LAPACK that it has.
    assert_like_plain(lax.linalg.cholesky, np.delete(a, 2, 0))
    assert np.isnan(lb.doubledouble(lax.linalg.cholesky)(a)[2, 1, 1])
    for perturb in (False, True):
        fun = functools.partial(lax.linalg.tridiagonal_solve, perturb_singular=perturb)
        assert_like_plain(fun, *np.zeros((3, 2)), np.ones((2, 1)))


@slow
@pytest.mark.parametrize("fun", [jnp.linalg.eigh, jnp.linalg.svd])
def test_a_matrix_that_is_not_finite_spoils_only_itself(fun):
    a = np.array([[[2, 1], [1, last]] for last in (3, np.nan, np.inf)])
    for result, expected in zip(lb.doubledouble(fun)(a), fun(a[0]), strict=True):
        np.testing.assert_allclose(result[0], expected)
        assert np.isnan(result[1:]).all()


def test_a_hilbert_system_has_14_digits():
    hilbert = np.array([[Fraction(1, i + j + 1) for j in range(12)] for i in range(12)])
    a, b = (lb.DoubleDouble(x.tolist()) for x in (hilbert, hilbert.sum(1)))
    assert abs(lb.doubledouble(jnp.linalg.solve)(a, b) - 1).max() < 1e-14
    assert abs(jnp.linalg.solve(a.hi, b.hi) - 1).max() > 1e-3


def probe(n):
    """A vector that checks a factorization in n² exact operations."""
    return exact(random(n))


@slow
@pytest.mark.parametrize("shape", [(230, 230), (300, 170), (170, 300)])
def test_lu_by_panels(shape):
    (m, n), a = shape, random(*shape)
    assert panels.is_worth_blocking(m, n, min(shape))
    both, swaps, order = map(exact, extended(lax.linalg.lu)(a))
    np.testing.assert_array_equal(swaps, lax.linalg.lu(a)[1])
    lower, upper = (np.tril(both, -1) + np.eye(m, n))[:, : min(shape)], np.triu(both)[:n]
    expected = exact(a)[order] @ probe(n)
    assert relative(lower @ (upper @ probe(n)) - expected, expected) < n * U2


@slow
def test_cholesky_and_substitution_by_panels():
    n = 230
    assert panels.is_worth_blocking(n, n, n)
    a, b = np.exp(-abs(np.subtract.outer(*[np.arange(n)] * 2)) / 3), random(n, n)

    def fun(a, b):
        lower = jnp.linalg.cholesky(a)
        return lower, jax.scipy.linalg.solve_triangular(lower, b, lower=True)

    (lower, x), v = map(exact, extended(fun)(a, b)), probe(n)
    assert relative(lower @ (lower.T @ v) - exact(a) @ v, exact(a) @ v) < n * U2
    assert relative(lower @ (x @ v) - exact(b) @ v, exact(b) @ v) < n * U2


@slow
def test_large_solves_are_refined_or_else_factored():
    n = 100
    solve, b = extended(jnp.linalg.solve), random(n)
    hilbert = 1 / (1.0 + np.add.outer(*[np.arange(n)] * 2))
    for a in (random(n, n), hilbert, random(n, n) * 2.0 ** (4 * np.arange(n))):
        x = exact(solve(a, b))
        assert relative(exact(a) @ x - exact(b), abs(exact(a)) @ abs(x)) < 16 * U2
    assert not np.isfinite(solve(np.ones((n, n)), b).hi).any()


@slow
def test_batches_and_derivatives_of_a_large_solve_are_not_taken_for_it():
    a, b = random(100, 100) + 20 * np.eye(100), random(100, 100)[::-1]
    assert_like_plain(jax.vmap(jnp.linalg.solve, (None, 0)), a, b)
    assert_like_plain(jax.grad(lambda b, a: jnp.sum(jnp.linalg.solve(a, b) * a)), b, a)


@slow
@pytest.mark.parametrize(
    "fun",
    [
        lambda a: jnp.linalg.solve(a, a[0]),
        jnp.linalg.inv,
        jnp.linalg.det,
        lambda a: jnp.linalg.slogdet(a)[1],
        lambda a: jnp.linalg.lstsq(a[:, :3], a[:, 3])[0],
        lambda a: jnp.linalg.pinv(a[:3]),
        jnp.linalg.eigvalsh,
        lambda a: jnp.linalg.eigh(a)[1],
        lambda a: jnp.linalg.qr(a)[0],
        lambda a: jnp.linalg.cholesky(a @ a.T),
        lambda a: jnp.linalg.matrix_power(a, -3),
    ],
)
def test_numpys_functions_and_their_gradients(fun):
    assert_like_plain(
        jax.value_and_grad(lambda a: jnp.sum(fun(a) ** 3)), random(5, 5), tolerance=1e-9
    )


def scaled_factors(kind, n, k):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(n, k)), rng.normal(size=(k, n))
    outer, inner = (2.0 ** rng.integers(-450, 450, size) for size in (n, k))
    distance = np.subtract.outer(np.arange(n), np.arange(k))
    return {
        "ordinary": lambda: (a, b),
        "heavy tails": lambda: (np.exp(3 * a), np.exp(3 * b)),
        "triangular": lambda: (np.tril(a), np.tril(b)),
        "outer": lambda: (a * outer[:, None], b * outer),
        "inner": lambda: (a * inner * (distance[:, :1] > 0), b / inner[:, None]),
        "both": lambda: (a * inner * outer[:, None], b / inner[:, None] * outer),
        "ends": lambda: (a * 2.0**1020, b * 2.0**-1010),
        "decaying": lambda: (a * 2.0 ** -abs(distance * 9), b * 2.0 ** -abs(distance.T * 9)),
    }[kind]()


FAST_KINDS = ["ordinary", "heavy tails", "triangular", "outer", "inner", "both", "ends"]


@jax.jit
def doubtful_entries(a, b):
    return matmul._by_slices(Words([a[None]], 2), Words([b[None]], 2), 106, True)[1].sum()


@pytest.mark.parametrize("kind", FAST_KINDS)
def test_products_stay_on_the_gemm(kind):
    assert doubtful_entries(*scaled_factors(kind, 64, 1024)) == 0


third_times = extended(lambda a, b: (a / 3) @ b), extended(lambda a: a / 3)


@pytest.mark.parametrize(
    ("n", "k"), [(35, 36), pytest.param(5, 5000, marks=slow), pytest.param(2, 5000, marks=slow)]
)
@pytest.mark.parametrize("kind", [*FAST_KINDS, "decaying"])
def test_each_entry_of_a_product(kind, n, k):
    a, b = (np.where(abs(x) < 2.0**-1022, 0, x) for x in scaled_factors(kind, n, k))
    product, a, b = third_times[0](a, b), oracle.exact(third_times[1](a)), oracle.exact(b)
    edges = np.ix_(*[sorted({0, 1, n // 2, n - 2, n - 1})] * 2)
    a, b = a[edges[0][:, 0]], b[:, edges[1][0]]
    assert oracle.error(product[edges], a @ b, abs(a) @ abs(b)) <= 16
