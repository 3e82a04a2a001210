"""What a replay is judged against."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lastbit._engine.arrays import by_blocks
from lastbit._engine.values import terms_of
from lastbit._reference.leaves import Leaf, distance, reference_terms, sizes_of
from lastbit._reference.measure import measure
from lastbit._report.report import Output
from lastbit._words import Words

_NO_DIGITS = 1e6  # as a relative error: a wrong NaN is no worse than this


class Gap(NamedTuple):
    """Errors, relative to a leaf's scale."""

    largest: float
    norm: float


@by_blocks
def _gap(xp: Any, value: Any, exact: Any, scale: Any, *, elementwise: bool, dtype: Any) -> Any:
    if dtype is not None:
        value = [Words([x.head.astype(dtype)], 1) for x in value]
    reference = reference_terms(exact, xp)
    errors = distance(reference_terms(value, xp), reference, xp)
    relative = errors / (sizes_of(reference, xp) if elementwise else scale)
    relative = xp.where(errors == 0, 0.0, xp.minimum(relative, _NO_DIGITS))
    return xp.array([relative.max(initial=0), (relative * relative).sum()])


def as_words(x: Any) -> Words:
    return x if isinstance(x, Words) else Words(terms_of(x), 1)


@dataclass(frozen=True)
class Target:
    """One float result: its leaf, as the audit measured it."""

    leaf: Leaf
    output: Output
    scale: float
    elementwise: bool

    def gap(self, words: Sequence[Any], rounded: bool = False) -> Gap:
        """Of another value, which is first `rounded` to the result's dtype if asked."""
        # Against a reference of zero, the program's own error is one of all the digits.
        own = self.output.max_abs_error
        scale = self.scale or (own if 0 < own < math.inf else 1.0)
        found = _gap(
            list(map(as_words, words)),
            self.leaf.reference,
            np.float64(scale),
            elementwise=self.elementwise and not self.output._borrows_scale,
            dtype=self.leaf.dtype if rounded and len(words) == 1 else None,
        )
        return Gap(float(found[:, 0].max()), math.sqrt(found[:, 1].sum()))

    def digits(self, error: float) -> float:
        full = self.output._full_digits
        return min(max(0.0, -math.log10(error)), full) if error else full


def targets_of(leaves: Mapping[int, Leaf], elementwise: bool) -> dict[int, Target]:
    outputs, scales = measure(list(leaves.values()), elementwise)
    rows = zip(leaves.items(), outputs, scales, strict=True)
    return {i: Target(leaf, output, scale, elementwise) for (i, leaf), output, scale in rows}
