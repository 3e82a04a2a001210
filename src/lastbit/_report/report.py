"""The results of an audit and of a sweep, as data."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lastbit._report.findings import Diagnosis, Finding, Line, Placement, Scope


@dataclass(frozen=True)
class Output:
    """The error of one float leaf of a result. Each maximum is over its elements."""

    path: str
    dtype: np.dtype
    digits: float
    max_abs_error: float
    max_rel_error: float
    max_ulps: float
    _words: int = field(repr=False)
    _full_digits: float = field(repr=False)
    _normwise_digits: float = field(repr=False)
    _elementwise_digits: float = field(repr=False)
    _borrows_scale: bool = field(repr=False)
    # Elements by error in ulps: up to 1/2, 1, 2, 4 and so on; the last counts NaNs and infinities.
    _ulp_counts: tuple[int, ...] = field(repr=False, default=())
    _reference_has_nan: bool = field(repr=False, default=False)

    @property
    def _digits_lost(self) -> float:
        return self._full_digits - self.digits

    @property
    def _has_lost_digits(self) -> bool:
        """A digit, or half of a very narrow dtype's."""
        return self._digits_lost >= min(1, self._full_digits / 2)

    @property
    def _severity(self) -> tuple[bool, float, float]:
        """Sorts leaves from best to worst. A wrong NaN or infinity is worst in any dtype."""
        return math.isinf(self.max_abs_error), self._digits_lost, -self.digits


@dataclass(frozen=True, eq=False)
class ReportData:
    """All that a `lastbit.Report` holds."""

    value: Any = field(repr=False)
    accurate: Any = field(repr=False)
    outputs: tuple[Output, ...]
    _name: str = field(repr=False)
    _differing: tuple[str, ...] = field(repr=False)  # integer and boolean leaves
    _diagnosis: Diagnosis = field(repr=False, default_factory=lambda: Diagnosis("float64"))
    _placement: Placement = field(repr=False, default=Placement())
    # Whole copies of `value` and `accurate`, where those span processes.
    _local: tuple[Any, Any] | None = field(repr=False, default=None)
    args: tuple[Any, ...] | None = field(repr=False, default=None)

    @property
    def verdict(self) -> str:
        """One of "accurate", "expected", "faulty" and "unknown"."""
        if self._diagnosis.verdict:
            return self._diagnosis.verdict
        is_whole = not self._differing and not any(x._has_lost_digits for x in self.outputs)
        return "accurate" if is_whole and self.trusted else "unknown"

    @property
    def metric(self) -> float | None:
        """The value of the audit's `metric`, or None without one."""
        return self._diagnosis.metric

    @property
    def lines(self) -> list[Line]:
        """The error's budget by source line, largest first."""
        return list(self._diagnosis.lines)

    @property
    def scopes(self) -> list[Scope]:
        """The error's budget by scope, largest first."""
        return sorted(self._diagnosis.scopes, key=lambda scope: -scope.share)

    @property
    def platform(self) -> str | None:
        """The platform of the call, such as "cpu". None if a stored report does not say."""
        return self._placement.platform

    @property
    def devices(self) -> tuple[str, ...]:
        """The names of the devices that the call ran on, those of other processes included."""
        return self._placement.devices

    @property
    def process_index(self) -> int | None:
        """The `jax.process_index()` that made the report. None if a stored one does not say."""
        return self._placement.process_index

    @property
    def trusted(self) -> bool:
        """False when the reference did not settle, so that every figure may be wrong."""
        return not self._diagnosis.doubt

    @property
    def findings(self) -> list[Finding]:
        """The lines and arguments at fault, worst first; empty unless something can be mended."""
        return list(self._diagnosis.findings)

    @property
    def _worst(self) -> Output | None:
        return max(self.outputs, key=lambda output: output._severity, default=None)

    @property
    def _fewest_digits(self) -> float:
        """Below `digits` if a narrow leaf lost little and a wide one more.

        None are sure without a trusted reference. A NaN, a wrap and a narrowed argument count too.
        """
        if not self._diagnosis.reference:
            return -math.inf
        if not self.trusted or self._diagnosis.makes_nan:
            return 0.0
        meant = self._diagnosis.meant_digits
        return min([math.inf if meant is None else meant, *(x.digits for x in self.outputs)])

    @property
    def _hidden_fault(self) -> str:
        """Why `_fewest_digits` is below every output's digits, if that is for a NaN or a wrap."""
        diagnosis = self._diagnosis
        if diagnosis.meant_digits is not None:
            return diagnosis.reason
        is_hidden = diagnosis.makes_nan and all(output.digits for output in self.outputs)
        return "The function makes a NaN." * is_hidden

    @property
    def digits(self) -> float:
        """Correct decimal digits of the leaf that lost the most; inf with no float leaf.

        They are NaN if the time ran out before the reference was known.
        """
        if not self._diagnosis.reference:
            return math.nan
        return self._worst.digits if self._worst else math.inf

    @property
    def digits_lost(self) -> float:
        """The digits of that leaf's dtype, less `digits`."""
        if not self._diagnosis.reference:
            return math.nan
        return self._worst._digits_lost if self._worst else 0.0


@dataclass(frozen=True, eq=False)
class SweepRow:
    """A function's error in one dtype. Each error is absolute, and the largest of any element.

    Attributes:
        report: the audit of the call on the rounded inputs.
        total_error: from the result to the exact result for the original inputs.
        input_error: how far rounding the inputs moved the exact result.
        computation_error: from the result to the exact result for the rounded inputs.
        least_error: the total error of the best result that the output's dtype can hold.
    """

    dtype: np.dtype
    report: ReportData = field(repr=False)
    total_error: float
    input_error: float
    computation_error: float
    least_error: float
    _correctly_rounded: bool = field(repr=False)
