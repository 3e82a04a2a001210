"""From a result that lost digits to its findings."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._audit.blame import wording
from lastbit._audit.blame.dataflow import Dataflow, members, union
from lastbit._audit.blame.ledger import Ledger
from lastbit._audit.blame.observation import read
from lastbit._audit.blame.search import Culprit, Group, Search
from lastbit._audit.blame.shadow import Shadow
from lastbit._audit.blame.suspects import ADDITIONS, PRODUCTS, Suspect
from lastbit._audit.blame.switches import Switched
from lastbit._audit.blame.target import Target, distance
from lastbit._audit.experiment import Subject, compiled, wide_context
from lastbit._audit.findings import Finding, Location, Loop, Tensor
from lastbit._audit.locations import library_frames, locate
from lastbit._audit.shards import to_host
from lastbit._formats import FLOAT64
from lastbit._interpreter.arithmetic import has_float_dtype

_MOST_FEEDERS = 4


def _digits(error: float, unit: float) -> float:
    return max(0.0, -math.log10(max(error, unit)))


class Inquiry:
    """The two compiled programs of one jaxpr at one width, and its sites."""

    def __init__(self, subject: Subject, words: int, arrays: Sequence[Any]) -> None:
        shadow = Shadow(words)
        ledger = self._ledger = Ledger(shadow.lost_in)

        def observe(*arrays: Any) -> Any:
            ledger.start()
            subject.interpret(shadow, [shadow.enter(x) for x in arrays], ledger)
            return ledger.finish()

        def experiment(modes: Any, references: Any, units: Any, *arrays: Any) -> jax.Array:
            switched = Switched(words, modes, ledger.numbers, self._products)
            results = subject.interpret(switched, [switched.enter(x) for x in arrays])
            return distance(results, references, units)

        with wide_context():
            jax.eval_shape(lambda *arrays: observe(*arrays), *arrays)
        self._observe, self._experiment = compiled(observe), compiled(experiment)
        self._sites = ledger.sites
        self._flow = Dataflow(subject.jaxpr.jaxpr, ledger.numbers, subject.expansions)
        self._locations = [locate(site) for site in self._sites]
        self._libraries = [library_frames(site) for site in self._sites]
        self._backward = [site.is_backward for site in self._sites]
        self._products = {
            number: position
            for number, site in enumerate(self._sites)
            if site.name in ADDITIONS
            for position, sources in reversed(list(enumerate(self._flow.operands[number])))
            if any(self._sites[source].name in PRODUCTS for source in members(sources))
        }

    def run(
        self, arrays: Sequence[Any], target: Target, step: Callable[[str, float], None]
    ) -> dict[str, Any]:
        """The findings, tensors and loops of a `Diagnosis`."""
        step("following the error through the program", 0.3)
        table, histories = jax.tree.map(to_host, self._observe(*arrays))
        suspects = [
            Suspect(number, site, read(site, row), self._flow.operands[number])
            for number, (site, row) in enumerate(zip(self._sites, table, strict=True))
        ]
        ran = [suspect for suspect in suspects if suspect.record.runs]
        count = itertools.count()

        def measure(sites: int, mode: int) -> float:
            step("trying the suspects", min(0.6 + 0.4 * next(count) / search.budget, 0.99))
            modes = np.zeros(len(suspects), np.int8)
            modes[list(members(sites))] = mode
            return float(self._experiment(modes, target.references, target.units, *arrays))

        # A site in a branch that the reference never takes may still run in an experiment.
        rounding = [suspect for suspect in suspects if not suspect.only_widens]
        search = Search(self._groups(rounding), self._flow, measure)
        contractible = union(1 << number for number in self._products)
        culprits, rest = search.culprits(target.observed, contractible)
        if not culprits and ran:
            culprits, rest = [self._by_elimination(ran, target.observed)], 0.0
        whole = sum(culprit.error for culprit in culprits) + rest
        findings = [
            self._finding(c, c.error / whole if whole else 1.0, suspects, target) for c in culprits
        ]
        return {
            "findings": _merged(findings),
            "tensors": tuple(self._tensor(s) for s in ran if has_float_dtype(s.site.out_avals[0])),
            "loops": tuple(filter(None, map(_loop, self._ledger.loops.values(), histories))),
        }

    def _groups(self, suspects: Sequence[Suspect]) -> list[Group]:
        alike: dict[Any, list[Suspect]] = {}
        for suspect in suspects:
            n = suspect.number
            key = self._locations[n], *self._libraries[n][:1], self._backward[n], suspect.site.name
            alike.setdefault((*key, suspect.dtype), []).append(suspect)
        return [
            Group(union(1 << s.number for s in group), max(group, key=lambda s: s.suspicion))
            for group in alike.values()
        ]

    def _by_elimination(self, suspects: Sequence[Suspect], observed: float) -> Culprit:
        """No experiment repeats the loss, so the compiler made it: name the likeliest place."""
        worst = max(suspects, key=lambda suspect: suspect.suspicion)
        return Culprit(Group(1 << worst.number, worst), observed, by_compiler="unconfirmed")

    def _kind(self, culprit: Culprit) -> str:
        suspect, sites = culprit.group.worst, culprit.group.sites
        if culprit.by_compiler:
            return "compiler"
        repeats = suspect.record.runs * sites.bit_count()
        if suspect.kind == "rounding" and suspect.site.name in ADDITIONS and repeats >= 4:
            return "accumulation"
        if suspect.kind == "cancellation" and _is_inaccurate(suspect):
            return "inaccurate primitive"
        return suspect.kind

    def _finding(
        self, culprit: Culprit, share: float, suspects: Sequence[Suspect], target: Target
    ) -> Finding:
        suspect, kind = culprit.group.worst, self._kind(culprit)
        number, record = suspect.number, suspect.record
        location, library = self._locations[number], self._libraries[number]
        nearby, front = [], 1 << number
        for _ in range(3):
            front = union(union(self._flow.operands[site]) for site in members(front))
            nearby.append({self._sites[site].name for site in members(front)})
        detail = wording.detail(kind, suspect)
        if culprit.by_compiler == "unconfirmed":
            detail = wording.UNCONFIRMED
        elif (
            target.has_wrong_nan and kind != "nan" and (later := self._first_nan(culprit, suspects))
        ):
            line = self._locations[later.number].line
            detail += f" The first {later.result.value} follows on line {line}."
        return Finding(
            kind=kind,
            share=share,
            detail=detail,
            advice=wording.advice(kind, suspect, nearby, library),
            location=location,
            library=library[0] if library else None,
            primitive=suspect.site.label,
            dtype=suspect.dtype.name,
            backward=self._backward[number],
            digits_before=self._digits_before(kind, suspect),
            digits_after=_digits(record.error_after if kind != "compiler" else 1, suspect.unit),
            operands=suspect.operands,
            result=suspect.result,
            fed_by=self._feeders(suspect, suspects),
        )

    def _digits_before(self, kind: str, suspect: Suspect) -> float:
        dtypes = [aval.dtype for aval in suspect.site.in_avals if has_float_dtype(aval)]
        unit = float(jnp.finfo(dtypes[0]).eps) / 2 if dtypes else suspect.unit
        carried = kind == "accumulation" and suspect.site.name in ADDITIONS  # its own earlier error
        return _digits(0 if carried else suspect.record.error_before, unit)

    def _first_nan(self, culprit: Culprit, suspects: Sequence[Suspect]) -> Suspect | None:
        later = (suspects[site] for site in self._flow.downstream(culprit.group.sites))
        return next((suspect for suspect in later if suspect.kind == "nan"), None)

    def _feeders(self, suspect: Suspect, suspects: Sequence[Suspect]) -> tuple[Location, ...]:
        own = self._locations[suspect.number]
        lines: dict[tuple[str, int], Location] = {}
        for site in itertools.islice(self._flow.upstream(1 << suspect.number), 64):
            where = self._locations[site]
            if suspects[site].record.error > 0 and (where.file, where.line) != (own.file, own.line):
                lines.setdefault((where.file, where.line), where)
        return tuple(lines.values())[:_MOST_FEEDERS]

    def _tensor(self, suspect: Suspect) -> Tensor:
        record, number = suspect.record, suspect.number
        return Tensor(
            location=self._locations[number],
            primitive=suspect.site.label,
            dtype=suspect.site.out_avals[0].dtype.name,
            shape=tuple(suspect.site.out_avals[0].shape),
            backward=self._backward[number],
            digits_lost=math.log10(max(record.error / suspect.unit, 1)),
            smallest=record.smallest,
            largest=record.largest,
        )


def _is_inaccurate(suspect: Suspect) -> bool:
    """Whether a function is wrong even for the operands that it really got."""
    site, operands = suspect.site, [np.float64(x.value) for x in suspect.operands]
    plain_function = suspect.is_elementwise and site.name not in ADDITIONS | PRODUCTS
    dtypes = {aval.dtype for aval in site.in_avals + site.out_avals}
    if not plain_function or dtypes != {suspect.dtype} or suspect.dtype == FLOAT64:
        return False
    if len(operands) != len(site.in_avals):
        return False
    with wide_context():
        right = float(site.equation.primitive.bind(*operands, **site.params))
    return abs(suspect.result.value - right) > abs(suspect.result.accurate - right)


def _loop(site: Any, history: np.ndarray) -> Loop | None:
    steps, errors = history[(history[:, 0] > 0) & ~np.isnan(history[:, 1])].T
    lost = np.log10(np.maximum(errors, 1))
    return Loop(locate(site), tuple(map(int, steps)), tuple(lost.tolist())) if len(steps) else None


def _merged(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """One finding for each line, kind and pass, worst first."""
    merged: dict[Any, Finding] = {}
    for finding in findings:
        key = finding.file, finding.line, finding.kind, finding.backward
        earlier = merged.get(key)
        merged[key] = replace(earlier, share=earlier.share + finding.share) if earlier else finding
    return tuple(sorted(merged.values(), key=lambda finding: -finding.share))
