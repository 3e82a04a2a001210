"""`lastbit.between`: the search for the worst input."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import lastbit as lb
from lastbit import testing


def exprel(x):
    return (jnp.exp(x) - 1) / x


def true_digits(value, exact):
    return max(0.0, -float(mpmath.log10(abs(mpmath.mpf(float(value)) / exact - 1) + 1e-300)))


def test_the_report_is_that_of_the_worst_input():
    assert lb.audit(exprel)(jnp.float32(3)).verdict == "accurate"
    report = lb.audit(exprel)(lb.between(1e-4, 50))
    (x,) = report.args
    assert x.dtype == "float32" and 1e-4 <= x < 2e-4
    assert report.verdict == "faulty" and "expm1" in report.findings[0].advice
    assert report.value == jax.jit(exprel)(x)
    exact = mpmath.expm1(float(x)) / float(x)
    assert report.digits == pytest.approx(true_digits(report.value, exact), abs=0.01)
    assert lb.audit(exprel)(lb.between(1e-4, 50)).args[0] == x  # it is seeded


def test_the_page_plots_the_range_and_json_keeps_it():
    report = lb.audit(exprel)(lb.between(1e-4, 50))
    loaded = lb.Report.from_json(report.to_json())
    assert "The worst input is x = 0.0001" in str(report) and "is no proof" in str(report)
    assert "Digits over" in report.to_html()
    assert (str(loaded), loaded.to_html()) == (str(report), report.to_html())


@pytest.mark.slow_except("*float32*")
@pytest.mark.parametrize(("dtype", "width"), [("float32", 1e-5), ("float64", 1e-11)])
def test_it_finds_what_a_million_random_points_miss(dtype, width):
    def fun(x, y):
        is_near = (jnp.abs(x * y - 77.7) < 1e3 * width) & (jnp.abs(x * y - 77.7) < width)
        return jnp.where(is_near, (x + y / width**2) - y / width**2, x)

    with jax.enable_x64(dtype == "float64"):
        x, y = np.random.default_rng(0).uniform(1, 1000, (2, 10**6)).astype(dtype)
        assert (jax.jit(fun)(x, y) == x).all()
        report = lb.audit(fun)(*[lb.between(1, 1000, dtype=dtype)] * 2)
    assert report.verdict == "faulty" and report.digits < 1


@pytest.mark.slow
def test_it_climbs_to_a_cancellation_in_float64(x64):
    def fun(x):
        return (1 - jnp.cos(x - 37.123456)) / (x - 37.123456) ** 2

    report = lb.audit(fun)(lb.between(36, 39, dtype="float64"))
    assert report.digits == 0 and abs(report.args[0] - 37.123456) < 1e-7


def test_an_overflow_on_the_way_is_found():
    report = lb.audit(lambda p: jnp.sqrt(p["x"] ** 2 + p["y"] ** 2))(
        {"x": lb.between(1, 1e25), "y": 2.0}
    )
    assert report.findings[0].kind == "overflow" and report.args[0]["y"] == 2.0
    assert "p['x'] = " in str(report)


@pytest.mark.slow_except("cos")
@pytest.mark.parametrize(
    ("fun", "root"),
    [(lambda x: jnp.cos(x) - x, 0.7390851), (lambda x: jnp.exp(x) - 2, math.log(2))],
    ids=["cos", "exp"],
)
def test_a_root_is_only_ill_conditioned(fun, root):
    report = lb.audit(fun)(lb.between(0, 2))
    assert report.args[0] == pytest.approx(root, abs=1e-5) and report.digits < 2
    assert report.verdict == "expected" and "ill-conditioned" in str(report)


def test_a_fault_comes_before_a_worse_root():
    report = lb.audit(lambda x: exprel(x) - 1.5)(lb.between(1e-4, 2))
    assert report.verdict == "faulty" and report.args[0] < 1e-3
    assert "ill-conditioned there" in str(report)


@pytest.mark.slow_except("square")
@pytest.mark.parametrize(
    ("fun", "given"),
    [
        (lambda x: x * x, lb.between(0, 1)),  # whose true result underflows
        (lambda x: x[0] * x[1] + x[2] * x[3], lb.between(0, 1, shape=4)),
        (jnp.exp, lb.between(-200, 200)),
        (jnp.log, lb.between(1e-30, math.inf)),
        (jnp.var, lb.between(1, 100, shape=20)),
        (jax.nn.softmax, lb.between(-10, 10, shape=(2, 5))),
    ],
    ids=["square", "products", "exp", "log", "var", "softmax"],
)
def test_healthy_code_raises_no_alarm(fun, given):
    assert lb.audit(fun)(given).verdict in ("accurate", "expected")


def test_a_nan_at_an_edge_is_found():
    report = lb.audit(lambda x: jnp.sin(x) / x)(lb.between(-1, 1))
    assert report.args[0] == 0 and report.findings[0].kind == "nan"


@pytest.mark.slow
def test_clustered_arrays_show_a_one_pass_variance():
    report = lb.audit(lambda x: jnp.mean(x * x) - jnp.mean(x) ** 2)(lb.between(1, 99, shape=30))
    assert report.verdict == "faulty" and report.args[0].shape == (30,)


@pytest.mark.slow_except("float16")
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_sixteen_bits_are_searched_completely(name):
    def fun(x):
        return jnp.log(1 + x)

    every = np.arange(2**15, dtype=np.uint16).view(jnp.dtype(name))
    every = every[(every >= 2.0**-5) & (every <= 4)]
    errors = np.abs(np.float64(jax.jit(fun)(every)) / np.log1p(np.float64(every)) - 1)
    report = lb.audit(fun)(lb.between(2.0**-5, 4, dtype=name))
    assert f"complete: it tried all {len(every):,} inputs" in " ".join(str(report).split())
    assert report.digits == pytest.approx(-np.log10(errors.max()), abs=0.01)


def test_a_search_that_is_cut_short_claims_nothing():
    report = lb.audit(jnp.sin, seconds=0)(lb.between(0, 1))
    assert report.verdict == "unknown"


def test_an_assertion_prints_the_failing_input():
    testing.assert_accurate(jnp.expm1, lb.between(-1, 1))
    testing.assert_accurate(exprel, lb.between(1e-3, 1), digits=3)
    with pytest.raises(AssertionError, match=r"^It fails at x = 0\.001\d*\.\n"):
        testing.assert_accurate(exprel, lb.between(1e-3, 1), digits=5)


def test_a_comparison_finds_a_narrow_difference():
    def spoilt(x):
        return jnp.tanh(x) * jnp.where(jnp.abs(x - 3) < 1e-4, 1.001, 1)

    assert lb.compare(spoilt, jnp.tanh)(jnp.linspace(0.1, 9, 1000)).verdict != "different"
    result = lb.compare(spoilt, jnp.tanh)(lb.between(0.1, 9))
    assert result.verdict == "different" and "This is at x = " in str(result)
    same = lb.compare(lambda x: jnp.exp(x) - 1, jnp.expm1)(lb.between(1e-5, 9))
    assert same.verdict == "rounding" and same.digits < 3


@pytest.mark.parametrize(
    ("bounds", "options", "message"),
    [
        ((2, 1), {}, "reversed"),
        ((math.nan, 1), {}, "not NaN"),
        ((0, "1"), {}, "one real number"),
        ((np.zeros(2), 1), {}, "one real number"),
        ((0, 1), {"dtype": "int32"}, "must be one of"),
        ((1e6, 1e7), {"dtype": "float16"}, "No finite float16"),
        ((1.001, 1.002), {"dtype": "bfloat16"}, "No bfloat16 is between"),
        ((0, 1), {"shape": (0,)}, "positive integers"),
        ((0, 1), {"shape": (1000, 1000)}, "may have 65,536 elements"),
    ],
)
def test_a_bad_range_is_refused(bounds, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lb.between(*bounds, **options)


def test_a_range_that_cannot_be_used_says_why():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        lb.audit(exprel)(lb.between(0, 1, dtype="float64"))
    with pytest.raises(TypeError, match="static argument cannot be a range"):
        lb.audit(lambda x, n: x * 2, static_argnums=1)(1.0, lb.between(0, 1))
    with pytest.raises(TypeError, match="A sweep takes arrays"):
        lb.sweep(exprel)(lb.between(0, 1))
