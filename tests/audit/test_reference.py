import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_subnormals_keep_their_value(dtype):
    x = np.array([2.0**-130, -3 * 2.0**-133], dtype)
    report = lb.audit(lambda x: (x * 2.0**100, x * 2))(x)
    for accurate, factor in zip(report.accurate, (2.0**100, 2), strict=True):
        np.testing.assert_array_equal(np.float64(np.asarray(accurate)), np.float64(x) * factor)


def test_python_numbers_in_float64_get_a_wider_reference(x64):
    report = lb.audit(lb.doubledouble(jnp.divide, keep_tail=True))(1.0, 3.0)
    assert 0 < report.outputs[0].max_abs_error < 1e-32


def test_a_small_leaf_beside_a_large_one_is_not_taken_for_zero():
    moments = lb.audit(lambda x: (x.mean(), jnp.mean(x * x) - x.mean() ** 2))
    assert moments(jnp.float32([1e4, 1e4 + 0.001])).digits == 0
