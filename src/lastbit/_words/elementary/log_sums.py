"""Running logarithms of sums of exponentials."""

import jax.numpy as jnp

from lastbit._words import order
from lastbit._words.container import Words
from lastbit._words.elementary.exponential import exp
from lastbit._words.elementary.logarithm import log1p
from lastbit._words.fusion import fence, kernel
from lastbit._words.reduce import accumulate

Sum = tuple[Words, Words]  # exp(largest)·(1 + others)


@kernel
def _combine(a: Sum, b: Sum) -> Sum:
    b_leads = order.less(a[0], b[0]) | jnp.isnan(b[0].head)
    largest, others = (order.where(b_leads, y, x) for x, y in zip(a, b, strict=True))
    smaller, its_others = (order.where(b_leads, x, y) for x, y in zip(a, b, strict=True))
    gap = order.where(jnp.isfinite(largest.head), smaller - largest, 0)
    return largest, others + (1 + its_others) * exp(gap)


def cumlogsumexp(x: Words, *, axis: int, reverse: bool) -> Words:
    """One logarithm for each result, so that its errors do not add up along the axis."""
    start = fence((x, Words([jnp.zeros(x.shape)], x.count)))
    largest, others = accumulate(_combine, start, axis, reverse)
    return largest + log1p(fence(others))
