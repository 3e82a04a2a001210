"""From results and their references to errors and digits. Large ones stay on their devices."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._engine.arrays import by_blocks
from lastbit._formats import FLOAT64, precision, real_dtype
from lastbit._formats.ulps import ulp
from lastbit._reference.leaves import Leaf, distance, reference_terms, sizes_of, widen
from lastbit._report.report import Output

_BINS = 64


def _ulp(xp: Any, sizes: Any, dtype: np.dtype, words: int) -> Any:
    if xp is np and real_dtype(dtype) == FLOAT64:  # whose least ulps are subnormal
        return ulp(sizes, dtype, words)
    least = max(int(jnp.finfo(dtype).minexp) + 1024 - precision(dtype), 1)
    fields = xp.maximum((sizes.view(np.int64) >> 52) + (1 - words * precision(dtype)), least)
    return (fields << 52).view(FLOAT64)


def _errors(leaf: Leaf) -> tuple[list[float], list[int]]:
    """The largest error, size, relative error and ulps; any true NaN; and the counts by ulps."""
    tops, counts = np.hsplit(_block_errors(leaf.value, leaf.reference, dtype=leaf.dtype), [5])
    return tops.max(0).tolist(), counts.sum(0).astype(int).tolist()


@by_blocks
def _block_errors(xp: Any, value: Any, exact: Any, *, dtype: np.dtype) -> Any:
    reference = reference_terms(exact, xp)
    errors, sizes = distance(widen(value, xp), reference, xp), sizes_of(reference, xp)
    ulps = xp.asarray(errors / _ulp(xp, sizes, dtype, len(value)))
    relative = xp.fmax(errors / sizes, 0)
    tops = [x.max(initial=0) for x in (errors, sizes, relative, ulps, xp.isnan(reference[0]))]
    # The exponent field of the float just below an error is its bin: up to 1/2, 1, 2, 4 and so on.
    fields = (xp.asarray(xp.maximum(ulps, 0.5)).view(np.int64) - 1) >> 52
    bins = xp.minimum(fields - 1021, _BINS - 1) + xp.isinf(ulps)
    counts = xp.bincount(bins.ravel(), **{"minlength" if xp is np else "length": _BINS + 1})
    return xp.concatenate([xp.array(tops, float), counts])


def measure(leaves: Sequence[Leaf], elementwise: bool) -> tuple[list[Output], list[float]]:
    """The errors of each leaf, and the size that its normwise digits are relative to.

    They are judged together, since a zero has no scale of its own.
    """
    found = list(map(_errors, leaves))
    overall = max((tops[1] for tops, _ in found), default=0.0)
    outputs, scales = [], []
    for leaf, ((error, size, relative, ulps, has_nan), counts) in zip(leaves, found, strict=True):
        words = len(leaf.value)
        full = min(words * precision(leaf.dtype), leaf.reference_bits) * math.log10(2)
        is_zero = size < overall and size <= leaf.noise
        borrows_scale = is_zero and 0 < error < math.inf
        normwise = digits_of(error, overall if borrows_scale else size, full)
        by_element = normwise if borrows_scale else digits_of(relative, 1.0, full)
        scales.append(overall if is_zero else size)
        outputs.append(
            Output(
                path=leaf.path,
                dtype=leaf.dtype,
                digits=by_element if elementwise else normwise,
                max_abs_error=error,
                max_rel_error=relative,
                max_ulps=ulps,
                _words=words,
                _full_digits=full,
                _normwise_digits=normwise,
                _elementwise_digits=by_element,
                _borrows_scale=borrows_scale,
                _reference_has_nan=bool(has_nan),
                _ulp_counts=(*np.trim_zeros(counts[:_BINS], "b"), counts[_BINS]),
            )
        )
    return outputs, scales


def digits_of(error: float, scale: float, full: float) -> float:
    if error == 0:
        return full
    if error >= scale:
        return 0.0
    return min(math.log10(scale) - math.log10(error), full)
