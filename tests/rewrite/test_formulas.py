"""`rewrite` on elementwise formulas, against mpmath."""

import types

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import lastbit as lb

JAX = types.SimpleNamespace(**vars(jnp), sigmoid=jax.nn.sigmoid, erf=jax.scipy.special.erf)
EXACT = types.SimpleNamespace(
    **vars(mpmath) | {"arccos": mpmath.acos, "arctan": mpmath.atan, "deg2rad": mpmath.radians}
)

# Each formula takes its library first. Then come its ranges, and the digits that it must reach.
FORMULAS = {
    "exprel": (lambda m, x: (m.exp(x) - 1) / x, [(1e-10, 20)], 6.3),
    "quadratic": (
        lambda m, a, b, c: (-b + m.sqrt(b * b - 4 * a * c)) / (2 * a),
        [(1e-3, 1e3), (1e2, 1e6), (1e-6, 1)],
        6.3,
    ),
    "hypot": (lambda m, x, y: m.sqrt(x * x + y * y), [(1e-30, 1e30)] * 2, 6.3),
    "ordinal": (lambda m, a, b: m.log(m.sigmoid(a) - m.sigmoid(b)), [(15, 60), (1e-3, 14.9)], 6),
    "degrees": (
        lambda m, a, b: m.sin(m.deg2rad(a) - m.deg2rad(b)),
        [(48, 48.01), (48.011, 49)],
        6.3,
    ),
    "planck": (
        lambda m, w, t: 1.2e-16 / w**5 / (m.exp(2e-25 / (w * 1.4e-23 * t)) - 1),
        [(1e-6, 1), (300, 1e4)],
        5,
    ),
    "interest": (lambda m, r, n: (1 + r) ** n - 1, [(1e-9, 0.01), (1, 360)], 6),
    "langevin": (lambda m, x: 1 / m.tanh(x) - 1 / x, [(1e-8, 50)], 5.5),
    "polynomial": (lambda m, x: x**3 - 3 * x**2 + 3 * x - 1, [(1.0001, 1.1)], 6.3),
    "angle": (lambda m, x: m.arccos(1 - x), [(1e-20, 1)], 6.3),
    "arctangents": (lambda m, x: m.arctan(x + 1) - m.arctan(x), [(1, 1e8)], 6.3),
    "tail": (lambda m, x: 1 - m.erf(x), [(0.1, 8)], 5.5),
    "vasicek": (lambda m, k, t: (t - (1 - m.exp(-k * t)) / k) / k, [(1e-8, 2), (0.01, 30)], 5.7),
    "tanh": (lambda m, x: (m.exp(x) - m.exp(-x)) / (m.exp(x) + m.exp(-x)), [(1e-9, 20)], 6),
    "cube roots": (lambda m, x: m.cbrt(x + 1) - m.cbrt(x), [(1, 1e15)], 6),
}


def bound(formula, ranges):
    """With no source, as from `eval`."""
    names = ", ".join("xyz"[: len(ranges)])
    return eval(f"lambda {names}: formula(JAX, {names})", {"formula": formula, "JAX": JAX})


def points(ranges, dtype="float32", count=150):
    rng = np.random.default_rng(5)
    return [np.exp(rng.uniform(*np.log(bounds), count)).astype(dtype) for bounds in ranges]


def worst(values, exact):
    errors = [abs(mpmath.mpf(float(v)) / e - 1) for v, e in zip(values, exact, strict=True)]
    return -float(mpmath.log10(max(errors))) if np.isfinite(values).all() else 0.0


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(150):
        yield


@pytest.mark.slow_except("exprel", "quadratic")
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients_are_accurate_over_the_range(name):
    formula, ranges, digits = FORMULAS[name]
    fun, xs = bound(formula, ranges), points(ranges)
    better = lb.rewrite(fun)(*(lb.between(*bounds) for bounds in ranges))
    namespace = {}
    exec(better.source, namespace)
    assert "lastbit" not in better.source and not better.reason
    rows = [list(map(mpmath.mpf, row)) for row in np.float64(xs).T]
    exact = [formula(EXACT, *row) for row in rows]
    assert worst(jax.jit(fun)(*xs), exact) < digits - 1
    for rewritten in (better.function, namespace["rewritten"]):
        values = jax.jit(rewritten)(*xs)
        assert values.dtype == "float32"
        assert worst(values, exact) >= max(digits, better.digits - 0.3)

    def slope(row, i):
        step = row[i] * mpmath.mpf(10) ** -50
        moved = [x + step * (j == i) for j, x in enumerate(row)]
        return (formula(EXACT, *moved) - formula(EXACT, *row)) / step

    true = np.array([[float(slope(row, i)) for row in rows] for i in range(len(xs))])
    found = jax.jit(jax.vmap(jax.grad(better.function, range(len(xs)))))(*xs)
    assert (np.abs(np.float64(found) - true).max(0) <= 1e-4 * np.abs(true).max(0)).all()


@pytest.mark.slow
def test_float64_samples_over_the_whole_exponent_range(x64):
    def formula(m, x):
        return (x - m.sin(x)) / (x - m.tan(x))

    (x,) = points([(1e-300, 0.4)], "float64", 300)
    better = lb.rewrite(fun := bound(formula, [x]))(x[:200])
    with mpmath.workdps(1000):
        exact = [formula(EXACT, mpmath.mpf(v)) for v in x[200:]]
        assert worst(jax.jit(fun)(x[200:]), exact) == 0
        assert worst(jax.jit(better.function)(x[200:]), exact) > 14


def test_many_samples_with_one_bad_one():
    x = jnp.linspace(2, 3, 100_000)
    better = lb.rewrite(lambda x, y: jnp.log(x / y))(x, (x - 1).at[77_777].add(0.99999))
    assert better.digits_before < 4 and better.digits > 6 and "log1p" in better.source


def test_a_series_is_not_used_far_from_its_centre():
    better = lb.rewrite(lambda x: (x - jnp.sin(x)) / x**3)(jnp.float32(1e-4))
    x = np.array([-30, -2, 2, 7, 1e4])
    assert better.digits > 6.5 > 1 > better.digits_before
    np.testing.assert_allclose(better.function(np.float32(x)), (x - np.sin(x)) / x**3, rtol=1e-5)


@pytest.mark.slow
def test_a_result_is_the_same_mathematics_outside_its_range():
    better = lb.rewrite(lambda x: jnp.sqrt(x * x + 1) - x)(lb.between(1, 1e9))
    x = np.array([-20, -1, 0, 0.5])
    np.testing.assert_allclose(better.function(np.float32(x)), np.hypot(x, 1) - x, rtol=1e-4)


@pytest.mark.slow
def test_a_power_keeps_the_inputs_that_a_logarithm_would_lose():
    better = lb.rewrite(lambda p, n: 1 - (1 - p) ** n)(lb.between(1e-12, 0.5), lb.between(1, 99))
    assert better.digits > 6 and better.function(1.0, 0.0) == 0 and better.function(3.0, 2.0) == -3
    assert jax.grad(better.function)(1.0, 3.0) == 0


def test_no_branch_leaks_a_nan():
    better = lb.rewrite(lambda x: (1 - jnp.cos(x)) / x**2)(lb.between(-3, 3))
    x = jnp.float32([0, 1e-30, -1e-20, 1e18])
    with jax.debug_nans(True):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(better.function)))(x)
    assert values[0] == 0.5 and slopes[0] == 0 and jnp.isfinite(slopes).all()


def test_a_where_gets_its_guard():
    def fun(x):
        return jnp.where(x > 0, jnp.sqrt(x), 0.0)

    better = lb.rewrite(fun)(lb.between(-1, 1))
    assert jnp.isnan(jax.grad(fun)(-1.0)) and jax.grad(better.function)(-1.0) == 0
    assert better.function(4.0) == 2


def test_accurate_code_comes_back_unchanged():
    def fun(x):
        return jnp.expm1(x) / x

    same = lb.rewrite(fun)(lb.between(1e-9, 1))
    assert same.function is fun and same.patch is None and same.digits == same.digits_before
    assert same.reason == "It loses no digit there." and "pass gradient=True" in str(same)
    better = lb.rewrite(fun, gradient=True)(lb.between(1e-9, 1))
    assert jax.grad(better.function)(1e-8) == pytest.approx(0.5) != jax.grad(fun)(1e-8)


@pytest.mark.slow
def test_what_cannot_be_mended_says_so():
    root = lb.rewrite(lambda x: jnp.cos(x) - x)(jnp.linspace(0.739, 0.7391, 50))
    assert root.patch is None and "repair can widen it" in root.reason
    assert "not a finite number" in lb.rewrite(lambda x: jnp.sqrt(x) - 1)(lb.between(-2, -1)).reason
    late = lb.rewrite(lambda x: jnp.exp(x) - 1, seconds=0)(lb.between(0, 1))
    assert "time ran out" in late.reason


@pytest.mark.slow_except("bfloat16")
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_sixteen_bits_stay_sixteen_bits(name):
    x = jnp.asarray([30, 700, 9000], name)
    better = lb.rewrite(lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x))(lb.between(1, 1e4, dtype=name))
    exact = np.sqrt(np.float64(x) + 1) - np.sqrt(np.float64(x))
    assert better.function(x).dtype == name and "float32" not in better.source
    np.testing.assert_allclose(np.float64(better.function(x)), exact, rtol=0.02)


def test_a_result_is_shown_and_stored():
    better = lb.rewrite(lambda x: jnp.exp(x) - 1)(lb.between(-1, 1))  # <script>
    loaded = lb.Rewrite.from_json(better.to_json())
    assert better.source.endswith("def rewritten(x):\n    return jnp.expm1(x)\n")
    assert (str(loaded), loaded.to_html(), loaded.patch) == (
        str(better),
        better.to_html(),
        better.patch,
    )
    assert loaded.function is None and "Digits over" in better.to_html()
    assert "<script>" in better.patch and "<script>" not in better.to_html()
    with pytest.raises(ValueError, match="Upgrade lastbit"):
        lb.Rewrite.from_json(better.to_json().replace('"version":1', '"version":2'))
