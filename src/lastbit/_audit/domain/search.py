"""The search: sample the ranges, try their edges, and climb."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lastbit._arithmetics.extended import MOST_WORDS
from lastbit._audit.domain.batch import Batch, Ranged
from lastbit._audit.domain.climb import CHILDREN, climb, starts_for
from lastbit._audit.domain.space import Points, Space, least_judged, moved
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._formats import is_inexact, precision
from lastbit._reference.leaves import Terms, distance, sizes_of
from lastbit._reference.movement import EXAGGERATION
from lastbit._render import ranges as words

_FEW_VALUES = 1 << 16  # which are all tried
_SAMPLE_BATCHES, _LEAST_SAMPLE = 3, 300
_ROUNDS = 4  # of climbers, for a function with many operations
_ERROR_GENERATIONS = 8
_FINALISTS = 16
_DRAWS = 4  # of the directions in which the inputs are rounded
_BEYOND_CONDITIONING = 16.0  # times the error that rounding the inputs would cost
_A_DIGIT = 10.0  # roundings
_TOO_MANY_UNSETTLED = 0.01  # of the sample


class Errors(NamedTuple):
    """For each point. An error is relative, and counts roundings of its result's dtype.

    Attributes:
        lost: the largest error of an element, or 0 where the point is not judged.
        excused: what rounding the inputs would cost that element, where that was measured.
        is_undefined: whether a true result is NaN.
        is_outside: whether one is too large or too small for its dtype.
        is_unsettled: whether the reference cannot tell.
        is_rough: whether it cannot, and is not zero. A true zero never settles.
    """

    points: Points
    lost: np.ndarray
    excused: np.ndarray
    is_undefined: np.ndarray
    is_outside: np.ndarray
    is_unsettled: np.ndarray
    is_rough: np.ndarray

    @property
    def distinct(self) -> int:
        return len(set(map(bytes, self.points)))

    @property
    def is_judged(self) -> np.ndarray:
        return ~(self.is_undefined | self.is_outside | self.is_unsettled)

    @property
    def needless(self) -> np.ndarray:
        """`lost`, where conditioning does not explain it."""
        return self.lost * (self.lost > np.maximum(_BEYOND_CONDITIONING * self.excused, _A_DIGIT))

    @property
    def is_at_a_root(self) -> np.ndarray:
        return (self.lost > _A_DIGIT) & (self.needless == 0)


def _joined(parts: Sequence[Errors]) -> Errors:
    return Errors(*map(np.concatenate, zip(*parts, strict=True)))


class Search:
    """Errors are those of `judged`, beside the reference of the ranged function.

    Attributes:
        sampled: how many of the first points are a random sample, or all the points there are.
    """

    def __init__(self, ranged: Ranged, deadline: Deadline | None = None, seed: int = 0) -> None:
        self.ranged, self.space = ranged, Space(ranged.call.ranges)
        self.batch = Batch(ranged, self.space, Deadline())
        self._deadline, self._rng = deadline or Deadline(), np.random.default_rng(seed)
        self._words = self.batch.program.reference.least_words
        self._every = self.space.every_point(
            _FEW_VALUES if self.batch.size > 500 else self.batch.size
        )
        self.is_complete, self.is_cut, self.sampled = False, False, 0
        bits = [r.words * precision(r.dtype) for r in self.batch.results if is_inexact(r.dtype)]
        self.bits = min(bits, default=self.space.bits)

    def call_at(self, point: Points) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.ranged.call.at([jnp.asarray(x[0]) for x in self.space.values(point[None])])

    def stages(self) -> Iterator[Points]:
        """Points to try, which do not depend on the errors. The first are a random sample."""
        batch, space, rng = self.batch, self.space, self._rng
        if self._every is not None:
            yield rng.permutation(self._every)
            return
        yield (sample := space.sample(rng, max(_SAMPLE_BATCHES * batch.size, _LEAST_SAMPLE)))
        yield np.unique(space.edges(rng, max(batch.size, CHILDREN)), axis=0)
        each = max(batch.size // CHILDREN, 1)
        starts, goals = starts_for(rng, sample, batch.conditions(sample), _ROUNDS * each)
        for first in range(0, len(starts), each):
            part = slice(first, first + each)
            generations = (16 + space.bits) // (1 if batch.size > CHILDREN else 4)
            children = min(batch.size, CHILDREN)
            yield climb(
                space, rng, batch.conditions, starts[part], goals[part], generations, children
            )

    def run(self, judged: Callable[..., Any] | None = None) -> Errors:
        """Every point that was tried. Each run draws new ones."""
        batch, self._judged = self.batch, judged or self.ranged.fun
        values = functools.partial(batch.values, compiled=judged and batch.compiled(judged))
        if self._every is not None:
            values = functools.partial(batch.one_by_one, fun=self._judged)
        found: list[Errors] = []

        def measure(points: Points) -> np.ndarray:
            for start in range(0, len(points), batch.size):
                part = points[start : start + batch.size]
                found.append(self._errors(part, values(part)))
                batch.deadline = self._deadline  # one batch is always tried
            last = _joined(found[-max(1, -(-len(points) // batch.size)) :])
            return np.stack([last.lost, last.needless])

        self.is_cut, self.sampled = True, 0
        with contextlib.suppress(OutOfTime):
            for points in self.stages():
                self.sampled = self.sampled or len(points)
                measure(points)
            self._widen(found, measure)
            if self._every is None:
                self._climb_errors(_joined(found), measure)
            self.is_cut = False
        batch.deadline = Deadline()
        self.is_complete = self._every is not None and not self.is_cut
        return _joined(found)

    def _widen(self, found: list[Errors], measure: Callable[[Points], Any]) -> None:
        """A wider reference is dear, and of no use once a point has lost all its digits."""
        while self._words < MOST_WORDS:
            errors = _joined(found)
            is_needed = self.has_doubts(errors) or errors.is_rough.any()
            if not is_needed or errors.needless.max() >= 2.0 ** (self.bits - 1):
                return
            self._words *= 2
            places = np.flatnonzero(errors.is_unsettled)
            measure(errors.points[places])
            again = _joined(found)
            for column, new in zip(errors, again, strict=True):
                column[places] = new[len(column) :]
            found[:] = [errors]

    def has_doubts(self, errors: Errors) -> bool:
        return bool(errors.is_unsettled[: self.sampled].mean() > _TOO_MANY_UNSETTLED)

    def notes(self, errors: Errors) -> list[str]:
        """On the inputs that were not judged."""
        return words.search_notes(
            float(errors.is_outside[: self.sampled].mean()),
            float(errors.is_unsettled[: self.sampled].mean()) * self.has_doubts(errors),
            self.is_complete and any(axis.skips_subnormals for axis in self.space.axes),
        )

    def _climb_errors(self, errors: Errors, measure: Callable[[Points], np.ndarray]) -> None:
        children = min(self.batch.size, 4 * CHILDREN)
        each = max(self.batch.size // children // 2, 1)
        kinds = [errors.lost, errors.needless][: 1 + bool(errors.needless.any())]
        starts = np.vstack([errors.points[np.argsort(-kind)[:each]] for kind in kinds])
        goals = np.repeat(np.arange(len(kinds)), each)
        climb(self.space, self._rng, measure, starts, goals, _ERROR_GENERATIONS, children)

    def worst(self, errors: Errors, kind: str = "lost", count: int = 1) -> Errors:
        """The worst points by "lost" or "needless", as calls of their own round them."""
        ones = self.space.points([np.ones((1, *axis.given.shape)) for axis in self.space.axes])
        # Of points that are as bad, those nearest to 1 are the easiest to read.
        nearness = np.abs(errors.points[:, 0].astype(float) - float(ones[0, 0]))
        order = np.lexsort((nearness, ~errors.is_judged, -getattr(errors, kind)))
        _, firsts = np.unique(errors.points[order[: 64 * _FINALISTS]], axis=0, return_index=True)
        points = errors.points[order[np.sort(firsts)[: max(_FINALISTS, count)]]]
        again = self._errors(points, self.batch.one_by_one(points, self._judged))
        ranks = np.lexsort((~again.is_judged, -getattr(again, kind)))[:count]
        return Errors(*(column[ranks] for column in again))

    def _errors(self, points: Points, values: Sequence[Terms]) -> Errors:
        batch, count = self.batch, len(points)
        exact = batch.references(points, self._words)
        shaken = batch.references(points, self._words, is_perturbed=True)
        lost: list[np.ndarray] = [np.zeros((count, 1))]
        flags: Any = np.zeros((4, count), bool)
        for result, value, truth, other in zip(batch.results, values, exact, shaken, strict=True):
            if not is_inexact(result.dtype):
                lost.append((value[0] != truth[0]) * 2.0**self.bits)
                flags[2] |= (other[0] != truth[0]).any(1)
                continue
            info, unit = jnp.finfo(result.dtype), _unit(result)
            gaps, sizes = distance(value, truth), np.abs(truth[0])
            noise = distance(truth, other) / EXAGGERATION
            is_lost = noise > np.where(noise < sizes / 16, gaps / 16, 0)
            is_lost &= noise > unit * sizes_of(truth) + float(info.tiny)
            is_lost |= np.isinf(noise)
            is_lost &= ~(np.minimum(sizes, np.abs(other[0])) >= float(info.max) / 2)
            is_outside = (sizes > float(info.max)) | (
                (0 < sizes) & (sizes < least_judged(info.dtype))
            )
            is_outside &= ~is_lost
            is_undefined, is_rough = np.isnan(truth[0]) & ~is_lost, is_lost & (sizes > 0)
            flags |= np.stack([is_undefined, is_outside, is_lost, is_rough]).any(2)
            lost.append(_relative(gaps, truth) / unit)
        each = np.hstack(lost) * ~flags.any(0)[:, None]
        excused = np.zeros_like(each)
        for _ in range(_DRAWS * (each.max() > _A_DIGIT)):
            steps = self._rng.choice([-1.0, 1.0], points.shape)
            others = batch.references(moved(points, steps, self.space.last), self._words)
            rows = zip(batch.results, exact, others, strict=True)
            costs = [_relative(distance(y, x), x) / 2 / _unit(r, self.bits) for r, x, y in rows]
            excused[:, 1:] = np.maximum(excused[:, 1:], np.hstack(costs))
        is_needless = each > np.maximum(_BEYOND_CONDITIONING * excused, _A_DIGIT)
        ranks = np.where(is_needless.any(1, keepdims=True), each * is_needless, each)
        element = np.arange(count), ranks.argmax(1)
        return Errors(points, each[element], excused[element], *flags)


def _unit(result: Any, otherwise: int = 0) -> float:
    return 2.0 ** -(
        result.words * precision(result.dtype) if is_inexact(result.dtype) else otherwise
    )


def _relative(gaps: np.ndarray, truth: Terms) -> np.ndarray:
    """A wrong NaN or infinity is worse than a result that has no digits."""
    with np.errstate(all="ignore"):
        relative = np.where(gaps == 0, 0, np.minimum(gaps / sizes_of(truth), 1))
    return np.where(np.isinf(gaps), 2, relative)
