"""Looking for each kind of fault, and putting its findings beside those of lost digits."""

import contextlib
import math
from dataclasses import replace
from typing import Any

from lastbit._audit.blame import reasons
from lastbit._audit.faults import absorption, eigenvalues, nans, narrowing, wraps
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._engine.deadline import OutOfTime
from lastbit._report.findings import Finding

_MOST_FINDINGS = 5
# A NaN that follows one of these is only its symptom.
_FIRST_CAUSES = ("cancellation", "comparison", "compiler", "constant", "instability", "underflow")


class Search:
    """It starts with what changes the meaning of a program, which is part of measuring it."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._is_late = inquiry, False
        self._first: list[Finding] = []
        self._nans: nans.Nans | None = None
        leaves = (target.leaf for target in inquiry.case.targets.values())
        self._is_finite = all(inquiry.is_finite(leaf.value) for leaf in leaves)
        with self._in_time():
            self._first = narrowing.find(inquiry) or wraps.find(inquiry)
            if not self._is_finite and not any(f.digits_if_fixed for f in self._first):
                self._nans = nans.find(inquiry)

    @contextlib.contextmanager
    def _in_time(self) -> Any:
        try:
            yield
        except OutOfTime:
            self._is_late = True

    def fields(self, known: dict[str, Any], blame: bool) -> dict[str, Any]:
        """Those of a `Diagnosis`, from the ones that the lost digits gave."""
        inquiry, lost = self._inquiry, list(known.get("findings", ()))
        findings = lost
        with self._in_time():
            if lost and (equal := eigenvalues.in_place_of(inquiry, lost[0])):
                findings = [equal]
            findings = self._with_nans(findings)
            if blame and self._is_finite and inquiry.truth.references:
                absorbed = absorption.find(
                    inquiry, {(f.file, f.line) for f in lost if f.kind == "accumulation"}
                )
                lines = {(f.file, f.line) for f in absorbed}
                later = [f for f in findings if (f.file, f.line) not in lines]
                is_first = not findings or not later or later[0] is not findings[0]
                findings = absorbed + later if is_first else later + absorbed
        findings = [*self._first, *findings][:_MOST_FINDINGS]
        fields = known | self._thresholds()
        if findings != lost:
            is_same = lost and findings[0] is lost[0] and known.get("reason")
            reason = known["reason"] if is_same else reasons.fault(findings[0])
            return fields | {"verdict": "faulty", "reason": reason, "findings": tuple(findings)}
        if self._is_late and not lost:
            return fields | {"verdict": "unknown", "reason": reasons.OUT_OF_TIME}
        return fields

    def _thresholds(self) -> dict[str, Any]:
        made = self._nans and any(f.kind != "input" for f in self._nans.findings)
        has_nan = self._inquiry.has_nan(*(t.leaf.value[0] for t in self._targets()))
        return {
            "meant_digits": min((f.digits_after for f in self._first), default=None),
            "makes_nan": bool(has_nan and (made or self._is_late)),
        }

    def _targets(self) -> Any:
        return () if self._is_finite else self._inquiry.case.targets.values()

    def _with_nans(self, lost: list[Finding]) -> list[Finding]:
        if not (found := self._nans):
            return lost
        inquiry, first = self._inquiry, found.findings[0]
        is_wrong = any(math.isinf(t.output.max_abs_error) for t in inquiry.case.targets.values())
        if not lost or not (is_wrong or inquiry.truth.outside):
            return found.findings + lost
        helps = lost[0].digits_if_fixed is not None
        is_elsewhere = lost[0].location != first.location
        is_before = lost[0].kind in _FIRST_CAUSES and (helps or inquiry.truth.outside)
        if found.is_discarded or first.kind == "input" or first.primitive in ("eig", "eigh", "svd"):
            pass
        elif is_before and (is_elsewhere or lost[0].kind != "cancellation"):
            return lost
        elif lost[0].kind != "nan" and not found.is_specific and (helps or first.kind == "overflow"):
            return lost
        if helps and lost[0].kind == "nan" and not is_elsewhere:
            return [_with_either(first, lost[0]), *found.findings[1:]]
        return found.findings


def _with_either(finding: Finding, other: Finding) -> Finding:
    """With the advice of both, and first that which gives more digits."""
    better, worse = sorted((finding, other), key=lambda f: -round(f.digits_if_fixed or 0))
    advice = f"{better.advice} Or {worse.advice[0].lower()}{worse.advice[1:]}"
    if worse.digits_if_fixed is not None:
        advice += f" That gives {worse.digits_if_fixed:.1f} digits."
    return replace(finding, advice=advice, digits_if_fixed=better.digits_if_fixed)
