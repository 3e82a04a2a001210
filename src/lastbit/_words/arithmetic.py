"""The basic operations on `Words` of float32 or float64; complex bounds are normwise."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lastbit._words import pairs, quads
from lastbit._words.container import OPERATORS, Link, Words, make_complex
from lastbit._words.error_free import exponent, power_of_two, product
from lastbit._words.exact import constant
from lastbit._words.fusion import kernel


def as_words(*values: Any) -> list[Words]:
    """`values` in the format of the first `Words` among them; arrays and numbers are exact."""
    format = next(value.format for value in values if isinstance(value, Words))
    return [
        value
        if isinstance(value, Words)
        else Words([value.astype(format.dtype)], format.count)
        if isinstance(value, jax.Array)
        else constant(value, format)
        for value in values
    ]


def full_like(x: Words, value: Any) -> Words:
    return constant(value, x.format).map(lambda word: jnp.broadcast_to(word, x.shape))


def scale(x: Words, factor: Array | float) -> Words:
    """x * factor, for a finite power of two: exact unless it underflows."""
    if x.is_complex:
        return make_complex(scale(x.real, factor), scale(x.imag, factor))
    head = product(x.head, factor)
    tail = [jnp.where(jnp.isfinite(head), product(word, factor), 0) for word in x.parts[1:]]
    return Words([head, *tail], x.count)


@kernel
def ldexp(x: Words, n: Array) -> Words:
    """x * 2**n, for any integers `n`."""
    limit = int(jnp.finfo(x.dtype).maxexp) - 2
    for _ in range(3):
        step = jnp.clip(n, -limit, limit)
        x, n = scale(x, power_of_two(step, x.format.real.dtype)), n - step
    return x


_add_pairs, _multiply_pairs = kernel(pairs.add), kernel(pairs.multiply)


def _are_real_pairs(x: Words, y: Words) -> bool:
    return x.count == 2 and not (x.is_complex or y.is_complex)


def _chained(step: Callable[..., pairs.Results], *operands: Words) -> Words:
    tail, link = step(*(x.link or Link(x.head, x.parts) for x in operands))
    return Words([link.head, tail], 2, link)


def add(x: Words, y: Words) -> Words:
    return _chained(_add_pairs, x, y) if _are_real_pairs(x, y) else _add(x, y)


@kernel
def _add(x: Words, y: Words) -> Words:
    if x.count == 1:
        return Words([x.head + y.head], 1)
    if x.is_complex or y.is_complex:  # the parts do not interact
        return make_complex(add(x.real, y.real), add(x.imag, y.imag))
    return Words(quads.add(x.parts, y.parts), x.count)


def subtract(x: Words, y: Words) -> Words:
    return add(x, -y)


def multiply(x: Words, y: Words) -> Words:
    return _chained(_multiply_pairs, x, y) if _are_real_pairs(x, y) else _multiply(x, y)


@kernel
def _multiply(x: Words, y: Words) -> Words:
    if x.is_complex or y.is_complex:
        return _multiply_complex(x, y)
    return Words(quads.multiply(x.parts, y.parts), x.count)


def _lift(x: Words) -> Array:
    """The power of two to divide `x` by, so that no remainder of it underflows or overflows."""
    info, power = jnp.finfo(x.dtype), exponent(x.head)
    return jnp.where(power >= info.maxexp - 1, 2, jnp.clip(power, info.minexp, 0))


def _times_power(x: Words, n: Array) -> Words:
    factor = power_of_two(n, x.dtype)
    return x.map(lambda word: product(word, factor))


@kernel
def divide(x: Words, y: Words) -> Words:
    """x / y within 12u², or 240u⁴: a pair's quotient, and that of its remainder."""
    if x.is_complex or y.is_complex:
        return _divide_complex(x, y)
    if x.count < 4:
        return Words(pairs.divide(x.parts, y.parts), x.count)
    shift = _lift(x)
    x = _times_power(x, -shift)
    first = Words(pairs.divide(x.parts[:2], y.parts[:2]), 4)
    refined = first + Words(pairs.divide((x - first * y).parts[:2], y.parts[:2]), 4)
    result = Words(quads.with_specials(first.head, refined.parts), 4)
    return scale(result, power_of_two(shift, x.dtype))


@kernel
def sqrt(x: Words) -> Words:
    """The square root within 4u², or 96u⁴ after one more Newton step."""
    shift = _lift(x) >> 1
    x = _times_power(x, -2 * shift)
    root = Words(pairs.sqrt(x.parts[:2]), x.count)
    if x.count == 4:
        remainder = x - root * root
        refined = root + Words(pairs.divide(remainder.parts[:2], scale(root, 2.0).parts), 4)
        root = Words(quads.with_specials(root.head, refined.parts), 4)
    return _times_power(root, shift)


def conjugate(x: Words) -> Words:
    return x.map(jnp.conj)


def largest_exponent(*numbers: Words) -> Array:
    """floor(log2) of the largest magnitude among real numbers."""
    return exponent(functools.reduce(jnp.maximum, [jnp.abs(x.head) for x in numbers]))


def unless_special(result: Words, plain: Array) -> Words:
    """A complex `result`, or where it is not finite `plain`, the heads' own result."""
    finite = jnp.isfinite(result.head)
    words = [jnp.where(finite, word, 0 if i else plain) for i, word in enumerate(result.parts)]
    return Words(words, result.count)


def _multiply_complex(x: Words, y: Words) -> Words:
    if not x.is_complex:
        x, y = y, x
    if not y.is_complex:
        return make_complex(x.real * y, x.imag * y)
    return make_complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)


def _divide_complex(x: Words, y: Words) -> Words:
    if not y.is_complex:
        return make_complex(x.real / y, x.imag / y)
    up, down = largest_exponent(x.real, x.imag), largest_exponent(y.real, y.imag)
    a, b = ldexp(x, -up), ldexp(y, -down)
    ratio = a * conjugate(b) / (b.real * b.real + b.imag * b.imag)
    return unless_special(ldexp(ratio, up - down), x.head / y.head)


@kernel
def hypot(x: Words, y: Words) -> Words:
    """sqrt(x² + y²) of real numbers within 8u², with no overflow or underflow on the way."""
    shift = largest_exponent(x, y)
    a, b = ldexp(x, -shift), ldexp(y, -shift)
    result = ldexp(sqrt(a * a + b * b), shift)
    infinite = jnp.isinf(x.head) | jnp.isinf(y.head)
    return Words([jnp.where(infinite, jnp.inf, result.head), *result.parts[1:]], x.count)


def integer_power(x: Words, n: int) -> Words:
    """x**n by repeated squaring, within 5|n|u², or 17|n|u² for a negative n."""
    if n == 0:
        return full_like(x, 1)
    if n < 0:  # the reciprocal first: a power near underflow would have lost its tail
        x, n = 1 / x, -n
    result = x
    for bit in bin(n)[3:]:
        result = result * result
        if bit == "1":
            result = result * x
    return result


def _operator(fun: Callable[[Words, Words], Words]) -> Callable[[Any, Any], Words]:
    return lambda x, y: fun(*as_words(x, y))


OPERATORS.update(
    add=_operator(add),
    subtract=_operator(subtract),
    multiply=_operator(multiply),
    divide=_operator(divide),
)
