"""Assertions that compare a result with an expected one."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from lastbit._reference.leaves import distance, sizes_of
from lastbit.testing._leaves import Leaf, fail, paired
from lastbit.testing._tolerances import Tolerance, canonical, require_bound, tolerance_of_leaf
from lastbit.testing._ulps import leaf_ulps

__tracebackhide__ = __unittest = True

_LISTED = 10  # failing leaves


def assert_all_close(
    actual: Any,
    expected: Any,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
    check_dtypes: bool = True,
    canonicalize_dtypes: bool = True,
    err_msg: str = "",
) -> None:
    """Assert that two pytrees match, with `|actual - expected| <= atol + rtol * |expected|`.

    Args:
        atol, rtol: a number, or a dict by dtype. Each defaults to `tolerance(dtype)`,
            and two dtypes get the looser one.
        check_dtypes: whether the dtypes must be equal.
        canonicalize_dtypes: compare dtypes as JAX makes them under the x64 setting.
        err_msg: added to a failure's message.
    """

    def compare(a: Leaf, e: Leaf) -> str | None:
        bounds = [max(tolerance_of_leaf(x.dtype, tol) for x in (a, e)) for tol in (atol, rtol)]
        return _not_close(a, e, *bounds)

    problems = []
    for path, a, e in paired(actual, expected, err_msg):
        problem = _other_dtype(a, e, canonicalize_dtypes) if check_dtypes else None
        if problem := problem or _mismatch(a, e, compare):
            problems.append(f"{path}: {problem}")
    fail(_first(problems), err_msg)


def assert_ulps(actual: Any, expected: Any, max_ulps: float) -> None:
    """Assert that two pytrees match, to within `max_ulps` of `actual`'s dtypes. See `ulps`."""
    limit = require_bound(max_ulps, "max_ulps")

    def compare(a: Leaf, e: Leaf) -> str | None:
        errors = leaf_ulps(a, e)
        wrong = ~(errors <= limit)
        return describe(a, e, wrong, errors, f"off by more than {limit:g} ulps")

    found = [(path, _mismatch(a, e, compare)) for path, a, e in paired(actual, expected)]
    fail(_first([f"{path}: {problem}" for path, problem in found if problem]))


def assert_dtypes_match(actual: Any, expected: Any, *, canonicalize_dtypes: bool = True) -> None:
    """Assert that two pytrees have the same structure and dtypes."""
    pairs = paired(actual, expected)
    found = [(path, _other_dtype(a, e, canonicalize_dtypes)) for path, a, e in pairs]
    fail(_first([f"{path}: {problem}" for path, problem in found if problem]))


def _first(problems: list[str]) -> list[str]:
    more = len(problems) - _LISTED
    return [*problems[:_LISTED], f"And {more} more."] if more > 0 else problems


def _other_dtype(a: Leaf, e: Leaf, canonicalize: bool) -> str | None:
    def name(x: Leaf) -> str:
        if x.dtype is None:
            return type(x.source).__name__
        return str(canonical(x.dtype) if canonicalize else x.dtype)

    return None if name(a) == name(e) else f"the dtype is {name(a)}, expected {name(e)}."


def _mismatch(a: Leaf, e: Leaf, compare: Callable[[Leaf, Leaf], str | None]) -> str | None:
    """What is wrong with a leaf. Only numbers of the same shape get as far as `compare`."""
    if a.dtype is None or e.dtype is None:
        same = a.dtype is e.dtype and np.array_equal(a.source, e.source)
        return None if same else f"got {a.source!r}, expected {e.source!r}."
    if a.shape != e.shape:
        return f"the shape is {a.shape}, expected {e.shape}."
    if not (a.is_key or e.is_key):
        return compare(a, e)
    if problem := _other_dtype(a, e, canonicalize=False):
        return problem
    wrong = (a.words[0] != e.words[0]).any(axis=tuple(range(len(a.shape), a.words[0].ndim)))
    return describe(a, e, wrong, wrong, "different keys")


def _not_close(a: Leaf, e: Leaf, atol: float, rtol: float) -> str | None:
    with np.errstate(all="ignore"):
        ours, theirs = a.terms(), e.terms()
        errors, sizes = distance(ours, theirs), sizes_of(theirs)
        bounds = float(atol) + np.where(sizes == 0, 0, float(rtol) * sizes)
        wrong = np.array(~(errors <= bounds) | np.isinf(errors))
        if not (a.is_float or e.is_float):  # float64 cannot settle a close call between integers
            for index in map(tuple, np.argwhere((errors > 0) & np.isclose(errors, bounds, 1e-14))):
                x, y = int(a.words[0][index]), int(e.words[0][index])
                wrong[index] = abs(x - y) > Fraction(atol) + Fraction(rtol) * abs(y)
        return describe(a, e, wrong, errors / bounds, f"not within atol={atol:g}, rtol={rtol:g}")


def describe(a: Leaf, e: Leaf, wrong: np.ndarray, badness: np.ndarray, fault: str) -> str | None:
    """How many elements are `wrong`, and the worst of them; None if none is."""
    if not wrong.any():
        return None
    errors = wrong if a.is_key else leaf_ulps(a, e)
    worst = wrong & (badness == np.max(badness[wrong]))  # a bound of 0 makes them all tie
    flat = np.argmax(np.where(worst, errors, -1.0))
    index = tuple(map(int, np.unravel_index(flat, a.shape)))
    lines = [
        f"{np.count_nonzero(wrong)} of {wrong.size} elements are {fault}.",
        f"  worst element  {list(index) if index else 'the only one'}",
        f"  actual         {a.show(index)} ({a.dtype})",
        f"  expected       {e.show(index)} ({e.dtype})",
    ]
    if not a.is_key:
        with np.errstate(all="ignore"):
            error = distance(a.terms(), e.terms())[index]
        lines.append(f"  error          {errors[index]:.7g} ulps, {error:.3g} absolute")
    return "\n".join(lines)
