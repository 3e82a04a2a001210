"""No transform makes a constant large, or stores again what exists already."""

import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from lastbit._arithmetics.widened import Widened
from lastbit._transforms.staging import extend

SIZE, STEPS = 4096, 16
# Each with its dtype, and the bytes in which it holds one element.
TRANSFORMS = {
    "doubledouble": (lb.doubledouble, "float32", 8),
    "upcast": (lb.upcast, "bfloat16", 4),
    "policy": (lambda fun: lb.with_policy(fun, lb.Policy(accumulate="float64")), "float32", 4),
    "reference": (lambda fun: extend(fun, Widened.reference(1), None), "float32", 8),
}


def compiled(fun, dtype, shapes=((SIZE,), (STEPS, SIZE))):
    return jax.jit(fun).lower(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes)).compile()


def memory(program):
    """Temporary bytes for each element of a row."""
    return program.memory_analysis().temp_size_in_bytes // SIZE


def looped_over(program):
    """The shapes of the large arrays that each loop holds."""
    loops = re.findall(r"= (\(.*\)) while\(", program.as_text())
    shapes = (sorted(re.findall(rf"\[([\d,]*{SIZE})\]", loop)) for loop in loops)
    return sorted(filter(None, shapes))


def relu(x, w):
    return jax.nn.relu(x) + jnp.sum(w[:2])  # the sum gives a policy something to change


def network(layer):
    return lambda x, ws: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]


def backward(fun):
    return lambda x, w: jax.vjp(lambda x: fun(x, w), x)[1](x)[0]


def repeated(layer):
    def run(x, ws):
        w = ws[0, :2]
        return lax.while_loop(lambda x: x[0] < w[0], lambda x: layer(x, w), x)

    return run


ORDERS = {
    "layer": lambda t, f: backward(network(t(f))),
    "scan": lambda t, f: backward(t(network(f))),
    "gradient": lambda t, f: t(backward(network(f))),
    "checkpoint_outside": lambda t, f: backward(network(jax.checkpoint(t(f)))),
    "checkpoint_inside": lambda t, f: t(backward(network(jax.checkpoint(f)))),
    "while_outside": lambda t, f: repeated(backward(t(f))),
    "while_inside": lambda t, f: t(repeated(backward(f))),
}


@pytest.mark.slow_except("layer-doubledouble", "gradient-policy")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("order", ORDERS)
def test_the_zeros_of_a_relu_gradient_are_not_stored(name, order):
    transform, dtype, width = TRANSFORMS[name]
    plain = compiled(ORDERS[order](lambda fun: fun, relu), dtype)
    ours = compiled(ORDERS[order](transform, relu), dtype)
    assert looped_over(ours) == looped_over(plain)
    if order == "layer":  # nothing wide crosses from step to step
        assert memory(ours) <= memory(plain)


@pytest.mark.slow_except("upcast")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_weights_are_not_stacked_again(name):
    def layer(x, w):
        return relu(x * w, w)

    transform, dtype, _ = TRANSFORMS[name]
    plain = compiled(backward(network(layer)), dtype)
    ours = compiled(backward(network(transform(layer))), dtype)
    assert looped_over(ours) == looped_over(plain)
    assert memory(ours) <= memory(plain)


def test_an_exact_sum_stores_no_constant_for_its_gradient():
    def stacks(total):
        layer = network(lambda x, w: x * total(jax.nn.relu(x)))
        jaxpr = jax.make_jaxpr(backward(layer))(jnp.ones(SIZE), jnp.ones((STEPS, 1)))
        forward = next(e for e in jaxpr.eqns if e.primitive.name == "scan")
        return sum(v.aval.size * v.aval.dtype.itemsize for v in forward.outvars) // SIZE

    assert stacks(lb.sum) == stacks(jnp.sum)


def test_a_scan_stores_no_tail_of_zeros_for_its_inputs():
    program = compiled(lb.doubledouble(network(jnp.multiply)), "float32")
    assert f"c64[{STEPS},{SIZE}]" not in program.as_text()


@pytest.mark.slow_except("upcast-jitted", "doubledouble-direct")
@pytest.mark.parametrize("route", ["direct", "jitted", "broadcast"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_array_that_is_closed_over_stays_its_size(name, route):
    transform, dtype, _ = TRANSFORMS[name]
    table = np.linspace(1, 2, SIZE).astype(jnp.dtype(dtype))
    table = np.broadcast_to(table[1], SIZE) if route == "broadcast" else table

    order = np.arange(SIZE, dtype=np.int32)[::-1].copy()

    def scale(x):
        return jnp.sum(x[:2]) + jnp.where(order > x.argmax(), x * table, x)

    def literal_bits(fun):
        text = compiled(fun, dtype, [(SIZE,)]).as_text()
        return sum(map(int, re.findall(rf"[a-z](\d+)\[{SIZE}\]\S* constant", text)))

    fun = scale if route == "direct" else jax.jit(scale)
    assert literal_bits(transform(fun)) <= literal_bits(fun)


def test_unused_results_and_arguments_vanish():
    both = lb.doubledouble(lambda x, y: (x + 1, jnp.exp(y)))
    lowered = jax.jit(lambda x, y: both(x, y)[0]).lower(jnp.ones(3), jnp.ones(5))
    assert "5xf32" not in lowered.as_text()


def test_an_effect_outlives_unused_results():
    seen = []

    def noisy(x):
        jax.debug.callback(lambda: seen.append(1))
        return jax.nn.relu(x)

    jax.jit(lambda x: (jax.grad(lb.doubledouble(noisy))(x), x)[1])(1.0)
    jax.effects_barrier()
    assert seen == [1]


def test_a_second_reverse_pass_adds_an_argument_s_cotangents_in_full():
    def quartic(x):
        return x * x * x * x - 4 * x * x * x + 6 * x * x

    x = np.float32(1.001)
    exact = 12 * (Fraction(float(x)) - 1) ** 2

    def error(fun):
        return abs(Fraction(float(jax.jit(jax.grad(jax.grad(fun)))(x))) / exact - 1)

    assert error(lb.doubledouble(quartic)) < 2**-22 < 1e-3 < error(quartic)


def test_a_gradient_reads_narrow_weights_at_full_width():
    x, w = jnp.bfloat16([1, 1]), jnp.bfloat16([1 + 2**-7, 1])

    def loss(x, w):
        return jnp.sum(x * w * w - x * (2 * w - 1))

    assert jax.jit(jax.grad(lb.upcast(loss)))(x, w).tolist() == [2**-14, 0]
    assert jax.grad(loss)(x, w).tolist() == [0, 0]
