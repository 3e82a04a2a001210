"""`lastbit.between`, and the calls that hold it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._formats import FLOAT64

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_MOST_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Between:
    """Every value of `dtype` from `low` to `high`, in each element of an array of `shape`."""

    low: float
    high: float
    dtype: np.dtype
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" * bool(self.shape)
        return f"between({self.low!r}, {self.high!r}, dtype={self.dtype.name!r}{shape})"

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(
            f"{self} is a range and no array. Only audit, repair, tune, compare, rewrite and "
            "the assertions that use them take it."
        )

    @property
    def ends(self) -> np.ndarray:
        """The first and the last finite value of the dtype in the range, or the nearest to it."""
        top = float(jnp.finfo(self.dtype).max)
        bounds = np.clip([self.low, self.high], -top, top)
        nearest = bounds.astype(self.dtype)
        is_outside = (nearest.astype(FLOAT64) - bounds) * [1, -1] < 0
        with np.errstate(over="ignore"):
            inward = np.nextafter(nearest, np.array([np.inf, -np.inf], self.dtype))
        ends = np.where(is_outside, inward, nearest)
        return ends if ends[0] <= ends[1] else nearest


def _bound(value: Any, name: str) -> float:
    try:
        is_number = np.ndim(value) == 0 and not isinstance(value, str | bytes)
        number = float(value) if is_number and not np.iscomplexobj(value) else None
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"The {name} bound of a range must be one real number, not {value!r}.")
    if math.isnan(number):
        raise ValueError(f"The {name} bound of a range must be a number, not NaN.")
    return number


def between(
    low: float, high: float, *, dtype: Any = "float32", shape: int | Sequence[int] = ()
) -> Between:
    """An argument that stands for every value from `low` to `high`, both included.

    `audit`, `repair`, `tune`, `compare`, `rewrite` and `testing.assert_accurate` then search the
    range for the worst input. The search is seeded, and is no proof.

    Args:
        low, high: an infinite bound stands for the dtype's largest finite value.
        dtype: "bfloat16", "float16", "float32" or "float64".
        shape: that of the argument. Each element has the whole range.
    """
    low, high = _bound(low, "lower"), _bound(high, "upper")
    if low > high:
        raise ValueError(f"The bounds are reversed: low is {low:g}, which is above high, {high:g}.")
    name = dtype if dtype is None or dtype in _DTYPES else jnp.dtype(dtype).name
    if name not in _DTYPES:
        raise ValueError(f"The dtype of a range must be one of {', '.join(_DTYPES)}, not {name}.")
    top = float(jnp.finfo(name).max)
    if low > top or high < -top:
        raise ValueError(
            f"No finite {name} is between {low:g} and {high:g}: its largest is {top:g}."
        )
    lengths = np.atleast_1d(shape)
    if lengths.size and (lengths.dtype.kind not in "iu" or lengths.ndim > 1 or lengths.min() < 1):
        raise ValueError(f"The shape of a range must be positive integers, not {shape!r}.")
    if math.prod(lengths.tolist()) > _MOST_ELEMENTS:
        raise ValueError(f"A range may have {_MOST_ELEMENTS:,} elements, and {shape} has more.")
    given = Between(low, high, jnp.dtype(name), tuple(lengths.tolist()))
    if low < high and not any(low <= float(end) <= high for end in given.ends):
        raise ValueError(f"No {name} is between {low!r} and {high!r}.")
    return given


def has_range(tree: Any) -> bool:
    return any(isinstance(leaf, Between) for leaf in jax.tree.leaves(tree))


class RangedCall:
    """The `(args, kwargs)` of a call. What holds no range is passed on as it is."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(
            (tuple(args), kwargs), lambda x: not has_range(x)
        )
        self.ranges = [x for x in self._leaves if isinstance(x, Between)]
        for given in self.ranges:
            if given.dtype == FLOAT64 and not jax.enable_x64.value:
                raise ValueError(
                    f"JAX would narrow {given} to float32. "
                    'Call jax.config.update("jax_enable_x64", True) first.'
                )

    def at(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With a value in place of each range."""
        remaining = iter(values)
        leaves = [next(remaining) if isinstance(x, Between) else x for x in self._leaves]
        args, kwargs = self._tree.unflatten(leaves)
        return args, kwargs
