"""From results and their references to errors and digits."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from lastbit._audit.leaves import Leaf, distance, largest
from lastbit._audit.report import Output
from lastbit._formats import precision
from lastbit._formats.ulps import ulp

# How far the reference's own error may exceed its estimate.
_NOISE_MARGIN = 8


def measure(leaves: Sequence[Leaf], elementwise: bool) -> tuple[Output, ...]:
    """The errors of each leaf. They are judged together, since a zero has no scale of its own."""
    with np.errstate(all="ignore"):
        sizes = [_sizes(leaf) for leaf in leaves]
        overall = max(map(largest, sizes), default=0.0)
        return tuple(
            _measure_leaf(leaf, size, overall, elementwise)
            for leaf, size in zip(leaves, sizes, strict=True)
        )


def _sizes(leaf: Leaf) -> np.ndarray:
    """|reference|, with 0 for NaNs and infinities, which must not set the scale."""
    size = np.abs(leaf.reference[0])
    return np.where(np.isfinite(size), size, 0.0)


def _measure_leaf(leaf: Leaf, sizes: np.ndarray, overall: float, elementwise: bool) -> Output:
    words = len(leaf.value)
    bits = min(words * precision(leaf.dtype), leaf.reference_bits)
    full = bits * math.log10(2)
    errors = distance(leaf.value, leaf.reference)
    error, size = largest(errors), largest(sizes)
    relative = largest(np.where(errors == 0, 0.0, errors / sizes))

    borrows_scale = 0 < error < math.inf and size < overall
    borrows_scale = borrows_scale and size <= _reference_noise(leaf, bits, size, error, overall)
    normwise = _digits(error, overall if borrows_scale else size, full)
    by_element = normwise if borrows_scale else _digits(relative, 1.0, full)
    return Output(
        path=leaf.path,
        dtype=leaf.dtype,
        digits=by_element if elementwise else normwise,
        max_abs_error=error,
        max_rel_error=relative,
        max_ulps=largest(errors / ulp(sizes, leaf.dtype, words)),
        _words=words,
        _full_digits=full,
        _normwise_digits=normwise,
        _elementwise_digits=by_element,
        _borrows_scale=borrows_scale,
    )


def _reference_noise(leaf: Leaf, bits: int, size: float, error: float, overall: float) -> float:
    """An estimate of the reference's own error: a reference below it counts as zero."""
    if leaf.value[0].any():
        # Both runs make the same roundings, each at its own precision.
        return min(_NOISE_MARGIN * 2.0 ** (bits - leaf.reference_bits), 2.0**-10) * error
    if size < float(jnp.finfo(leaf.dtype).tiny):
        return 0.0  # the result underflowed, which is a real loss
    # An exact zero shows no roundings to scale, so assume those of the largest leaf.
    return 4 * 2.0**-leaf.reference_bits * overall


def _digits(error: float, scale: float, full: float) -> float:
    if error == 0:
        return full
    if error >= scale:
        return 0.0
    return min(math.log10(scale) - math.log10(error), full)
