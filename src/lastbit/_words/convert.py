"""Conversions between formats, and to and from integers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, FLOAT64, is_complex, precision, real_dtype
from lastbit._words import order, quads
from lastbit._words.container import Format, Words, make_complex
from lastbit._words.error_free import from_bits, rounded, settle, to_bits
from lastbit._words.fusion import kernel


def working_format(format: Format) -> Format:
    """The format that kernels compute `format` in: XLA has no faithful 16-bit arithmetic."""
    return format if format.dtype.itemsize >= 4 else Format(FLOAT32, format.count)


def _cast(x: Array, dtype: np.dtype) -> Array:
    """Round to `dtype`, in a way that a later upcast cannot undo."""
    return rounded(x.astype(dtype)) if dtype.itemsize < x.dtype.itemsize else x.astype(dtype)


def round_to_odd(head: Array, rest: Array) -> Array:
    """head + rest with a sticky last bit, so that a second rounding is as good as one."""
    bits = to_bits(head)
    inexact = (jnp.abs(rest) > 0) & jnp.isfinite(head) & (head != 0)
    toward_zero = bits - ((rest < 0) != (head < 0)).astype(bits.dtype)
    return from_bits(jnp.where(inexact, toward_zero | 1, bits), head.dtype)


def _is_one_cast(x: Words, dtype: np.dtype) -> bool:
    """XLA takes float64 to a narrow dtype through float32, which rounds twice."""
    is_real = not (x.is_complex or is_complex(dtype))
    return (
        len(x.parts) == 1
        and is_real
        and (FLOAT32 in (x.dtype, dtype) or x.dtype.itemsize == 2 < dtype.itemsize)
    )


def round_to(x: Words, dtype: Any) -> Array:
    """`x` rounded once to `dtype`, ties to even."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype and len(x.parts) <= 2:
        return x.head
    if _is_one_cast(x, dtype):
        return _cast(x.head, dtype)
    return _round_to(x, dtype=dtype)


@kernel
def _round_to(x: Words, *, dtype: np.dtype) -> Array:
    if is_complex(dtype):
        return lax.complex(*(round_to(part, real_dtype(dtype)) for part in (x.real, x.imag)))
    x = x.real
    x = _widen(x, FLOAT64 if FLOAT64 in (dtype, x.dtype) else FLOAT32)
    head, rest = order.canonical(x).padded(2)[:2]
    if x.dtype == dtype:
        return head
    if x.dtype == FLOAT64 and dtype != FLOAT32:  # XLA would round to float32 first
        narrow = _cast(head, FLOAT32)
        head, rest = narrow, (head - narrow.astype(FLOAT64)) + rest
    return _cast(round_to_odd(head, rest), dtype)


def _widen(x: Words, dtype: np.dtype) -> Words:
    if x.dtype == dtype:
        return x
    words = [word.astype(dtype) for word in x.parts]
    if len(words) == 2:
        return Words(settle(*words), x.count)
    if len(words) > 2:
        return Words(quads.with_specials(words[0], quads.renormalize(words)), x.count)
    return Words(words, x.count)


def _narrow(x: Words, format: Format) -> Words:
    """Peel off the nearest word, again and again."""
    words = [round_to(x, format.dtype)]
    finite = jnp.isfinite(words[0].astype(x.dtype))
    rest = Words(x.parts, max(x.count, 2))
    for _ in range(format.count - 1):
        rest = rest - words[-1]
        words.append(round_to(order.where(finite, rest, 0), format.dtype))
    if format.count == 2:
        # A tail that was rounded up to a tie would undo the head's rounding.
        head, tail = (word.astype(x.dtype) for word in words)
        undone = finite & (_cast(head + tail, format.dtype).astype(x.dtype) != head)
        words[1] = jnp.where(undone, from_bits(to_bits(words[1]) - 1, format.dtype), words[1])
    return Words(words, format.count)


def convert(x: Words, format: Format) -> Words:
    """`x` to all the digits that `format` holds."""
    if x.format == format:
        return x
    if x.dtype == format.dtype and (x.count <= format.count or len(x.parts) == 1):
        return Words(x.parts, format.count)
    if format.count == 1 and _is_one_cast(x, format.dtype):
        return Words([_cast(x.head, format.dtype)], 1)
    return _convert(x, format=format)


@kernel
def _convert(x: Words, *, format: Format) -> Words:
    if is_complex(format.dtype):
        return make_complex(convert(x.real, format.real), convert(x.imag, format.real))
    if format.count == 1:
        return Words([round_to(x, format.dtype)], 1)
    x = _widen(x.real, FLOAT64 if FLOAT64 in (format.dtype, real_dtype(x.dtype)) else FLOAT32)
    if x.dtype == format.dtype and (x.count <= format.count or len(x.parts) == 1):
        return Words(x.parts, format.count)
    return _narrow(x, format)


def from_integer(x: Array, format: Format) -> Words:
    """Integers or booleans, to all the digits that `format` holds."""
    working = working_format(format.real)
    width = 1 if x.dtype == np.bool_ else jnp.iinfo(x.dtype).bits
    piece = 32 if working.dtype == FLOAT64 else 16
    if width <= piece or format.count == 1:
        return convert(Words([x.astype(working.dtype)], format.count), format)
    pieces = [x & (((1 << piece) - 1) << shift) for shift in range(0, width - piece, piece)]
    # Four words hold any 64-bit integer, so it is rounded only once.
    count = 4 if len(pieces) > 1 else format.count
    total = Words([(x >> (width - piece) << (width - piece)).astype(working.dtype)], count)
    for part in reversed(pieces):
        total = total + part
    return convert(total, format)


def to_integer(x: Words, dtype: np.dtype) -> Array:
    """`x` rounded toward zero; out of range, what XLA makes of the head."""
    x = convert(x.real, working_format(x.format.real))
    if len(x.parts) == 1 or dtype == np.bool_:
        return x.head.astype(dtype)
    info, whole = jnp.iinfo(dtype), order.truncate(x)
    unsigned = np.dtype("uint64" if info.bits > 32 else "uint32")
    modulus = 2.0 ** (8 * unsigned.itemsize)
    total = jnp.zeros(x.shape, unsigned)
    for word in whole.parts:  # modular, since the head alone may be just out of range
        size = jnp.where(jnp.abs(word) < modulus, jnp.abs(word), 0).astype(unsigned)
        total = jnp.where(word < 0, total - size, total + size)
    inside = order.less_equal(int(info.min), whole) & order.less(whole, int(info.max) + 1)
    return jnp.where(inside, total.astype(dtype), x.head.astype(dtype))


def significant_bits(format: Format) -> int:
    return format.count * precision(format.dtype)
