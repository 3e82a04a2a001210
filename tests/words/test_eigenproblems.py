"""`eig`, `schur` and `expm` of general matrices, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import expm, schur

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 300
pytestmark = pytest.mark.slow

N, RANDOM = 5, np.random.default_rng(0)
REAL = np.stack(
    [
        RANDOM.normal(size=(N, N)),
        1e-80 * RANDOM.normal(size=(N, N)),
        np.eye(N) + np.eye(N, k=1),
        np.roll(np.eye(N), 1, 0),
        np.ones((N, N)),
    ]
)
STACKS = {"real": REAL, "complex": REAL[:1] + 1j * RANDOM.normal(size=(1, N, N))}
formats = pytest.mark.parametrize(("kind", "words"), [("real", 2), ("complex", 2), ("real", 4)])


def exact(x):
    """A stack of mpmath's matrices."""
    parts = [np.asarray(word, complex) for word in getattr(x, "words", [x])]
    total = sum(np.vectorize(mp.mpmathify, otypes=[object])(part) for part in parts)
    return [mp.matrix(each.tolist()) for each in total]


def size(x):
    return mp.mnorm(x, "F")


def extended(fun, words):
    return jax.jit(lb.doubledouble(fun, words=words, keep_tail=True))


def eigen_residual(a, values, left, right):
    diagonal = mp.diag(list(values))
    return max(size(a * right - right * diagonal), size(left.H * a - diagonal * left.H)) / size(a)


@formats
def test_eig_has_a_small_residual_and_the_order_and_signs_of_plain_jax(kind, words, x64):
    a = STACKS[kind]
    results, plain = extended(lambda a: tuple(lax.linalg.eig(a)), words)(a), lax.linalg.eig(a)
    worst, plain_worst = (
        max(map(eigen_residual, exact(a), *map(exact, xs))) for xs in (results, plain)
    )
    assert worst <= 16 * N * 2.0 ** (-53 * words) < plain_worst
    for ours, theirs in zip(results, plain, strict=True):
        np.testing.assert_allclose(ours.hi[:2], theirs[:2], rtol=1e-10)


@formats
def test_schur_has_a_small_backward_error_and_the_form_of_plain_jax(kind, words, x64):
    def error(a, t, z):
        return max(size(z * t * z.H - a) / size(a), size(z.H * z - mp.eye(N)))

    a = STACKS[kind]
    results, plain = extended(schur, words)(a), schur(a)
    worst, plain_worst = (max(map(error, exact(a), *map(exact, xs))) for xs in (results, plain))
    assert worst <= 16 * N * 2.0 ** (-53 * words) < plain_worst
    for ours, theirs in zip(results, plain, strict=True):
        np.testing.assert_allclose(ours.hi[:2], theirs[:2], rtol=1e-10)


@formats
def test_expm(kind, words, x64):
    a = STACKS[kind]
    trues = list(map(mp.expm, exact(a)))
    worst, plain_worst = (
        max(size(x - true) / size(true) for x, true in zip(exact(xs), trues, strict=True))
        for xs in (extended(expm, words)(a), expm(a))
    )
    assert worst <= 16 * N * 2.0 ** (-53 * words) < plain_worst


def convection(source):
    ones = jnp.ones(len(source) - 1, source.dtype)
    return jnp.diag(1.875 * ones, -1) + jnp.diag(0.125 * ones, 1) + jnp.diag(source)


GROWTH_RATES = {
    "eig": lambda source: jnp.linalg.eigvals(convection(source)).real.max(),
    "schur": lambda source: jnp.diag(schur(convection(source))[0]).max(),
}


@pytest.mark.parametrize("name", GROWTH_RATES)
def test_a_stability_analysis_is_trusted_and_repaired(name):
    fun, source = GROWTH_RATES[name], np.float32(-1 + np.arange(20) % 3 / 64)
    couplings = np.sqrt(1.875 * 0.125) * (np.eye(20, k=1) + np.eye(20, k=-1))
    true = np.linalg.eigvalsh(couplings + np.diag(np.float64(source)))[-1]  # a similar matrix
    report = lb.audit(fun)(source)
    assert report.trusted and report.digits < 3 and report.accurate == pytest.approx(true, rel=2e-7)
    assert lb.repair(fun)(source).apply(fun)(source) == pytest.approx(true, rel=1e-6)


def test_a_triple_root_is_right_and_its_schur_form_is_not_trusted():
    companion = np.float32([[3, -3, 1], [1, 0, 0], [0, 1, 0]])
    report = lb.audit(jnp.linalg.eigvals, blame=False)(companion)
    assert report.trusted and report.digits < 4
    np.testing.assert_allclose(report.accurate, 1, rtol=1e-7)
    report = lb.audit(schur, blame=False)(companion)
    assert not report.trusted and "does not converge" in str(report)
