"""The inputs that some ranges stand for.

A point is a row with a column for each element of each range. A column counts the dtype's values
from the range's lower end, so a step of 1 is an ulp, and equal steps are about equal ratios.
"""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from lastbit._audit.domain.between import Between
from lastbit._formats import FLOAT64, bits_dtype, precision

Points = np.ndarray  # of uint64

_USUAL_DECADES = 9  # on each side of 1, which few bit patterns of float64 are in
_LANDMARKS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, math.pi, math.pi / 2, -math.pi / 2, -math.pi)
_MOST_CORNERS = 256


def least_judged(dtype: np.dtype) -> float:
    """Below this size, a result's error may be that of a term which has underflowed to zero."""
    return float(jnp.finfo(dtype).tiny) * (1 if dtype == np.float16 else 2**24)


class Axis:
    """The values of one range, in order. XLA on CPU reads most subnormals as zero, so it has none
    unless a bound is one."""

    def __init__(self, given: Between) -> None:
        self.given, self.dtype, self.size = given, given.dtype, math.prod(given.shape)
        self.low, self.high = given.ends.astype(FLOAT64).tolist()
        self._tiny = float(jnp.finfo(self.dtype).tiny)
        keeps = self.dtype == np.float16 or any(
            0 < abs(x) < self._tiny for x in (self.low, self.high)
        )
        self._skipped = 0 if keeps else 2 ** (precision(self.dtype) - 1) - 1
        self.skips_subnormals = not keeps and self.low < self.high and self.low <= 0 <= self.high
        self._first = self._ordinals(given.ends[:1])
        self.last = self.index(given.ends[1:])[0]

    def _ordinals(self, values: np.ndarray) -> np.ndarray:
        bits = np.abs(values).view(bits_dtype(self.dtype)).astype(np.int64)
        steps = np.maximum(bits - self._skipped, 0)
        return np.where(values < 0, -steps, steps).view(np.uint64)

    def index(self, values: np.ndarray) -> Points:
        """That of the nearest value in the range."""
        inside = np.clip(np.nan_to_num(values.astype(FLOAT64)), self.low, self.high)
        return self._ordinals(inside.astype(self.dtype)) - self._first

    def values(self, indices: Points) -> np.ndarray:
        ordinals = (indices + self._first).view(np.int64)
        bits = np.abs(ordinals) + self._skipped * (ordinals != 0)
        sizes = bits.astype(bits_dtype(self.dtype)).view(self.dtype)
        return np.where(ordinals < 0, -sizes, sizes)

    def by_bits(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Points:
        return rng.integers(self.last, size=shape, dtype=np.uint64, endpoint=True)

    def by_value(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Points:
        share = rng.random(shape)
        return self.index(self.low * (1 - share) + self.high * share)

    def by_decade(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Points:
        """Sizes near 1, where functions change their regime."""
        sizes = 10 ** (_USUAL_DECADES * rng.uniform(-1, 1, shape) * rng.random(shape))
        values = sizes * rng.choice(
            [x for x in (-1, 1) if max(x * self.low, x * self.high) > 0] or [0], shape
        )
        is_inside = (self.low <= values) & (values <= self.high)
        return np.where(is_inside, self.index(values), self.by_value(rng, shape))

    def sample(self, rng: np.random.Generator, count: int) -> Points:
        """A third in each of those ways. Half of the arrays are clusters, as real data are."""
        ways = self.by_bits, self.by_value, self.by_decade
        drawn = np.stack([way(rng, (count, self.size)) for way in ways])
        points = drawn[np.arange(count) % len(ways), np.arange(count)]
        if self.size == 1:
            return points
        widths = 2 ** rng.uniform(0, precision(self.dtype) + 2, (count, 1))
        clusters = moved(points[:, :1], widths * rng.normal(size=points.shape), self.last)
        return np.where(rng.random((count, 1)) < 0.5, clusters, points)

    def landmarks(self) -> Points:
        """The ends, and the usual places of roots and poles, each with its neighbours."""
        places = self.index(np.array([self.low, self.high, *_LANDMARKS]))
        return np.unique(moved(places[:, None], np.array([-1.0, 0.0, 1.0]), self.last))


def moved(points: Points, steps: np.ndarray, last: Points) -> Points:
    """As far as the range allows."""
    sizes = np.minimum(np.abs(steps), 2.0**63).astype(np.uint64)
    up, down = np.minimum(sizes, last - points), np.minimum(sizes, points)
    return np.where(steps > 0, points + up, points - down)


class Space:
    def __init__(self, ranges: Sequence[Between]) -> None:
        self.axes = list(map(Axis, ranges))
        sizes = [axis.size for axis in self.axes]
        self.owners = np.repeat(np.arange(len(sizes)), sizes)  # the range of each column
        self.last = np.array([axis.last for axis in self.axes])[self.owners]
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.bits = max(precision(axis.dtype) for axis in self.axes)

    def values(self, points: Points) -> list[np.ndarray]:
        """For each range, an array with a row for each point."""
        return [
            axis.values(columns).reshape(len(points), *axis.given.shape)
            for axis, columns in zip(self.axes, np.hsplit(points, self.starts[1:]), strict=True)
        ]

    def points(self, values: Sequence[np.ndarray]) -> Points:
        """The inverse of `values`."""
        rows = zip(self.axes, values, strict=True)
        return np.hstack([axis.index(x).reshape(len(x), -1) for axis, x in rows])

    def every_point(self, most: int) -> Points | None:
        """None if there are more than `most`."""
        if len(self.last) > most.bit_length() or math.prod(int(n) + 1 for n in self.last) > most:
            return None
        grids = np.meshgrid(*(np.arange(n + 1, dtype=np.uint64) for n in self.last))
        return np.stack([grid.ravel() for grid in grids], axis=1)

    def sample(self, rng: np.random.Generator, count: int) -> Points:
        """In the first half, all the ranges of a point are drawn in one way."""
        drawn = [axis.sample(rng, count) for axis in self.axes]
        for points in drawn if len(drawn) > 1 else ():
            rng.shuffle(points[count // 2 :])
        return np.hstack(drawn)

    def edges(self, rng: np.random.Generator, count: int) -> Points:
        """The corners, and points with landmarks in some of their columns."""
        ends = itertools.product(*((0, axis.last) for axis in self.axes))
        most = min(count // 2, _MOST_CORNERS)
        corners = np.array(list(itertools.islice(ends, most)), np.uint64)[:, self.owners]
        rest = count - len(corners)
        marks = np.hstack([rng.choice(a.landmarks(), (rest, a.size)) for a in self.axes])
        marks = np.where(rng.random((rest, 1)) < 0.5, marks[:, self.starts[self.owners]], marks)
        is_marked = rng.random(marks.shape) < rng.choice([0.5, 1.0], (rest, 1))
        return np.vstack([corners, np.where(is_marked, marks, self.sample(rng, rest))])

    def near(self, rng: np.random.Generator, points: Points, ulps: np.ndarray) -> Points:
        """Each point with one column, one range or all of them moved by so many `ulps`."""
        count, width = points.shape
        column, kind = rng.integers(width, size=(count, 1)), rng.integers(6, size=(count, 1))
        is_moved = np.select(
            [kind < 3, kind < 5],
            [np.arange(width) == column, self.owners == self.owners[column]],
            True,
        )
        together, apart = (rng.choice([-1.0, 1.0], shape) for shape in ((count, 1), points.shape))
        signs = np.where(rng.random((count, 1)) < 0.5, together, apart)
        return moved(points, is_moved * signs * ulps[:, None], self.last)
