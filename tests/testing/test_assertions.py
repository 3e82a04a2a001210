"""Tolerances, comparisons and ulps."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from lastbit.testing import assert_accurate, assert_all_close, assert_ulps, tolerance, ulps

SMALL = [name for name in dir(jnp) if name.startswith(("float8", "float4", "float6_"))]
NAN, INF = float("nan"), float("inf")


def test_tolerances():
    table = {"bool": 0, "int4": 0, "uint4": 0, jax.dtypes.float0: 0, "float8_e5m2": 1e-1}
    table |= {"bfloat16": 1e-2, "float16": 1e-3, "complex64": 1e-6, "float64": 1e-6}
    assert {dtype: tolerance(dtype) for dtype in table} == table
    for key in ("float32", "f4", np.float32, jnp.float32, np.dtype("float32")):
        assert (tolerance("float32", {key: 0}), tolerance("float16", {key: 0})) == (0, 1e-3)
    with jax.enable_x64(True):
        assert tolerance(float) == tolerance("complex128") == 1e-15
    assert lb.testing.gradient_tolerance(jnp.bfloat16) < 0.05
    with pytest.raises(ValueError, match="nan"):
        tolerance("float32", NAN)


def test_equal_trees_pass():
    mesh = jax.make_mesh((8,), ("x",))
    tree = [None, "s", True, 1, 2**70, 1j, np.zeros((0, 2)), np.zeros(2, jax.dtypes.float0)]
    tree += [jax.random.key(0), np.array([NAN, INF, -INF]), np.array([-8], jnp.int4)]
    tree += [
        lb.DoubleDouble("0.1"),
        jax.device_put(np.ones(8), jax.NamedSharding(mesh, jax.P("x"))),
    ]
    assert_all_close(tree, tree, atol=0, rtol=0)
    assert_ulps(tree, tree, 0)
    assert_all_close(jnp.float32(0.1), np.float64(0.1))
    assert_all_close(jnp.bfloat16(0.1), np.float32(0.1), check_dtypes=False)
    assert_all_close(np.uint64(2**64 - 1), np.uint64(2**64 - 2), atol=1)


@pytest.mark.parametrize(
    "actual, expected, options, message",
    [
        ({"a": 1}, {"b": 1}, {}, "only in actual"),
        ([None], [1.0], {"check_dtypes": False}, "got None"),
        (np.ones(2), np.ones((1, 2)), {}, "shape"),
        (np.ones(0), np.ones(0, int), {}, "dtype"),
        (np.float32(1), np.float64(1), {"canonicalize_dtypes": False}, "dtype"),
        (1.0, 1 + 1e-12, {"atol": 0, "rtol": 0, "err_msg": "note"}, "note"),
        (NAN, 1.0, {"atol": INF}, "inf ulps"),
        (INF, -INF, {}, "inf ulps"),
        (1.0, INF, {}, "inf ulps"),
        (1 + 1j, 1 - 1j, {}, "1 of 1"),
        (True, False, {}, "1 of 1"),
        (np.int64(2**62), np.int64(2**62 + 1), {}, "1 ulps"),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 3), {"atol": 1}, "2 ulps"),
        (np.int64(2**62 + 1), np.int64(0), {"atol": 2**62}, "1 of 1"),
        (np.int64(-(2**63)), np.int64(2**63 - 1), {"atol": 5}, "1 of 1"),
        (2**200, 2**200 + 1, {}, "1 ulps"),
    ],
)
def test_differences_fail(actual, expected, options, message):
    with pytest.raises(AssertionError, match=message):
        assert_all_close(actual, expected, **options)


def test_keys_and_tails_are_compared():
    with pytest.raises(AssertionError, match="different keys"):
        assert_all_close(jax.random.key(0), jax.random.key(1), atol=10)
    with pytest.raises(AssertionError, match="1 of 1"):
        assert_all_close(lb.DoubleDouble("1.000000000001"), lb.DoubleDouble(1), atol=0, rtol=1e-13)
    assert_all_close(lb.DoubleDouble("0.1"), np.float64(0.1), atol=0, rtol=1e-14)


def test_a_failure_says_where_and_how_much():
    actual = np.array([[1, 1.25], [1.5, 1]], jnp.bfloat16)
    with pytest.raises(AssertionError, match=r"(?s)\['w'\]\[0\]: 2 of 4 .*\[1, 0\].* 64 ulps"):
        assert_all_close({"w": [actual]}, {"w": [np.ones_like(actual)]})


@pytest.mark.parametrize("name", [*SMALL, "float16", "bfloat16"])
def test_all_neighbours_are_one_ulp_apart(name):
    kind = jnp.dtype(name)
    with np.errstate(invalid="ignore"):
        every = np.arange(2 ** jnp.finfo(kind).bits).astype(f"u{kind.itemsize}").view(kind)
        wide = np.unique(every.astype(float))
    wide = wide[np.isfinite(wide)]
    x = wide.astype(kind)
    assert set(ulps(x[1:], x[:-1])) == set(ulps(x[:-1], x[1:])) == {1}
    assert set(ulps(x[:-1], 0.75 * wide[:-1] + 0.25 * wide[1:])) == {0.25}


def test_wide_ulps():
    x = np.array([0, 5e-324, 2.0**-1022, 1, -2, 1e308])
    assert set(ulps(np.nextafter(x, INF), x)) == set(ulps(np.nextafter(x, -INF), x)) == {1}
    exact = abs(Fraction(float(np.float32(0.1))) - Fraction(0.1)) * 2**27
    assert ulps(jnp.float32(0.1), 0.1) == exact
    assert ulps(2.0**60, np.int64(2**60 - 32)) == 0.25
    assert ulps(np.float16([INF, INF, NAN]), np.array([1e6, 1, 1])).tolist() == [0, INF, INF]
    with pytest.raises(AssertionError, match="more than 0.1 ulps"):
        assert_ulps(np.float32(0.1), 0.1, 0.1)


def gap(x):
    return jnp.sqrt(x + 1) - jnp.sqrt(x)


def test_assert_accurate_shows_the_guilty_line():
    assert_accurate(gap, jnp.float32(0.5))
    assert_accurate(gap, jnp.float32(1e6), digits=1)
    for options in ({}, {"digits": 5}, {"max_ulps": 4}):
        with pytest.raises(AssertionError, match=r"(?s)ulps.*return jnp.sqrt\(x \+ 1\)"):
            assert_accurate(gap, jnp.float32(1e6), **options)


def test_assert_accurate_is_never_vacuous():
    with pytest.raises(AssertionError, match="NaN even"):
        assert_accurate(gap, jnp.float32(-5))
    with pytest.raises(AssertionError, match="nothing to check"):
        assert_accurate(lambda x: None, 1.0)


@pytest.mark.slow
def test_an_untrusted_audit_or_a_changed_decision_fails():
    def chaos(x):
        return jax.lax.fori_loop(0, 2000, lambda _, y: 3.9 * y * (1 - y), x)

    with pytest.raises(AssertionError, match="not trusted"):
        assert_accurate(chaos, jnp.float32(0.3), digits=0)
    with pytest.raises(AssertionError, match="changed by rounding"):
        assert_accurate(lambda x, y: x + y > x, jnp.float32(1e9), jnp.float32(1))


def test_a_float64_entry_is_heeded_with_x64_off():
    with pytest.raises(AssertionError):
        assert_all_close(
            np.float64(1), np.float64(1 + 1e-9), atol={"float64": 0}, rtol={"float64": 0}
        )
