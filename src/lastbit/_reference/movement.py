"""How far a perturbed run moves each result, and whether that leaves it settled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from lastbit._arithmetics.extended import MOST_WORDS
from lastbit._arithmetics.perturbed import AMPLITUDE
from lastbit._engine.arrays import BLOCK, by_blocks
from lastbit._formats import FLOAT64, is_inexact, precision, real_dtype
from lastbit._reference.leaves import distance, reference_terms, sizes_of

# The perturbed run moves some 2,400 times as far as rounding does; this leaves a margin of 5.
EXAGGERATION = AMPLITUDE / 8
_SPARE_BITS = 4  # by which the reference must outdo the result's dtype, in its largest element
_FLUSHED = 2.0**-1000  # a zero that moves no further has only gathered underflows
_LIKE_NOISE = 16  # times the error, up to which an element cannot be told from zero


@dataclass(frozen=True)
class Result:
    """One leaf of the function's result. A `DoubleDouble` is several outputs of the jaxpr."""

    path: str
    dtype: Any
    words: int
    is_judged: bool = True

    @property
    def is_measured(self) -> bool:
        return self.is_judged and is_inexact(self.dtype)


class Movement(NamedTuple):
    """That of one result. An element is *loose* if it is not settled on its own scale.

    Attributes:
        error, size: the largest estimated error, and the largest true size.
        loose_error, loose_size: the same among the loose elements.
        relative: the largest relative error among them.
        loose, zeros: how many are loose, and how many of those are exactly zero.
        first: the flat index of the first loose one.
    """

    error: float
    size: float
    loose_error: float
    loose_size: float
    relative: float
    loose: float
    zeros: float
    first: float

    @classmethod
    def of_parts(cls, rows: np.ndarray, length: int) -> "Movement":
        """From the figures of consecutive parts, each of so many elements."""
        firsts = (rows[:, 7] + length * np.arange(len(rows)))[rows[:, 5] > 0]
        return cls(*np.r_[rows[:, :5].max(0), rows[:, 5:7].sum(0), firsts, 0][:8].tolist())

    @property
    def is_noise(self) -> bool:
        """Whether the loose elements look like true zeros, which no width can settle."""
        return not self.zeros and self.loose_size <= _LIKE_NOISE * self.loose_error


def tolerances(result: Result, words: int) -> tuple[float, float]:
    """The relative error that a reference may have, and the absolute one that cannot show."""
    bits = result.words * precision(result.dtype) + _SPARE_BITS
    if words == MOST_WORDS:  # which is all that a result of four float64 words can get
        bits = min(bits, 53 * words - 16)
    info, is_float64 = jnp.finfo(result.dtype), real_dtype(result.dtype) == FLOAT64
    return 2.0**-bits, float(info.tiny) if is_float64 else float(info.smallest_subnormal) / 4


def movement(
    exact: Sequence[Any], moved: Sequence[Any], result: Result, words: int, is_strict: bool
) -> Movement:
    """Unless it `is_strict`, an element's estimated error may be a whole rounding of it."""
    unit, invisible = tolerances(result, words)
    unit *= 1 if is_strict else 2**_SPARE_BITS
    rows = _figures(exact, moved, dtype=result.dtype, unit=unit, invisible=invisible)
    return Movement.of_parts(rows, BLOCK)


@by_blocks
def _figures(xp: Any, exact: Any, moved: Any, *, dtype: Any, unit: float, invisible: float) -> Any:
    exact, moved = reference_terms(exact, xp), reference_terms(moved, xp)
    gaps, sizes = distance(exact, moved, xp), sizes_of(exact, xp)
    if xp is not np or not np.isfinite(gaps).all():
        top = min(float(jnp.finfo(dtype).max), 2.0**1023)
        both_overflow = (xp.abs(moved[0]) >= top) & (xp.abs(exact[0]) >= top)
        gaps = xp.where(both_overflow & ((moved[0].real > 0) == (exact[0].real > 0)), 0, gaps)
    if real_dtype(dtype) == FLOAT64:
        gaps = xp.where((exact[0] == 0) & (gaps < _FLUSHED), 0, gaps)
    loose = gaps > (unit * EXAGGERATION) * sizes + invisible * EXAGGERATION
    figures = [gaps.max(initial=0) / EXAGGERATION, sizes.max(initial=0)]
    if not loose.size or (xp is np and not loose.any()):
        return xp.array([*figures, 0, 0, 0, 0, 0, 0], float)
    errors = gaps / EXAGGERATION
    tops = [xp.where(loose, x, 0).max() for x in (errors, sizes, errors / sizes)]
    counts = loose.sum(), (loose & (sizes == 0)).sum(), loose.argmax()
    return xp.array([*figures, *tops, *counts], float)
