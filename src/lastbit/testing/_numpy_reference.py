"""`upcast_reference`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._formats import FLOAT32, complex_dtype, is_complex, is_inexact, real_dtype
from lastbit._formats.names import at_least
from lastbit._formats.ulps import ulp
from lastbit._reference.leaves import sizes_of, widen


def upcast_reference(numpy_fun: Callable[..., Any]) -> Callable[..., Any]:
    """Let a NumPy or SciPy function take floats of 16 bits or fewer, and integers of under 8.

    Given such a float, it runs in float64, and its float results are rounded once to the
    promoted dtype of the float arguments. Other calls go through unchanged. It is eager.
    """

    @functools.wraps(numpy_fun, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        arrays = filter(_is_array, jax.tree.leaves((args, kwargs)))
        floats = [x for x in arrays if is_inexact(x.dtype) and not getattr(x, "weak_type", False)]
        dtypes = [real_dtype(x.dtype) for x in floats]
        is_narrow = any(dtype.itemsize <= 2 for dtype in dtypes)
        args, kwargs = jax.tree.map(lambda x: _widened(x, is_narrow), (args, kwargs))
        result = numpy_fun(*args, **kwargs)
        if not is_narrow or kwargs.get("dtype") is not None:
            return result
        dtype = functools.reduce(_promoted, dtypes)
        return jax.tree.map(lambda y: _narrowed(y, dtype), result)

    return wrapped


def _is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def _promoted(a: np.dtype, b: np.dtype) -> np.dtype:
    return FLOAT32 if a != b and a.itemsize == b.itemsize else at_least(a, b)


def _widened(x: Any, floats_too: bool) -> Any:
    if not _is_array(x):
        return x
    if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8:
        return np.asarray(x).astype(np.int8 if jnp.iinfo(x.dtype).min else np.uint8)
    return widen([x])[0] if floats_too and is_inexact(x.dtype) else x


def _narrowed(y: Any, dtype: np.dtype) -> Any:
    if not (isinstance(y, float | complex) or _is_array(y) and is_inexact(y.dtype)):
        return y
    (wide,) = widen([y])
    with np.errstate(over="ignore", invalid="ignore"):
        if is_complex(wide.dtype):
            return wide.astype(complex_dtype(dtype))[()]
        step = ulp(sizes_of((wide,)), dtype)  # ml_dtypes would round twice, by way of float32
        return np.asarray(np.rint(wide / step) * step).astype(dtype)[()]
