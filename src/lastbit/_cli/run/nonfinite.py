"""Counting the NaNs and infinities of results, and telling new ones from the usual ones."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit._engine.shards import to_host

NAN, KINDS = 0, 3  # the columns of counts: NaN, inf and -inf
_INFINITIES = [1, 2]
_SMALLEST_GROUP, _LARGEST_GROUP = 4, 64
_MOST_SURPRISES = 4  # harmless ones of each sort, since each costs an audit


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def _kinds(x: jax.Array) -> jax.Array:
    x = _wide(x)
    is_negative, is_infinite = x.real < 0, jnp.isinf(x)
    kinds = jnp.isnan(x), is_infinite & ~is_negative, is_infinite & is_negative
    return jnp.stack([kind.sum(dtype=jnp.uint32) for kind in kinds])


def _folded(group: Sequence[jax.Array]) -> jax.Array:
    """One array with a NaN where any has one, and else an infinity where any has one."""
    wide = map(_wide, group)
    return functools.reduce(operator.add, (jnp.where(jnp.isfinite(x), 0, abs(x)) for x in wide))


@jax.jit
def _count(groups: Sequence[Sequence[jax.Array]]) -> jax.Array:
    """A row for each group. A sum is several times as fast as a count, so it goes first."""
    sums = (functools.reduce(operator.add, map(_wide, group)).sum() for group in groups)
    is_clean = jnp.stack(list(map(jnp.isfinite, sums))).all()
    return lax.cond(
        is_clean,
        lambda: jnp.zeros((len(groups), KINDS), jnp.uint32),
        lambda: jnp.stack([_kinds(_folded(group) if group[1:] else group[0]) for group in groups]),
    )


def start_each(arrays: Sequence[Any]) -> list[jax.Array]:
    """Start to count float arrays. This compiles only once for each type of array."""
    return [_count([[x]]) for x in arrays]


def read_each(started: Sequence[jax.Array]) -> np.ndarray:
    """A row for each array. It waits for them."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.concatenate([np.zeros((0, KINDS), np.int64), *map(to_host, started)])


def count(arrays: Sequence[Any]) -> np.ndarray:
    return read_each(start_each(arrays))


class Check:
    """One kernel that counts some of the float outputs of every call.

    Outputs of one type that have always been finite are counted together, which is several times
    as fast for hundreds of them. So only a count of zero is exact for those.
    """

    def __init__(self, rows: Sequence[int], floats: Sequence[int], usual: "Usual") -> None:
        self.rows, self.irregular = np.array(rows, int), usual.irregular
        alike: dict[Any, list[int]] = {}
        for row in rows:
            alike.setdefault(row if row in usual.irregular else usual.types[row], []).append(row)
        groups = [
            same[i : i + size]
            for same in alike.values()
            for size in [_LARGEST_GROUP if len(same) >= _SMALLEST_GROUP else 1]
            for i in range(0, len(same), size)
        ]
        places = {row: i for i, group in enumerate(groups) for row in group}
        self._places = np.array([places[row] for row in rows], int)
        self._groups = [[floats[row] for row in group] for group in groups]

    def start(self, outputs: Sequence[Any] | dict[int, Any]) -> Any:
        picked = [list(map(outputs.__getitem__, group)) for group in self._groups]
        return _count(picked) if picked else None

    def read(self, started: Sequence[Any]) -> np.ndarray | None:
        """The counts by call, row and kind, or None if all are zero."""
        with jax.transfer_guard_device_to_host("allow"):
            counts = list(map(to_host, started))
        return np.stack(counts)[:, self._places] if any(map(np.count_nonzero, counts)) else None


class Usual:
    """How many of each kind each result may hold without a new look."""

    def __init__(self, types: Sequence[Any]) -> None:
        self.types = types
        self.irregular: frozenset[int] = frozenset()  # the rows that have not always been finite
        self._sizes = np.array([t.size for t in types], np.int64).reshape(-1, 1)
        self._allowed = np.zeros((len(types), KINDS), np.int64)
        self._latest = self._allowed.copy()
        self._surprises = {"NaNs": 0, "infinities": 0}

    def new(self, counts: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """Where counts are above those allowed, and above those of the call before."""
        return counts > np.maximum(self._allowed[rows], self._latest[rows])

    def saw(self, counts: np.ndarray | int, rows: Any = slice(None)) -> None:
        self._latest[rows] = counts
        if not (found := frozenset(np.flatnonzero(self._latest.any(1)).tolist())) <= self.irregular:
            self.irregular |= found

    def allow_infinities(self) -> None:
        self._allowed[:, _INFINITIES] = self._sizes

    def allow(self, counts: np.ndarray, is_first: bool) -> str:
        """Accept these from now on. Returns the sort of value that it gives up on, if any."""
        if is_first:
            self._allowed = np.maximum(self._allowed, counts)
            return ""
        # A number that has changed will change again, as padding does. A full array is news.
        grown = counts > self._allowed
        roomy = np.maximum(counts, np.minimum(2 * counts, self._sizes - 1))
        self._allowed = np.where(grown, roomy, self._allowed)
        sort, columns = ("NaNs", [NAN]) if grown[:, NAN].any() else ("infinities", _INFINITIES)
        self._surprises[sort] += 1
        if self._surprises[sort] < _MOST_SURPRISES:
            return ""
        self._allowed[:, columns] = self._sizes
        return sort
