"""Conversions to and from float64 that keep subnormals, which XLA on CPU flushes to zero."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64, bits_dtype, is_complex, real_dtype
from lastbit._words.container import Words
from lastbit._words.convert import round_to
from lastbit._words.error_free import from_bits, to_bits

_FLUSHED = (np.dtype("float32"), np.dtype(jnp.bfloat16))


def to_float64(x: Array) -> Array:
    """`x` exactly, in float64 or complex128."""
    if is_complex(x.dtype):
        return lax.complex(to_float64(x.real), to_float64(x.imag))
    if x.dtype not in _FLUSHED:
        return x.astype(FLOAT64)
    info, bits = jnp.finfo(x.dtype), to_bits(x)
    units = bits & jnp.iinfo(bits.dtype).max
    size = units.astype(FLOAT64) * float(info.smallest_subnormal)
    return jnp.where(units < 1 << info.nmant, jnp.where(bits < 0, -size, size), x.astype(FLOAT64))


def from_float64(x: Words, dtype: Any) -> Array:
    """Float64 words, rounded once to `dtype`."""
    if is_complex(dtype):
        return lax.complex(*(from_float64(part, real_dtype(dtype)) for part in (x.real, x.imag)))
    ordinary = round_to(x, dtype)
    if dtype not in _FLUSHED:
        return ordinary
    info, integer = jnp.finfo(dtype), bits_dtype(dtype)
    units = jnp.round(jnp.abs(x.head) * (1 / float(info.smallest_subnormal))).astype(integer)
    bits = jnp.where(jnp.signbit(x.head), units | jnp.iinfo(integer).min, units)
    return from_bits(jnp.where(jnp.abs(x.head) < float(info.tiny), bits, to_bits(ordinary)), dtype)
