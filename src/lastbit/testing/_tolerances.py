"""Default tolerances, by dtype."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._formats import is_inexact, real_dtype

Tolerance = float | Mapping[Any, float] | None

_VALUES = {"bfloat16": 1e-2, "float16": 1e-3, "float32": 1e-6, "float64": 1e-15}
_GRADIENTS = {"bfloat16": 2e-2, "float16": 1e-2, "float32": 2e-3, "float64": 1e-5}


def as_dtype(value: Any) -> Any:
    """The dtype that `value` spells, which may be that of a PRNG key."""
    if value is None:  # which NumPy reads as float64
        raise TypeError("None is not a dtype.")
    if isinstance(value, str) and value == "float0":
        return jax.dtypes.float0
    return value if jax.dtypes.issubdtype(value, jax.dtypes.extended) else jnp.dtype(value)


def canonical(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(as_dtype(dtype), allow_extended_dtype=True)


def require_bound(value: Any, name: str) -> Any:
    """`value` as a Python number. A NaN would make every comparison with it false."""
    number = np.asarray(value).item()
    if not isinstance(number, int | float) or not number >= 0:
        raise ValueError(f"{name} must be a number that is 0 or more, not {value!r}.")
    return number


def _look_up(dtype: Any, tol: Tolerance, defaults: dict[str, float]) -> float:
    dtype = canonical(dtype)
    if isinstance(tol, Mapping):
        tol = {as_dtype(key): value for key, value in tol.items()}.get(dtype)
    if tol is not None:
        return require_bound(tol, "A tolerance")
    if not is_inexact(dtype):
        return 0
    name = real_dtype(dtype).name
    return defaults.get(name, 1e-1 if name.startswith("float8") else 1.0)


def tolerance(dtype: Any, tol: Tolerance = None) -> float:
    """The tolerance for `dtype`, as JAX makes it under the x64 setting.

    `tol` is a number, or a dict by dtype whose missing entries keep their defaults.
    """
    return _look_up(dtype, tol, _VALUES)


def tolerance_of_leaf(dtype: Any, tol: Tolerance) -> float:
    """With x64 off, a NumPy float64 leaf still heeds a "float64" entry that would go unused."""
    if isinstance(tol, Mapping):
        entries = {as_dtype(key): value for key, value in tol.items()}
        tol = entries.get(canonical(dtype), entries.get(dtype))
    return tolerance(dtype, tol)


def gradient_tolerance(dtype: Any, tol: Tolerance = None) -> float:
    """The relative error that `check_grads` allows a derivative. `tol` is as in `tolerance`."""
    return _look_up(dtype, tol, _GRADIENTS)
