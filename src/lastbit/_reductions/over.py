"""The axes of a reduction."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._reductions.pieces import from_blocks, in_blocks, in_slabs

LARGE = 1 << 14  # elements; below it, a lean or fast path costs more to compile than it saves
GROUP = 16
NOTHING = -(1 << 20)  # the largest of no exponents


@dataclass(frozen=True)
class Over:
    axes: tuple[int, ...] = ()
    names: tuple[Hashable, ...] = ()  # of mapped axes
    groups: Any = None  # as `axis_index_groups`
    devices: int = 1  # that the compiler may split an array among
    is_lean: bool = True  # whether to spend time to save memory
    has_float64: bool = True

    @classmethod
    def of(cls, axes: Sequence[Any], devices: int, groups: Any = None) -> "Over":
        """From positions and names in one list, as `psum` has them."""
        own = sorted(int(axis) for axis in axes if isinstance(axis, int | np.integer))
        return cls(tuple(own), tuple(axis for axis in axes if axis not in own), groups, devices)

    @property
    def is_local(self) -> bool:
        return self.devices == 1 and not self.names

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

    def in_slabs(self, fun: Callable[..., Any], shape: Sequence[int], *trees: Any) -> Any:
        """`fun(*trees)`, a reduction of arrays that broadcast to `shape`, in bounded memory."""
        kept = [axis for axis in range(len(shape)) if axis not in self.axes]
        if not kept:
            return fun(*trees)
        axis, outputs = max(kept, key=lambda i: shape[i]), [shape[i] for i in kept]
        return in_slabs(fun, trees, [axis] * len(trees), outputs, kept.index(axis), self.devices)

    def across(self, x: Array, collective: Callable[..., Array] = lax.psum) -> Array:
        return collective(x, self.names, axis_index_groups=self.groups) if self.names else x

    def before(self, x: Array, reverse: bool) -> Array:
        """The sum of `x` over the earlier places of the mapped axes, or the later ones."""
        if not self.names:
            return jnp.zeros_like(x)
        every = lax.all_gather(x, self.names)
        ranks, own = lax.broadcasted_iota(np.int32, every.shape, 0), lax.axis_index(self.names)
        return lax.reduce_sum(jnp.where(ranks > own if reverse else ranks < own, every, 0), (0,))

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
