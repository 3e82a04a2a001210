"""Choosing what to examine of a call, and by which reference."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lastbit._audit.blame import notes, reasons
from lastbit._audit.blame.attribution import (
    Attribution,
    Case,
    ShadowRun,
    follow,
    gaps_of,
    shadow_of,
)
from lastbit._audit.blame.budget import budget_of
from lastbit._audit.blame.conditioning import chaos_of
from lastbit._audit.blame.culprits import Lineup
from lastbit._audit.blame.explanation import out_of_range
from lastbit._audit.blame.loops import solvers_of
from lastbit._audit.blame.places import Places, working_dtype
from lastbit._audit.blame.replays import sites_to_widen
from lastbit._audit.blame.verdict import SHORT, Judge, working_digits
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._engine.subject import Subject, wide_context
from lastbit._engine.values import program_of
from lastbit._engine.walk import LongLoops
from lastbit._formats import precision
from lastbit._formats.simulated import Narrow
from lastbit._interpreter.sites import Site
from lastbit._reference.metrics import Metric
from lastbit._reference.movement import Result
from lastbit._reference.reference import HUGE, Truth, grouped
from lastbit._reference.target import Target

_MOST_PARTS = 4
_LITTLE = 0.1  # of the error


@dataclass
class Measured:
    """A call whose errors are known. `differing` are the other results that rounding changed."""

    arrays: Sequence[Any]
    truth: Truth
    targets: Mapping[int, Target]
    differing: Sequence[int]
    metric: Metric | None
    shadow: ShadowRun | None
    long_loops: LongLoops
    is_at_a_root: bool = False


class Examiner:
    def __init__(self, subject: Subject, results: Sequence[Result]) -> None:
        self._subject, self._results = subject, results
        self._parts: dict[tuple[int, ...], Places] = {}

    @functools.cached_property
    def whole(self) -> Places:
        return Places(self._subject.for_experiments())

    @functools.cached_property
    def _dtype(self) -> Narrow:
        return working_dtype(self._subject.graph.nodes)

    @functools.cached_property
    def _dtypes(self) -> list[Narrow]:
        """For each result. It is narrower if that depends on factors which the device rounds."""
        rounded, flow = self.whole.rounded_factors, self.whole.flow
        dtypes = [self._dtype] * len(self._results)
        for format in sorted(set(rounded.values()), key=precision, reverse=True):
            products = [n for n in rounded if rounded[n] == format]
            reached = {*products, *flow.downstream(products)}
            for i, words in enumerate(grouped(self._results, flow.outputs)):
                if reached & words[0]:
                    dtypes[i] = min(dtypes[i], format, key=precision)
        return dtypes

    def examine(
        self, measured: Measured, deadline: Deadline, step: Callable[[str, float], None]
    ) -> dict[str, Any]:
        """The fields of a `Diagnosis` that blame fills in, as far as the time allows."""
        fields = self._examined(measured, deadline, step)
        if outside := measured.truth.outside:
            fields |= out_of_range(self.whole, *outside)
        return fields

    def whole_case(self, measured: Measured, deadline: Deadline) -> Case:
        """With every result, and no worst one."""
        self.whole.subject.graph.spread_like(measured.arrays)
        words = _useful_words(measured.truth)
        known = self.whole, (), self._results, measured.arrays, words
        unit = 2.0 ** -precision(self._dtype)
        return Case(
            *known,
            measured.targets,
            {},
            None,
            unit,
            self._dtype,
            False,
            deadline,
            words,
            measured.long_loops,
        )

    def _examined(
        self,
        measured: Measured,
        deadline: Deadline,
        step: Callable[[str, float], None],
        by_hardware: bool = True,
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        targets = measured.targets.values()
        is_exact = not measured.differing and not any(t.output.max_abs_error for t in targets)
        try:
            with wide_context():
                step("listing the lines", 0.3)
                deadline.check()
                case = self._case(measured, deadline, by_hardware)
                fields["notes"] = tuple(notes.integer_roundings(case.places.subject))
                step("running each line both ways", 0.35)
                run = shadow_of(case, measured.shadow)
                eager = _short_when_eager(case, run)
                if is_exact:
                    fields["notes"] += _eager_note(case, eager, run, None)
                    return fields
                found = gaps_of(case, run)
                found.chaos = chaos_of(case, found)
                step("following the error to its lines", 0.55)
                follow(case, run, found, bool(measured.differing))
                if case.dtype != self._dtype and _is_beside_the_products(case, found):
                    return self._examined(measured, deadline, step, by_hardware=False)
                fields |= budget_of(case.places, found, case.dtype)
                fields["notes"] += _eager_note(case, eager, run, found)
                step("weighing the suspects", 0.8)
                has_flips = bool(measured.differing)
                fields |= Judge(
                    case, found, measured.truth, has_flips, measured.is_at_a_root
                ).fields()
        except OutOfTime:
            if any(t.output._has_lost_digits for t in targets) or measured.differing:
                fields |= {"verdict": "unknown", "reason": reasons.OUT_OF_TIME}
        return fields

    def sites_at_fault(self, measured: Measured) -> list[Site]:
        """Those that the findings would advise to widen."""
        with wide_context():
            case = self._case(measured, Deadline())
            run = shadow_of(case, None)
            follow(case, run, found := gaps_of(case, run), bool(measured.differing))
            culprits, _ = Judge(
                case, found, measured.truth, bool(measured.differing), False
            ).weigh()
            numbers = set().union(*(sites_to_widen(case, found, culprit) for culprit in culprits))
        return [case.places.nodes[n].site for n in numbers]

    def is_chaotic(self, measured: Measured, deadline: Deadline) -> bool:
        """Whether chaos takes all the program's digits, which float64 is enough to see."""
        with wide_context():
            case = self._case(measured, deadline)
            measured.shadow = shadow_of(case, measured.shadow)
            chaos = chaos_of(case, gaps_of(case, measured.shadow))
        return chaos is not None and chaos.gone <= chaos.steps

    def _case(self, measured: Measured, deadline: Deadline, by_hardware: bool = True) -> Case:
        """The budget is that of the leaves that fall short of the working dtype, if any do."""
        targets, has_rounded = measured.targets, by_hardware and self.whole.rounded_factors
        dtypes = self._dtypes if has_rounded else [self._dtype] * len(self._results)
        short = {
            i: working_digits(t.output, dtypes[i]) - t.output.digits for i, t in targets.items()
        }
        broken = [i for i, t in targets.items() if math.isinf(t.output.max_abs_error)]
        chosen = broken or [i for i in targets if short[i] >= SHORT]
        chosen = chosen or [i for i, t in targets.items() if t.output.max_abs_error]
        chosen.sort(key=lambda i: (-short[i], -targets[i].output.max_ulps))
        places, kept = self._part(chosen, targets)
        places.subject.graph.spread_like(measured.arrays)
        chosen = [i for i in chosen if i in kept]
        whole = sum(10 ** short[i] for i in chosen)
        worst, solvers = targets[chosen[0]] if chosen else None, solvers_of(places)
        dtype = dtypes[chosen[0]] if chosen else min(dtypes, key=precision, default=self._dtype)
        return Case(
            places,
            solvers,
            [self._results[i] for i in kept],
            measured.arrays,
            _narrowest_that_shows(measured.truth, {i: targets[i] for i in chosen}, bool(solvers)),
            {kept.index(i): target for i, target in targets.items() if i in kept},
            {kept.index(i): 10 ** short[i] / whole for i in chosen},
            kept.index(chosen[0]) if chosen else None,
            10 ** -working_digits(worst.output, dtype) if worst else 2.0 ** -precision(dtype),
            dtype,
            measured.metric is not None and measured.metric.given == "kl",
            deadline,
            _useful_words(measured.truth),
            measured.long_loops,
        )

    def _part(self, ranked: list[int], targets: Mapping[int, Target]) -> tuple[Places, list[int]]:
        """Of results as large as a model's gradient, only the worst few are computed again."""
        sizes = {i: target.leaf.value[0].size for i, target in targets.items()}
        if sum(sizes.values()) <= HUGE or len(sizes) == 1 or not ranked:
            return self.whole, list(range(len(self._results)))
        totals = itertools.accumulate(sizes[i] for i in ranked)
        kept = sorted(ranked[: max(1, sum(total <= HUGE // 4 for total in totals))])
        if tuple(kept) not in self._parts:
            used = [i in kept for i, r in enumerate(self._results) for _ in range(r.words)]
            self._parts = dict(list(self._parts.items())[1 - _MOST_PARTS :])
            self._parts[tuple(kept)] = Places(self._subject.for_experiments(used))
        return self._parts[tuple(kept)], kept


def _is_beside_the_products(case: Case, found: Attribution) -> bool:
    """Whether other lines make the error, so that the products' format does not excuse it."""
    shares = [abs(seen.share) for seen in found.sites]
    return sum(shares[n] for n in case.places.rounded_factors) < _LITTLE * sum(shares)


def _short_when_eager(case: Case, run: ShadowRun) -> dict[int, float]:
    """The digits of the leaves that are right as compiled, but not site by site."""
    results = grouped(case.results, run.outputs)
    short: dict[int, float] = {}
    for i, target in case.targets.items():
        enough = working_digits(target.output, case.dtype)
        if target.output.digits > enough - SHORT and target.scale > target.leaf.noise:
            digits = target.digits(target.gap(list(map(program_of, results[i]))).largest)
            short |= {i: digits} if digits < enough - 1 - SHORT else {}
    return short


def _eager_note(
    case: Case, short: Mapping[int, float], run: ShadowRun, found: Attribution | None
) -> tuple[str, ...]:
    """Site by site, a program rounds as it does eagerly. But JAX always compiles a loop."""
    if not short:
        return ()
    worst = min(short, key=short.__getitem__)
    if found is None or list(case.weights) != [worst]:
        case = replace(case, weights={worst: 1.0}, worst=worst)
        run = shadow_of(case, run)
        follow(case, run, found := gaps_of(case, run), has_flips=False)
    lineup = Lineup(case, found)
    culprit = lineup.flip(False) if found.is_by_decisions else None
    suspect = (culprit or next(iter(lineup.losses()), None) or lineup.likeliest()).worst
    site, is_meant = suspect.site, notes.is_magic_rounding(case.places.nodes[suspect.number])
    is_looped = any(caller.name in ("scan", "while") for caller in site.callers())
    return () if is_looped or is_meant else (notes.eager(short[worst], site),)


def _useful_words(truth: Truth) -> int:
    """More words are no use to a reference that they did not settle."""
    return _useful_words(truth.narrower) if truth.doubt and truth.narrower else truth.words


def _narrowest_that_shows(truth: Truth, targets: Mapping[int, Target], has_solver: bool) -> int:
    """Blame needs a reference far better than the program, not one right to its last digit.

    Where the program has no digits left, one is far better. A solver's digits stop at its
    tolerance in any width, unless it follows the reference step for step.
    """
    while truth.narrower and targets:
        for i, target in targets.items():
            digits = target.digits(target.gap(truth.narrower.references[i]).largest)
            own = target.output.digits
            enough = 1 if own < 0.5 or has_solver else own + 3
            if digits < min(enough, target.output._full_digits - 0.5):
                return truth.words
        truth = truth.narrower
    return truth.words
