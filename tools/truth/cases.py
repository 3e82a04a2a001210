"""What a case is, and how its audit is judged."""

import itertools
import pkgutil
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import mpmath
import numpy as np

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 1200  # so that a naive formula is right down to 1e-300
RIGHT, ADMITTED, WRONG = "right", "says it is not", "wrong"
_ULPS = 2


@dataclass(frozen=True)
class Case:
    """`call(function, *arrays)` uses the function. The `oracle` takes those arrays as mpmath's."""

    name: str
    oracle: Callable[..., Any]
    points: Sequence[Sequence[Any]]
    call: Callable[..., Any] = lambda function, *args: function(*args)

    @property
    def function(self) -> Any:
        """None if this release of JAX lacks it."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return pkgutil.resolve_name(f"jax.{self.name}")
        except (AttributeError, ImportError):
            return None


def cases(module: str, table: Iterable[tuple[Any, ...]]) -> list[Case]:
    """Each row starts with the names that share the rest."""
    return [Case(f"{module}.{name}", *rest) for names, *rest in table for name in names.split()]


def grid(*axes: Iterable[Any]) -> list[tuple[Any, ...]]:
    return list(itertools.product(*axes))


def each(fun: Callable[..., Any]) -> Callable[..., Any]:
    return np.vectorize(fun, otypes=[object])


def briefly(fun: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that mpmath computes to relative precision, but slowly."""
    return mp.workprec(200)(fun)


def inverse(fun: Callable[[Any], Any], value: Any, low: Any, high: Any) -> Any:
    """By bisection in asinh(x / 1e-400), which finds a root of any size to 100 bits."""
    unit = mp.mpf(10) ** -400
    low, high, rises = mp.asinh(low / unit), mp.asinh(high / unit), fun(high) > fun(low)
    for _ in range(115):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if (fun(mp.sinh(middle) * unit) < value) == rises else (low, middle)
        )
    return mp.sinh(low) * unit


def _in_dtype(x: Any, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(np.result_type(dtype, 1j) if np.iscomplexobj(x) else dtype)


def _exactly(x: np.ndarray) -> Any:
    return each(mp.mpmathify)(x.astype(complex if np.iscomplexobj(x) else float))[()]


def _is_right(found: Any, true: Any, info: Any, slack: float) -> bool:
    parts = [(found.real, mp.re(true)), (found.imag, mp.im(true))]
    if mp.isnan(true) or np.isnan(found):
        return bool(mp.isnan(true) and np.isnan(found))
    if np.isinf(found):
        return any(np.isinf(x) and mp.mpf(np.sign(x).item()) * y > info.max for x, y in parts)
    floor = info.tiny if info.bits == 64 else info.smallest_subnormal
    error = abs(mp.mpmathify(complex(found)) - true)
    return bool(error <= _ULPS * float(info.eps) * abs(true) + max(float(floor), slack))


def outcomes(case: Case, dtype: np.dtype) -> list[tuple[str, str]]:
    """The outcome at each point that `dtype` can hold, and what was found there."""
    function, found = case.function, []
    audited = lb.audit(lambda *args: case.call(function, *args), blame=False)
    for point in case.points:
        args = [_in_dtype(x, dtype) for x in point]
        pairs = zip(args, map(np.asarray, point), strict=True)
        if any(((x == 0) != (y == 0)).any() or np.isinf(x).any() for x, y in pairs):
            continue
        try:
            with jax.enable_x64(dtype == np.float64):
                report = audited(*args)
        except lb.UnsupportedPrimitiveError as error:
            found.append((ADMITTED, str(error)))
            continue
        found.append(_outcome(report, case, args))
    return found


def _outcome(report: Any, case: Case, args: Sequence[np.ndarray]) -> tuple[str, str]:
    if not report.trusted:
        return ADMITTED, str(report).splitlines()[0]
    true = case.oracle(*map(_exactly, args))
    wanted = [np.ravel(np.array(x, object)) for x in (true if type(true) is tuple else [true])]
    got = [np.ravel(x) for x in jax.tree.leaves(report.accurate)]
    pairs = [pair for xs, ys in zip(got, wanted, strict=True) for pair in zip(xs, ys, strict=True)]
    named = re.search(r"may be off there by up to (\S+),", str(report))
    misses = []
    for outcome, slack in ((RIGHT, 0.0), (ADMITTED, float(named[1]) if named else 0.0)):
        misses = [p for p in pairs if not _is_right(*p, np.finfo(args[0].dtype), slack)]
        if not misses:
            return outcome, ""
    if "as from finfo" in str(report):  # the cutoff of pinv, which drops what mpmath keeps
        return ADMITTED, "The report names a threshold."
    shown = [x.tolist() if x.size < 4 else x.shape for x in args]
    return WRONG, f"at {shown}: {misses[0][0]!r} for {mp.nstr(misses[0][1], 17)}"
