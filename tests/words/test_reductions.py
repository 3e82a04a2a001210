import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from oracle import error, exact, random_numbers, same_floats


def extended(fun, **options):
    return lb.doubledouble(fun, keep_tail=True, **options)


@pytest.mark.slow_except("float32-shape[0245]-*", "float64-shape1-*", "bfloat16-shape0-*")
@pytest.mark.parametrize(
    ("shape", "axis", "words"),
    [
        ((1000,), None, 2),
        ((20011,), None, 2),
        ((5, 7, 3), (0, 2), 2),
        ((3, 6000), 0, 2),
        ((2, 50), 1, 4),
        ((1, 1), (), 2),
    ],
)
def test_sums(dtype, shape, axis, words):
    x = random_numbers(np.random.default_rng(0), shape, dtype, words)
    result = extended(lambda x: x.sum(axis))(x)
    assert error(result, exact(x).sum(axis), abs(exact(x)).sum(axis)) <= 4


def test_empty_reductions():
    fun = lambda x: (x.sum(0), x.prod(0), x.sum(1), x.cumsum(0), x.T @ x)  # noqa: E731
    x = jnp.zeros((0, 3))
    jax.tree.map(same_floats, lb.doubledouble(fun)(x), fun(x))


@pytest.mark.slow_except("1", "700")
@pytest.mark.parametrize("length", [1, 16, 17, 700])
def test_running_sums(length):
    x = random_numbers(np.random.default_rng(1), (2, length), np.float32)
    forward, backward = extended(lambda x: (x.cumsum(1), lax.cumsum(x, 1, reverse=True)))(x)
    values = exact(x)
    assert error(forward, values.cumsum(1), abs(values).cumsum(1)) <= 6
    assert error(backward[:, ::-1], values[:, ::-1].cumsum(1), abs(values[:, ::-1]).cumsum(1)) <= 6


def test_products():
    x = random_numbers(np.random.default_rng(2), 40, np.float32, exponents=(-1, 1))
    product, running = extended(lambda x: (x.prod(), x.cumprod()))(x)
    assert error(product, exact(x).prod()) <= 40
    assert error(running, exact(x).cumprod()) <= 40


@pytest.mark.slow_except("float32-2")
@pytest.mark.parametrize("words", [2, 4])
def test_order_reads_the_tail(dtype, words):
    rng = np.random.default_rng(3)
    tails = rng.permutation(20) * 2.0 ** -(jnp.finfo(dtype).nmant + 9)
    x = lb.DoubleDouble.from_pair(rng.choice([-3, 2], 20).astype(dtype), tails.astype(dtype))
    values = exact(x)

    def fun(x):
        return x.max(), x.min(), x.argmax(), x.argmin(), x.sort(), x.argsort(), lax.cummax(x)

    expected = [getattr(np, name)(values) for name in "max min argmax argmin sort argsort".split()]
    expected.append(np.maximum.accumulate(values))
    for result, right in zip(extended(fun, words=words)(x), expected, strict=True):
        np.testing.assert_array_equal(exact(result), right)


def test_special_values_in_reductions():
    x = np.float32([[1, np.nan, 2], [np.inf, 1, 2], [np.inf, -np.inf, 0], [3e38, 3e38, 1]])

    def fun(x):
        y = x * 1
        return [getattr(y, name)(1) for name in "sum max min argmax argmin cumsum sort".split()]

    jax.tree.map(same_floats, lb.doubledouble(fun)(x), fun(jnp.asarray(x)))


@pytest.mark.slow_except("2")
@pytest.mark.parametrize("words", [2, 4])
def test_scatter_add_of_many_updates(words):
    rng = np.random.default_rng(4)
    x, places = random_numbers(rng, (600, 2), np.float32, words), rng.integers(-1, 4, 600)
    result = extended(lambda x: jax.ops.segment_sum(x, places, 3))(x)
    sums = [[f(exact(x))[places == i].sum(0) for i in range(3)] for f in (np.array, abs)]
    assert error(result, *sums) <= 4


@pytest.mark.slow_except("drop-add", "drop-set", "clip-max", "clip-multiply")
@pytest.mark.parametrize("method", ["add", "subtract", "multiply", "min", "max", "set"])
@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters_match_plain_jax_on_exact_data(method, mode):
    def fun(x, places, updates):
        return getattr(x.at[1:, places], method)(updates, mode=mode)

    rng = np.random.default_rng(5)
    x, updates = (jnp.float32(rng.integers(-5, 5, shape)) for shape in ((2, 3, 4), (2, 2, 4)))
    places = jnp.array([[0, 2, 9, 2], [1, 1, 0, -1]])
    same_floats(
        jax.vmap(lb.doubledouble(fun))(x, places, updates), jax.vmap(fun)(x, places, updates)
    )


@pytest.mark.slow_except("float32")
def test_dot_general(dtype):
    rng = np.random.default_rng(6)
    a, b = random_numbers(rng, (3, 2, 5, 4), dtype), random_numbers(rng, (4, 2, 6, 5), dtype)
    result = extended(lambda a, b: jnp.einsum("ibkl,lbjk->bij", a, b))(a, b)
    sums = (np.einsum("ibkl,lbjk->bij", f(exact(a)), f(exact(b))) for f in (np.array, abs))
    assert error(result, *sums) <= 16


@pytest.mark.slow_except("*-float64-2")
@pytest.mark.parametrize(("dtype", "words"), [("float32", 2), ("float64", 2), ("float64", 4)])
@pytest.mark.parametrize("scaling", ["none", "outer", "inner", "wild", "triangular"])
def test_large_matrix_products(x64, dtype, words, scaling):
    rng, dtype = np.random.default_rng(7), np.dtype(dtype)
    a, b = (random_numbers(rng, shape, dtype, words) for shape in ((2, 24, 40), (2, 40, 20)))
    powers = lambda *shape: (2.0 ** rng.integers(-25, 25, shape)).astype(dtype)  # noqa: E731
    inner = powers(40)
    left, right = {
        "none": (1, 1),
        "outer": (powers(24, 1), powers(20)),
        "inner": (inner, 1 / inner[:, None]),
        "wild": (powers(24, 40) * (rng.random((24, 40)) < 0.2), powers(40, 20)),
        "triangular": (np.tri(24, 40, dtype=dtype), np.tri(40, 20, dtype=dtype)),
    }[scaling]
    a, b = a * left, b * right
    result, a, b = (a @ b)[1], exact(a[1]), exact(b[1])
    assert error(result, a @ b, abs(a) @ abs(b)) <= 16


@pytest.mark.slow
def test_large_matrix_products_with_special_values():
    a, b = np.ones((2, 40, 40), np.float32)
    a[0, 0], a[1, 1], a[2, :2], b[0, 5] = np.inf, np.nan, (np.inf, -np.inf), 0
    same_floats(lb.doubledouble(jnp.matmul)(a, b), jnp.matmul(a, b))


@pytest.mark.slow
def test_a_matrix_product_takes_quadratic_memory():
    a = jnp.ones((256, 256))
    compiled = jax.jit(lb.doubledouble(jnp.matmul)).lower(a, a).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * a.nbytes
