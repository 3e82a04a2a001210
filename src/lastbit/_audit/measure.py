"""From results and their references to errors and digits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lastbit._audit.leaves import Leaf, Terms, distance, largest, sizes_of
from lastbit._audit.report import Output
from lastbit._formats import precision
from lastbit._formats.ulps import ulp

_BINS = 64


def measure(leaves: Sequence[Leaf], elementwise: bool) -> tuple[Output, ...]:
    """The errors of each leaf. They are judged together, since a zero has no scale of its own."""
    with np.errstate(all="ignore"):
        sizes = [sizes_of(leaf.reference) for leaf in leaves]
        overall = max(map(largest, sizes), default=0.0)
        return tuple(
            _measure_leaf(leaf, size, overall, elementwise)
            for leaf, size in zip(leaves, sizes, strict=True)
        )


def _measure_leaf(leaf: Leaf, sizes: np.ndarray, overall: float, elementwise: bool) -> Output:
    words = len(leaf.value)
    bits = min(words * precision(leaf.dtype), leaf.reference_bits)
    full = bits * math.log10(2)
    errors = distance(leaf.value, leaf.reference)
    error, size = largest(errors), largest(sizes)
    relative = largest(np.where(errors == 0, 0.0, errors / sizes))
    ulps = np.asarray(errors / ulp(sizes, leaf.dtype, words))

    borrows_scale = 0 < error < math.inf and size < overall and size <= leaf.noise
    normwise = _digits(error, overall if borrows_scale else size, full)
    by_element = normwise if borrows_scale else _digits(relative, 1.0, full)
    return Output(
        path=leaf.path,
        dtype=leaf.dtype,
        digits=by_element if elementwise else normwise,
        max_abs_error=error,
        max_rel_error=relative,
        max_ulps=largest(ulps),
        _words=words,
        _full_digits=full,
        _normwise_digits=normwise,
        _elementwise_digits=by_element,
        _borrows_scale=borrows_scale,
        _reference_has_nan=bool(np.isnan(leaf.reference[0]).any()),
        _ulp_counts=_histogram(ulps),
    )


def _histogram(ulps: np.ndarray) -> tuple[int, ...]:
    """Counts of errors up to 1/2, 1, 2, 4 ulps and so on, and then of infinite ones."""
    # The exponent field of the float just below an error is its bin.
    fields = (np.maximum(ulps.ravel(), 0.5).view(np.int64) - 1) >> 52
    counts = np.bincount(fields - 1021, minlength=1026)
    infinite = np.count_nonzero(np.isinf(ulps))
    counts[1025] -= infinite
    counts[_BINS - 1] = counts[_BINS - 1 :].sum()
    return (*np.trim_zeros(counts[:_BINS], "b").tolist(), int(infinite))


def has_lost_digits(output: Output) -> bool:
    """Whether a leaf's error is worth explaining: a digit, or half of a very narrow dtype's."""
    return output._digits_lost >= min(1, output._full_digits / 2)


def scale_of(leaf: Leaf, output: Output, overall: float, elementwise: bool) -> Any:
    """What `output`'s errors were divided by."""
    if output._borrows_scale:
        return np.float64(overall)
    sizes = sizes_of(leaf.reference)
    return sizes if elementwise else np.float64(largest(sizes))


def digits_of(value: Terms, leaf: Leaf, output: Output, overall: float, elementwise: bool) -> float:
    """The digits that another value would have, judged as `output` was."""
    errors, scale = distance(value, leaf.reference), scale_of(leaf, output, overall, elementwise)
    with np.errstate(all="ignore"):
        return _digits(
            largest(np.where(errors == 0, 0.0, errors / scale)), 1.0, output._full_digits
        )


def _digits(error: float, scale: float, full: float) -> float:
    if error == 0:
        return full
    if error >= scale:
        return 0.0
    return min(math.log10(scale) - math.log10(error), full)
