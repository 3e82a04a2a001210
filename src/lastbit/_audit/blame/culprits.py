"""The lines that lose far more than an ordinary rounding, and how much of the error is theirs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lastbit._audit.blame.attribution import Attribution, Case
from lastbit._audit.blame.loops import Growth, sites_in
from lastbit._audit.blame.places import CASTS
from lastbit._audit.blame.suspects import ADDITIONS, PRODUCTS, Suspect
from lastbit._audit.referee import FIND_A_BASIS
from lastbit._engine.blocks import callers, is_input
from lastbit._engine.dataflow import spread
from lastbit._engine.observation import GAIN
from lastbit._interpreter.arithmetic import has_float_dtype

_NEGLIGIBLE = 0.02  # of the error
_STRONG_GAIN = 32.0
_FEW_FLIPS, _MANY_DECISIONS = 0.1, 16
_BITS = frozenset({"bitcast_convert_type", "frexp", "_frexp"})
_LINEAR = CASTS | {"neg", "reduce_sum", "psum", "psum_invariant"}
_CURVED = PRODUCTS | frozenset(
    "cos cosh erf erfc exp exp2 lgamma log log2 logistic pow sin sinh sqrt tanh".split()
)


@dataclass(frozen=True)
class Culprit:
    """The sites of one expression: a layer's code runs once for each layer.

    It `is_firm` if it is a fault even where rounding the inputs would cost as much.
    """

    sites: frozenset[int]
    worst: Suspect
    kind: str
    claim: float  # the share of the error that it makes or magnifies
    is_firm: bool = True
    remark: str = ""  # in place of its kind's usual sentence

    @property
    def rank(self) -> float:
        """Of a cancellation in two steps, the one that magnifies more comes first."""
        gain = 1e9 if self.kind == "accumulation" else max(self.worst.run.gain, 2)
        return min(self.claim, 1.0) ** 2 * math.log(gain)


class Lineup:
    def __init__(self, case: Case, found: Attribution) -> None:
        self._case, self._found, self._flow = case, found, case.places.flow
        self.suspects = [Suspect(n, case.places, seen) for n, seen in enumerate(found.sites)]
        self._names = [suspect.site.name for suspect in self.suspects]
        self._in_solvers = {site for solver in case.solvers for site in solver.sites}
        self._residuals = {site for solver in case.solvers for site in solver.residuals}
        # The error that a sum may have before it counts as a long one, in unit roundoffs.
        self._long = 8.0 if case.unit > 2.0**-12 else 64.0

    def groups(self, numbers: Iterable[int]) -> list[list[Suspect]]:
        places, alike = self._case.places, {}
        for n in sorted(numbers):
            key = places.locations[n], places.backward[n], self._names[n], self.suspects[n].dtype
            alike.setdefault(key, []).append(self.suspects[n])
        return list(alike.values())

    def _culprit(self, group: list[Suspect], claim: float, kind: str | None = None) -> Culprit:
        worst = max(group, key=lambda s: (abs(s.seen.magnified), abs(s.seen.share)))
        return Culprit(frozenset(s.number for s in group), worst, kind or worst.kind, claim)

    def losses(self) -> list[Culprit]:
        """Worst first."""
        losing = [s.number for s in self.suspects if s.seen.magnified and self._may_blame(s)]
        found = self._repeated_roundings() + self._narrow_stretches(losing)
        for group in self.groups(losing):
            claim = abs(sum(suspect.seen.magnified for suspect in group))
            if claim >= _NEGLIGIBLE and (culprit := self._judged(self._culprit(group, claim))):
                found.append(culprit)
        merged: dict[frozenset[int], Culprit] = {}  # a cast may spoil several functions' operands
        for culprit in found:
            other = merged.get(culprit.sites)
            merged[culprit.sites] = (
                replace(other, claim=other.claim + culprit.claim) if other else culprit
            )
        return sorted(merged.values(), key=lambda culprit: -culprit.rank)

    def _may_blame(self, suspect: Suspect) -> bool:
        if is_input(suspect.site) or self.has_other_basis(suspect):
            return False
        return suspect.number not in self._residuals or self._case.is_broken

    def has_other_basis(self, suspect: Suspect) -> bool:
        """Whether a decomposition's values are right, and its vectors are other than the true."""
        errors = suspect.seen.errors
        if suspect.site.name not in FIND_A_BASIS | {"qr", "geqrf"} or len(errors) < 2:
            return False
        is_qr = suspect.site.name not in FIND_A_BASIS
        is_finite = suspect.seen.worst is None or math.isfinite(suspect.result.value)
        return is_finite and max(errors) > 0.05 and (is_qr or min(errors) < 1e3 * suspect.unit)

    def _judged(self, culprit: Culprit) -> Culprit | None:
        suspect, kind, name = culprit.worst, culprit.kind, culprit.worst.site.name
        if kind == "accumulation" and suspect.run.error_after < self._long * self._case.unit:
            return None
        if kind not in ("cancellation", "accumulation", "inaccurate primitive", "comparison"):
            return culprit
        upstream = [suspect.number, *self._flow.upstream(culprit.sites)]
        if suspect.is_elementwise and name not in ADDITIONS:
            # A sensitive function cannot be rewritten: the fault is a cast that spoilt its operand.
            casts = self.groups(n for n in upstream[1:] if self._names[n] in CASTS | {"iota"})
            shares = [abs(sum(s.seen.share for s in group)) for group in casts]
            if shares and max(shares) >= culprit.claim / 4:
                cast = self._culprit(casts[shares.index(max(shares))], culprit.claim)
                if cast.worst.is_written_cast:
                    return replace(cast, kind="narrowing cast")
        avals = self._case.places.subject.jaxpr.in_avals
        if not any(has_float_dtype(avals[i]) for n in upstream for i in self._flow.arguments[n]):
            # Constants such as Adam's 0.999 are parameters, and rounding them is no fault.
            return culprit if suspect.run.error_after**2 > self._case.unit else None
        return replace(culprit, is_firm=self._can_be_rewritten(suspect))

    def _can_be_rewritten(self, suspect: Suspect) -> bool:
        """A difference of two products or functions, or of one and a literal, has other forms."""

        def is_formula(sites: frozenset[int]) -> bool:
            return bool(sites) and all(map(is_curved, sites))

        def is_curved(site: int, depth: int = 4) -> bool:
            name, operands = self._names[site], self._flow.operands[site]
            by_literal = name in ("mul", "div") and self.suspects[site].has_literal
            if name not in _LINEAR and not by_literal:
                return name in _CURVED
            sources = frozenset().union(*operands)
            return bool(depth and sources) and all(is_curved(n, depth - 1) for n in sources)

        if suspect.site.name not in ADDITIONS or suspect.run.gain < _STRONG_GAIN:
            return False
        formulas = sum(map(is_formula, suspect.sources))
        return not suspect.site.is_backward and formulas + suspect.has_literal == 2

    def _narrow_stretches(self, losing: Sequence[int]) -> list[Culprit]:
        """The roundings in a dtype narrower than the working one are the doing of the cast to it."""
        narrow = [s for s in self.suspects if s.seen.share and s.unit >= GAIN * self._case.unit]
        claim = abs(sum(s.seen.share for s in narrow))
        casts = self.groups(s.number for s in narrow if s.number in losing)
        if claim < 0.5 or not casts:
            return []
        first = max(casts, key=lambda group: abs(sum(s.seen.magnified for s in group)))
        return [self._culprit(first, claim)]

    def _repeated_roundings(self) -> list[Culprit]:
        """No one step loses much, but a running sum's roundings add up, as a factor's do."""
        found, unit = [], self._case.unit
        added = {s.number for s in self.suspects if s.site.name in ADDITIONS and s.seen.share}
        chained = {n for n in added if added & (self._flow.sources(n) | self._flow.readers[n])}
        groups = [g for g in self.groups(chained) if any(map(self._accumulates, g))]
        shares = [sum(s.seen.share for s in group) for group in groups]
        if groups and abs(sum(shares)) >= 0.25:
            # The same error then passes through all the later additions.
            linked = {s.number for group in groups for s in group}
            linked |= set(spread(linked, lambda n: self._flow.sources(n) & chained))
            claim = abs(sum(self.suspects[n].seen.share for n in linked))
            first = max(groups, key=lambda group: abs(sum(s.seen.share for s in group)))
            # Fewer additions than that cannot have made the error, and only pass it on.
            if sum(self.suspects[n].seen.runs for n in linked) >= self._long:
                culprit = self._culprit(first, claim, "accumulation")
                found.append(replace(culprit, sites=frozenset(linked)))
        for s in self.suspects:
            if s.site.name in ("mul", "div") and s.seen.runs >= 4 and abs(s.seen.share) >= 0.25:
                is_factor = s.literal and abs(abs(s.literal.accurate) - 1) < 1 / 16
                if is_factor and (s.seen.level * unit) ** 2 > unit:
                    found.append(self._culprit([s], abs(s.seen.share), "constant"))
        return found

    def _accumulates(self, suspect: Suspect) -> bool:
        """A state that feeds its own increments is at fault only where they lose half their digits."""
        seen, number, unit = suspect.seen, suspect.number, self._case.unit
        if seen.level < self._long / 4 or seen.addend > 0.5:
            return False
        downstream = {number, *self._flow.downstream([number])}
        in_a_loop = any(site.name in ("scan", "while") for site in callers(suspect.site))
        if in_a_loop:
            is_state = all(sources & downstream for sources in suspect.sources)
        else:
            first, second = ({*s, *self._flow.upstream(s)} for s in suspect.sources)
            is_state = any(
                s and s <= other for s, other in zip(suspect.sources, (second, first), strict=True)
            )
        if not is_state:
            return seen.level >= self._long
        is_absorbed = (2 * seen.addend) ** 2 < unit
        level = max(seen.level, self._found.level)
        return is_absorbed and level >= (self._long if self._long < 64 else 4 * self._long)

    def flip(self, spares_solvers: bool) -> Culprit | None:
        """The decision that most looks like a fault, of those that differ from the true ones.

        A tie among many decisions, or among the results of a model, is ordinary.
        """
        flipped = [s.number for s in self.suspects if s.seen.flipped and s.site.label not in _BITS]
        found = []
        for group in self.groups(
            n for n in flipped if not (spares_solvers and n in self._in_solvers)
        ):
            worst = max(group, key=lambda suspect: suspect.seen.flipped)
            is_one_of_many = worst.site.out_avals[-1].size >= _MANY_DECISIONS
            upstream = {self._names[n] for n in self._flow.upstream([worst.number])}
            if (is_one_of_many and worst.seen.flipped <= _FEW_FLIPS) or "dot_general" in upstream:
                continue
            counts_trips = any(worst.number in sites for sites in self._flow.tests.values())
            sites = frozenset(suspect.number for suspect in group)
            found.append(Culprit(sites, worst, "comparison", 1.0, is_firm=counts_trips))
        return max(found, key=lambda c: (c.is_firm, c.worst.seen.flipped), default=None)

    def instability(self, growth: Growth) -> Culprit:
        groups = self.groups(sites_in(growth.node))
        first = max(groups, key=lambda group: abs(sum(s.seen.share for s in group)))
        return self._culprit(first, 1.0, "instability")

    def likeliest(self) -> Culprit:
        """For a NaN that no line stands out for."""
        worst = max(self.suspects, key=lambda s: (s.kind in ("nan", "overflow"), abs(s.seen.share)))
        return self._culprit([worst], 1.0)
