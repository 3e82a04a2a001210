"""How far a result is from what it should be, and whether that is too far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._formats import is_inexact
from lastbit._formats.ulps import ulp
from lastbit._reference.leaves import distance, largest, sizes_of, widen
from lastbit.conformance._trial import Trial

# In ulps, by the bits of the dtype: of each element of one elementwise operation, and of the
# largest element of anything else.
_POINTWISE = {8: 1, 16: 2, 32: 8, 64: 8}
_NORMWISE = {8: 2, 16: 8, 32: 64, 64: 64}


@dataclass(frozen=True)
class Miss:
    """The errors of one leaf, in ulps."""

    elementwise: float
    normwise: float
    tolerance: float
    where: tuple[str, str]  # the worst element of each kind


def _is_flushed(x: np.ndarray, dtype: Any) -> np.ndarray:
    """Backends may take subnormals for zero, as XLA does on CPU in all but float16 and float8."""
    info = jnp.finfo(dtype)
    return (np.abs(x) < float(info.tiny)) & (info.nexp >= 8)


def _misses_of_floats(trial: Trial, value: np.ndarray, terms: Any, path: str) -> Miss:
    (wide,), dtype = widen([value]), value.dtype
    errors, sizes = distance((wide,), terms), sizes_of(terms)
    (best,) = widen([terms[0].astype(dtype)])
    excused = ~np.isfinite(best) & ((best == wide) | (np.isnan(best) & np.isnan(wide)))
    excused |= _is_flushed(terms[0], dtype) & _is_flushed(wide, dtype)
    inputs = [x for x in map(np.asarray, trial.inputs) if x.shape in (value.shape, ())]
    for x in inputs if trial.is_pointwise else ():
        if is_inexact(x.dtype):
            excused |= _is_flushed(widen([x])[0], x.dtype) & (widen([x])[0] != 0)
    errors = np.where(excused, 0, errors)
    each = np.asarray(errors / ulp(sizes, dtype))
    scale = ulp(np.array(largest(np.where(np.isfinite(best), sizes, 0))), dtype)

    def worst(errors: np.ndarray) -> str:
        if not errors.size:
            return ""
        index = np.unravel_index(np.argmax(errors), errors.shape)
        shown = [x[index] if x.shape else x for x in inputs] if trial.is_pointwise else []
        at = f" for {', '.join(str(x) for x in shown)}" if shown else ""
        place = f"result{path}{list(map(int, index)) or ''}"
        return f"{place} is {value[index]}{at}, and should be {terms[0][index]}"

    table = _POINTWISE if trial.is_pointwise else _NORMWISE
    tolerance = table[max(8, jnp.finfo(dtype).bits)]
    return Miss(
        largest(each), largest(errors) / float(scale), tolerance, (worst(each), worst(errors))
    )


def _misses_of_integers(value: np.ndarray, expected: np.ndarray, path: str) -> Miss:
    wrong = np.argwhere(value != expected)
    if not len(wrong):
        return Miss(0, 0, 0, ("", ""))
    index = tuple(map(int, wrong[0]))
    text = f"result{path}{list(index) or ''} is {value[index]}, and should be {expected[index]}"
    return Miss(math.inf, math.inf, 0, (text, text))


def as_expected(values: Sequence[np.ndarray]) -> list[Any]:
    """A backend's results in the form of a reference."""
    return [widen([x]) if is_inexact(x.dtype) else x for x in values]


def misses(trial: Trial, values: Sequence[np.ndarray], expected: Sequence[Any]) -> list[Miss]:
    with np.errstate(all="ignore"):
        return [
            _misses_of_floats(trial, value, right, path)
            if is_inexact(value.dtype)
            else _misses_of_integers(value, right, path)
            for value, right, path in zip(values, expected, trial.paths, strict=True)
        ]


def verdict(
    trial: Trial, own: Sequence[Miss], others: Sequence[Sequence[Miss]]
) -> tuple[float, str]:
    """The ulps that count, and what is wrong if they are too many.

    A small element may rightly cancel, so it counts only where the function is one
    operation, or where another backend shows that each element can be accurate.
    """
    judged, faults = 0.0, []
    for i, miss in enumerate(own):
        can_be_accurate = any(other[i].elementwise <= miss.tolerance for other in others)
        by_element = trial.is_pointwise or (
            can_be_accurate and miss.elementwise > 64 * miss.tolerance
        )
        ulps = miss.elementwise if by_element else miss.normwise
        judged = max(judged, ulps)
        if ulps > miss.tolerance:
            amount = (
                f": {ulps:.3g} ulps, where {miss.tolerance} are allowed" if miss.tolerance else ""
            )
            faults.append(f"{miss.where[0 if by_element else 1]}{amount}.")
    return judged, " ".join(faults[:2])
