"""Whether a rewritten function is better, at points that the search did not use."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._audit.domain.between import Between
from lastbit._audit.domain.search import Search
from lastbit._audit.domain.space import Axis
from lastbit._audit.domain.survey import binned, digits_of, profiles
from lastbit._audit.paths import argument_names
from lastbit._formats import FLOAT64, is_inexact, precision
from lastbit._patches.versions import Trace
from lastbit._report.findings import Profile
from lastbit._rewrite.formulas.expressions import Expr
from lastbit._rewrite.formulas.floats import compiled
from lastbit._rewrite.formulas.population import Population
from lastbit._rewrite.formulas.scoring import A_DIGIT, Kind, Points, Ruler
from lastbit._tuning.goal import Goal, Sample, Wish
from lastbit._tuning.variants import neighbour

_POINTS, _CANCELLING, _NEAR = 2500, 400, 800
_NEIGHBOURS = 2  # of a call
_DIGITS_IN_A_BIT = math.log10(2)


class Marks(NamedTuple):
    """Those of one function. `digits` is for the user's inputs, and the rest for held-out ones.

    Attributes:
        fewest, mean: correct digits.
        broken: the share of the points at which the gradient is not finite, and should be.
        slope_digits: the gradient's fewest, apart from what conditioning costs. None if unknown.
        root_digits: the fewest near a root, if `digits` leaves such points out.
        lossy: the share of the random points that lose a digit.
        part_digits: as `slope_digits`, with each partial derivative judged by its own size.
    """

    digits: float
    fewest: float
    mean: float
    broken: float
    points: int
    slope_digits: float | None = None
    root_digits: float | None = None
    profiles: tuple[Profile, ...] = ()
    lossy: float = 0.0
    part_digits: float = 0.0

    def is_better_than(self, old: "Marks", judges_gradient: bool) -> bool:
        is_no_worse = self.fewest >= old.fewest - 0.3 and self.mean >= old.mean - 0.05
        gains = [
            self.fewest - old.fewest,
            5 * (self.mean - old.mean),
            float(self.broken < old.broken),
        ]
        if judges_gradient and self.slope_digits is not None and old.slope_digits is not None:
            gains.append((self.slope_digits - old.slope_digits) / 2)
        return is_no_worse and max(gains) >= 0.4


Judge = Callable[[Callable[..., Any]], Marks]


def _apart_from_roots(digits: np.ndarray, is_at_a_root: np.ndarray) -> tuple[float, float | None]:
    """Where rounding the inputs would cost half of the digits, few forms have any."""
    fewest = float(digits.min(initial=math.inf))
    elsewhere = float(digits[~is_at_a_root].min(initial=math.inf))
    return (elsewhere, fewest) if math.inf > elsewhere > fewest + 0.5 else (fewest, None)


@dataclass
class FormulaJudge:
    """For a function whose results are all formulas in its arguments. Arb gives the true values."""

    trace: Trace
    outputs: Sequence[Expr]
    population: Population
    sources: Sequence[Any]

    @functools.cached_property
    def _points(self) -> list[tuple[Points, Points]]:
        """For each result, the held-out points and the user's own."""
        population, rng, found = self.population, np.random.default_rng(2), []
        for root in self.outputs:
            held = [population.given(rng, _POINTS, is_held_back=True)]
            with np.errstate(all="ignore"):
                held.append(
                    population.where_it_cancels(rng, root, _CANCELLING)
                    if population.has_ranges
                    else population.beside(rng, _NEAR)
                )
            points = Points.of(root, population.leaves, np.hstack(held), Kind.GIVEN)
            own = (
                points
                if population.has_ranges
                else Points.of(root, population.leaves, population.samples, Kind.GIVEN)
            )
            found.append((points, own))
        return found

    def __call__(self, fun: Callable[..., Any]) -> Marks:
        each = [
            self._marks(fun, i, *points) for i, points in enumerate(self._points) if points[0].size
        ]
        if not each:
            return Marks(math.nan, math.nan, math.nan, 0.0, 0)
        worst = min(each, key=lambda marks: marks.digits)
        slopes = min(marks.slope_digits or 0.0 for marks in each)
        means = (float(np.mean(column)) for column in zip(*(x[1:4] for x in each), strict=True))
        return worst._replace(
            fewest=next(means),
            mean=next(means),
            broken=next(means),
            slope_digits=slopes,
            part_digits=min(x.part_digits for x in each),
        )

    def _marks(self, fun: Callable[..., Any], output: int, held: Points, own: Points) -> Marks:
        def of_scalars(*xs: Any) -> Any:
            arrays = (
                jnp.broadcast_to(x, np.shape(like))
                for x, like in zip(xs, self.trace.inputs, strict=True)
            )
            return jnp.ravel(jax.tree.leaves(self.trace.shape.flat(fun)(*arrays))[output])[0]

        every = held if own is held else held.beside(own)
        ruler, (values, slopes) = Ruler(every), compiled(of_scalars)(*every.inputs)
        with np.errstate(all="ignore"):
            errors, (slope_errors, in_parts) = ruler.errors(values), ruler.slope_errors(slopes)
        digits = (
            np.clip(ruler.bits - np.log2(np.maximum(2**errors - 1, 1)), 0, None) * _DIGITS_IN_A_BIT
        )
        is_at_a_root = (ruler.conditioning > ruler.bits / 2) & (ruler.needless(errors) < A_DIGIT)
        is_at_a_root &= self.population.has_ranges
        first, last = slice(held.size), slice(every.size - own.size, None)
        shown, near_a_root = _apart_from_roots(digits[last], is_at_a_root[last])

        def slope_digits(bits: np.ndarray) -> float:
            lost = np.maximum(bits - ruler.conditioning, 1)[first].max()
            return max(float(ruler.bits + 1 - lost), 0.0) * _DIGITS_IN_A_BIT

        return Marks(
            shown,
            _apart_from_roots(digits[first], is_at_a_root[first])[0],
            float(digits[first].mean()),
            float((slope_errors[first] > ruler.bits + 1).mean()),
            held.size,
            slope_digits(slope_errors),
            near_a_root,
            self._profiles(every.inputs, digits),
            float((errors[first] > A_DIGIT).mean()),
            slope_digits(in_parts),
        )

    def _profiles(self, inputs: np.ndarray, digits: np.ndarray) -> tuple[Profile, ...]:
        names, found = argument_names(self.trace.version.original, self.trace.shape), []
        for name, source, row in zip(names, self.sources, inputs, strict=True):
            given = (
                source
                if isinstance(source, Between)
                else Between(float(row.min()), float(row.max()), row.dtype)
            )
            if given.low < given.high:
                axis, worst = Axis(replace(given, shape=())), float(row[digits.argmin()])
                found.append(
                    binned(
                        Profile(name, given.low, given.high, row.dtype.name, (), (worst,)),
                        axis,
                        axis.index(row),
                        digits,
                    )
                )
        return tuple(found)


def _broken(trace: Trace, fun: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> float:
    """The share of the gradient's elements that are not finite. It is 0 if there is no gradient."""
    places = [i for i, aval in enumerate(trace.jaxpr.in_avals) if is_inexact(aval.dtype)]

    def total(floats: Sequence[Any], inputs: Sequence[Any]) -> Any:
        given = dict(zip(places, floats, strict=True))
        results = jax.tree.leaves(
            trace.shape.flat(fun)(*(given.get(i, x) for i, x in enumerate(inputs)))
        )
        return sum(
            jnp.sum(x.real, dtype=float) for x in results if is_inexact(getattr(x, "dtype", int))
        )

    gradient = jax.jit(
        lambda inputs: [
            jnp.mean(~jnp.isfinite(g)) for g in jax.grad(total)([inputs[i] for i in places], inputs)
        ]
    )
    try:
        with jax.debug_nans(False):
            return float(np.mean([gradient(list(inputs)) for inputs in calls]))
    except (ValueError, TypeError, NotImplementedError):  # as for a while loop
        return 0.0


class SampleJudge:
    """For one call, by the reference of `fun`. The held-out calls are its neighbours."""

    def __init__(
        self, trace: Trace, fun: Callable[..., Any], statics: tuple[Any, Any], has_where: bool
    ) -> None:
        self._trace, self._has_where = trace, has_where
        given = jax.device_put(list(trace.inputs))
        near = [
            [neighbour(x, seed, precision(FLOAT64)) for x in given]
            for seed in range(1, _NEIGHBOURS + 1)
        ]
        wish = Wish(None, None, None, None, False)
        samples = [Sample(*trace.shape.merge(inputs)) for inputs in (given, *near)]
        self._goal, self._near = Goal(fun, samples[0], samples[1:], wish, statics), near
        self.doubt = self._goal.doubt

    def __call__(self, fun: Callable[..., Any]) -> Marks:
        if self.doubt:
            return Marks(math.nan, math.nan, math.nan, 0.0, 0)
        own, *others = self._goal.score(fun).leaves
        broken = _broken(self._trace, fun, self._near) if self._has_where else 0.0
        return Marks(
            min(own, default=math.inf),
            float(np.min(others, initial=99)),
            float(np.mean(others)) if own else 0.0,
            broken,
            len(others),
        )


@dataclass
class RangeJudge:
    """For any function over ranges. Each call is a new search for the worst input."""

    trace: Trace
    search: Search
    calls: Sequence[Sequence[Any]]  # at which to look at the gradient

    def __call__(self, fun: Callable[..., Any]) -> Marks:
        search = self.search
        errors = search.run(None if fun is search.ranged.fun else fun)
        digits = digits_of(errors.lost, search.bits)
        is_at_a_root = errors.excused > 2 ** (search.bits / 2)
        judged = errors.is_judged
        fewest, near_a_root = _apart_from_roots(digits[judged], is_at_a_root[judged])
        sample = digits[: search.sampled][judged[: search.sampled]]
        shown = profiles(
            search, errors, errors.points[np.where(is_at_a_root, np.inf, digits).argmin()]
        )
        broken = _broken(self.trace, fun, self.calls) if self.calls else 0.0
        return Marks(
            fewest,
            fewest,
            float(sample.mean()) if sample.size else math.nan,
            broken,
            errors.distinct,
            None,
            near_a_root,
            shown,
            float((errors.lost[: search.sampled] > 10).mean()),
        )
