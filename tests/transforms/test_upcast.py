import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import same_floats


def hyperbolic(x):
    return (jnp.exp(x) - jnp.exp(-x)) / 2, (jnp.exp(x) + jnp.exp(-x)) / 2


def ulps(actual, true):
    return np.max(np.abs(np.float64(actual) - true) / np.spacing(np.float16(true)))


def test_float16_sinh_and_cosh_keep_their_digits_and_range():
    x = np.float16([0.002, 0.1, 3, 11.5])
    true = np.sinh(np.float64(x)), np.cosh(np.float64(x))
    results = jax.jit(lb.upcast(hyperbolic))(x)
    slopes = jax.vmap(jax.grad(lambda x: lb.upcast(hyperbolic)(x)[1]))(x)
    for result, expected in zip((*results, slopes), (*true, true[0]), strict=True):
        assert result.dtype == np.float16 and ulps(result, expected) <= 0.6
    plain = jax.jit(hyperbolic)(x)[0]
    assert ulps(plain[0], true[0][0]) > 10 and np.isinf(plain[-1])


def test_it_is_the_float32_function_rounded():
    x = jnp.linspace(-4, 4, 99, dtype=jnp.bfloat16)
    same_floats(
        lb.upcast(jax.nn.gelu)(x), jax.jit(jax.nn.gelu)(x.astype("float32")).astype(x.dtype)
    )


def test_results_have_the_dtypes_that_they_would_have_had(x64):
    @lb.upcast(static_argnames="power")
    def fun(x, wide, count, power, mode="plain"):
        return {"x": x**power, "wide": wide + 2**-40, "mixed": x * wide, "count": count + len(mode)}

    results = fun(np.float16(3), np.float64(1), np.int8(1), power=2)
    assert {k: (v.item(), v.dtype.name) for k, v in results.items()} == {
        "x": (9, "float16"),
        "wide": (1 + 2**-40, "float64"),
        "mixed": (3, "float64"),
        "count": (6, "int8"),
    }


def test_narrow_values_of_the_functions_own_are_widened_too():
    def total(xs):  # this carry would not take a float32 term
        return jax.lax.scan(lambda s, x: (jax.lax.add(s, x), None), jnp.bfloat16(0), xs)[0]

    ones = jnp.ones(1024, jnp.bfloat16)
    assert (total(ones), lb.upcast(total)(ones)) == (256, 1024)
    assert lb.upcast(lambda x: x.astype("bfloat16") - 1)(np.float16(1 + 2**-10)) == 2**-10
    assert lb.upcast(lambda x: lb.cast(x, "bfloat16") - 1)(np.float16(1 + 2**-10)) == 0


def test_a_view_of_the_bits_keeps_its_shape():
    x = np.float16([1, 2])
    np.testing.assert_array_equal(lb.upcast(lambda x: x.view("uint16"))(x), x.view("uint16"))


def test_float64_works_with_x64_off():
    result = lb.upcast(lambda x: (x + 1e-10) - x, "float64")(np.float32(1))
    assert result.dtype == np.float32 and result == np.float32((1 + 1e-10) - 1)


@pytest.mark.parametrize("to", ["half precision", "int32", "float8_e4m3fn"])
def test_a_bad_dtype_lists_the_choices(to):
    with pytest.raises(ValueError, match="choices are float64, float32"):
        lb.upcast(hyperbolic, to)
