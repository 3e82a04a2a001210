"""Folding over sliding windows, a bounded number of window positions at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops

_PATCH_ELEMENTS = 1 << 21  # gathered at once, where the windows allow


@dataclass(frozen=True)
class Windows:
    """Windows over an array of `shape`, as `lax.reduce_window` describes them."""

    shape: Sequence[int]
    window_dimensions: Sequence[int]
    window_strides: Sequence[int]
    padding: Sequence[tuple[int, int]]
    base_dilation: Sequence[int]
    window_dilation: Sequence[int]

    @property
    def size(self) -> int:
        return math.prod(self.window_dimensions)

    def places(self, out_shape: Sequence[int], positions: Array) -> Array:
        """The flat index at each of these positions in each window, or -1 where there is none.

        The result has shape (positions, *out_shape).
        """
        shape = (positions.size, *out_shape)
        rest = jnp.expand_dims(positions, range(1, len(shape)))
        flat, valid, stride = jnp.zeros(shape, np.int32), rest < self.size, 1
        for axis in reversed(range(len(self.shape))):
            rest, offset = jnp.divmod(rest, self.window_dimensions[axis])
            start = lax.broadcasted_iota(np.int32, shape, axis + 1) * self.window_strides[axis]
            dilated = start + offset * self.window_dilation[axis] - self.padding[axis][0]
            index, in_gap = jnp.divmod(dilated, self.base_dilation[axis])
            valid = valid & (in_gap == 0) & (index >= 0) & (index < self.shape[axis])
            flat, stride = flat + index * stride, stride * self.shape[axis]
        return jnp.where(valid, flat, -1)

    def fold(
        self,
        summarize: Callable[[Array], Any],
        combine: Callable[[Any, Any], Any],
        start: Any,
        elements_per_position: int,
    ) -> Any:
        """Combine `summarize(positions)` over all window positions; `start` must be neutral."""
        chunk = min(self.size, max(4, _PATCH_ELEMENTS // max(elements_per_position, 1)))
        positions = lax.iota(np.int32, chunk)
        if chunk == self.size:
            return summarize(positions)
        return loops.fori_loop(
            0,
            -(-self.size // chunk),
            lambda i, so_far: combine(so_far, summarize(i * chunk + positions)),
            start,
        )
