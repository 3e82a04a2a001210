"""`check_grads` passes right rules and catches wrong ones, in every dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from lastbit import testing


def sine(factor, kind):
    if kind == "jvp":
        f = jax.custom_jvp(lambda x: jnp.sin(x))
        f.defjvps(lambda t, _, x: (t * jnp.cos(x) * factor).astype(x.dtype))
    else:
        f = jax.custom_vjp(lambda x: jnp.sin(x))
        f.defvjp(lambda x: (f(x), x), lambda x, g: ((g * jnp.cos(x) * factor).astype(x.dtype),))
    return f


def values(shape, dtype):
    return jnp.asarray(testing.ordinary_values(testing.rng_for("gradients"), shape, dtype))


@pytest.mark.slow_except("bfloat16-vjp", "float16-jvp")
@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_five_percent_is_caught(dtype, kind):
    x = values(5, dtype)
    testing.check_grads(sine(1.0, kind), (x,))
    with pytest.raises(AssertionError, match=r"(?s)args\[0\] .* 5 of 5 .*5\.\d\d%.*ulps"):
        testing.check_grads(sine(1.05, kind), (x,))


def test_one_wrong_element_of_many_is_found():
    factor = np.ones((100, 100), np.float32)
    factor[71, 13] = 1.05
    f = sine(factor, "vjp")
    with pytest.raises(AssertionError, match=r"worst element  \[71, 13\]"):
        testing.check_grads(lambda x: f(x).sum(), (values((100, 100), "bfloat16"),))


def halve_until_small(x):
    return lax.while_loop(lambda y: jnp.sum(y * y) > 0.01, lambda y: jnp.sin(y) / 2, x)


RIGHT = {
    "kinks": lambda x: jax.nn.relu(jnp.round(x) + x - x[0]) + jnp.sort(jnp.abs(x)) + jnp.max(x),
    "constants": lambda x: jax.scipy.special.erf(x) - 1.125 * x,
    "odd": lambda x: jnp.stack([x**3, jnp.sign(x)]),
    "casts": lambda x: jnp.tanh(x.astype("float16")).astype("float32").sum(),
    "offset": lambda x: 1e4 * (1e4 + x / 1e4),
    "vanishing": lambda x: jnp.sum(x - jnp.mean(x)),
    "softmax": lambda x: jax.nn.log_softmax(jnp.where(jnp.arange(8) < 6, x, -jnp.inf)),
    "gelu": lambda x: jax.nn.gelu(jnp.outer(x, x) @ x),
    "while": halve_until_small,
    "complex": lambda x: jnp.abs(jnp.fft.fft(x.astype("float32"))),
    "pairs": lb.doubledouble(lambda x: x * x),
}


@pytest.mark.slow_except("bfloat16-kinks", "bfloat16-constants", "bfloat16-casts", "bf*-odd")
@pytest.mark.parametrize("name", RIGHT)
def test_right_gradients_pass(dtype, name):
    testing.check_grads(RIGHT[name], (jnp.array([0, 0.5, 0.5, 0.5, -1, 0.05, 2, -0.3], dtype),))


def test_pytrees_and_fixed_arguments():
    def f(p, index, power, mode):
        return {mode: p["w"][index] ** power * p["b"] * p["z"], "n": index}

    p = {"w": np.array([1.0, 2.0, 3.0]), "b": 0.5, "z": jnp.complex64(1 + 2j), "none": None}
    testing.check_grads(f, (p, jnp.array([2, 0]), 3, "y"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: 1e-25 * f(x),
        lambda f: lambda x: 1e12 + f(x),
        lambda f: lambda x: lax.while_loop(lambda y: y[0] > 0.9, f, x),
        lambda f: lambda x: f(jnp.abs(x - 1)),
    ],
)
def test_a_wrong_rule_cannot_hide(wrap):
    with pytest.raises(AssertionError, match="disagrees"):
        testing.check_grads(wrap(sine(1.05, "jvp")), (jnp.ones(2, "bfloat16"),))


@pytest.mark.slow
def test_a_gradient_that_overflows_fails():
    with pytest.raises(AssertionError, match="NaN or infinite in float32"):
        testing.check_grads(lambda x: jnp.log(1 + jnp.exp(x)), (100.0,))


@pytest.mark.slow
def test_a_callback_is_refused():
    f = jax.custom_jvp(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x))
    f.defjvps(lambda t, _, x: t * jnp.cos(x))
    with pytest.raises(lb.UnsupportedPrimitiveError, match="test_gradients.py"):
        testing.check_grads(f, (jnp.ones(2, "float16"),))


def test_nothing_to_check_is_no_pass():
    with pytest.raises(AssertionError, match="No argument"):
        testing.check_grads(jnp.sin, (3,))
    with pytest.raises(AssertionError, match="no finite float"):
        testing.check_grads(jnp.log, (-1.0,))
    with pytest.raises(TypeError, match="tuple"):
        testing.check_grads(jnp.sin, jnp.ones(1))
