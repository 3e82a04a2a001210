"""`assert_accurate`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lastbit._audit.audit import audit
from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import RangedCall, has_range
from lastbit._audit.domain.search import Search
from lastbit._audit.domain.survey import arguments_at, candidates
from lastbit._audit.report import Report
from lastbit._render import ranges
from lastbit._report.report import Output
from lastbit.testing._assertions import describe
from lastbit.testing._leaves import fail, paired
from lastbit.testing._tolerances import require_bound
from lastbit.testing._ulps import leaf_ulps

__tracebackhide__ = __unittest = True


def assert_accurate(
    fun: Callable[..., Any], *args: Any, digits: float | None = None, max_ulps: float | None = None
) -> None:
    """Assert that `jax.jit(fun)(*args)` is near its value without rounding error.

    A failure shows the audit, with the line that lost the digits. An audit that is not
    trusted fails too, as does an integer or boolean result that rounding has changed. An
    integer that wraps and an argument that JAX narrows count as error.

    With a `lastbit.between` for an argument, a seeded search looks for an input that fails, and
    judges each element by its own size. A failure shows that input.

    Args:
        digits: the correct decimal digits that every float leaf must have.
        max_ulps: the error that every element may have. With neither, no leaf may lose
            a digit, or half of the digits of a float8.
    """
    for name, bound in (("digits", digits), ("max_ulps", max_ulps)):
        if bound is not None:
            require_bound(bound, name)
    elementwise = max_ulps is not None or has_range(args)
    for heading, given in _inputs(fun, args):
        report = audit(fun, blame=False, elementwise=elementwise)(*given)
        if problems := _problems(report, digits, max_ulps, has_range(args)):
            fail([*heading, *problems, "", str(audit(fun, elementwise=elementwise)(*given))])


def _inputs(fun: Callable[..., Any], args: Any) -> Iterator[tuple[list[str], Any]]:
    """The arguments to check, each with the lines that lead its failure."""
    if not has_range(args):
        yield [], args
        return
    search = Search(Ranged(fun, RangedCall(args, {})))
    errors = search.run()
    for point in candidates(search, errors, search.worst(errors).points[0]):
        heading = f"It fails at {ranges.point(arguments_at(search, point))}."
        yield [heading], search.call_at(point)[0]


def _shortfall(
    output: Output, digits: float | None, max_ulps: float | None, by_element: bool
) -> str | None:
    found = output.digits if by_element else output._normwise_digits
    has = f"has {found:.2f} correct digits of {output._full_digits:.2f}"
    error = f"is off by up to {output.max_ulps:.7g} ulps"
    if digits is not None and not found >= digits:
        return f"{has}, and needs {digits:g}. It {error}."
    if max_ulps is not None and not output.max_ulps <= max_ulps:
        return f"{error}, and max_ulps is {max_ulps:g}."
    if digits is None and max_ulps is None and output._has_lost_digits:
        return f"{has}. It {error}."
    return None


def _is_unmeant(report: Report, digits: float | None, max_ulps: float | None) -> bool:
    """Whether a wrap or a narrowed argument leaves too few digits."""
    if (left := report._diagnosis.meant_digits) is None:
        return False
    if not left or (digits is None and max_ulps is None):
        return True
    full = max((output._full_digits for output in report.outputs), default=math.inf)
    is_far = max_ulps is not None and 10 ** (full - left) / 2 > max_ulps
    return is_far or (digits is not None and left < digits)


def _problems(
    report: Report, digits: float | None, max_ulps: float | None, by_element: bool
) -> list[str]:
    if not report.trusted:
        return ["The audit is not trusted, so the accuracy is unknown."]
    pairs = [pair for pair in paired(report.value, report.accurate) if pair[1].dtype is not None]
    floats = [(a, e) for _, a, e in pairs if a.is_float]
    problems = [f"result{path} was changed by rounding." for path in report._differing]
    if _is_unmeant(report, digits, max_ulps):
        problems.append(report._diagnosis.reason)
    if not any(a.words[0].size for _, a, _ in pairs) and len(report.outputs) == len(floats):
        problems.append("The function returns no number, so there is nothing to check.")
    for output, (a, e) in zip(report.outputs, floats, strict=False):
        if output._reference_has_nan and np.isnan(e.terms()[0]).all():
            problems.append(f"result{output.path} is NaN even without rounding error.")
        elif shortfall := _shortfall(output, digits, max_ulps, by_element):
            errors = leaf_ulps(a, e)
            detail = describe(a, e, errors > 0, errors, "not correctly rounded")
            problems.append(f"result{output.path} {shortfall} {detail or ''}".rstrip())
    for output in report.outputs[len(floats) :]:  # the state that an nnx step changes
        if shortfall := _shortfall(output, digits, max_ulps, by_element):
            problems.append(f"result{output.path} {shortfall}")
    return problems
