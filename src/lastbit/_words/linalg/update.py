"""The step that all eliminations spend their time in."""

from jax import Array

from lastbit import _compat
from lastbit._formats import FLOAT64
from lastbit._words.container import Words, make_complex
from lastbit._words.error_free import from_bits, multiply_add, product, settle, to_bits, two_sum
from lastbit._words.fusion import kernel


def _halves(x: Array) -> tuple[Array, Array]:
    high = from_bits(to_bits(x) & -(1 << 27), FLOAT64)  # truncated, so it cannot overflow
    return high, x - high


def _product_error(x: Array, y: Array, rounded: Array) -> Array:
    if _compat.fma is not None:
        return multiply_add(x, y, -rounded)
    (x1, x2), (y1, y2) = _halves(x), _halves(y)
    return (((x1 * y1 - rounded) + x1 * y2) + x2 * y1) + x2 * y2


@kernel
def minus_product(a: Words, x: Words, y: Words) -> Words:
    """a - x * y within 16u² of |a| + |x * y|.

    A backward error asks no more, and for pairs it takes a third of the operators' work.
    """
    if a.is_complex:
        real = minus_product(minus_product(a.real, x.real, y.real), -x.imag, y.imag)
        imag = minus_product(minus_product(a.imag, x.real, y.imag), x.imag, y.real)
        return make_complex(real, imag)
    if a.count > 2:
        return a - x * y
    (a1, a2), (x1, x2), (y1, y2) = a.padded(), x.padded(), y.padded()
    rounded = product(x1, y1)
    rest = _product_error(x1, y1, rounded) + (x1 * y2 + x2 * y1)
    head, error = two_sum(a1, -rounded)
    return Words(settle(head, (a2 - rest) + error), 2)
