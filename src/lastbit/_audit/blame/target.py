"""What the search for findings must explain, and by which reference it judges."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._audit.leaves import Leaf, reference_terms
from lastbit._audit.measure import digits_of, scale_of
from lastbit._audit.referee import Truth
from lastbit._audit.report import Output
from lastbit._words import Words

_WRONG_INTEGER = 1e6  # as an error in unit roundoffs


@dataclass(frozen=True)
class Target:
    """What an experiment is judged against: for each result, its reference and its tolerance."""

    references: list[list[Any]]
    # The absolute error that counts as one unit roundoff, and the count at which no digit is
    # left, so that a NaN is no worse than any other such error. None ignores the result.
    units: list[tuple[Any, Any] | None]
    observed: float  # the compiled function's own error
    has_wrong_nan: bool


def distance(results: Sequence[Any], references: Any, units: Any) -> jax.Array:
    """The largest error of any result, in the `units` of a `Target`. It runs on the device."""
    remaining, worst = iter(results), jnp.zeros(())
    for exact, tolerance in zip(references, units, strict=True):
        values = [next(remaining) for _ in exact]
        if tolerance is None:
            continue
        unit, ceiling = tolerance
        if isinstance(exact[0], Words):
            a, b = (functools.reduce(lambda x, y: x + y, words) for words in (values, exact))
            same = (a.head == b.head) | (jnp.isnan(a.head) & jnp.isnan(b.head))
            gap = jnp.abs((a - b).head)
            gap = jnp.where(gap == 0, 0, gap / unit)
            errors = jnp.where(gap < ceiling, gap, jnp.where(same, 0, ceiling))
        else:
            errors = (values[0] != exact[0]) * ceiling
        worst = jnp.maximum(worst, jnp.max(errors, initial=0))
    return worst


def narrowest_that_shows(
    truth: Truth,
    leaves: dict[int, Leaf],
    lost: dict[int, Output],
    overall: float,
    elementwise: bool,
) -> Truth:
    """Blame needs a reference far better than the program, not one right to its last digit."""
    while truth.narrower and lost:
        for i, output in lost.items():
            terms = reference_terms(truth.narrower.references[i])
            digits = digits_of(terms, leaves[i], output, overall, elementwise)
            if digits < min(output.digits + 3, output._full_digits - 0.5):
                return truth
        truth = truth.narrower
    return truth


def target_of(
    truth: Truth,
    leaves: dict[int, Leaf],
    lost: dict[int, Output],
    overall: float,
    differing: list[int],
    elementwise: bool,
) -> Target:
    """Floats come first: an integer that differs is blamed only where no float lost digits."""
    units: list[Any] = [None] * len(truth.references)
    observed = 0.0 if lost else _WRONG_INTEGER
    for i in () if lost else differing:
        units[i] = (1.0, _WRONG_INTEGER)
    for i, output in lost.items():
        scale = scale_of(leaves[i], output, overall, elementwise)
        # Against a reference of zero, any error is one of all the digits.
        fallback = output.max_abs_error if math.isfinite(output.max_abs_error) else 1.0
        ceiling = 10**output._full_digits / 3
        units[i] = (np.where(scale > 0, scale, fallback) * 10**-output._full_digits, ceiling)
        observed = max(observed, min(10**output._digits_lost, ceiling))
    has_wrong_nan = any(math.isinf(output.max_abs_error) for output in lost.values())
    return Target(truth.references, units, observed, has_wrong_nan)
