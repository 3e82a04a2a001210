"""Error-free transformations on float32 and float64 arrays, written to survive XLA."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._formats import bits_dtype, precision


def rounded(x: Array) -> Array:
    """`x`, with its rounding kept.

    XLA contracts a product into an FMA for one reader and rounds it for another,
    merges constant factors and terms, and skips a 16-bit rounding before an upcast. It does
    none of these across a select, which costs no fusion.
    """
    return lax.select(x != x, lax.full_like(x, np.nan), x)


def product(a: Array, b: Array | float) -> Array:
    """a * b, rounded once whatever reads it."""
    return rounded(a * b)


def multiply_add(a: Array, b: Array, c: Array | float) -> Array:
    """a * b + c, with the product unrounded if JAX has an FMA. Every reader gets the same bits."""
    if _compat.fma is None:
        return product(a, b) + c
    return _compat.fma(*jnp.broadcast_arrays(a, b, jnp.asarray(c, a.dtype)))


def term(a: Array, b: Array) -> Array:
    """`product`, but a zero may lose its sign. An FMA needs no select, and so is much quicker."""
    return product(a, b) if _compat.fma is None else multiply_add(a, b, 0)


def quotient(a: Array, b: Array, source: Array | None = None) -> Array:
    """a / b, correctly rounded.

    XLA turns division by a constant or a scalar into a product with the reciprocal,
    so the divisor is made to depend on `a`, or on a `source` of it that is ready sooner.
    The outer negation gives the division a single reader, without which JAX 0.10.2 ends
    the fusion there.
    """
    source = a if source is None else source
    return -(-a / jnp.where(source != source, source, b))


def fast_two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """a + b exactly, for |a| >= |b| and `a` not a constant. Dekker (1971); 3 flops."""
    total = a + b
    return total, b - (total - a)


def ordered_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """`fast_two_sum`, in the form that XLA leaves alone when `a` is a constant."""
    total = a + b
    return total, (a - total) + b


def two_sum(a: Array, b: Array, near_a: Array | None = None) -> tuple[Array, Array]:
    """a + b exactly.

    Ordering the operands has a shorter dependency chain than Knuth's six flops, never
    overflows on the way, and hides a constant that XLA would cancel from (c + x) - c.
    Either order is right within one binade. So `near_a`, which is within a fifth of `a`
    and is ready sooner, can be compared with the middle of the binade of `b`.
    """
    if near_a is None:
        first = jnp.abs(a) >= jnp.abs(b)
    else:
        half = 1 << (precision(b.dtype) - 2)
        first = jnp.abs(near_a) >= from_bits(to_bits(jnp.abs(b)) & -half | half, b.dtype)
    total = a + b
    return total, jnp.where(first, b, a) - (total - jnp.where(first, a, b))


def with_specials(plain: Array, head: Array, tail: Array) -> tuple[Array, Array]:
    """A pair that was computed without care for special values, with those of `plain`.

    `plain` is the heads' own result. It replaces a NaN `head`, and gives a zero its sign.
    """
    differs = (plain < head) | (plain > head)
    return jnp.where(differs, head, plain), jnp.where(jnp.abs(head) < np.inf, tail, 0)


def settle(head: Array, rest: Array) -> tuple[Array, Array]:
    """`fast_two_sum` that keeps an infinite, NaN or signed-zero `head`, and drops a NaN `rest`."""
    return with_specials(head, *ordered_sum(head, rest))


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, bits_dtype(x.dtype))


def from_bits(bits: Array, dtype: np.dtype) -> Array:
    return lax.bitcast_convert_type(bits, dtype)


def split(a: Array) -> tuple[Array, Array]:
    """`a` as two halves whose products are exact; rounding the bits replaces Veltkamp's product."""
    dropped = (precision(a.dtype) + 1) // 2
    high = from_bits((to_bits(a) + (1 << (dropped - 1))) & -(1 << dropped), a.dtype)
    return high, a - high


def _product_error(a: Array, b: Array, rounded_product: Array) -> Array:
    (a1, a2), (b1, b2) = split(a), split(b)
    return (((a1 * b1 - rounded_product) + a1 * b2) + a2 * b1) + a2 * b2


def two_product_in_range(a: Array, b: Array) -> tuple[Array, Array]:
    """`two_product` for operands and results a word's width away from both ends of the range."""
    result = term(a, b)
    if _compat.fma is not None:
        return result, multiply_add(a, b, -result)
    return result, _product_error(a, b, result)


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """a * b exactly, but for underflow and the sign of zero. An FMA, or Dekker's product (1971)."""
    if _compat.fma is not None:
        return two_product_in_range(a, b)
    # Each operand moves toward 1, or a tiny one's lower half would be flushed and a
    # huge one's upper half would overflow.
    step = 2.0 ** precision(a.dtype)
    up, down = a.dtype.type(step), a.dtype.type(1 / step)
    small_a, small_b = jnp.abs(a) < 1, jnp.abs(b) < 1
    scale_a, scale_b = jnp.where(small_a, up, down), jnp.where(small_b, up, down)
    result = product(a, b)
    error = _product_error(a * scale_a, b * scale_b, result * (scale_a * scale_b))
    return result, error * (jnp.where(small_a, down, up) * jnp.where(small_b, down, up))


def exponent(x: Array) -> Array:
    """floor(log2 |x|) as an integer of x's width; one past the range for 0, inf and NaN."""
    info = jnp.finfo(x.dtype)
    return ((to_bits(x) >> info.nmant) & (2**info.nexp - 1)) - (info.maxexp - 1)


def power_of_two(n: Array, dtype: np.dtype) -> Array:
    """2**n, for integers `n` in the normal range."""
    info = jnp.finfo(dtype)
    return from_bits((n.astype(bits_dtype(dtype)) + (info.maxexp - 1)) << info.nmant, dtype)
