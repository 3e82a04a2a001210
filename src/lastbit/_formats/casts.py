"""Rounding once from any float dtype to any other. It needs x64, as a lowering has."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, is_complex, real_dtype
from lastbit._formats.bits import Rounding, decode, encode, to_nearest, widen_small

_BEYOND_ANY_RANGE = 2000


def rounded_to(x: Array, dtype: np.dtype, rounding: str, saturate: bool, bits: Any = None) -> Array:
    """A stochastic rounding takes random `bits`: on a last axis, two uint32 for each real part."""
    if is_complex(dtype):
        parts = (x.real, x.imag) if is_complex(x.dtype) else (x, jnp.zeros_like(x))
        halves = [None] * 2 if bits is None else jnp.split(bits, 2, -1)
        real, imag = (
            rounded_to(part, real_dtype(dtype), rounding, saturate, half)
            for part, half in zip(parts, halves, strict=True)
        )
        return lax.complex(real, imag)
    if rounding == "nearest" and not saturate and x.dtype == FLOAT32 and dtype.itemsize == 2:
        narrow = x.astype(dtype)  # XLA rounds these correctly, and cannot skip it across a select
        return lax.select(narrow != narrow, lax.full_like(narrow, np.nan), narrow)
    rules: dict[str, Rounding] = {
        "nearest": to_nearest,
        "toward_zero": lambda kept, _: jnp.zeros(kept.shape, bool),
        "stochastic": lambda _, fraction: lax.bitcast_convert_type(bits, np.uint64) < fraction,
    }
    wide = widen_small(x)
    negative, units, exponent, _ = decode(wide)
    exponent = jnp.where(jnp.isinf(wide), _BEYOND_ANY_RANGE, exponent)
    limit = saturate or (rounding == "toward_zero" and jnp.isfinite(wide))
    return encode(negative, units, exponent, dtype, rules[rounding], limit, jnp.isnan(wide))
