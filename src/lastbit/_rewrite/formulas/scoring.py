"""How wrong a form is at each point, in bits."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from lastbit._audit.domain.space import least_judged
from lastbit._formats import FLOAT64, precision
from lastbit._rewrite.formulas.expressions import Expr
from lastbit._rewrite.formulas.truth import Truth, truth_of

A_DIGIT = np.log2(10)
_NAN = 8  # the bits by which a NaN is worse than a value with no digits
_ORDINARY, _ORDINARY_IN_A_SLOPE = 2.0, 5.0  # bits


class Kind(enum.IntEnum):
    """Of a point."""

    GIVEN = 0  # in the user's range, or among the samples
    NEAR = 1  # near the samples
    OUTSIDE = 2  # where a form need only be the same mathematics


class Points(NamedTuple):
    """`inputs` has a row for each leaf, in the formula's dtype."""

    inputs: np.ndarray
    kinds: np.ndarray
    truth: Truth

    @classmethod
    def of(cls, root: Expr, leaves: Sequence[Expr], inputs: np.ndarray, kind: Kind) -> "Points":
        """Those at which the true value is a number that does not overflow."""
        truth = truth_of(root, leaves, inputs.astype(FLOAT64))
        every = cls(inputs, np.full(inputs.shape[1], kind), truth)
        return every.only(np.abs(truth.values) <= float(jnp.finfo(inputs.dtype).max))

    @property
    def size(self) -> int:
        return len(self.kinds)

    def only(self, which: np.ndarray | slice) -> "Points":
        truth = Truth(*(x[..., which] for x in self.truth))
        return Points(self.inputs[:, which], self.kinds[which], truth)

    def beside(self, other: "Points") -> "Points":
        truth = Truth(*(np.concatenate(xs, -1) for xs in zip(self.truth, other.truth, strict=True)))
        return Points(np.hstack([self.inputs, other.inputs]), np.r_[self.kinds, other.kinds], truth)


class Ruler:
    """An error of n bits is one of 2**n roundings. What underflows is judged by its absolute error.

    Attributes:
        conditioning: the bits that rounding the inputs would cost.
    """

    def __init__(self, points: Points) -> None:
        info, self._truth = jnp.finfo(points.inputs.dtype), points.truth
        self.bits = precision(info.dtype)
        self._unit, least = 2.0**-self.bits, float(info.tiny) * 2.0**self.bits
        least = float(info.tiny) if info.dtype == np.float16 else least
        sizes, slopes = np.abs(points.truth.values), np.abs(points.truth.slopes)
        self._scale = np.where(sizes < least_judged(info.dtype), least, sizes)
        self.has_slope = slopes <= float(info.max)
        # Near a root of the slope, its error is judged beside what rounding the inputs would cost.
        sizes = np.maximum(slopes, np.minimum(points.truth.drifts, 1e300) / 2**_ORDINARY_IN_A_SLOPE)
        self._slope_scales = np.where(self.has_slope, sizes, 0) + least
        self._norms = self._slope_scales.max(0)
        with np.errstate(all="ignore"):
            moves = np.nan_to_num(slopes / self._scale * np.abs(points.inputs.astype(FLOAT64)))
            self.conditioning = np.minimum(np.log2(1 + moves.sum(0)), self.bits)

    def _bits(self, errors: np.ndarray) -> np.ndarray:
        """`errors` are relative."""
        bits = np.log2(1 + np.minimum(errors, 1) / self._unit)
        return np.where(np.isnan(errors), self.bits + _NAN, bits)

    def errors(self, values: np.ndarray) -> np.ndarray:
        wide = values.astype(FLOAT64)
        return self._bits(np.abs(wide - self._truth.values) / self._scale + (wide - wide))

    def slope_errors(self, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of the whole gradient, and of its worst part. Both are 0 where it has no true value."""
        wide = slopes.astype(FLOAT64)
        gaps = np.where(self.has_slope, np.abs(wide - self._truth.slopes) + (wide - wide), 0)
        return self._bits(gaps.max(0) / self._norms), self._bits((gaps / self._slope_scales).max(0))

    def needless(self, errors: np.ndarray) -> np.ndarray:
        return np.maximum(errors - self.conditioning - _ORDINARY - 0.5, 0)

    def value_losses(self, errors: np.ndarray) -> np.ndarray:
        """The last bit or two hardly count, and what conditioning does not explain counts most."""
        return 0.1 * errors + 0.9 * np.maximum(errors - _ORDINARY, 0) + self.needless(errors)

    def slope_losses(self, slopes: np.ndarray) -> np.ndarray:
        whole, worst = self.slope_errors(slopes)
        free = _ORDINARY_IN_A_SLOPE + self.conditioning
        return (
            0.4 * np.maximum(whole - free, 0)
            + 0.1 * np.maximum(worst - free, 0)
            + 2.0 * (whole > self.bits + 1)
        )
