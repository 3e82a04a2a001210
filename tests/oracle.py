"""Exact values of arrays and DoubleDoubles, and errors against them."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np

import lastbit as lb


def exact(x):
    """An object array of the Fractions that a real array or DoubleDouble holds."""
    words = x.words if isinstance(x, lb.DoubleDouble) else [x]
    as_fraction = np.frompyfunc(Fraction, 1, 1)
    return np.asarray(sum(as_fraction(np.asarray(w).astype(np.float64)) for w in words), object)


def unit(dtype, words=2):
    """u**words."""
    return Fraction(1, 2 ** (int(jnp.finfo(dtype).nmant + 1) * words))


def tiny(dtype):
    """The smallest value that XLA on CPU does not flush."""
    info = jnp.finfo(dtype)
    return Fraction(float(info.smallest_subnormal if dtype == jnp.float16 else info.tiny))


def error(result, expected, scale=None, words=None):
    """The least k such that each error is within k·u**words·|scale| + k·tiny."""
    words = words or (len(result.words) if isinstance(result, lb.DoubleDouble) else 2)
    expected = np.asarray(expected, object)
    assert result.shape == expected.shape
    scale = np.asarray(expected if scale is None else scale, object)
    allowed = unit(result.dtype, words) * abs(scale) + tiny(result.dtype)
    return float(np.max(abs(exact(result) - expected) / allowed))


def random_numbers(rng, shape, dtype, words=2, exponents=(-3, 3), signed=True):
    """A DoubleDouble with full tails, some gaps, and significands near powers of two."""
    bits = jnp.finfo(dtype).nmant + 1
    power, parts = rng.integers(*exponents, shape), []
    for i in range(words):
        edge = rng.choice([1, 1 + 2.0 ** (1 - bits), 2 - 2.0 ** (1 - bits)], shape)
        significand = np.where(rng.random(shape) < 0.25, edge, rng.uniform(1, 2, shape))
        sign = rng.choice([-1, 1], shape) if signed or i else 1
        part = np.ldexp(sign * significand, power)
        parts.append(np.where(np.abs(part) < float(tiny(dtype)), 0, part).astype(dtype))
        power = power - bits - rng.choice([1, 1, 1, 2, 5], shape)
    return lb.DoubleDouble.from_words(*parts)


def same_floats(actual, expected):
    """Equal in value, in NaNs and in the signs of zeros."""
    actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def nearest(values, dtype):
    """Fractions rounded to `dtype`, ties to even; past its range, what an infinity casts to."""
    info = jnp.finfo(dtype)

    def one(value):
        size = abs(Fraction(value))
        power = size.numerator.bit_length() - size.denominator.bit_length()
        power -= size < Fraction(2) ** power
        ulp = Fraction(2) ** (max(power, int(info.minexp)) - int(info.nmant))
        size = round(size / ulp) * ulp
        size = float(size) if size <= float(info.max) else np.inf
        return -size if value < 0 else size

    with np.errstate(all="ignore"):
        return np.asarray(np.frompyfunc(one, 1, 1)(values), np.float64).astype(dtype)


def any_floats(rng, shape, dtype):
    """Finite floats with random bits: the whole range, subnormals too."""
    dtype = np.dtype(dtype)
    x = np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(x.astype(np.float64)), x, np.zeros((), dtype))
