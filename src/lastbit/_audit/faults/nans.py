"""The source of each NaN and inexact infinity that reaches a result.

Each source is patched as its advice says, and the program runs again, until its results are clean.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lastbit._audit.faults import eigenvalues
from lastbit._audit.faults.causes import WRITTEN, Cause, cause_of
from lastbit._audit.faults.incident import Incident
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._audit.faults.limits import misses_the_limit
from lastbit._audit.locations import locate
from lastbit._engine.origins import Origin, Tagging, Witness, origins_in, tagged, value_of
from lastbit._engine.patches import Edit, Patch, edited
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._reference.reference import grouped
from lastbit._report.findings import Finding

_MOST_SOURCES, _MOST_GUESSES = 8, 4
_LIMIT = (
    "But that alone gives a wrong value, since the true result has another limit here. Compute the "
    "small arguments by a Taylor series, in the guard's other branch."
)


@dataclass(frozen=True)
class Source:
    """It is a cause, or else the input at `position`."""

    incident: Incident | None
    cause: Cause | None = None
    position: int = -1


class Hunt:
    _walk: Witness  # the last run

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._nodes = inquiry, inquiry.graph.all_nodes
        self._outputs: list[Any] = []  # of the last run

    def _mended(self, sources: Sequence[Source]) -> tuple[list[Patch], list[Any]]:
        arrays = list(self._inquiry.case.arrays)
        for i in (source.position for source in sources if source.position >= 0):
            arrays[i] = edited(arrays[i], Edit.FILL_NANS, 0.0)
        return [patch for s in sources if s.cause for patch in s.cause.patches], arrays

    def _next(self, known: Sequence[Source]) -> Source | None:
        """The first source that is left, once the `known` ones are mended."""
        patches, arrays = self._mended(known)
        walk = Witness(Tagging(self._inquiry.as_traced(patches)), self._inquiry.case.deadline)
        given = [tagged(x, len(self._nodes) + i) for i, x in enumerate(arrays)]
        outputs = walk.block(self._inquiry.graph.block, given)
        self._walk, self._outputs = walk, list(map(value_of, outputs))
        for origin in origins_in(outputs, are_nans=True):
            return self._source(origin, walk)
        infinite = (
            o for o in origins_in(outputs, are_nans=False) if 0 <= o.root < len(self._nodes)
        )
        incidents = (Incident(self._inquiry, origin, walk.scenes) for origin in infinite)
        return next((Source(x, cause_of(x)) for x in incidents if not x.is_exact), None)

    def _source(self, origin: Origin, walk: Witness) -> Source:
        position = origin.root - len(self._nodes)
        if not 0 <= origin.maker < len(self._nodes):
            return Source(None, position=position)
        incident = Incident(self._inquiry, origin, walk.scenes)
        if incident.is_given and origin.began_as_nan:
            return Source(incident, position=position)
        return Source(incident, cause_of(incident))

    def _behind(self, source: Source, known: Sequence[Source]) -> Source:
        """A function such as `median` writes a NaN because it has seen one, which is the source."""
        incident, walk = source.incident, self._walk
        if not (incident and source.cause and incident.is_constant and not incident.is_exact):
            return source
        made = sorted(i for i, is_nan in walk.scenes if is_nan and i < incident.root.index)
        arrays = enumerate(self._inquiry.case.arrays, len(self._nodes))
        given = [i for i, x in arrays if has_float_dtype(x) and self._inquiry.has_nan(x)]
        for index in [*made[::-1], *given][:_MOST_GUESSES]:
            guess = self._source(Origin(index, index, True), walk)
            left = self._next([*known, guess])
            if left is None or _key(left) != _key(source):
                return guess
        return source

    def sources(self) -> tuple[list[Source], bool]:
        """Also whether mending them leaves the results clean."""
        found: list[Source] = []
        while (source := self._next(found)) and len(found) < _MOST_SOURCES:
            if any(_key(source) == _key(other) for other in found):
                break
            found.append(self._behind(source, found))
        if source is not None:
            return found, False
        # A product mixes its rows' tags, so a NaN that is discarded can hide the real one.
        outputs = self._outputs
        for first in found[:-1]:
            if self._next(others := [s for s in found if s is not first]) is None:
                found, outputs = others, self._outputs
        self._outputs = outputs
        return found, True

    def outcome(self, sources: Sequence[Source]) -> tuple[float | None, bool]:
        """The mended program's digits against its own reference, and whether it misses a limit."""
        inquiry, (patches, arrays) = self._inquiry, self._mended(sources)
        references = inquiry.case.replay(inquiry.exactly(patches), arrays)
        is_guarded = any(patch.edit is Edit.FILL for patch in patches)
        if is_guarded and references and misses_the_limit(inquiry, references):
            return None, True
        values = grouped(inquiry.case.results, self._outputs)
        return min(inquiry.digits(references, values).values(), default=None), False

    def finding(self, source: Source) -> Finding:
        inquiry, incident = self._inquiry, source.incident
        if (cause := source.cause) and incident:
            if cause.has_equal_eigenvalues:
                return eigenvalues.finding_at(inquiry, cause.node, is_exact=True)
            fields: dict[str, Any] = {"iteration": incident.scene.iteration}
            fields |= {"backward": True} if incident.slope_of else {}
            return inquiry.finding(cause.node, cause.kind, cause.detail, cause.advice, **fields)
        if source.position < 0:
            return inquiry.finding(
                None, "nan", "The function returns a NaN that it writes itself.", WRITTEN
            )
        name = inquiry.name(source.position)
        what = f"The argument `{name}`" if name else "An array that the function closes over"
        detail = (
            f"{what} already has a NaN, which reaches the result. The function did not make it."
        )
        advice = "Find where that array was made. If its NaNs mark missing values, replace them "
        advice += "before any arithmetic, as with jnp.where(jnp.isnan(x), 0, x)."
        if incident and (where := incident.discarding):
            detail += (
                f" The `where` on line {locate(where.site).line} discards it, but only in the "
                "forward pass."
            )
        return inquiry.finding(
            inquiry.reader(source.position), "input", detail, advice, argument=name
        )


def _key(source: Source) -> Any:
    return source.cause.patches if source.cause else source.position


@dataclass(frozen=True)
class Nans:
    """The first source `is_discarded` if a `where` drops it, and `is_specific` as its cause is."""

    findings: list[Finding]
    is_specific: bool
    is_discarded: bool


def find(inquiry: Inquiry) -> Nans | None:
    hunt = Hunt(inquiry)
    sources, is_clean = hunt.sources()
    if not sources:
        return None
    is_followed = is_clean and all(not s.cause or s.cause.follows_advice for s in sources)
    digits, is_missed = hunt.outcome(sources) if is_followed else (None, False)
    by_line: dict[Any, Finding] = {}
    for finding in map(hunt.finding, sources):
        if is_followed:
            finding = replace(finding, digits_if_fixed=digits)
        first = by_line.setdefault(key := finding.argument or (finding.file, finding.line), finding)
        if finding.advice not in first.advice and finding.location != first.location:
            detail, advice = f"{first.detail} {finding.detail}", f"{first.advice} {finding.advice}"
            by_line[key] = replace(first, detail=detail, advice=advice)
    findings = [replace(finding, share=1 / len(by_line)) for finding in by_line.values()]
    if is_missed:
        findings = [replace(f, advice=f"{f.advice} {_LIMIT}") for f in findings]
    cause, incident = sources[0].cause, sources[0].incident
    return Nans(findings, not cause or cause.is_specific, bool(incident and incident.discarding))
