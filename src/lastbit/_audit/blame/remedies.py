"""Advice for lost digits. Each piece is followed in a replay, and is given only if it helps.

A rewriting is followed by running just the sites that it replaces without rounding. A wider dtype
is followed by running the culprit's lines in that dtype.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from lastbit._audit.blame import wording
from lastbit._audit.blame.attribution import Case
from lastbit._audit.blame.culprits import Culprit
from lastbit._audit.blame.formulas import formulas_for
from lastbit._audit.blame.places import CASTS
from lastbit._audit.blame.suspects import SUMS
from lastbit._engine.kernels import Mode
from lastbit._engine.patches import Edit, Patch
from lastbit._engine.replay import Replay

_HELPS = 0.2  # digits
_ENOUGH, _ENOUGH_WIDER = 0.3, 0.7  # of what the widest fix gains, for a rewriting and for a dtype
_PAIRS = "pairs (lastbit.doubledouble)"


@dataclass(frozen=True)
class Remedy:
    advice: str
    sites: frozenset[int] = frozenset()
    mode: Mode = Mode.WIDE
    patches: tuple[Patch, ...] = ()
    wider: str = ""  # the dtype that it advises
    kind: str = ""  # in place of the culprit's
    digits: float | None = None


class Clinic:
    """`sites` are the lines around the culprit, and `others` those around the other culprits."""

    def __init__(
        self, case: Case, culprit: Culprit, sites: frozenset[int], others: frozenset[int]
    ) -> None:
        if not case.places.subject.graph.has_loops:  # which would be dear to compile again
            case = replace(case, words=case.true_words)
        self._case, self._culprit, self._others = case, culprit, others
        self._extents = list(
            dict.fromkeys([sites, sites | {*case.places.flow.upstream(culprit.sites)}])
        )
        self._beside: frozenset[int] = frozenset()
        self._digits = functools.cache(self._replayed)

    def untested(self) -> Remedy:
        """Where there is no float result to measure, or no time."""
        return next(self._widenings(self._extents[-1]))

    def remedy(self) -> Remedy:
        case = self._case
        if case.worst is None:
            return self.untested()
        before = case.targets[case.worst].output.digits
        for beside in dict.fromkeys([frozenset(), self._others]):
            self._beside = beside
            for sites in self._extents:
                best = self._digits(sites, Mode.WIDE, (), self._beside)
                if best >= before + _HELPS:
                    return self._simplest(sites, before, best)
        return Remedy(self._hopeless())

    def _replayed(
        self, sites: frozenset[int], mode: Mode, patches: tuple[Patch, ...], beside: frozenset[int]
    ) -> float:
        case = self._case
        modes = np.full(len(case.places.nodes), Mode.TRACED, np.int8)
        modes[list(beside)], modes[list(sites)] = Mode.WIDE, mode
        results = case.replay(replace(Replay.fixed(case.words, modes), patches=patches))
        return case.targets[case.worst or 0].digits(case.gap(results, rounded=True).largest)

    def _simplest(self, sites: frozenset[int], before: float, best: float) -> Remedy:
        def tried(remedy: Remedy) -> Remedy:
            digits = self._digits(remedy.sites, remedy.mode, remedy.patches, self._beside)
            return replace(remedy, digits=digits)

        def is_enough(remedy: Remedy) -> bool:
            share = _ENOUGH_WIDER if remedy.wider else _ENOUGH
            return (remedy.digits or 0) >= min(before + max(_HELPS, share * (best - before)), best)

        def candidates() -> Iterator[Remedy]:
            yield from self._rewritings()
            yield from self._widenings(sites)

        # The last is the widest fix itself.
        found = next(filter(is_enough, map(tried, candidates())))
        if found.wider and (lines := self._other_lines(sites)):
            found = replace(found, advice=f"{found.advice} {wording.also_wide(lines)}")
        if self._beside:
            found = replace(found, advice=f"{found.advice} {wording.TOGETHER}")
        return found

    def _other_lines(self, sites: frozenset[int]) -> set[int]:
        locations = self._case.places.locations
        own = locations[self._culprit.worst.number]
        return {locations[n].line * (locations[n].file == own.file) for n in sites} - {own.line}

    def _rewritings(self) -> Iterator[Remedy]:
        culprit, places = self._culprit, self._case.places
        if culprit.kind == "cancellation":
            for advice, depth in formulas_for(culprit.worst):
                yield Remedy(advice, self._within(depth))
        if culprit.kind == "accumulation" and culprit.worst.site.name in SUMS:
            advice = wording.advice("accumulation", culprit.worst, self._dtypes()[0][0])
            yield Remedy(advice, culprit.sites, Mode.SUM)
        if culprit.kind == "instability":
            states = (places.nodes[n] for n in places.flow.states)
            squares = (n for n in states if _is_square_matrix(n.site.out_avals[0].shape))
            if patches := tuple(Patch(node.index, Edit.SYMMETRISE) for node in squares):
                yield Remedy(wording.SYMMETRISE, patches=patches)

    def _within(self, depth: int) -> frozenset[int]:
        """The culprit's sites, and those up to so many steps before them. A cast is no step.

        Their derivatives come with them.
        """
        places, own = self._case.places, self._culprit.worst.site.own_frame
        front = [n for n in self._culprit.sites if places.nodes[n].site.own_frame == own]
        steps = dict.fromkeys(front, 0)
        for site in front:
            for source in places.flow.sources(site) - steps.keys():
                if (taken := steps[site] + (places.nodes[source].site.name not in CASTS)) <= depth:
                    steps[source] = taken
                    front.append(source)
        replaced = {places.nodes[n].site.own_frame for n in steps}
        backward = (node for node in places.nodes if places.backward[node.number])
        return frozenset({*steps, *(n.number for n in backward if n.site.own_frame in replaced)})

    def _dtypes(self) -> list[tuple[str, Mode]]:
        """Those that are wider than the culprit's, up to the reference's."""
        size, words = self._culprit.worst.dtype.itemsize, self._case.words
        found = [("float32", Mode.SINGLE)] * (size < 4)
        if words == 1:
            return [*found, ("float64", Mode.WIDE)]
        found += [("float64", Mode.DOUBLE)] * (size < 8)
        pairs = _PAIRS if size == 8 else f"float64 {_PAIRS}"
        if words == 2:
            return [*found, (pairs, Mode.WIDE)]
        return [
            *found,
            (pairs, Mode.PAIR),
            ("four float64 words (lastbit.doubledouble)", Mode.WIDE),
        ]

    def _widenings(self, sites: frozenset[int]) -> Iterator[Remedy]:
        suspect, kind = self._culprit.worst, self._culprit.kind
        if kind == "accumulation" and suspect.site.name in SUMS:
            kind = "rounding"  # since a wider accumulator was no help
        for wider, mode in self._dtypes():
            advice = wording.advice(kind, suspect, wider)
            yield Remedy(advice, sites, mode, wider=wider, kind=kind)

    def _hopeless(self) -> str:
        target = self._case.targets[self._case.worst or 0]
        if target.scale > float(jnp.finfo(target.leaf.dtype).max):
            return wording.beyond_the_result(target.leaf.dtype, target.scale, self._culprit.worst)
        return wording.NO_HELP


def _is_square_matrix(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[-1] == shape[-2] > 1
