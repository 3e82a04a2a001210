import itertools
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import error, exact, random_numbers, same_floats, tiny, unit

BOUNDS = {operator.add: 3, operator.sub: 3, operator.mul: 5, operator.truediv: 15}
operations = pytest.mark.parametrize("op", BOUNDS, ids=lambda op: op.__name__)
widths = pytest.mark.parametrize("words", [2, 4])


def extended(fun, words=2):
    return jax.jit(lb.doubledouble(fun, words=words, keep_tail=True))


def bound(constant, words):
    return constant * (1 if words == 2 else 16)


def whole_range(rng, dtype, words, size=1500, **options):
    info = jnp.finfo(dtype)
    edges = [(info.minexp, info.minexp + info.nmant), (info.maxexp - 3, info.maxexp - 1)]
    ranges = np.array([(-2, 2), (info.minexp, info.maxexp - 1), *edges])
    low, high = ranges[rng.integers(0, 4, size)].T
    return random_numbers(rng, size, dtype, words, (low, high), **options)


@pytest.mark.slow_except("float64-*-2", "float32-mul-*", "bfloat16-mul-2", "float16-add-2")
@widths
@operations
def test_bounds_over_the_whole_range(op, dtype, words):
    rng = np.random.default_rng(0)
    x, y = whole_range(rng, dtype, words), whole_range(rng, dtype, words)
    expected = op(exact(x), exact(y))
    fits = (abs(expected) < float(jnp.finfo(dtype).max) * 0.99).astype(bool)
    assert error(extended(op, words)(x, y)[fits], expected[fits]) <= bound(BOUNDS[op], words)
    plain = jax.jit(op)(x.hi, y.hi)
    usable = fits & np.isfinite(np.asarray(plain, np.float64))
    assert error(plain[usable], expected[usable]) > 20


@pytest.mark.slow_except("float64-2", "float32-4")
@widths
def test_square_root(dtype, words):
    x = whole_range(np.random.default_rng(1), dtype, words, signed=False)
    root = exact(extended(jnp.sqrt, words)(x))
    errors = abs(root * root - exact(x)) / (2 * root)  # to first order
    assert max(errors / (unit(dtype, words) * root + tiny(dtype))) <= bound(6, words)


@pytest.mark.slow_except("float32-2", "float64-4")
@widths
def test_cancellation_keeps_the_relative_bound(dtype, words):
    rng = np.random.default_rng(2)
    x = random_numbers(rng, 1000, dtype, words, (8, 12))
    shared = rng.integers(1, words + 1, 1000)
    other = random_numbers(rng, 1000, dtype, words, (8, 12))
    y = lb.DoubleDouble.from_words(
        *(
            jnp.where(i < shared, a, b)
            for i, (a, b) in enumerate(zip(x.words, other.words, strict=True))
        )
    )
    assert error(extended(operator.sub, words)(x, y), exact(x) - exact(y)) <= bound(3, words)


@pytest.mark.slow_except("float32-*", "float64-*", "bfloat16-*-mul")
@operations
@pytest.mark.parametrize("place", ["left", "right", "scalar argument", "outer constant"])
def test_constants_keep_the_bounds(op, dtype, place):
    x = random_numbers(np.random.default_rng(3), 300, dtype)
    c = dtype.type(3.3)
    if place == "left":
        result, expected = extended(lambda x: op(c, x))(x), op(exact(c), exact(x))
    else:
        run = {
            "right": extended(lambda x: op(x, c)),
            "scalar argument": lambda x: extended(op)(x, c),
            "outer constant": jax.jit(lambda x: lb.doubledouble(op, keep_tail=True)(x, c)),
        }[place]
        result, expected = run(x), op(exact(x), exact(c))
    assert error(result, expected) <= BOUNDS[op]


def test_chains_of_constants_are_not_merged(dtype):
    x = random_numbers(np.random.default_rng(4), 300, dtype, signed=False)
    a, b = dtype.type(1.1), dtype.type(0.7)
    results = extended(lambda x: (x * a * b, x + a + b, x / a / b))(x)
    x, a, b = exact(x), exact(a), exact(b)
    for result, expected in zip(results, (x * a * b, x + a + b, x / a / b), strict=True):
        assert error(result, expected) <= 10


@widths
def test_constants_added_to_a_plain_array_are_not_merged(words):
    x, big = np.float32([1, 1.2345678, 3e-5]), np.float32(2**30)
    np.testing.assert_array_equal(lb.doubledouble(lambda x: x + big - big, words=words)(x), x)
    np.testing.assert_array_equal(lb.doubledouble(lambda x: big - x - big, words=words)(x), -x)
    c = random_numbers(np.random.default_rng(7), (), np.float32, words)
    for y in (x, random_numbers(np.random.default_rng(8), 3, np.float32, words)):
        assert error(jax.jit(lambda y: c + y)(y), exact(c) + exact(y)) <= bound(3, words)
        assert error(jax.jit(lambda y: y * c)(y), exact(c) * exact(y)) <= bound(5, words)


def test_a_product_from_outside_is_rounded_once(dtype):
    a, b, c = (x.hi for x in random_numbers(np.random.default_rng(5), (3, 300), dtype))
    add = lb.doubledouble(operator.add, keep_tail=True)
    assert error(jax.jit(lambda a, b, c: add(a * b, c))(a, b, c), exact(a * b) + exact(c)) == 0


def test_dividing_by_a_huge_constant():
    huge = np.float32(3e38)
    assert extended(lambda x: x / huge)(jnp.full(8, huge))[0] == 1


@pytest.mark.slow_except("float32-2")
@widths
def test_special_values_are_those_of_plain_jax(dtype, words):
    largest = 1.5 * 2.0 ** (jnp.finfo(dtype).maxexp - 1)
    values = [0.0, -0.0, 1.0, -1.0, 4.0, -0.25, np.inf, -np.inf, np.nan, largest, -largest]
    x, y = np.array(list(itertools.product(values, values))).astype(dtype).T

    def fun(x, y):
        binary = [op(x, y) for op in (*BOUNDS, jnp.maximum, jnp.minimum, jnp.less, jnp.equal)]
        unary = (jnp.sqrt, jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, jnp.negative)
        return [*binary, *(op(x) for op in unary), x**2, x**-1]

    # With zero tails, and with tails that the kernels cannot know to be zero.
    zeros = [np.zeros_like(x)] * (words - 1)
    full = [lb.DoubleDouble.from_words(v, *zeros) for v in (x, y)]
    for arguments in ((x, y), full):
        results = lb.doubledouble(fun, words=words)(*arguments)
        for result, expected in zip(results, jax.jit(fun)(x, y), strict=True):
            same_floats(result, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
def test_special_values_pass_through_a_chain(dtype):
    largest = 1.5 * 2.0 ** (jnp.finfo(dtype).maxexp - 1)
    values = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, largest, -largest]
    x, y, z = np.array(list(itertools.product(values, repeat=3))).astype(dtype).T

    def fun(x, y, z):
        return (x * y + z) * z, -(x * y) * z, (x + y) * z, 1 / ((x + x) * y + z * z)

    full = [lb.DoubleDouble.from_pair(v, np.zeros_like(v)) for v in (x, y, z)]
    with np.errstate(all="ignore"):
        for result, expected in zip(extended(fun)(*full), fun(x, y, z), strict=True):
            usable = ~(abs(expected) < jnp.finfo(dtype).tiny) | (expected == 0)
            same_floats(result.hi[usable], expected[usable])
            assert not np.any(result.lo[~np.isfinite(expected)])


def test_an_overflow_that_the_tails_cause_stays_infinite():
    top, quarter = np.finfo(np.float32).max, np.float32(2.0**102)
    x, y = (
        lb.DoubleDouble.from_pair(head, tail)
        for head, tail in ((top, quarter * 1.5), (quarter, np.float32(1)))
    )
    assert extended(lambda x, y: (x + y) * 0.3)(x, y).hi == np.inf


@pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
def test_a_sum_after_a_product_keeps_its_bound_at_the_ends_of_a_binade(dtype):
    rng, eps = np.random.default_rng(9), float(jnp.finfo(dtype).eps)
    x = random_numbers(rng, 2000, dtype, exponents=(0, 1))
    near = [
        rng.choice([-2, -1.5, -1, 0.5, 1, 1.5, 2], 2000) * (1 + eps * rng.integers(-4, 5, 2000))
        for _ in "ab"
    ]
    y, z = lb.DoubleDouble(near[0].astype(dtype)) / x, near[1].astype(dtype)
    product, total = extended(lambda x, y, z: (p := x * y, p + z))(x, y, z)
    assert error(total, exact(product) + exact(z)) <= 2


@pytest.mark.slow_except("float32-2")
@widths
def test_a_power_of_two_scales_exactly_and_cheaply(dtype, words):
    x = random_numbers(np.random.default_rng(10), 100, dtype, words, (9, 11))
    fun = extended(lambda x: -4 * x / 2, words)
    assert list(exact(fun(x))) == list(-2 * exact(x))
    assert dtype.itemsize == 2 or "stablehlo.divide" not in fun.lower(x).as_text()


@pytest.mark.slow_except("float64-2", "float16-2")
@widths
def test_the_largest_float_does_not_overflow_on_the_way(dtype, words):
    x = np.asarray(jnp.finfo(dtype).max, dtype)
    third, same, root = extended(lambda x, y: (x / y, x * (y - 2), jnp.sqrt(x)), words)(x, 3)
    assert error(third, exact(x) / 3) <= 15
    assert exact(same) == exact(x)
    root = exact(root)
    assert abs(root * root - exact(x)) / (2 * root) <= 6 * (unit(dtype, words) * root + tiny(dtype))


@pytest.mark.slow_except("float32-*")
@pytest.mark.parametrize("n", [0, 1, 2, 7, -3])
def test_integer_powers(dtype, n):
    x = random_numbers(np.random.default_rng(6), 100, dtype, exponents=(-1, 1))
    assert error(extended(lambda x: x**n)(x), exact(x) ** n) <= 17 * abs(n)


def test_pairs_are_not_a_wider_float():
    x, y = np.float32([1e20, 1.3e20]), np.float32([1, 1.2345678])

    def fun(x, y):
        return x + y - x, -(x + y) + x, 2 * (x + y) - 2 * x, (x + y) / 2 - x / 2

    np.testing.assert_array_equal(jax.jit(lb.doubledouble(fun))(x, y), [y, -y, 2 * y, y / 2])
    assert not np.any(jax.jit(fun)(x, y))


def test_four_words_by_nesting():
    def fun(x, y, z):
        return x + y + z - x - y

    arguments = np.float32([1e20, 1, 1e-20])
    twice = lb.doubledouble(fun)
    assert (fun(*arguments), twice(*arguments)) == (-1, 0)
    for four in (
        lb.doubledouble(fun, words=4),
        lb.doubledouble(twice),
        lb.doubledouble(lambda *xs: jax.jit(twice)(*xs)),
    ):
        assert four(*arguments) == np.float32(1e-20)


def test_more_than_four_words_is_refused():
    four = lb.doubledouble(jnp.sqrt, words=4)
    with pytest.raises(ValueError, match="at most 4 words"):
        lb.doubledouble(four)
    with pytest.raises(ValueError, match="at most 4 words"):
        lb.doubledouble(lambda x: four(x))(1.0)
    with pytest.raises(ValueError, match="2 or 4"):
        lb.doubledouble(jnp.sqrt, words=8)


@pytest.mark.slow_except("float32-2")
@widths
def test_rounding_and_comparisons_read_the_tail(dtype, words):
    small = 2.0 ** -(jnp.finfo(dtype).nmant + 4)
    heads, tails = np.array(list(itertools.product([-2.5, -1, 0.5, 1.5, 3], [-small, 0, small]))).T
    x = lb.DoubleDouble.from_pair(heads.astype(dtype), tails.astype(dtype))

    def fun(x, head):
        rounded = [jnp.floor(x), jnp.ceil(x), jnp.round(x), x.astype(int), jax.lax.round(x)]
        return rounded, [x < head, x <= head, x == head, x != head, x > head], jnp.abs(x)

    rounded, compared, size = extended(fun, words)(x, x.hi)
    half = Fraction(1, 2)
    away = lambda v: int(v + (half if v > 0 else -half))  # noqa: E731
    for result, rule in zip(rounded, (np.floor, np.ceil, round, int, away), strict=True):
        assert list(exact(result)) == [rule(v) for v in exact(x)]
    np.testing.assert_array_equal(
        compared, [tails < 0, tails <= 0, tails == 0, tails != 0, tails > 0]
    )
    assert list(exact(size)) == list(abs(exact(x)))


def test_four_words_break_a_tie_by_the_third():
    x = lb.DoubleDouble.from_words(*np.float32([[1, 1], [2**-24] * 2, [2**-60, -(2**-60)]]))
    np.testing.assert_array_equal(x.to_array(), np.float32([1 + 2**-23, 1]))
