"""`lb.sweep`, against exact arithmetic."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb


def exact_sum(x):
    return sum(Fraction(float(v)) for v in np.ravel(x))


@pytest.mark.parametrize("stored", [np.float32, np.float64])
def test_each_error_agrees_with_fractions(stored):
    x = np.random.default_rng(1).normal(-0.4, 1, 192).astype(stored)
    rows = lb.sweep(jnp.sum)(x)
    assert [row.dtype for row in rows] == ["float32", "float16", "bfloat16"]
    truth = exact_sum(x)
    for row in rows:
        value, moved = exact_sum(row.report.value), exact_sum(x.astype(row.dtype))
        best = exact_sum(np.array(float(truth)).astype(row.dtype))
        expected = [value - truth, moved - truth, value - moved, best - truth]
        actual = [row.total_error, row.input_error, row.computation_error, row.least_error]
        assert actual == pytest.approx([float(abs(e)) for e in expected], abs=1e-12)
        assert row.report.value.dtype == row.dtype


def test_the_table_tells_a_large_error_from_a_wrong_rounding():
    # The float32 sum drops both small terms, which together are worth one ulp.
    rows = lb.sweep(lambda a, b, c: a + b + c)(1 + 2.0**-12, 2.0**-24, 2.0**-24)
    assert rows[0].total_error < rows[2].total_error == rows[2].least_error
    _, float32, _, bfloat16 = str(rows).splitlines()
    assert float32.endswith("  not correctly rounded")
    assert bfloat16.endswith("  correctly rounded")


def test_a_damaged_constant_counts_against_the_computation():
    (row,) = lb.sweep(lambda x: x + 1e-8, "float16")(np.float32(0))
    assert row.input_error == 0
    assert row.computation_error == pytest.approx(1e-8, rel=1e-6)


def test_an_input_that_overflows():
    (row,) = lb.sweep(jnp.sqrt, [jnp.float16])(np.float32(1e6))
    assert (row.total_error, row.input_error, row.least_error) == (np.inf, np.inf, 0)


def test_float64_is_not_narrowed_when_x64_is_off():
    wide, narrow = lb.sweep(lambda x: x * x, ["float64", "float32"])(0.1)
    assert (wide.report.value.dtype, narrow.report.value.dtype) == (np.float64, np.float32)
    error = abs(Fraction(0.1) ** 2 - Fraction(0.1 * 0.1))
    assert wide.total_error == pytest.approx(float(error), rel=1e-9, abs=0)
    assert not jax.config.jax_enable_x64


def test_only_floats_are_rounded():
    def fun(tree, *, index, key):
        return tree["x"][index], jax.random.key_data(key)

    x = np.arange(300, dtype=np.float32)
    (row,) = lb.sweep(fun, ["bfloat16"])({"x": x}, index=257, key=jax.random.key(0))
    assert (row.total_error, row.input_error, row.computation_error) == (1, 1, 0)


@pytest.mark.parametrize("dtypes", [["int32"], ["float33"], ["complex64"], [None], []])
def test_bad_dtypes(dtypes):
    with pytest.raises(ValueError, match="dtype"):
        lb.sweep(jnp.sum, dtypes)


def test_arguments_that_cannot_be_rounded():
    with pytest.raises(ValueError, match="no float argument"):
        lb.sweep(jnp.sum)(np.arange(3))
    with pytest.raises(ValueError, match="no complex float16"):
        lb.sweep(jnp.sum)(np.complex64([1j]))
