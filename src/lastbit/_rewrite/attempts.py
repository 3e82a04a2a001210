"""The two ways to rewrite a function: as formulas in its arguments, or one line at a time."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import Between, RangedCall
from lastbit._audit.domain.search import Errors, Search
from lastbit._engine.deadline import Deadline
from lastbit._formats import is_complex
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._patches.files import NoPatch
from lastbit._patches.versions import Trace, Version
from lastbit._rewrite.constants import namer_of
from lastbit._rewrite.excerpts import source_of
from lastbit._rewrite.formulas.population import Population
from lastbit._rewrite.generating import generated
from lastbit._rewrite.improving import LONGEST, Change, Improver, searched
from lastbit._rewrite.judging import FormulaJudge, Judge, RangeJudge, SampleJudge
from lastbit._rewrite.placing import Placer, with_shape_of
from lastbit._rewrite.reading import Reading

_WORST_CALLS, _RANDOM_CALLS = 6, 18  # of a range, at which to watch a function's formulas


class Candidate(NamedTuple):
    function: Callable[..., Any]
    source: str
    files: dict[str, tuple[bytes, bytes]] | None = None
    why_no_patch: str = ""


class Attempt(NamedTuple):
    """The `candidates` are the same rewriting, written in different ways, the best way first."""

    judge: Judge
    candidates: list[Candidate]
    obstacles: Sequence[str]


def _of_a_trace(edited: Trace) -> Candidate:
    version, source = edited.version, source_of(edited)
    try:
        return Candidate(version.fun, source, version.changes)
    except NoPatch as why:
        return Candidate(version.fun, source, None, str(why))


def _is_a_formula(reading: Reading) -> bool:
    """Whether each result is elementwise arithmetic on the arguments, all in one dtype."""
    avals, arguments = reading.jaxpr.in_avals + reading.jaxpr.out_avals, set(reading.arguments)
    is_real = all(
        has_float_dtype(a) and not is_complex(a.dtype) and a.dtype.itemsize > 1 for a in avals
    )
    is_closed = all(
        x.leaves and x.leaves <= arguments and x.size <= LONGEST for x in reading.outputs
    )
    return bool(reading.outputs) and is_real and is_closed and len({a.dtype for a in avals}) == 1


def _is_a_definition(fun: Any) -> bool:
    inner = inspect.unwrap(fun) if isinstance(fun, jax.stages.Wrapped) else fun
    is_own = inspect.isfunction(inner) and not hasattr(inner, "__wrapped__")
    return is_own and inner.__name__ != "<lambda>"


@dataclass
class Rewriter:
    """`ranges` has the range of each of the trace's inputs, or None for an array."""

    trace: Trace
    call: RangedCall
    ranges: Sequence[Between | None]
    statics: tuple[Any, Any]
    judges_gradient: bool
    deadline: Deadline

    def attempt(self) -> Attempt:
        reading = Reading(self.trace.jaxpr, namer_of(self.trace))
        if _is_a_formula(reading):
            rows = zip(self.ranges, self.trace.inputs, self.trace.jaxpr.in_avals, strict=True)
            sources = [given or np.asarray(x).astype(aval.dtype) for given, x, aval in rows]
            if not (population := Population(reading.outputs, reading.arguments, sources)).is_empty:
                return self._as_a_formula(reading, population, sources)
        return self._over_ranges(reading) if self.call.ranges else self._at_a_call(reading)

    def _as_a_formula(self, reading: Reading, population: Population, sources: Any) -> Attempt:
        roots = [x for x in dict.fromkeys(reading.outputs) if x.args]
        found = (searched(x, population, True, self.judges_gradient, self.deadline) for x in roots)
        faults = list(filter(None, found))
        changes = [change for change in faults if change.new is not change.old]
        obstacles = ["The search found no better form of it."] * (len(changes) < len(faults))
        if self.deadline.has_passed and faults:
            obstacles = ["The time ran out before the search ended."]
        candidates = self._written(reading, changes, obstacles) if changes else []
        return Attempt(
            FormulaJudge(self.trace, reading.outputs, population, sources), candidates, obstacles
        )

    def _written(
        self, reading: Reading, changes: list[Change], obstacles: list[str]
    ) -> list[Candidate]:
        """As an edit of the source, and as a new function."""
        trace, candidates = self.trace, []
        why = "An edit of the source did not give the same formula."
        try:
            edits = Placer(trace, reading, changes[0].points).edits(*(x[:2] for x in changes))
            candidates.append(_of_a_trace(trace.edited(edits)))
        except NoPatch as error:
            why = str(error)
        forms = {old: with_shape_of(old, new, reading) for old, new, _ in changes}
        try:
            source, function = generated(trace, reading, [forms.get(x, x) for x in reading.outputs])
        except NoPatch as error:
            obstacles += [why, str(error)] * (not candidates)
            return candidates
        if not _is_a_definition(trace.version.original):
            candidates = [candidate._replace(source=source) for candidate in candidates]
        return [*candidates, Candidate(function, source, None, why)]

    def _by_lines(self, reading: Reading, calls: Sequence[Any]) -> tuple[list[Candidate], Improver]:
        """A function whose source cannot be edited is first written anew, if it can be."""
        trace, improver = self.trace, Improver(calls, self.judges_gradient, self.deadline)
        if (edited := improver.improved(trace)) is not trace:
            return [_of_a_trace(edited)], improver
        with contextlib.suppress(NoPatch):
            if improver.obstacles:
                _, function = generated(trace, reading, reading.outputs)
                copy = Version(function).trace(trace.shape, trace.inputs)
                edited = Improver(calls, self.judges_gradient, self.deadline).improved(copy)
                if edited is not copy and edited.result_types == trace.result_types:
                    why = improver.obstacles.pop(0)
                    improver.obstacles.clear()
                    return [_of_a_trace(edited)._replace(why_no_patch=why)], improver
        return [], improver

    # A product may underflow even in the reference, where the sum of its logarithms does not. The
    # rewritten function's own reference then judges both.

    def _at_a_call(self, reading: Reading) -> Attempt:
        candidates, improver = self._by_lines(reading, [self.trace.inputs])
        for fun in [self.trace.version.original, *(x.function for x in candidates)]:
            judge = SampleJudge(self.trace, fun, self.statics, improver.has_where)
            if not judge.doubt:
                return Attempt(judge, candidates, improver.obstacles)
        return Attempt(judge, [], [f"The digits cannot be measured. {judge.doubt}"])

    def _over_ranges(self, reading: Reading) -> Attempt:
        search = Search(Ranged(self.trace.version.original, self.call, self.statics))
        calls = self._calls(search, errors := search.run())
        candidates, improver = self._by_lines(reading, calls)
        if candidates and search.has_doubts(errors):
            other = Search(Ranged(candidates[0].function, self.call, self.statics))
            search = search if other.has_doubts(other.run()) else other
        judge = RangeJudge(self.trace, search, calls * improver.has_where)
        return Attempt(judge, candidates, improver.obstacles)

    def _calls(self, search: Search, errors: Errors) -> list[Any]:
        """The flat inputs at the worst points, and at some others."""
        kinds = ["needless"] * bool(errors.needless.any()) + ["lost"]
        points = [x for kind in kinds for x in search.worst(errors, kind, _WORST_CALLS).points]
        points += [*errors.points[: search.sampled][:_RANDOM_CALLS]]
        splitter = ArgumentSplitter(search.ranged.fun, *self.statics)
        return [splitter.split(*search.call_at(point))[1] for point in points]
