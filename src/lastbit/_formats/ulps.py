"""The spacing of floats, computed in NumPy, which flushes no subnormals."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._formats import precision


def ulp(x: np.ndarray, dtype: Any, words: int = 1) -> np.ndarray:
    """The gap between numbers of `words` words of `dtype`, at each float64 `x`."""
    lowest = int(jnp.finfo(dtype).minexp) + 1
    exponent = np.where(x == 0, lowest, np.frexp(x)[1])
    return np.ldexp(1.0, np.maximum(exponent - words * precision(dtype), lowest - precision(dtype)))
