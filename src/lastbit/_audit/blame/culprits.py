"""The lines that lose far more than an ordinary rounding, and how much of the error is theirs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lastbit._audit.blame.attribution import Attribution, Case
from lastbit._audit.blame.loops import Growth
from lastbit._audit.blame.places import CASTS
from lastbit._audit.blame.suspects import ADDITIONS, MULTIPLICATIONS, Suspect
from lastbit._engine.backward.observation import GAIN
from lastbit._engine.blocks import is_input
from lastbit._engine.dataflow import spread
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._reference.widening import FIND_A_BASIS

_NEGLIGIBLE = 0.02  # of the error
_STRONG_GAIN = 32.0
_BY_THE_STATE = 0.25  # of the error
_SHRINKS = 100.0  # times, from the largest partial sum to the result
_FEW_FLIPS, _MANY_DECISIONS = 0.1, 16
_BITS = frozenset({"bitcast_convert_type", "frexp", "_frexp"})
_LINEAR = CASTS | {"neg", "reduce_sum", "psum", "psum_invariant"}
_CURVED = MULTIPLICATIONS | frozenset(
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
    decides: frozenset[int] = frozenset()  # the sites of the decision that it flips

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
        self._solvers_own = {site for solver in case.solvers for site in solver.own}
        # The error that a sum may have before it counts as a long one, in unit roundoffs.
        self._long = 8.0 if case.unit > 2.0**-12 else 64.0

    def groups(self, numbers: Iterable[int]) -> list[list[Suspect]]:
        places = self._case.places
        alike: dict[object, list[Suspect]] = {}
        for n in sorted(numbers):
            key = places.locations[n], places.backward[n], self._names[n], self.suspects[n].dtype
            alike.setdefault(key, []).append(self.suspects[n])
        return list(alike.values())

    def _culprit(self, group: list[Suspect], claim: float, kind: str | None = None) -> Culprit:
        worst = max(group, key=lambda s: (abs(s.loss), abs(s.seen.share)))
        return Culprit(frozenset(s.number for s in group), worst, kind or worst.kind, claim)

    def losses(self) -> list[Culprit]:
        """Worst first."""
        losing = [s.number for s in self.suspects if s.loss and self._may_blame(s)]
        found = self._running_sums() + self._repeated_factors() + self._narrow_stretches(losing)
        for group in self.groups(losing):
            claim = abs(sum(suspect.loss for suspect in group))
            if claim >= _NEGLIGIBLE and (culprit := self._judged(self._culprit(group, claim))):
                found.append(culprit)
        merged: dict[object, Culprit] = {}
        for culprit in (self._first_outside(c, found) for c in found):
            other = merged.get(key := (culprit.sites, culprit.kind))
            merged[key] = replace(other, claim=other.claim + culprit.claim) if other else culprit
        return sorted(merged.values(), key=lambda culprit: -culprit.rank)

    def _first_outside(self, culprit: Culprit, others: Sequence[Culprit]) -> Culprit:
        """A value that has left the range does so again at each later rounding."""
        if culprit.kind not in ("overflow", "underflow"):
            return culprit
        upstream = set(self._flow.upstream([culprit.worst.number]))
        earlier = [c for c in others if c.kind == culprit.kind and c.worst.number in upstream]
        return replace(min([culprit, *earlier], key=lambda c: c.worst.number), claim=culprit.claim)

    def _may_blame(self, suspect: Suspect) -> bool:
        if is_input(suspect.site) or self.has_other_basis(suspect):
            return False
        return suspect.number not in self._solvers_own or self._case.is_broken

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
        if kind == "constant" and name == "pow" and suspect.error_after**2 < self._case.unit:
            return None  # a rate is a parameter, and its power is that of a rate very near it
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
        """The roundings in a dtype narrower than the working one are charged to the cast to it."""
        narrow = [s for s in self.suspects if s.seen.share and s.unit >= GAIN * self._case.unit]
        claim = abs(sum(s.seen.share for s in narrow))
        casts = self.groups(s.number for s in narrow if s.number in losing)
        if claim < 0.5 or not casts:
            return []
        first = max(casts, key=lambda group: abs(sum(s.seen.magnified for s in group)))
        return [self._culprit(first, claim)]

    def _running_sums(self) -> list[Culprit]:
        """No one addition loses much, but their roundings add up, or their terms slowly cancel."""
        added = {s.number for s in self.suspects if s.site.name in ADDITIONS and s.seen.flow}
        added -= self._solvers_own
        places, flow = self._case.places, self._flow

        def chain(number: int) -> Iterable[int]:
            return spread([number], lambda n: (s for s in flow.sources(n) if s in added))

        def runs(numbers: Iterable[int]) -> int:
            return sum(self.suspects[n].seen.runs for n in numbers)

        found, long = [], []
        for group in self.groups(added):
            last = max(reversed(group), key=lambda suspect: suspect.seen.flow)
            if last.seen.flow < _NEGLIGIBLE or runs(linked := {*chain(group[-1].number)}) < 4:
                continue
            repeats = any(places.locations[n] == places.locations[last.number] for n in linked)
            is_state = self._is_state(last)
            if is_state and self._is_absorbed(last):
                long.append((group, linked))
            elif not is_state and (repeats or last.seen.addend):
                level = max(suspect.seen.level for suspect in group)
                # Fewer additions than that cannot have made the error, and only pass it on.
                if min(level, runs(linked)) >= self._long and last.seen.addend <= 0.5:
                    long.append((group, linked))
                peak = max(suspect.seen.sensitivity for suspect in group)
                shrinks = peak > _SHRINKS * self._found.sensitivity and level > 10 * runs(linked)
                if repeats and shrinks and not any(suspect.loss for suspect in group):
                    culprit = self._culprit(group, min(last.seen.flow, 1.0), "cancellation")
                    found.append(replace(culprit, is_firm=False))
        linked = {n for group, chained in long for n in (*chained, *(s.number for s in group))}
        if abs(sum(s.seen.share for group, _ in long for s in group)) >= 0.25:
            first, _ = max(long, key=lambda item: abs(sum(s.seen.share for s in item[0])))
            claim = abs(sum(self.suspects[n].seen.share for n in linked))
            found.append(
                replace(self._culprit(first, claim, "accumulation"), sites=frozenset(linked))
            )
        return found

    def _is_state(self, suspect: Suspect) -> bool:
        """Whether a running sum feeds its own increments, as an integrator's does."""
        if any(site.name in ("scan", "while") for site in suspect.site.callers()):
            downstream = {suspect.number, *self._flow.downstream([suspect.number])}
            return all(sources & downstream for sources in suspect.sources)
        first, second = suspect.sources
        pairs = ((first, second), (second, first))
        return any(own and own <= {*other, *self._flow.upstream(other)} for own, other in pairs)

    def states_around(self, culprit: Culprit) -> set[int]:
        """The sites that store a loop's state, which the culprit both reads and feeds."""
        cycle = {*self._flow.upstream(culprit.sites)} & {*self._flow.downstream(culprit.sites)}
        return cycle & self._flow.states

    def passes_on_a_state(self, culprit: Culprit) -> bool:
        """Whether the error comes from storing the states around the culprit.

        Each step's input is that rounded state, so no other form of the step would do better.
        """
        shares = [abs(suspect.seen.share) for suspect in self.suspects]
        stored = sum(shares[n] for n in self.states_around(culprit))
        return stored >= _BY_THE_STATE * sum(shares) > 0

    def _is_absorbed(self, suspect: Suspect) -> bool:
        """A state is at fault only where its increments lose half their digits, and that shows."""
        seen, enough = suspect.seen, self._long if self._long < 64 else 4 * self._long
        shows = seen.level >= self._long / 4 and max(seen.level, self._found.level) >= enough
        return shows and (2 * seen.addend) ** 2 < self._case.unit

    def _repeated_factors(self) -> list[Culprit]:
        """A decay rate's rounding is the same at each step, until half the digits are gone."""
        found, unit = [], self._case.unit
        for s in self.suspects:
            if s.site.name in ("mul", "div") and s.seen.runs >= 4 and abs(s.seen.share) >= 0.25:
                is_rate = s.literal and abs(abs(s.literal.accurate) - 1) < 1 / 16
                if is_rate and (s.seen.level * unit) ** 2 > unit:
                    found.append(self._culprit([s], abs(s.seen.share), "constant"))
        return found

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
        groups = self.groups(growth.node.inner_sites)
        first = max(groups, key=lambda group: abs(sum(s.seen.share for s in group)))
        return self._culprit(first, 1.0, "instability")

    def likeliest(self) -> Culprit:
        """For a loss that nothing excuses, and that no line stands out for."""
        worst = max(self.suspects, key=lambda s: (s.kind in ("nan", "overflow"), abs(s.seen.share)))
        return self._culprit([worst], 1.0)
