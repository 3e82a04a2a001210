"""The special functions against mpmath, through the cases that the docs' figures come from."""

import functools
import importlib.util
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import lastbit as lb
from oracle import same_floats

_spec = importlib.util.spec_from_file_location(
    "accuracy_special", Path(__file__).parents[2] / "tools" / "accuracy_special.py"
)
accuracy = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(accuracy)
mp, Case = accuracy.mp, accuracy.Case

CASES = accuracy.PRIMITIVES | accuracy.RECIPES
BOUND = {2: 256, 4: 4096}
QUICK = {"erf", "lgamma"}
LANES = 128  # one shape, so that each function is compiled once
inf, nan = np.inf, np.nan
slow = pytest.mark.slow
new_jax = pytest.mark.skipif("ndtri" not in CASES, reason="JAX 0.10 inlines these recipes")


def cases(names):
    return [
        pytest.param(name, words, marks=[slow] * (words == 4 or name not in QUICK))
        for name in names
        if name in CASES
        for words in (2, 4)
    ]


@functools.cache
def transformed(name, words):
    return lb.doubledouble(CASES[name].function, words=words, keep_tail=True)


def run(name, words, operands):
    def resized(x, size):
        return lb.DoubleDouble.from_words(*(np.resize(word, size) for word in x.words))

    size = operands[0].size
    assert size <= LANES
    return resized(transformed(name, words)(*(resized(x, LANES) for x in operands)), size)


def columns(points, words):
    """Operands from rows of numbers, each a float or a tuple of words."""

    def padded(number):
        parts = number if isinstance(number, tuple) else (number,)
        return [*parts, *[0.0] * (words - len(parts))]

    return [
        lb.DoubleDouble.from_words(*np.array([padded(number) for number in column], float).T)
        for column in zip(*points, strict=True)
    ]


@pytest.mark.parametrize(("name", "words"), cases(CASES))
def test_within_the_bound_where_plain_jax_is_not(name, words, x64):
    case = CASES[name]
    operands = accuracy.sample(case, words, points=4)
    assert accuracy.errors(case, operands, run(name, words, operands), words).max() < BOUND[words]
    heads = [x.hi for x in operands]
    assert accuracy.errors(case, heads, case.function(*heads), words).max() > 1e9


def singles(*numbers):
    return [(number,) for number in numbers]


# Seams between methods, the ends of the range, and tails that decide the result.
_GAMMA = singles(
    0.5, 1.5, 2.5, 13, 26, 52, (13, -1e-20), (0.5, 1e-20), -0.5, -12.5, 1e-300, -1e-300,
    (1, 1e-40), (2, -1e-40), (-3, 1e-40), (-1e20, 0.25), -2.4570247382208006,
)  # fmt: skip
_INCOMPLETE = [
    (0.5, 1), (0.5, (1, -1e-20)), (0.49, 0.99), (1, 1), (3, 3), (13, 13), (26, 26), (2, 3),
    (1e-200, 0.5), (1e-200, 2), (0.1, 1e-300), (1, 700), (1e6, 1e6), (1e6, 1.02e6), (170, 1),
]  # fmt: skip
HARD = {
    "erf": singles(0.5, (0.5, -1e-20), 0.25, 16, 1e-300, 1e100),
    "erfc": singles(16, (16, -1e-20), 0.25, 25, 26.5, 27.3, -30),
    "erf_inv": singles(0.5, (1, -1e-20), (-1, 1e-200), (1, -3e-308), 1e-300),
    "lgamma": [*_GAMMA, (2e305,)],
    "digamma": [*_GAMMA, (1.4616321449683622,), (1.7e308,)],
    "polygamma": [(1, 1e-150), (1, 1e200), (100, 1e4), (1024, 377.3), (2, -0.5), (1, (-7, 1e-30))],
    "zeta": [(2, 1e200), ((1, 1e-40), 1), (1e6, 1), (1000, 0.5), (3, -1e-30), (130, 130)],
    "igamma": _INCOMPLETE,
    "igammac": _INCOMPLETE,
    "igamma_grad_a": _INCOMPLETE,
    "regularized_incomplete_beta": [
        (1, 1, 0.5), (0.5, 0.5, 0.5), (1, 1e-10, 0.9), (1e-100, 1e-100, 0.7), (0.01, 1e-5, 1e-300),
        (2, 0.01, (1, -1e-40)), (1e12, 0.25, 1 - 1e-13), (0.5, 1e15, 1e-15), (1e6, 2e6, 0.33),
        (1e6, 1e6, 0.5), (1e-9, 0.49, 0.5),
    ],
    "bessel_i0e": singles(40, (40, -1e-20), 80, (80, -1e-20), 1e-300, 1.7e308),
    "bessel_i1e": singles(40, (40, -1e-20), 80, (80, -1e-20), 1e-300, -1.7e308),
    "erfcx": singles(-26.6, 16, 1e300),
    "log_ndtr": singles(-1e150, 0, 37, -22.7),
    "ndtri": singles(3e-308, (0.5, 1e-40), (1, -1e-40), 0.25),
    "gamma": [*(x for x in _GAMMA if x != ((-1e20, 0.25),)), (171.6,), ((-180, 1e-100),)],
    "betaln": [(1e60, 1e60), (1e-200, 1e60), (1e-100, 1e-100), (-2.5, 1e10), (13, 13), (1, 1)],
}  # fmt: skip


@pytest.mark.parametrize(("name", "words"), cases(HARD))
def test_hard_cases(name, words, x64):
    operands = columns(HARD[name], words)
    with mp.workprec(1300 if name in ("erf_inv", "betaln") else 500):
        errors = accuracy.errors(CASES[name], operands, run(name, words, operands), words)
    assert errors.max() < BOUND[words], dict(zip(HARD[name], errors, strict=True))


@pytest.mark.parametrize(("name", "words"), cases(CASES))
def test_special_values_are_those_of_plain_jax(name, words, x64):
    arity = len(accuracy.sample(CASES[name], words, points=1))
    numbers = {
        1: [0.0, -0.0, inf, -inf, nan, 1, -1, 2, -2, 0.5, 1.7e308, -1.7e308],
        2: [0.0, -0.0, inf, -inf, nan, 1, -1, 2, 3, 0.5, -0.5],
        3: [0.0, inf, nan, 1, -1],
    }[arity]
    operands = columns(list(itertools.product(numbers, repeat=arity)), words)
    result = run(name, words, operands)
    plain = np.asarray(CASES[name].function(*(x.hi for x in operands)))
    exact = ~np.isfinite(plain) | (plain == 0)
    np.testing.assert_allclose(result.hi, plain, rtol=1e-10, atol=1e-300 if arity == 1 else 1e-15)
    assert not np.asarray(result.lo)[~np.isfinite(plain)].any()
    if name in ("erf", "erf_inv", "bessel_i1e", "erfc", "lgamma"):
        same_floats(np.asarray(result.hi)[exact], plain[exact])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("erf_inv", [(1, 1e-30)]),
        pytest.param("polygamma", [(1, 1e-30), 2], marks=slow),
        pytest.param("polygamma", [1025, 377], marks=slow),
        pytest.param("regularized_incomplete_beta", [2, 3, (1, 1e-30)], marks=slow),
        pytest.param("regularized_incomplete_beta", [1e20, 1e20, 0.5], marks=slow),
        ("igammac", [1e20, 1e20]),
        ("zeta", [(1, -1e-30), 2]),
        ("zeta", [(2, 1e-30), -0.5]),
    ],
)
def test_nan_outside_the_domain_or_the_range_of_convergence(name, point, x64):
    assert np.isnan(run(name, 2, columns([point], 2)).hi).all()


@pytest.mark.slow
def test_huge_parameters_away_from_the_peak(x64):
    a, x = 1e20, 1e20 + 2**33
    case = Case(None, _upper_gamma_by_quadrature, [])
    operands = columns([(a, x)], 2)
    assert accuracy.errors(case, operands, run("igammac", 2, operands), 2).max() < BOUND[2]
    extremes = columns([(1e300, 1), (1, 1e308), (1.7e308, 1e308), (1e308, 1.7e308)], 2)
    same_floats(run("igammac", 2, extremes).hi, [1, 0, 1, 0])


def _upper_gamma_by_quadrature(a, x):
    constant, width = mp.loggamma(a), mp.sqrt(a)
    knots = [x + k * width for k in (0, 2, 5, 10, 16)]
    with mp.workprec(260):
        return mp.quad(lambda t: mp.exp((a - 1) * mp.log(t) - t - constant), knots)


@pytest.mark.slow_except("float32-2")
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_every_dtype(dtype, words):
    x = jnp.asarray([-1.75, 0.3, 0.9, 2.5], dtype)
    result = lb.doubledouble(lax.erfc, words=words, keep_tail=True)(x)
    assert result.dtype == dtype
    assert accuracy.errors(CASES["erfc"], [x], result, words).max() < 16


@slow
def test_float32_pairs_need_no_guard_words():
    a, x = jnp.float32([0.1, 30, 1e4]), jnp.float32([0.5, 3, 1.05e4])
    result = lb.doubledouble(lax.igammac, keep_tail=True)(a, x)
    assert accuracy.errors(CASES["igammac"], [a, x], result, 2).max() < 2


@slow
@pytest.mark.parametrize("name", ["polygamma", "igammac", "regularized_incomplete_beta", "erf_inv"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
def test_shapes_and_scalar_operands(name, shape):
    function, arity = CASES[name].function, len(accuracy.sample(CASES[name], 2, points=1))
    x = jnp.linspace(0.1, 0.9, int(np.prod(shape))).reshape(shape)
    result = lb.doubledouble(lambda x: function(*[2.0] * (arity - 1), x))(x)
    assert result.shape == shape
    plain = function(*[jnp.full(shape, 2.0)] * (arity - 1), x)
    np.testing.assert_allclose(result, plain, rtol=1e-5)


@slow
@new_jax
def test_a_recipe_follows_the_axes_of_vmap():
    a = jnp.arange(1.0, 10.0).reshape(3, 3)

    def batched(a):
        crossed = jax.vmap(special.betaln, (0, 1))(a, a + 0.5)
        return crossed, jax.vmap(special.betaln, (0, None))(a[0], a[1])

    for result, plain in zip(lb.doubledouble(batched)(a), batched(a), strict=True):
        np.testing.assert_allclose(result, plain, rtol=1e-5)


def _hazard(x):
    return mp.npdf(x) / mp.ncdf(x)


@pytest.mark.parametrize(
    ("function", "slope", "points"),
    [
        (lax.bessel_i0e, lambda x: (mp.besseli(1, x) - mp.besseli(0, x)) / mp.exp(x), [0.3, 5]),
        pytest.param(lax.lgamma, mp.digamma, [0.3, -4.25, 50], marks=slow),
        pytest.param(lax.digamma, lambda x: mp.psi(1, x), [0.3, -4.25, 50], marks=slow),
        pytest.param(special.log_ndtr, _hazard, [-1e4, -3, 0.5, 9], marks=[slow, new_jax]),
        pytest.param(
            jax.grad(special.log_ndtr),
            lambda x: -_hazard(x) * (x + _hazard(x)),
            [-1e4, -3, 0.5, 9],
            marks=[slow, new_jax],
        ),
        pytest.param(
            special.erfcx,
            lambda x: 2 * x * CASES["erfcx"].oracle(x) - 2 / mp.sqrt(mp.pi),
            [-3, 0.5, 9, 1e6],
            marks=[slow, new_jax],
        ),
        pytest.param(
            special.ndtri,
            lambda p: 1 / mp.npdf(CASES["ndtri"].oracle(p)),
            [1e-200, 0.3, 0.99],
            marks=[slow, new_jax],
        ),
        pytest.param(
            lax.erf_inv,
            lambda x: mp.sqrt(mp.pi) / 2 * mp.exp(mp.erfinv(x) ** 2),
            [-0.999, 0.0, 0.3],
            marks=[slow, new_jax],
        ),
    ],
)
def test_derivatives(function, slope, points, x64):
    x = jnp.array(points, float)
    result = lb.doubledouble(jax.vmap(jax.grad(function)), keep_tail=True)(x)
    assert accuracy.errors(Case(None, slope, []), [x], result, 2).max() < BOUND[2]


@pytest.mark.slow
def test_the_audit_sees_through_a_recipe():
    x = jnp.float32([-12.5, -3, 0.5, 4])
    accurate = lb.audit(special.log_ndtr)(x).accurate
    same_floats(accurate, np.float32([float(mp.log(mp.ncdf(float(value)))) for value in x]))
