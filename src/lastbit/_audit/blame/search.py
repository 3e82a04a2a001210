"""Choosing the experiments: a number of them that grows as the logarithm of the sites'."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lastbit._audit.blame.dataflow import Dataflow, union
from lastbit._audit.blame.suspects import ADDITIONS, OUT_OF_RANGE, SUMS, Suspect
from lastbit._audit.blame.switches import CONTRACTED, ON

_MOST_FINDINGS = 5
_NEGLIGIBLE = 1 / 10  # of the whole error


@dataclass(frozen=True)
class Group:
    """The sites of one expression: a layer's code runs once for each layer."""

    sites: int
    worst: Suspect


@dataclass(frozen=True)
class Culprit:
    group: Group
    error: float  # that the output has when it alone rounds, or the lines that feed it
    by_compiler: Literal["", "contracted", "unconfirmed"] = ""


class Search:
    """`measure(sites, mode)` is the output's error, in unit roundoffs, with the others off."""

    def __init__(
        self, groups: Sequence[Group], flow: Dataflow, measure: Callable[[int, int], float]
    ) -> None:
        self._groups = sorted(groups, key=lambda group: -group.worst.suspicion)
        self._flow, self._measure = flow, measure
        self._known: dict[tuple[int, int], float] = {}
        self.budget = 6 + 2 * math.ceil(math.log2(len(groups) + 1))

    def _error(self, groups: Sequence[Group], mode: int = ON) -> float:
        key = union(group.sites for group in groups), mode
        if key[0] and key not in self._known:
            self._known[key] = self._measure(*key)
        return self._known.get(key, 0.0)

    def culprits(self, observed: float, contractible: int) -> tuple[list[Culprit], float]:
        """The culprits, and the error that they leave unexplained."""
        pool = self._groups
        whole = rest = self._error(pool)
        # The program as written may not lose what the compiled one does.
        if whole < max(min(observed / 8, 10), observed / 300):
            sums = [
                replace(g, sites=g.sites & contractible) for g in pool if g.sites & contractible
            ]
            if self._error(sums, CONTRACTED) >= observed / 30:
                group = self._heaviest(sums, CONTRACTED)
                return [Culprit(group, self._error([group], CONTRACTED), "contracted")], whole
            if whole < 10:
                return [], observed
        found: list[Culprit] = []
        while pool and rest > max(whole * _NEGLIGIBLE, 2) and len(found) < _MOST_FINDINGS:
            if found and len(self._known) >= self.budget:
                break
            first = self._heaviest(pool, ON)
            if found and self._error([first]) < min(whole, found[0].error) * _NEGLIGIBLE:
                break  # what is left is spread thin
            group = self._root_cause(first, pool)
            found.append(Culprit(group, max(self._error([first]), self._error([group]))))
            explained = first.sites | group.sites | self._explained_by(group, found[-1].error, rest)
            pool = [g for g in pool if not g.sites & explained]
            rest = self._error(pool)
        return found, rest

    def _heaviest(self, pool: Sequence[Group], mode: int) -> Group:
        """Bisect, with steps that start at the prime suspect and double."""
        error, step = self._error(pool, mode), 1
        while len(pool) > 1:
            step = min(step, len(pool) // 2)
            head, tail = pool[:step], pool[step:]
            of_head = self._error(head, mode)
            # The site that magnifies an error and those that made it cost about the same.
            enough = error / 8 if step == 1 and head[0].worst.magnifies else error / 2
            if of_head >= enough or (of_head > error / 5 and of_head >= self._error(tail, mode)):
                pool, error = head, of_head
            else:
                pool, step = tail, 2 * step
                error = self._known.get((union(g.sites for g in tail), mode), error)
        return pool[0]

    def _root_cause(self, group: Group, pool: Sequence[Group]) -> Group:
        """Whom to name for a costly site: where its operand was spoilt, or its error magnified."""
        kind, error = group.worst.kind, self._error([group])
        before = union(1 << site for site in self._flow.upstream(group.sites))
        if group.worst.magnifies and kind not in OUT_OF_RANGE | {"nan"}:
            if kind != "cancellation" or group.worst.site.name in ADDITIONS | SUMS:
                return group
            # A sensitive function cannot be rewritten: the fault is a cast that spoilt its operand.
            casts = [g for g in pool if g.sites & before and g.worst.is_written_cast]
            return next((g for g in casts[:2] if self._error([g]) >= error / 2), group)
        after = union(1 << site for site in self._flow.downstream(group.sites))
        origins = [g for g in pool if g.sites & before and g.worst.kind in OUT_OF_RANGE]
        if kind in OUT_OF_RANGE:
            return next((g for g in origins[:2] if self._error([g]) >= error / 10), group)
        direct = union(group.worst.sources)
        origins += [g for g in pool if g.sites & direct and g.worst.kind == "narrowing cast"]
        if kind == "nan":
            origins += [g for g in pool if g.sites & before and g.worst.magnifies]
        later = [g for g in pool if g.sites & after and g.worst.magnifies and kind != "nan"]
        for candidate in origins[:2] + later[:2]:
            # Of a cancellation in two steps, the last magnifies the first's error beyond its own.
            if self._error([candidate]) >= error / (100 if candidate.worst.gain > 300 else 10):
                return candidate
        # A decision may flip only on the error of many roundings, which its own switch lacks.
        flips = [g for g in later if g.worst.kind == "comparison"]
        return flips[0] if flips and error > 30 * self._own_error(group) else group

    def _own_error(self, group: Group) -> float:
        return float(max(group.worst.record.error / group.worst.unit, 1))

    def _explained_by(self, group: Group, error: float, rest: float) -> int:
        """The sites that cost digits only because of `group`."""
        worst, related = group.worst, 0
        if (worst.magnifies or worst.kind == "nan") and error >= rest / 8:
            related |= union(1 << site for site in self._flow.upstream(group.sites))
        if worst.kind in OUT_OF_RANGE:
            related |= union(1 << site for site in self._flow.downstream(group.sites))
        if worst.kind == "narrowing cast":  # its readers round the same value again
            readers = (g for g in self._groups if union(g.worst.sources) & group.sites)
            related |= union(g.sites for g in readers if not g.worst.magnifies)
        repeats = {"nan"} | ({worst.kind} & {"overflow", "underflow"})
        return union(
            g.sites
            for g in self._groups
            if g.sites & related and (g.worst.kind in repeats or g.worst.suspicion < 1)
        )
