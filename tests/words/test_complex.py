import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

import lastbit as lb

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workprec(300):
        yield


def exact(x):
    words = x.words if isinstance(x, lb.DoubleDouble) else [x]
    return sum(np.frompyfunc(mpmath.mpc, 1, 1)(np.asarray(w, complex)) for w in words)


def error(result, expected, scale=None, words=2):
    scale = abs(expected) if scale is None else scale
    return float(np.max(abs(exact(result) - expected) / scale)) * 2.0 ** (53 * words)


def numbers(*shape, exponents=(-12, 3), seed=0):
    rng = np.random.default_rng(seed)
    parts = rng.normal(size=(2, *shape)) * 2.0 ** rng.integers(*exponents, (2, *shape))
    return lb.DoubleDouble(parts[0] + 1j * parts[1]) / 3


FUNCTIONS = {
    name: getattr(mpmath, name)
    for name in """
    sqrt exp log expm1 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    """.split()
} | {"rsqrt": lambda z: 1 / mpmath.sqrt(z), "logistic": lambda z: 1 / (1 + mpmath.exp(-z))}
QUICK = ("exp", "log")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in FUNCTIONS]
)
def test_functions(name):
    z = numbers(200)
    z = z.at[:40].add(1).at[40:60].add(1j)
    fun, expected = getattr(lax, name), np.frompyfunc(FUNCTIONS[name], 1, 1)(exact(z))
    assert error(lb.doubledouble(fun, keep_tail=True)(z), expected) <= 16
    assert error(fun(z.hi), expected) > 1e10


@pytest.mark.parametrize("name", ["sqrt", "log"])
def test_branch_cuts_and_special_values(name):
    parts = np.array([0.0, -0.0, -4, 1, np.inf, 1e300, 1e-300])
    z, fun = lax.complex(*np.meshgrid(parts, parts)), getattr(lax, name)
    np.testing.assert_allclose(
        lb.doubledouble(fun)(z), getattr(np, name)(np.asarray(z)), rtol=1e-15
    )


@pytest.mark.slow
def test_arithmetic_far_from_one():
    x, y = numbers(100, exponents=(-500, 500)), numbers(100, exponents=(-300, 300), seed=1)
    assert error(x * y, exact(x) * exact(y)) <= 16
    assert error(x * 1e100 / (x * 1e150), exact(np.full(100, 1e100)) / 1e150) <= 16
    assert error(x / y, exact(x) / exact(y)) <= 16
    assert error(abs(x * 1e100), abs(exact(x)) * 1e100) <= 16
    assert error(lb.DoubleDouble(1 + 2j) * x.conj(), (1 + 2j) * np.conj(exact(x))) <= 16


@pytest.mark.slow
def test_a_gradient_through_complex_numbers():
    fun = lambda x: jnp.abs((x + 1j) ** 2 - x * x)  # noqa: E731
    assert jax.grad(lb.doubledouble(fun))(1e9) == 2
    assert jax.vmap(lb.doubledouble(jnp.sort))(jnp.array([[1 + 2j, 1 + 1j]]))[0, 0] == 1 + 1j


def transform(x, frequencies):
    n = len(x)
    roots = [mpmath.expjpi(mpmath.mpf(-2 * k) / n) for k in range(n)]
    return np.array([sum(x[j] * roots[j * k % n] for j in range(n)) for k in frequencies])


@pytest.mark.slow_except("12-2")
@pytest.mark.parametrize(
    ("n", "words"), [(12, 2), (1024, 2), (301, 2), pytest.param(100, 4, marks=pytest.mark.slow)]
)
def test_fft(n, words):
    x, frequencies = numbers(2, n, exponents=(0, 1)), np.array([0, 1, 5, n // 2, n - 1])
    result = lb.doubledouble(jnp.fft.fft, keep_tail=True, words=words)(x)
    values = exact(x[1])
    norm = mpmath.sqrt(sum(abs(values) ** 2))
    assert error(result[1][frequencies], transform(values, frequencies), norm, words) <= 16


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 8), (4, 7)])
def test_real_transforms_there_and_back(shape):
    x = numbers(*shape, exponents=(0, 1)).real
    half = lb.doubledouble(jnp.fft.rfft2, keep_tail=True)(x)
    np.testing.assert_allclose(half.hi, np.fft.rfft2(x.hi), atol=1e-14)
    back = lb.doubledouble(lambda y: jnp.fft.irfft2(y, shape), keep_tail=True)(half)
    assert error(back, exact(x), 1) <= 16
