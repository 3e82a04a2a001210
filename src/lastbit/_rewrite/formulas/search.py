"""The search. Among forms that are about as accurate, it takes the shortest."""

import contextlib
import functools
from collections.abc import Iterable

import numpy as np

from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._formats import FLOAT64
from lastbit._rewrite.formulas.expressions import Expr, nodes
from lastbit._rewrite.formulas.floats import LENGTH, Floats, as_function, compiled
from lastbit._rewrite.formulas.guards import guarded
from lastbit._rewrite.formulas.moves import Moves
from lastbit._rewrite.formulas.population import Population
from lastbit._rewrite.formulas.regimes import regimes
from lastbit._rewrite.formulas.scoring import A_DIGIT, Kind, Points, Ruler

_PER_OPERATION, _PER_MULTIPLICATION = 0.02, 0.004  # the price of length and of time, in bits
_PER_CHANGE = 0.004  # and of each operation that the user did not write
_LONG = 50  # operations, at which each costs twice that
_OF_THE_WORST = 0.4  # bits that add to the mean loss, for each doubling of the worst point's
_WEIGHTS = np.array([1.0, 0.3, 0.0])  # by `Kind`
_OTHER_MATHEMATICS = 3.0  # the loss of a form that is wrong outside the domain
_MOST_ROUNDS, _PATIENCE = 14, 3
_MOST_WORK = 200_000  # operations of all the forms that are tried
_BEST, _COMPLEMENTS, _IN_REGIMES, _FINALISTS = 2, 3, 24, 6
_GIVEN, _CANCELLING, _OUTSIDE, _COUNTEREXAMPLES = 760, 160, 160, 64  # points
_REFINEMENTS = 2


def price(x: Expr) -> float:
    return _PER_OPERATION * x.size * (1 + x.size / _LONG) + _PER_MULTIPLICATION * x.cost


class FormulaSearch:
    def __init__(self, root: Expr, population: Population, deadline: Deadline) -> None:
        self._root, self._population, self._deadline = root, population, deadline
        self._rng, self.leaves = np.random.default_rng(1), population.leaves
        self._expanded: set[Expr] = set()
        self._parts, self._work = set(nodes(root)), 0.0

    @functools.cached_property
    def points(self) -> Points:
        return self._drawn(self._root)

    def _with_truth(self, inputs: np.ndarray, kind: Kind) -> Points:
        return Points.of(self._root, self.leaves, inputs, kind)

    def _drawn(self, form: Expr) -> Points:
        population, rng = self._population, self._rng
        given = self._with_truth(population.given(rng, _GIVEN, is_held_back=False), Kind.GIVEN)
        near = self._with_truth(population.near(rng, _GIVEN - given.size), Kind.NEAR)
        with np.errstate(all="ignore"):
            cancelling = population.where_it_cancels(rng, form, _CANCELLING)
        kind = Kind.GIVEN if population.has_ranges else Kind.NEAR
        return given.beside(near).beside(self._with_truth(cancelling, kind))

    def has_fault(self, has_exact_inputs: bool, judges_gradient: bool) -> bool:
        """Whether the formula loses a digit, or its gradient is NaN. Where its inputs are rounded
        results, what their rounding would cost is no fault."""
        if self._population.has_ranges:
            given = self.points
        else:
            given = self._with_truth(self._population.samples, Kind.GIVEN)
        if not given.size:
            return False
        floats, ruler = Floats(self.leaves, list(given.inputs)), Ruler(given)
        with np.errstate(all="ignore"):
            errors = ruler.errors(floats.value(self._root))
            slopes, _ = ruler.slope_errors(floats.gradient(self._root))
        lost = errors if has_exact_inputs else errors - ruler.conditioning
        enough = ruler.conditioning + 2 * A_DIGIT if judges_gradient else ruler.bits + 1
        return bool(lost.max() > min(A_DIGIT, ruler.bits / 2) or (slopes > enough).any())

    def _use(self, points: Points, forms: Iterable[Expr]) -> None:
        self.points, self._ruler = points, Ruler(points)
        self._floats = Floats(self.leaves, list(points.inputs))
        self._weights = _WEIGHTS[points.kinds] / _WEIGHTS[points.kinds].sum()
        self._shares = _WEIGHTS[points.kinds] ** 2
        errors, ruler = self._ruler.errors(self._floats.value(self._root)), self._ruler
        slopes, _ = ruler.slope_errors(self._floats.gradient(self._root))
        is_ordinary = ~points.truth.is_a_limit & (ruler.conditioning < ruler.bits / 4)
        self._must_hold = (
            (points.kinds == Kind.OUTSIDE) & is_ordinary & (errors < ruler.bits / 4 + 1)
        )
        self._has_a_slope = self._must_hold & ruler.has_slope.all(0) & (slopes < ruler.bits / 2)
        self._losses: dict[Expr, np.ndarray] = {}
        self._scores: dict[Expr, float] = {}
        self._try(forms)

    def _loss(self, values: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, float]:
        """At each point, weighted; and in all."""
        errors = self._ruler.errors(values)
        own = self._ruler.slope_losses(slopes)
        losses = self._ruler.value_losses(errors) + own
        is_wrong = self._must_hold & (errors > 0.7 * self._ruler.bits)
        is_wrong |= self._has_a_slope & ~np.isfinite(slopes).all(0)
        worst = ((self._ruler.needless(errors) + own) * self._shares).max()
        weighted = losses * self._weights
        score = weighted.sum() + _OF_THE_WORST * np.log2(max(worst, 1)) + 1e3 * is_wrong.any()
        return (weighted + is_wrong * (_OTHER_MATHEMATICS / 20)).astype(np.float32), float(score)

    def _try(self, forms: Iterable[Expr]) -> None:
        for form in forms:
            if form not in self._scores:
                self._work += form.size
                values = self._floats.value(form)
                self._losses[form], score = self._loss(values, self._floats.gradient(form))
                self._scores[form] = (
                    score + price(form) + _PER_CHANGE * len(set(nodes(form)) - self._parts)
                )

    def _ranked(self) -> list[Expr]:
        return sorted(self._scores, key=self._scores.__getitem__)

    def _complements(self, first: Expr, count: int, among: list[Expr]) -> list[Expr]:
        """Each is the form that is best where those before it are not."""
        if not among:
            return []
        table, least = np.stack([self._losses[x] for x in among]), self._losses[first]
        prices, chosen = np.array([price(x) for x in among]) / 4, []
        for _ in range(count):
            gains = np.maximum(least - table, 0).sum(1)
            best = int((gains - prices).argmax())
            if gains[best] < 0.05:
                break
            chosen.append(among[best])
            least = np.minimum(least, table[best])
        return chosen

    def _expand(self, moves: Moves, form: Expr) -> None:
        self._deadline.check()
        self._expanded.add(form)
        self._floats.forget()
        self._floats.value(form)
        is_bad = self._losses[form] > 1.5 * self._weights
        self._try(moves.of(form, self._floats, is_bad))

    def _round(self, moves: Moves) -> None:
        ranked = self._ranked()
        fresh = [x for x in ranked if x not in self._expanded]
        # One that is wrong outside the domain may yet be the best arm of a branch.
        is_inside = self._weights > 0
        by_loss = min(
            fresh, key=lambda x: self._losses[x] @ is_inside + price(x), default=ranked[0]
        )
        plain = [x for x in fresh if x.size <= self._root.size + 6]
        chosen = [
            *fresh[:_BEST],
            by_loss,
            *plain[:1],
            *self._complements(ranked[0], _COMPLEMENTS, fresh),
        ]
        for form in dict.fromkeys(chosen):
            self._expand(moves, form)
        ranked = self._ranked()
        rivals = [self._root, *ranked[:4]]
        for first in (ranked[0], self._root):
            rivals += self._complements(first, _IN_REGIMES // 3, ranked)
        rivals += self._complements(
            ranked[0], _IN_REGIMES // 3, [x for x in ranked if x.size <= self._root.size + 6]
        )
        losses = {x: self._losses[x] for x in rivals}
        self._try(regimes(losses, np.array([price(x) for x in losses]) * 0.7, self._floats))

    def _improve(self, moves: Moves) -> None:
        idle = 0
        for _ in range(_MOST_ROUNDS):
            before = min(self._scores.values())
            self._round(moves)
            best = self._ranked()[0]
            idle = 0 if self._scores[best] < before - 0.01 else idle + 1
            is_good = self._scores[best] - price(best) < 0.35
            if idle >= _PATIENCE - (best.size < 12) - is_good or self._work > _MOST_WORK:
                return

    def _counterexamples(self, form: Expr) -> Points:
        """New points at which `form` is worse than at any of the old ones."""

        def losses(points: Points) -> np.ndarray:
            floats, ruler = Floats(self.leaves, list(points.inputs)), Ruler(points)
            errors = ruler.errors(floats.value(form))
            return ruler.needless(errors) + ruler.slope_losses(floats.gradient(form))

        fresh = self._drawn(form)
        found, known = losses(fresh), losses(self.points)[self.points.kinds != Kind.OUTSIDE]
        worst = np.argsort(-found)[:_COUNTEREXAMPLES]
        return fresh.only(worst[found[worst] > known.max() + 1]).beside(self._departures(form))

    def _departures(self, form: Expr) -> Points:
        """Ordinary numbers at which `form` is far from the formula, and wrong."""
        inputs = np.hstack([self._population.outside(self._rng, LENGTH) for _ in range(4)])
        found = []
        for part in np.hsplit(inputs, 4):
            floats = Floats(self.leaves, list(part))
            old, new = (floats.value(x).astype(FLOAT64) for x in (self._root, form))
            found.append(part[:, np.isfinite(old) & ~(np.abs(new - old) <= np.abs(old) / 64)])
        points = self._with_truth(np.hstack(found)[:, : 4 * _COUNTEREXAMPLES], Kind.OUTSIDE)
        if not points.size:
            return points
        floats, ruler = Floats(self.leaves, list(points.inputs)), Ruler(points)
        old, new = (ruler.errors(floats.value(x)) for x in (self._root, form))
        is_wrong = (
            (old < ruler.bits / 4)
            & (new > 0.7 * ruler.bits)
            & (ruler.conditioning < ruler.bits / 4)
        )
        return points.only(np.flatnonzero(is_wrong)[: _COUNTEREXAMPLES // 4])

    def _checked(self) -> Expr:
        """The best form, as XLA compiles it."""
        scores = {}
        for form in self._ranked()[:_FINALISTS]:
            plain = guarded(form, self.leaves, self.points.inputs)
            _, score = self._loss(*compiled(as_function(plain, self.leaves))(*self.points.inputs))
            scores[plain] = score + price(form)
            if scores[plain] < self._scores[form] + 0.25:
                break
        return min(scores, key=scores.__getitem__)

    def best(self) -> Expr:
        """It is the formula itself if nothing is better."""
        outside = self._with_truth(self._population.outside(self._rng, _OUTSIDE), Kind.OUTSIDE)
        with np.errstate(all="ignore"):
            self._use(outside.beside(self.points), [self._root])
            moves = Moves(self._floats)
            with contextlib.suppress(OutOfTime):
                self._improve(moves)
                for _ in range(_REFINEMENTS):
                    ranked = self._ranked()
                    if not (new := self._counterexamples(ranked[0])).size:
                        break
                    kept = [self._root, *ranked[:300], *self._complements(ranked[0], 30, ranked)]
                    self._expanded.clear()
                    self._use(new.beside(self.points).only(slice(LENGTH)), kept)
                    self._improve(moves)
            return self._checked()
