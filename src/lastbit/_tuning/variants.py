"""Other inputs like a sample, so that a plan does not rest on that sample's luck."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._engine.shards import placed_like, to_host
from lastbit._formats import FLOAT64, is_complex, is_inexact, precision
from lastbit._reference.leaves import widen

_MAY_BE_A_FLAG = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def neighbour(x: Any, seed: int, bits: int) -> Any:
    """`x` moved by a few ulps of a float with so many `bits`, or of its own dtype.

    Whole numbers stay whole, and equal values stay equal.
    """
    if not is_inexact(x.dtype) or is_complex(x.dtype):
        return x
    (wide,) = widen([x])
    with np.errstate(all="ignore"):
        marks = (np.abs(wide).view(np.uint64) // np.uint64(2 * seed + 1)) * _GOLDEN
        ulps = 2 + (marks >> np.uint64(54)) / 128
        moved = (wide * (1 + ulps * 2.0 ** -min(bits, precision(x.dtype)))).astype(x.dtype)
        is_whole = wide == np.round(wide)
        counted = np.round(moved.astype(FLOAT64)) + seed * np.sign(wide)
        moved = np.where(is_whole, counted.astype(x.dtype), moved)
        stays = (is_whole & (np.abs(wide) < _MAY_BE_A_FLAG)) | ~np.isfinite(moved.astype(FLOAT64))
    return placed_like(np.where(stays, to_host(x), moved), x)


def shuffled(x: Any, seed: int) -> Any:
    """Integers, such as tokens or labels, in another order: they have no neighbours."""
    if not jnp.issubdtype(x.dtype, jnp.integer) or x.size < 2:
        return x
    return placed_like(np.random.default_rng(seed).permuted(to_host(x)), x)
