import copy
import operator
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit import DoubleDouble
from oracle import error, exact, random_numbers, same_floats


@pytest.mark.parametrize(
    "value", ["6.0221409e23", "3.14159265358", "0", 123456789, Fraction(1, 3), 0.1]
)
def test_holds_a_value_to_both_words(dtype, value):
    x = DoubleDouble(value, dtype)
    with np.errstate(over="ignore"):
        own = np.float64(value).astype(dtype)
    assert x.dtype == dtype
    same_floats(x.to_array(), own)
    assert x.lo == 0 if np.isinf(own) else error(x, Fraction(value)) <= 1


@given(st.fractions(-1000, 1000, max_denominator=10**30))
def test_prints_digits_that_read_back(value):
    x = DoubleDouble(value)
    assert error(x, value) <= 1
    assert exact(DoubleDouble(str(x))) == exact(x)


def test_printing(x64):
    assert repr(DoubleDouble(["0.1", 2])) == "DoubleDouble([0.1, 2.0], dtype=float64)"
    assert str(DoubleDouble(1) / 3).startswith("0." + "3" * 32)
    assert f"{DoubleDouble(2) / 3:.25f}" == "0." + "6" * 24 + "7"
    assert "..." in str(DoubleDouble(np.zeros(10**5)))


def test_a_value_just_under_a_tie_keeps_its_head():
    x = DoubleDouble(1 + Fraction(3, 2**24) - Fraction(1, 2**80), np.float32)
    assert x.hi == x.hi + x.lo == (x + 0).to_array() == 1 + 2**-23


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e999999999", np.inf),
        ("-1e-999999999", -0.0),
        ("1e" + "9" * 40, np.inf),
        (" nan ", np.nan),
        ("1e-40", 1e-40),
        ("0." + "3" * 10**5, 1 / 3),
    ],
    ids=range(6),
)
def test_extreme_strings(text, value):
    same_floats(DoubleDouble(text).to_array(), np.float32(value))


@pytest.mark.parametrize("text", ["", "1.2.3", "1e", "pi", "1,5"])
def test_a_malformed_string_is_quoted(text):
    with pytest.raises(ValueError, match=repr(text)):
        DoubleDouble([1, text])


def test_bad_values_and_dtypes():
    with pytest.raises(ValueError, match="equal lengths"):
        DoubleDouble([[1, 2], [3]])
    with pytest.raises(TypeError, match="None"):
        DoubleDouble(None)
    with pytest.raises(TypeError, match="int32"):
        DoubleDouble(1, np.int32)
    with pytest.warns(UserWarning, match="float64"):
        DoubleDouble(1, np.float64)
    with pytest.raises(TypeError, match="to_array"):
        np.asarray(DoubleDouble(1))


def test_numpy_values_are_not_narrowed_with_x64_off():
    values = np.array([0.1, np.pi])
    assert error(DoubleDouble(values), exact(values)) <= 1
    assert error(DoubleDouble([0.1, np.pi]), exact(values)) <= 1
    assert error(DoubleDouble(1) * values, exact(values)) <= 1
    assert int(DoubleDouble(np.array([2**40 + 1]))[0]) == 2**40 + 1
    assert int(jax.jit(lambda: DoubleDouble(np.array([2**40 + 1])))()[0]) == 2**40 + 1


def test_nested_lists_of_mixed_values():
    x = DoubleDouble([[DoubleDouble("0.1"), jnp.float32(2)], ["0.3", Fraction(1, 7)]])
    assert error(x, [[Fraction(1, 10), 2], [Fraction(3, 10), Fraction(1, 7)]]) <= 1


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.truediv])
@pytest.mark.parametrize(
    "other", [3, 0.1, np.float32(1.5), np.float32([1, 2]), Fraction(1, 3)], ids=str
)
def test_operators_on_either_side(op, other):
    x = DoubleDouble(["10.1", "-7.3"])
    value = other if isinstance(other, Fraction) else exact(other)
    assert error(op(x, other), op(exact(x), value)) <= 15
    assert error(op(other, x), op(value, exact(x))) <= 15


def test_python_numbers_never_widen():
    assert (2.5 * DoubleDouble(1, jnp.bfloat16) + 1).dtype == jnp.bfloat16
    assert (jnp.float32(1) + DoubleDouble(1, jnp.bfloat16)).dtype == jnp.float32


def test_array_interface():
    x = random_numbers(np.random.default_rng(0), (3, 4), np.float32)
    values, mask = exact(x), np.array([True, False, True])
    for view in (
        lambda x: x[1, ::-2],
        lambda x: x[mask],
        lambda x: x[np.array([2, 2]), None],
        lambda x: abs(-x).T.reshape(2, 6),
        lambda x: x.max(axis=0, keepdims=True),
    ):
        np.testing.assert_array_equal(exact(view(x)), view(values))
    assert error(x.mean(axis=1), values.mean(axis=1), abs(values).mean(axis=1)) <= 8
    assert error(x @ x.T, values @ values.T, abs(values) @ abs(values).T) <= 16
    assert exact(x.at[0, 1].set(x[2, 2]))[0, 1] == values[2, 2]
    assert (x.shape, x.ndim, x.size, len(x), len(list(x))) == ((3, 4), 2, 12, 3, 3)
    assert DoubleDouble(1) + 1e-10 > 1
    assert lb._DoubleDouble is DoubleDouble


@pytest.mark.slow_except("float32", "bfloat16")
def test_it_is_a_pytree(dtype):
    x = random_numbers(np.random.default_rng(1), 5, dtype, exponents=(0, 1))
    total, _ = jax.lax.scan(
        lambda total, term: (total + term * term, None), DoubleDouble(0, dtype), x
    )
    assert error(total, (exact(x) ** 2).sum()) <= 10
    assert error(jax.jit(jax.vmap(lambda x: x * x))(x), exact(x) ** 2) <= 5
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        np.testing.assert_array_equal(exact(twin), exact(x))


@pytest.mark.slow_except("float32-*", "bfloat16-jit-transform")
@pytest.mark.parametrize(
    "fun",
    [lambda x: (x * x * x + x).to_array(), lb.doubledouble(lambda x: x**3 + x)],
    ids=["class", "transform"],
)
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit])
def test_a_gradient_has_both_words(dtype, fun, outer):
    x = DoubleDouble("1.1", dtype)
    slope = jax.grad(outer(fun))(x)
    assert isinstance(slope, DoubleDouble)
    assert error(slope, 3 * exact(x) ** 2 + 1) <= 15


@pytest.mark.slow
def test_the_class_inside_the_transform_has_four_words():
    def fun(x, y, z):
        return (DoubleDouble(x) + y + z - x - y).to_array(), DoubleDouble(x) + y + z

    difference, total = lb.doubledouble(fun, keep_tail=True)(*np.float32([1e20, 1, 1e-20]))
    assert difference.to_array() == np.float32(1e-20)
    assert (total.hi, total.lo) == (np.float32(1e20), 1)
