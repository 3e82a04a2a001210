"""The patches that would mend a function, for `lastbit fix`: a rewriting, and a plan's casts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from lastbit import _compat
from lastbit._audit.report import Report
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.sites import sites_of, work
from lastbit._rewrite.result import Rewrite
from lastbit._tuning.plan import Plan

_AS_GOOD = 0.5  # digits


class Fix(NamedTuple):
    """A patch, with the audit of a copy of the module that has it."""

    result: Rewrite | Plan
    function: Callable[..., Any]
    report: Report

    def work(self, kwargs: dict[str, Any]) -> float:
        """The operations and the bytes of the patched function, at the audited arguments."""
        shape, inputs = ArgumentSplitter(self.function).split(self.report.args or (), kwargs)
        jaxpr = _compat.without_dead_code(jax.make_jaxpr(shape.flat(self.function))(*inputs))
        return sum(work(site) for site in sites_of(jaxpr) if not any(site.inner_sites()))


def helps(before: Report, after: Report) -> bool:
    """A patch for a function with no fault mends its gradient, which the search has judged."""
    is_sound = after.verdict in ("accurate", "expected")
    if before.metric is not None and after.metric is not None and after.metric < before.metric:
        return after.trusted
    if before.verdict == "faulty":
        return is_sound or (after.trusted and after.digits > before.digits + _AS_GOOD)
    return after.trusted and not after.digits < before.digits - _AS_GOOD


def is_enough(report: Report, digits: float | None, tolerance: float | None) -> bool:
    if tolerance is not None and not (report.metric or 0) <= tolerance:
        return False
    if digits is not None:
        return report.digits >= digits
    return tolerance is not None or report.verdict in ("accurate", "expected")


def cheapest(
    fixes: Sequence[Fix], digits: float | None, tolerance: float | None, kwargs: dict[str, Any]
) -> Fix:
    """Of those that are enough, or else of those that are about as good as the best."""
    enough = [fix for fix in fixes if is_enough(fix.report, digits, tolerance)]
    if digits is None and tolerance is None or not enough:
        enough = enough or list(fixes)
        best = min(fix.report.digits_lost for fix in enough)
        enough = [fix for fix in enough if not fix.report.digits_lost > max(best + _AS_GOOD, 1)]
    return min(enough, key=lambda fix: fix.work(kwargs) if len(enough) > 1 else math.inf)
