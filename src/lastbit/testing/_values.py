"""Test inputs that are the same in every process. All are NumPy arrays, whatever x64 is."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._formats import is_complex, is_inexact, real_dtype
from lastbit._formats.ulps import ulp

Shape = int | Sequence[int]


def rng_for(name: str) -> np.random.RandomState:
    """A generator seeded with the Adler-32 of `name` in UTF-8."""
    return np.random.RandomState(zlib.adler32(name.encode()))


def _integers(rng: np.random.RandomState, shape: Shape, dtype: np.dtype, least: int) -> np.ndarray:
    low, high = (0, 1) if dtype.kind == "b" else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    drawn = rng.randint(max(low, least), min(high, 100) + 1, shape, dtype=np.int64)
    return np.asarray(drawn).astype(dtype)


def ordinary_values(rng: np.random.RandomState, shape: Shape, dtype: Any) -> np.ndarray:
    """Standard normal floats, or integers up to 100 in size, as far as `dtype` has them."""
    dtype = jnp.dtype(dtype)
    if not is_inexact(dtype):
        return _integers(rng, shape, dtype, -100)
    values: Any = rng.standard_normal(shape)
    if is_complex(dtype):
        values = values + 1j * rng.standard_normal(shape)
    elif float(jnp.finfo(dtype).min) >= 0:
        values = np.abs(values)
    return np.asarray(values).astype(dtype)


def positive_values(rng: np.random.RandomState, shape: Shape, dtype: Any) -> np.ndarray:
    """Floats from 1/8 to 8 (in both parts if complex), or integers from 1 to 100. None is 0."""
    dtype = jnp.dtype(dtype)
    if not is_inexact(dtype):
        return _integers(rng, shape, dtype, 1)
    info = jnp.finfo(dtype)
    real, imaginary = (
        np.clip(2 ** rng.uniform(-3, 3, shape), float(info.smallest_subnormal), float(info.max))
        for _ in range(2)
    )
    return np.asarray(real + 1j * imaginary if is_complex(dtype) else real).astype(dtype)


def edge_values(dtype: Any) -> np.ndarray:
    """A vector of the values of `dtype` that break code, each once.

    For floats: the zeros, the ends of the subnormal and normal ranges, 1 and its neighbours,
    the infinities and NaN, where the dtype has them. For complex numbers: every pair of those.
    """
    dtype = jnp.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if not is_inexact(dtype):
        low, high = int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
        wanted = {low, low + 1, -1, 0, 1, 2**24 + 1, 2**53 + 1, high - 1, high}
        return np.array(sorted(n for n in wanted if low <= n <= high), dtype)
    if is_complex(dtype):
        parts = edge_values(real_dtype(dtype))
        return np.stack(np.meshgrid(parts, parts), -1).ravel().view(dtype)
    info = jnp.finfo(dtype)
    least, normal = float(info.smallest_subnormal), float(info.smallest_normal)
    below, above = ulp(np.array([0.75, 1.0]), dtype)
    sizes = np.unique([0, least, normal - least, normal, 1 - below, 1, 1 + above, float(info.max)])
    values = np.concatenate([[-np.inf], -sizes[::-1], sizes, [np.inf, np.nan]])
    with np.errstate(all="ignore"):
        held = values.astype(dtype).astype(np.float64)
    same = (held == values) & (np.signbit(held) == np.signbit(values))
    return values[same | (np.isnan(held) & np.isnan(values))].astype(dtype)
