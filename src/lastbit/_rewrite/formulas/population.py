"""Where a formula's points come from: ranges, samples, or both."""

import functools
from collections.abc import Sequence

import numpy as np

from lastbit._audit.domain.between import Between
from lastbit._audit.domain.climb import CHILDREN, climb, shrinkage, starts_for
from lastbit._audit.domain.space import Space
from lastbit._formats import FLOAT64, precision
from lastbit._rewrite.formulas.expressions import Expr, nodes
from lastbit._rewrite.formulas.floats import LENGTH, Floats

_MOST_SAMPLES = 2 * LENGTH
_ENOUGH_SAMPLES = 32  # to hold some of them back
_MAY_CANCEL = frozenset({"add", "sub", "log", "sin", "cos", "tan", "acos", "lgamma"})


def _suspects(roots: Sequence[Expr], leaves: Sequence[Expr], rows: np.ndarray) -> np.ndarray:
    """Of many samples, those at which a part of a formula is smallest, largest, or cancels most."""
    floats, found = Floats(leaves, list(rows)), []
    with np.errstate(all="ignore"):
        for x in (x for x in nodes(*roots) if x.leaves):
            value = floats.value(x).astype(FLOAT64)
            heights = [
                value,
                -value,
                np.where(value == 0, -np.inf, -np.abs(value)),
                np.isnan(value),
            ]
            if x.op in _MAY_CANCEL:
                heights.append(shrinkage([floats.value(y).astype(FLOAT64) for y in x.args], value))
            found += [np.nan_to_num(height, nan=-np.inf).argmax() for height in heights]
    return np.unique(found)


class Population:
    """Each method gives an array with a row for each leaf.

    A quarter of the samples are held back, to judge the result. Of very few, all are held back,
    and the search uses their neighbours.
    """

    def __init__(
        self, roots: Sequence[Expr], leaves: Sequence[Expr], sources: Sequence[Between | np.ndarray]
    ) -> None:
        self.leaves, self.dtype = leaves, sources[0].dtype
        self._ranged = [i for i, x in enumerate(sources) if isinstance(x, Between)]
        columns = [np.zeros((), self.dtype) if isinstance(x, Between) else x for x in sources]
        rows = np.stack([x.ravel() for x in np.broadcast_arrays(*columns)])
        rows = rows[:, np.isfinite(rows).all(0)]
        picked = np.random.default_rng(0).choice(
            rows.shape[1], min(rows.shape[1], _MOST_SAMPLES), replace=False
        )
        if len(picked) > LENGTH // 2 and not self._ranged:
            picked = np.r_[_suspects(roots, leaves, rows), picked]
        rows = rows[:, picked]
        _, firsts = np.unique(rows.astype(FLOAT64), axis=1, return_index=True)
        self.samples = rows[:, np.sort(firsts)]
        self.is_empty = not self.samples.size
        hull = [Between(float(x.min()), float(x.max()), self.dtype) for x in rows if x.size]
        ranges = [Between(x.low, x.high, x.dtype) for x in sources if isinstance(x, Between)]
        self._space = Space(ranges or hull) if hull else Space([Between(0, 0, self.dtype)])
        self.has_ranges = bool(ranges)
        self._is_sparse = not ranges and self.samples.shape[1] < _ENOUGH_SAMPLES
        self._is_held = np.arange(self.samples.shape[1]) % 4 == 3

    def _inputs(self, points: np.ndarray) -> np.ndarray:
        """With a range, the other arguments take their samples in turn."""
        rows = self.samples[:, np.arange(len(points)) % self.samples.shape[1]]
        rows[self._ranged or slice(None)] = self._space.values(points)
        return rows

    def _neighbours(self, rng: np.random.Generator, count: int, powers: float) -> np.ndarray:
        """Samples, each times a factor of up to 2**powers. Half keep their inputs' ratios."""
        pool = self.samples if self._is_sparse else self.samples[:, ~self._is_held]
        rows = pool[:, rng.integers(pool.shape[1], size=count)].astype(FLOAT64)
        widths = powers * 2 ** rng.uniform(-precision(self.dtype), 0, count)
        factors = rng.uniform(-1, 1, count) * powers + rng.uniform(-1, 1, rows.shape) * np.where(
            rng.random(count) < 0.5, widths, powers
        )
        with np.errstate(over="ignore"):
            moved = (rows * 2 ** (factors / 2)).astype(self.dtype)
        return moved[:, np.isfinite(moved).all(0)]

    def given(self, rng: np.random.Generator, count: int, is_held_back: bool) -> np.ndarray:
        if self.has_ranges:
            edges = np.unique(self._space.edges(rng, count // 8), axis=0)
            return self._inputs(np.vstack([edges, self._space.sample(rng, count - len(edges))]))
        if self._is_sparse:
            return self.samples if is_held_back else self._neighbours(rng, count // 2, 1)
        return self.samples[:, self._is_held == is_held_back][:, :count]

    def beside(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points close to the samples, and within their range if they have one."""
        rows = self.samples[:, np.arange(count) % self.samples.shape[1]].astype(FLOAT64)
        widths = 2 ** rng.uniform(2 - precision(self.dtype), -2, count)
        factors = 1 + widths * rng.uniform(-1, 1, rows.shape)
        moved = (rows * factors).astype(self.dtype)
        moved = moved if self._is_sparse else self._inputs(self._space.points(list(moved)))
        return moved[:, np.isfinite(moved).all(0)]

    def near(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Points that fill the gaps between the samples."""
        if self.has_ranges or count <= 0:
            return self.samples[:, :0]
        if self._is_sparse:
            return self._neighbours(rng, count, 8)
        edges = np.unique(self._space.edges(rng, count // 10), axis=0)
        hull = np.vstack([edges, self._space.sample(rng, count // 2)])
        return np.hstack([self._inputs(hull), self._neighbours(rng, count - len(hull), 4)])

    def outside(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Ordinary numbers of both signs, among them zeros and equal ones."""
        shape = len(self.leaves), count
        numbers = 10 ** rng.uniform(-2, 1.3, shape) * rng.choice([-1, 1, 1], shape)
        round_ones = rng.choice([0, 0, 1, -1, 2, 0.5], shape)
        return np.where(
            rng.random(shape) < rng.choice([0.05, 0.05, 0.9], count), round_ones, numbers
        ).astype(self.dtype)

    def where_it_cancels(self, rng: np.random.Generator, root: Expr, count: int) -> np.ndarray:
        """Points on the way to the roots of the formula's sums and functions."""
        parts = [x for x in nodes(root) if x.op in _MAY_CANCEL and x.leaves]
        if not parts or self._is_sparse:
            return self.samples[:, :0]

        def heights(points: np.ndarray) -> np.ndarray:
            floats = Floats(self.leaves, list(self._inputs(points)))
            wide = functools.cache(lambda x: floats.value(x).astype(FLOAT64))
            floats.value(root)
            return np.stack([shrinkage(list(map(wide, x.args)), wide(x)) for x in parts])

        sample = self._space.sample(rng, LENGTH)
        starts, goals = starts_for(rng, sample, heights(sample), LENGTH // CHILDREN)
        trail = climb(self._space, rng, heights, starts, goals, 16 + precision(self.dtype))
        return self._inputs(rng.permutation(np.unique(trail, axis=0))[:count])
