"""A multi-word array as JAX's transformations see it: the base of `DoubleDouble`."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from lastbit._words import Format


class Stored:
    """A pytree of the arrays that store multi-word numbers of one format."""

    __slots__ = ("_format", "_leaves")

    _format: Format
    _leaves: tuple[Any, ...]

    def _flatten(self) -> tuple[tuple[Any, ...], Format]:
        return self._leaves, self._format

    @classmethod
    def _unflatten(cls, format: Format, leaves: Sequence[Any]) -> Self:
        new = object.__new__(cls)
        new._format, new._leaves = format, tuple(leaves)
        return new

    def _aval(self) -> Any:
        """The ordinary array that a transformed function sees in its place."""
        return jax.typeof(self._leaves[0]).update(dtype=self.dtype, weak_type=False)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of each word."""
        return self._format.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._leaves[0].shape)
