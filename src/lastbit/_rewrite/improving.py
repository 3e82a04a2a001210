"""Finding what to rewrite in a traced function, and editing its source one formula at a time."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._formats import FLOAT64, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._patches.files import NoPatch
from lastbit._patches.versions import Trace
from lastbit._rewrite import idioms
from lastbit._rewrite.constants import namer_of
from lastbit._rewrite.formulas.expressions import Expr, nodes, replaced
from lastbit._rewrite.formulas.floats import as_function
from lastbit._rewrite.formulas.operations import TESTS
from lastbit._rewrite.formulas.population import Population
from lastbit._rewrite.formulas.search import FormulaSearch
from lastbit._rewrite.placing import Placer
from lastbit._rewrite.reading import Reading
from lastbit._rewrite.watching import Values, watched

LONGEST = 200  # operations of one formula
_MOST_EDITS, _MOST_ELEMENTS = 24, 1 << 14


class Change(NamedTuple):
    old: Expr
    new: Expr
    points: Sequence[dict[Expr, float]] = ()  # at which to tell equal parts


def leaves_of(root: Expr) -> list[Expr]:
    return [x for x in nodes(root) if x.op == "leaf"]


def searched(
    root: Expr,
    population: Population,
    has_exact_inputs: bool,
    judges_gradient: bool,
    deadline: Deadline,
) -> Change | None:
    """None if the formula has no fault. Its `new` is the formula itself if nothing is better."""
    search = FormulaSearch(root, population, deadline)
    if not search.has_fault(has_exact_inputs, judges_gradient):
        return None
    new, points = search.best(), search.points
    ordinary = np.flatnonzero(~points.truth.is_a_limit & (points.truth.values != 0))
    rows = points.inputs[:, ordinary[:: max(len(ordinary) // 6, 1)]].astype(FLOAT64).T.tolist()
    return Change(root, new, [dict(zip(search.leaves, row, strict=True)) for row in rows])


def _error(value: Any, truth: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        gaps = np.abs(np.asarray(value).astype(FLOAT64) - truth)
        relative = np.where(
            gaps == 0, 0, gaps / (np.abs(truth) + 1e-3 * np.abs(truth).max(initial=0))
        )
        return float(np.nan_to_num(relative, nan=1).clip(max=1)[np.isfinite(truth)].max(initial=0))


def _helps(change: Change, seen: Sequence[Values], before: Callable[..., Any] | None) -> bool:
    """Whether an idiom mends a loss that its inputs show. Its own value in float64 is the truth."""
    leaves = leaves_of(change.new)
    new, errors = as_function(change.new, leaves, idioms.in_jax), []
    for values in seen:
        dtype = values[change.old].dtype
        given = [jnp.asarray(values[x]).astype(dtype) for x in leaves]
        with jax.enable_x64(True):
            truth = np.asarray(new(*(np.asarray(x).astype(FLOAT64) for x in given)))
        old = before(values) if before else values[change.old]
        if np.shape(old) == truth.shape:
            if (np.isnan(truth) & ~np.isnan(np.asarray(old).astype(FLOAT64))).any():
                return False
            errors.append([_error(x, truth) * 2.0 ** precision(dtype) for x in (old, new(*given))])
    return any(old > 10 and own < min(old / 4, 4 * old**0.5) for old, own in errors)


class Improver:
    """`calls` are flat inputs, at which the formulas' own inputs are seen.

    Attributes:
        obstacles: a sentence for each fault that no edit mends.
    """

    def __init__(
        self, calls: Sequence[Sequence[Any]], judges_gradient: bool, deadline: Deadline
    ) -> None:
        self._calls, self._judges_gradient, self._deadline = calls, judges_gradient, deadline
        self._done: set[Any] = set()
        self.obstacles: list[str] = []
        self.has_where = False

    def improved(self, trace: Trace) -> Trace:
        for _ in range(_MOST_EDITS):
            try:
                if (edited := self._edited(trace, Reading(trace.jaxpr, namer_of(trace)))) is None:
                    break
            except OutOfTime:
                self.obstacles.append("The time ran out before the search ended.")
                break
            trace = edited
        return trace

    def _edited(self, trace: Trace, reading: Reading) -> Trace | None:
        for change in self._changes(trace, reading):
            where = reading.makers[change.old][-1].where()
            try:
                if change.new is change.old:
                    raise NoPatch(f"The search found no better form of the formula at {where}.")
                edited = trace.edited(Placer(trace, reading, change.points).edits(change[:2]))
            except NoPatch as why:
                self.obstacles.append(str(why))
                continue
            self._done.add(_skeleton(change.new))
            return edited
        return None

    def _changes(self, trace: Trace, reading: Reading) -> Iterator[Change]:
        """The idioms first, since a formula may be what feeds one."""
        roots = [
            x
            for x in reading.roots
            if x.args and x.leaves and x in reading.makers and x.op not in TESTS
        ]
        roots = [
            x
            for x in roots
            if has_float_dtype(reading.avals[x]) and not reading.makers[x][-1].is_backward
        ]
        found = [
            Change(x, form)
            for root in roots
            for x in reversed(nodes(root))
            if x in reading.makers and has_float_dtype(reading.avals[x])
            for form in _idioms(x, reading)
        ]
        formulas = [
            x
            for x in roots
            if 2 <= x.size <= LONGEST
            and all(
                reading.avals[y].dtype in (reading.avals[x].dtype, bool) or y in reading.reductions
                for y in x.leaves
            )
        ]
        self.has_where |= any(y.op == "where" for x in formulas for y in nodes(x))
        wanted: dict[Expr, Any] = {x: set(x.leaves) for x in formulas}
        for old, new, _ in found:
            wanted.setdefault(old, set()).update(new.leaves, _picked_from(old, new, reading).leaves)
        runs = [watched(reading, inputs, wanted) for inputs in self._calls]
        seen = {x: [values for run in runs for values in run[x]] for x in wanted}
        for change in found:
            self._deadline.check()
            before = _picked_from(change.old, change.new, reading)
            own = None if before is change.old else functools.partial(_evaluated, before)
            if (key := (_skeleton(change.old), _skeleton(change.new))) not in self._done and _helps(
                change, seen[change.old], own
            ):
                self._done.add(key)
                yield change
        groups: dict[Any, list[Expr]] = {}
        for x in formulas:
            groups.setdefault((_skeleton(x), trace.stack(reading.makers[x][-1])[:1]), []).append(x)
        for (skeleton, _), alike in groups.items():
            self._deadline.check()
            if skeleton not in self._done and (better := self._of_a_formula(alike, seen, reading)):
                self._done.add(skeleton)
                yield better

    def _of_a_formula(
        self, alike: list[Expr], seen: dict[Expr, list[Values]], reading: Reading
    ) -> Change | None:
        """One line of a model is a formula in each layer, and they share their points."""
        root, dtype = alike[0], reading.avals[alike[0]].dtype
        blocks = []
        for x in alike:
            for values in seen[x]:
                arrays = np.broadcast_arrays(
                    *(np.asarray(values[y]).astype(dtype) for y in leaves_of(x))
                )
                rows = np.random.default_rng(0).permutation(arrays[0].size)[:_MOST_ELEMENTS]
                extremes = [
                    pick(s)
                    for a in arrays
                    for s in (a, np.abs(a))
                    for pick in (np.argmin, np.argmax)
                    if a.size > _MOST_ELEMENTS
                ]
                blocks.append(np.stack([a.flat[np.r_[extremes, rows].astype(int)] for a in arrays]))
        if (
            not blocks
            or (population := Population([root], leaves_of(root), list(np.hstack(blocks)))).is_empty
        ):
            return None
        return searched(
            root,
            population,
            root.leaves <= set(reading.arguments),
            self._judges_gradient,
            self._deadline,
        )


def _idioms(x: Expr, reading: Reading) -> Iterable[Expr]:
    largest = float(jnp.finfo(reading.avals[x].dtype).max)
    each = (idioms.Idioms(reading.reductions, largest, has_signs) for has_signs in (False, True))
    return dict.fromkeys(form for known in each for form in known.forms(x))


def _skeleton(x: Expr) -> Expr:
    """The same for each call of a line."""
    return replaced(
        x, {leaf: Expr("leaf", value=i) for i, leaf in enumerate(leaves_of(x))}, is_tidy=False
    )


def _picked_from(old: Expr, new: Expr, reading: Reading) -> Expr:
    """`old` on the whole array, if `new` picks some of its elements."""
    picks = {x.value: reading.reductions[x.value].operand for x in nodes(new) if x.op == "pick"}
    return replaced(old, picks, is_tidy=False)


def _evaluated(x: Expr, values: Values) -> Any:
    return as_function(x, leaves_of(x))(*(values[leaf] for leaf in leaves_of(x)))
