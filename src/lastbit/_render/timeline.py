"""A row's digits and headroom over the calls, in a bounded amount of memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from lastbit._report.report import ReportData

_MOST_MOMENTS, _MOST_TENSORS = 128, 120


class Source(NamedTuple):
    """An expression. It stands for all its tensors, in every layer that runs it."""

    file: str
    line: int
    column: int | None
    primitive: str
    dtype: str
    backward: bool


class Moment(NamedTuple):
    """The worst of some neighbouring audits."""

    call: int
    digits: float
    headroom: dict[Source, float]  # how often the largest element could double and still fit
    audits: int = 1


class Timeline:
    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self._stride = 1

    def add(self, call: int, report: ReportData) -> None:
        import ml_dtypes

        headroom: dict[Source, float] = {}
        for t in report._diagnosis.tensors:
            if t.largest > 0:
                at = t.location
                source = Source(at.file, at.line, at.column, t.primitive, t.dtype, t.backward)
                bits = math.log2(float(ml_dtypes.finfo(t.dtype).max)) - math.log2(t.largest)
                if math.isfinite(bits):
                    headroom[source] = min(bits, headroom.get(source, math.inf))
        has_nan = any(output._reference_has_nan for output in report.outputs)
        digits = report.digits if report.trusted and not has_nan else min(report.digits, 0.0)
        moment = Moment(call, digits, _tightest(headroom))
        if self.moments and self.moments[-1].audits < self._stride:
            moment = _worst(self.moments.pop(), moment)
        self.moments.append(moment)
        if len(self.moments) >= _MOST_MOMENTS and moment.audits >= self._stride:
            self.moments = list(map(_worst, self.moments[::2], self.moments[1::2]))
            self._stride *= 2

    def in_order(self) -> list[Moment]:
        """A call that turns non-finite is audited late, perhaps after another signature's."""
        return sorted(self.moments, key=lambda moment: moment.call)

    def stored(self) -> list[dict[str, Any]]:
        from lastbit._report.records import encode

        return [
            {
                "call": moment.call,
                "digits": encode(moment.digits),
                "headroom": min(moment.headroom.values(), default=None),
            }
            for moment in self.in_order()
        ]


def _worst(first: Moment, second: Moment) -> Moment:
    both = first.headroom | second.headroom
    least = {source: min(bits, first.headroom.get(source, bits)) for source, bits in both.items()}
    worse = first if first.digits < second.digits or math.isnan(second.digits) else second
    return Moment(worse.call, worse.digits, _tightest(least), first.audits + second.audits)


def _tightest(headroom: dict[Source, float]) -> dict[Source, float]:
    return dict(sorted(headroom.items(), key=lambda item: item[1])[:_MOST_TENSORS])
