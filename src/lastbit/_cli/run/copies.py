"""Copies of a script's arrays, which outlive a donation or a change in place."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def _copy(arrays: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(x) for x in arrays]


def copied(values: Sequence[Any], indices: Iterable[int]) -> list[Any]:
    """`values`, with a copy of each JAX array at one of the indices. It does not wait."""
    values = list(values)
    groups: dict[Any, list[int]] = {}  # one jit would move arrays to the devices of the others
    for i in indices:
        if isinstance(x := values[i], jax.Array):
            groups.setdefault((x.sharding, x.committed), []).append(i)
    for group in groups.values():
        with jax.debug_nans(False), jax.debug_infs(False):
            for i, x in zip(group, _copy([values[i] for i in group]), strict=True):
                values[i] = x
    return values


def frozen(values: list[Any]) -> list[Any]:
    """`values`, with a copy of each NumPy array, which the script may change in place."""
    # Most calls have none, and their few types are quicker to ask than their many arrays.
    if not any(issubclass(kind, np.ndarray) for kind in set(map(type, values))):
        return values
    return [x.copy() if isinstance(x, np.ndarray) else x for x in values]


def is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()


def bytes_of(aval: Any) -> int:
    return int(math.prod(aval.shape) * aval.dtype.itemsize)


def spare_bytes(arrays: Sequence[Any]) -> float:
    """What copies may take of an accelerator, so that the script does not run out for them."""
    first = next((x for x in arrays if isinstance(x, jax.Array)), None)
    devices: list[Any] = [] if first is None else list(first.sharding.addressable_devices)
    stats = (devices and devices[0].memory_stats()) or {}
    if "bytes_limit" not in stats:
        return math.inf
    return float(stats["bytes_limit"] - stats.get("peak_bytes_in_use", 0)) / 2
