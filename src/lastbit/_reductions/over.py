"""The axes of a reduction, and ways along them that neither copy nor gather the data."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

LARGE = 1 << 14  # elements; below it, a lean or fast path costs more to compile than it saves
GROUP = 16
NOTHING = -(1 << 20)  # the largest of no exponents

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Over:
    axes: tuple[int, ...] = ()
    names: tuple[Hashable, ...] = ()  # of mapped axes
    groups: Any = None  # as `axis_index_groups`
    devices: int = 1  # that the compiler may split an array among
    is_lean: bool = True  # whether to spend time to save memory

    @classmethod
    def of(cls, axes: Sequence[Any], devices: int, groups: Any = None) -> "Over":
        """From positions and names in one list, as `psum` has them."""
        own = sorted(int(axis) for axis in axes if isinstance(axis, int | np.integer))
        return cls(tuple(own), tuple(axis for axis in axes if axis not in own), groups, devices)

    def count(self, shape: Sequence[int]) -> int:
        """The number of terms of each output."""
        members = len(self.groups[0]) if self.groups else math.prod(map(lax.axis_size, self.names))
        return math.prod(shape[axis] for axis in self.axes) * members

    def longest(self, shape: Sequence[int]) -> int:
        return max(self.axes, key=lambda axis: shape[axis])

    def everything(self, ndim: int) -> "Over":
        return replace(self, axes=tuple(range(ndim)))

    def spread(self, per_output: Array) -> Array:
        return jnp.expand_dims(per_output, self.axes)

    def across(self, x: Array, collective: Callable[..., Array] = lax.psum) -> Array:
        return collective(x, self.names, axis_index_groups=self.groups) if self.names else x

    def sum(self, x: Array) -> Array:
        """For values whose sum is the same in any order."""
        return self.across(self._in_two_steps(lax.reduce_sum, x, 0))

    def max(self, exponents: Array) -> Array:
        local = self._in_two_steps(lax.reduce_max, exponents.astype(np.int32), NOTHING)
        return self.across(jnp.maximum(local, NOTHING), lax.pmax).astype(np.int64)

    def _in_two_steps(self, reduce: Callable[..., Array], x: Array, fill: int) -> Array:
        # XLA on CPU stores the whole operand of a long reduction, and fuses that of a short one.
        axis = self.longest(x.shape) if self.axes and self.is_lean else None
        if axis is not None and x.size >= LARGE and x.shape[axis] > 2 * GROUP * self.devices:
            blocks = in_blocks(x, axis, self.devices)
            group = next((n for n in range(GROUP, 33) if blocks.shape[axis + 1] % n == 0), GROUP)
            widths = [(0, -n % group * (i == axis + 1), 0) for i, n in enumerate(blocks.shape)]
            padded = lax.pad(blocks, np.array(fill, x.dtype), widths)
            grouped = padded.reshape(*blocks.shape[: axis + 1], group, -1, *x.shape[axis + 1 :])
            x = lax.optimization_barrier(from_blocks(reduce(grouped, (axis + 1,)), axis))
        return reduce(x, self.axes)


def in_blocks(x: Array, axis: int, devices: int) -> Array:
    """`axis` as two, of which no sharding can split the second."""
    blocks = math.gcd(x.shape[axis], devices)
    return x.reshape(*x.shape[:axis], blocks, x.shape[axis] // blocks, *x.shape[axis + 1 :])


def from_blocks(x: Array, axis: int) -> Array:
    return lax.collapse(x, axis, axis + 2)


def in_chunks(
    step: Callable[..., Any],
    initial: Any,
    arrays: Sequence[Array],
    axes: Sequence[int],
    devices: int,
) -> Any:
    """`step(state, *pieces)` along one axis of each array, so that its scratch stays in cache."""
    length = arrays[0].shape[axes[0]]
    size = max(1, _CHUNK * length // max(1, *(x.size for x in arrays)))
    if devices > 1 or length < 2 * size:  # each step would need a collective
        return step(initial, *arrays)

    def piece(state: Any, start: Any, size: int) -> Any:
        pairs = zip(arrays, axes, strict=True)
        return step(state, *(lax.dynamic_slice_in_dim(x, start, size, axis) for x, axis in pairs))

    state = lax.fori_loop(0, length // size, lambda i, s: piece(s, i * size, size), initial)
    return piece(state, length - length % size, length % size) if length % size else state
