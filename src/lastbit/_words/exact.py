"""Exact conversions between Python numbers and words, on the host."""

import decimal
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import mpmath
import numpy as np

from lastbit._words.container import Format, Words

Number = Fraction | float  # a float only for infinities, NaNs and zeros, which have a sign

# More digits than any tie between float64 words has; ROUND_05UP keeps a trace of the rest.
_LONG_DECIMALS = decimal.Context(prec=1500, rounding=decimal.ROUND_05UP)

mp = mpmath.MPContext()  # for constants and tables; the caller's own precision is left alone
mp.prec = 320


def to_fraction(value: Any) -> Fraction:
    """One of mpmath's numbers, to 300 binary places."""
    return Fraction(int(mp.ldexp(value, 300)), 1 << 300)


def to_number(value: Any) -> Number:
    """The exact value of an int, a float, a Fraction, a Decimal or a decimal string."""
    if isinstance(value, str | decimal.Decimal):
        try:
            nearest = float(value)  # settles "1e999999999" without building it
        except ValueError:
            raise ValueError(f"{value!r} is not a decimal number.") from None
        if nearest == 0 or not math.isfinite(nearest):
            return nearest
        return Fraction(_LONG_DECIMALS.plus(decimal.Decimal(value)))
    if isinstance(value, int | Fraction):
        return Fraction(value)
    if isinstance(value, float | np.floating):
        ordinary = value != 0 and np.isfinite(value)
        return Fraction(*value.as_integer_ratio()) if ordinary else float(value)
    raise TypeError(f"Expected a real number or a decimal string, got {value!r}.")


def _nearest(value: Fraction, dtype: np.dtype) -> float:
    """`value` rounded to `dtype`, ties to even."""
    if not value:
        return 0.0
    info, size = jnp.finfo(dtype), abs(value)
    power = size.numerator.bit_length() - size.denominator.bit_length()
    power -= size < Fraction(2) ** power
    ulp = Fraction(2) ** (max(power, int(info.minexp)) - int(info.nmant))
    result = round(size / ulp) * ulp
    magnitude = float(result) if result <= float(info.max) else math.inf
    return magnitude if value > 0 else -magnitude


def split_number(value: Number, format: Format) -> list[float]:
    """The words of `value`."""
    head = value if isinstance(value, float) else _nearest(value, format.dtype)
    words = [head]
    if isinstance(value, float) or not math.isfinite(head):
        return words + [0.0] * (format.count - 1)
    for _ in range(format.count - 1):
        value -= Fraction(words[-1])
        words.append(_nearest(value, format.dtype) or 0.0)
    if format.count == 2 and _nearest(sum(map(Fraction, words), Fraction()), format.dtype) != head:
        # The tail was rounded up to a tie, which would undo the head's rounding.
        words[1] = float(np.nextafter(format.dtype.type(words[1]), format.dtype.type(0)))
    return words


def constant(value: Any, format: Format) -> Words:
    """The scalar `value` to the whole width of `format`."""
    words = split_number(to_number(value), format.real)
    while len(words) > 1 and not words[-1]:
        words.pop()
    return Words([jnp.asarray(np.asarray(word, format.dtype)) for word in words], format.count)


def to_decimal(words: Sequence[float], dtype: np.dtype) -> str:
    """The shortest decimal string that reads back as the sum of these words."""
    if not math.isfinite(words[0]) or not any(words):
        return repr(words[0])
    value, format = sum(map(Fraction, words), Fraction()), Format(dtype, len(words))
    target = split_number(value, format)
    digits = 0
    while True:
        digits += 1
        number = decimal.Context(prec=digits).divide(value.numerator, value.denominator)
        if split_number(Fraction(number), format) == target:
            break
    if not -5 < number.adjusted() < max(16, digits):
        return f"{number:e}"
    text = f"{number:f}"
    return text if "." in text else text + ".0"
