import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import error, exact, random_numbers

FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.slow_except("*-2")
@pytest.mark.parametrize("words", [2, 4])
@pytest.mark.parametrize("source", FLOATS)
def test_casts_keep_all_the_digits_that_fit(x64, source, words):
    x = random_numbers(np.random.default_rng(0), 200, jnp.dtype(source), words)
    cast = lb.doubledouble(lambda x: [x.astype(t) for t in FLOATS], keep_tail=True)
    for result in cast(x):
        assert error(result, exact(x)) <= 1
        ulp = np.abs(np.spacing(np.asarray(result.hi))).astype(np.float64)
        assert np.all(abs(exact(result.to_array()) - exact(x)) <= ulp / 2)


def test_a_widening_cast_keeps_the_tail():
    x, y = np.float16([1000, 3]), np.float16([0.123, 1e-3])
    result = lb.doubledouble(lambda x, y: (x + y).astype(jnp.float32))(x, y)
    np.testing.assert_array_equal(result, x.astype(np.float32) + y)


@pytest.mark.parametrize(("target", "bits"), [("bfloat16", 8), ("float16", 11), ("float32", 24)])
def test_a_result_is_rounded_once(x64, target, bits):
    x = lb.DoubleDouble.from_pair(np.full(2, 1 + 2.0**-bits), np.array([1e-30, -1e-30]))
    assert list(exact(x.to_array(target))) == [1 + 2.0 ** (1 - bits), 1]


@pytest.mark.parametrize("integer", ["int8", "int32", "uint32", "int64", "uint64"])
def test_integers_go_there_and_back(x64, integer):
    info = np.iinfo(integer)
    values = np.array([info.min, info.min + 1, 0, info.max // 3, info.max - 1, info.max], integer)
    for dtype, words in (("float64", 2), ("float32", 2 if info.bits < 64 else 4)):
        there_and_back = lb.doubledouble(lambda n, t: n.astype(t).astype(n.dtype), words=words)
        np.testing.assert_array_equal(there_and_back(values, dtype), values)


def test_out_of_range_integers_are_those_of_plain_jax():
    x = np.float32([np.nan, np.inf, -np.inf, 1e20, -1e20])
    fun = lambda x: (x + x).astype(jnp.int32)  # noqa: E731
    np.testing.assert_array_equal(lb.doubledouble(fun)(x), jax.jit(fun)(x))


def test_iota_counts_past_the_dtype():
    count = lb.doubledouble(lambda: jax.lax.iota(jnp.bfloat16, 1000), keep_tail=True)()
    assert list(exact(count)) == list(range(1000))


def test_python_numbers_count_as_jax_rounded_them(x64):
    fun = lb.doubledouble(lambda x: (x * 0.1, jnp.where(x < 0, x, 0.1)), keep_tail=True)
    assert [exact(r) for r in fun(np.float32(1))] == [exact(np.float32(0.1))] * 2


def test_python_integers_reach_inner_functions():
    def fun(x):
        return jnp.var(x), jnp.where(x > 1, x, 0), jnp.clip(x, 0, 2), jax.jit(jnp.multiply)(x, 2)

    x = jnp.float32([1, 3])
    jax.tree.map(np.testing.assert_array_equal, lb.doubledouble(fun)(x), fun(x))
