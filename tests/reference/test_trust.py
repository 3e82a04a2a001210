"""The reference is right, or the report says that it is not, and names the line."""

import math
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy import fft, special, stats
from jax.scipy.linalg import expm

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 300
f32 = np.float32


def transitions(matrices):
    state = lax.scan(lambda state, step: (step @ state, None), jnp.ones(2), matrices)[0]
    return jnp.log(state.sum())


HALVES, STEPS = np.full(2000, 0.5, f32), np.full((2000, 2, 2), 0.2, f32)
OUTSIDE = {
    "prod": (lambda p: jnp.log(jnp.prod(p)), HALVES, "underflow", "Add logarithms"),
    "cumprod": (lambda p: jnp.log(jnp.cumprod(p))[-1], 6 * HALVES, "overflow", "Add logarithms"),
    "det": (
        lambda d: jnp.log(jnp.linalg.det(jnp.diag(d))),
        HALVES[:40] * 1e-9,
        "underflow",
        "slog",
    ),
    "a scan": (transitions, STEPS, "underflow", "rescale"),
    "sigmoid": (lambda x: jnp.log(jax.nn.sigmoid(x)), f32(-800), "underflow", "log_sigmoid"),
    "cdf": (lambda x: jnp.log(stats.norm.cdf(x)), f32(-40), "underflow", "log_ndtr"),
    "gamma": (lambda x: special.gamma(x) / special.gamma(x - 1), f32(200), "overflow", "gammaln"),
    "complex": (lambda z: jnp.log(jnp.exp(z)).real, np.complex64(-800 + 1j), "underflow", "logsum"),
    "a difference": (lambda x: jnp.log(jnp.exp(x) - jnp.exp(x - 1)), f32(-800), "underflow", "log"),
    "one row": (lambda x: jnp.exp(x) ** 0.01, f32([0, -800]), "underflow", "logarithms"),
    "a scatter": (
        lambda p: jnp.log(jnp.ones(1).at[np.zeros(2000, int)].multiply(p)),
        HALVES,
        "underflow",
        "Add logarithms",
    ),
}


@pytest.mark.slow_except("prod", "sigmoid")
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_result_that_leaves_the_range_gets_its_line_and_the_way_out(name):
    fun, x, kind, advice = OUTSIDE[name]
    report = lb.audit(fun)(x)
    assert (report.trusted, report.verdict, report.digits) == (False, "faulty", 0)
    (finding,) = report.findings
    assert finding.kind == kind and advice in finding.advice and finding.file == __file__
    assert f"test_trust.py:{finding.line}) {kind}s even float64" in str(report)
    assert lb.Report.from_json(report.to_json()).to_html()


@pytest.mark.slow
@pytest.mark.parametrize("fun", [jnp.prod, jnp.cumprod])
@pytest.mark.parametrize("first", [1e-200, 1e200])
def test_a_product_that_leaves_the_range_and_comes_back(fun, first, x64):
    report = lb.audit(lambda x: fun(x).ravel()[-1], blame=False)(np.repeat([first, 1 / first], 4))
    assert not report.trusted or report.accurate == pytest.approx(1)


def test_a_complex_function_that_the_platform_gets_wrong_in_float64():
    z = np.complex64(1e-20 + 1e-20j)
    assert lb.audit(jnp.sinh, blame=False)(z).accurate == z


def test_an_underflow_that_does_not_matter_raises_no_doubt(dtype):
    def fun(x):
        weights = jax.nn.softmax(jnp.where(x > 0, x, -6e4))
        return weights, jnp.outer(weights, x) @ x, jnp.log(x * 0), jnp.exp(2000 * x)

    report = lb.audit(fun, blame=False)(jnp.array([1, 2, -3], dtype))
    assert report.trusted and not report._diagnosis.limits


def test_a_subnormal_float64_that_matters_is_not_trusted(x64):
    assert "subnormal" in str(lb.audit(lambda x: x * 1e300, blame=False)(np.float64(1e-310)))
    assert lb.audit(lambda x: x + 1, blame=False)(np.float64(1e-310)).trusted


@pytest.mark.parametrize(
    ("fun", "x", "true"),
    [
        (lambda x: (jnp.exp(x) - 1) / x, [1e-20, 60], [1, math.expm1(60) / 60]),
        (lambda x: (x + 1) * 3 - 3, [2.0**-70, 1e9], [3 * 2.0**-70, 3e9]),
        (lambda z: (z, 1 - stats.norm.cdf(z)), 9, math.erfc(9 / 2**0.5) / 2),
    ],
)
def test_a_small_element_is_settled_on_its_own_scale(fun, x, true):
    report = lb.audit(fun, blame=False)(f32(x))
    assert report.trusted and not np.allclose(jax.tree.leaves(report.value)[-1], true, atol=0)
    np.testing.assert_allclose(jax.tree.leaves(report.accurate)[-1], true, rtol=2e-7)


@pytest.mark.slow
def test_an_element_that_four_words_do_not_settle_is_named(x64):
    def lost(x):
        return {"y": x / 3 + x**-50 - x / 3}

    report = lb.audit(lost, blame=False)(np.array([1.0, 1000.0]))
    assert not report.trusted and "result['y'][1] is not settled" in str(report)
    assert "test_trust.py" in str(report).splitlines()[0]

    a = np.random.default_rng(0).normal(size=(3, 3))
    report = lb.audit(lambda a: jnp.linalg.inv(a) @ a)(a)
    assert (report.trusted, report.verdict) == (True, "accurate")
    assert "result[0, 1] and 5 more are not settled" in str(report)


def test_an_element_of_a_dear_program_is_named_without_widening(monkeypatch):
    monkeypatch.setattr("lastbit._reference.widening._WORTH_SECONDS", 0)
    x = f32([1e9, 2.0**-70])
    assert "result[1] is not settled in float64." in str(lb.audit(lambda x: (x + 1) * 3 - 3)(x))
    assert lb.audit(lambda x: (x + 1) * 3 - 3, elementwise=True)(x).accurate[1] == 3 * 2.0**-70


def test_a_few_elements_of_a_large_result_that_lack_a_last_digit_are_named():
    x, w = np.random.default_rng(0).normal(size=(2, 512, 512)).astype(f32)
    report = lb.audit(lambda x, w: (x + 3e4) @ w - 3e4 * w.sum(0), blame=False)(x, w)
    assert report.trusted and "not settled in float64." in str(report)
    np.testing.assert_allclose(report.accurate, np.float64(x) @ w, rtol=1e-5)


def gelu(x):
    return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


def attend(x):
    keys = jnp.stack([jnp.zeros(3, x.dtype), jnp.ones(3, x.dtype)])[:, None]
    return jax.nn.dot_product_attention(jnp.full((1, 1, 3), x), keys, keys)[0, 0, 0]


SELU = mp.mpf("1.0507009873554804934193349852946") * mp.mpf("1.6732632423543772848170429916717")
CONSTANTS = {
    "log10": (jnp.log10, mp.log10),
    "deg2rad": (jnp.deg2rad, mp.radians),
    "gelu": (jax.nn.gelu, gelu),
    "exact gelu": (lambda x: jax.nn.gelu(x, False), lambda x: x * mp.ncdf(x)),
    "selu": (lambda x: jax.nn.selu(-x), lambda x: SELU * mp.expm1(-x)),
    "normal": (stats.norm.logpdf, lambda x: mp.log(mp.npdf(x))),
    "cauchy": (stats.cauchy.cdf, lambda x: 0.5 + mp.atan(x) / mp.pi),
    "dct": (lambda x: fft.dct(jnp.zeros(3).at[0].set(x))[1], lambda x: x * mp.sqrt(3)),
    "attention": (attend, lambda x: 1 / (1 + mp.exp(-x * mp.sqrt(3)))),
    "slope of ndtr": (jax.grad(special.ndtr), mp.npdf),
    "ndtr": (special.ndtr, mp.ncdf),
    "ndtri": (special.ndtri, lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1)),
    "betaln": (lambda x: special.betaln(x, 20.0), lambda x: mp.log(mp.beta(x, 20))),
}


@pytest.mark.slow_except("log10", "gelu", "normal")
@pytest.mark.parametrize("name", CONSTANTS)
def test_a_constant_or_a_replaced_recipe_of_jax_has_all_its_digits(name):
    (fun, oracle), x = CONSTANTS[name], f32(0.75)
    true = oracle(mp.mpf(0.75))
    with warnings.catch_warnings(action="error"):
        pair = lb.doubledouble(fun, keep_tail=True)(x)
    assert abs((mp.mpf(float(pair.hi)) + float(pair.lo)) / true - 1) < 2e-13
    # What is left of it after float32 needs float64, and after two more it needs pairs.
    head, tail = f32(true), f32(true - float(f32(true)))
    for parts in ([head], [head, tail]):
        report = lb.audit(lambda x, ps: fun(x) - ps[0] - sum(ps[1:]), blame=False)(x, parts)
        rest = float(true - mp.fsum(map(float, parts)))
        assert report.trusted and report.accurate == pytest.approx(rest, rel=2e-7, abs=0)


def test_a_constant_of_jax_in_bfloat16_and_one_of_the_user_that_looks_like_it():
    x = jnp.bfloat16(100)
    assert lb.audit(lambda x: jnp.log10(x) - 2 + 2.0**-30)(x).accurate == 2.0**-30
    report = lb.audit(lambda x: stats.norm.logpdf(x, 3.14) + 0.5 * math.log(2 * math.pi))(x / 32)
    assert report.accurate == pytest.approx(-(2.0**-13), rel=2**-8)  # 3.14 rounds up by 1 / 1600


@pytest.mark.parametrize(
    ("name", "fun"),
    [
        ("spence", special.spence),
        pytest.param("exp1", special.exp1, marks=pytest.mark.slow),
        pytest.param("hyp1f1", lambda x: special.hyp1f1(0.5, 2.0, x), marks=pytest.mark.slow),
        pytest.param(
            "expm", jax.grad(lambda x: expm(jnp.full((2, 2), x))[0, 0]), marks=pytest.mark.slow
        ),
    ],
)
def test_a_recipe_with_no_replacement_is_not_trusted_and_warns(name, fun):
    report = lb.audit(lambda x: fun(x), blame=False)(f32(0.75))
    assert not report.trusted and f"`{name}` (test_trust.py:" in str(report)
    with pytest.warns(UserWarning, match=f"`{name}` .test_trust.py:.* gains no digits"):
        lb.doubledouble(lambda x: fun(x))(f32(0.75))
    with pytest.raises(lb.TargetNotReachedError, match=name):
        lb.repair(fun)(f32(0.75))


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_expm_is_replaced(axis):
    turn = f32([[0, 1000], [-1000, 0]])
    fun = expm if axis is None else jax.vmap(expm, axis)
    report = lb.audit(fun, blame=False)(turn if axis is None else np.stack([turn] * 2, axis))
    if axis == 2:
        assert not report.trusted
    else:
        assert (
            report.trusted
            and report.digits < 4
            and report.accurate.ravel()[0] == f32(math.cos(1000))
        )


def test_a_long_integer_keeps_its_digits(x64):
    start = 1_700_000_000_123_456_789
    times = np.int64([start + 50, start])
    assert lb.audit(lambda t: jnp.diff(t.astype("float32")))(times).accurate == -50
    assert lb.audit(lambda t: t[0].astype("float32") - start)(times).accurate == 50


SENTINELS = {
    "==": lambda x: x == -999.9,
    "!=": lambda x: ~(-999.9 != x),  # noqa: SIM202, SIM300
    "<=": lambda x: (x <= -999.9) & (x >= -999.9),
    "isin": lambda x: jnp.isin(x, -999.9),
    "in a call": lambda x: jax.jit(lambda x, missing: x == missing)(x, -999.9),
    "put in by the program": lambda x: jnp.where(x < 0, -999.9, x) == -999.9,
}


@pytest.mark.parametrize("name", SENTINELS)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_comparison_with_a_literal_is_the_programs(name, dtype):
    def total(x):
        return jnp.where(SENTINELS[name](x), 0, x).sum()

    x = np.array([1, 2, -999.9], dtype)
    report = lb.audit(total)(x)
    assert (report.value, report.accurate, report.verdict) == (3, 3, "accurate")
    for wide in (lb.upcast(total), lb.upcast(total, "float64"), lb.repair(total)(x).apply(total)):
        assert wide(x) == 3 and lb.audit(wide)(x).accurate == 3


def test_a_sentinel_that_is_an_argument():
    report = lb.audit(lambda x, missing: jnp.where(x == missing, 0, x).sum())
    assert report(np.float16([1, 2, -999.9]), -999.9).accurate == 3


def test_a_threshold_that_the_dtype_ruins_is_still_a_fault():
    assert lb.audit(lambda x: jnp.where(x < 1e-8, 1.0, 2.0))(np.float16(0)).accurate == 1


def test_a_sweep_runs_its_float32_row_with_x64_off():
    def variance(x):
        weights = np.full(64, 1 / 64)
        return jnp.sum(weights * x * x) - jnp.sum(weights * x) ** 2

    x = 1000 + np.random.default_rng(0).normal(size=64)
    _, beside = lb.sweep(variance, ("float64", "float32"))(x)
    (alone,) = lb.sweep(variance, "float32")(x)
    assert beside.report.value.dtype == f32 and beside.report.value == alone.report.value
    assert beside.total_error > 1e-3
