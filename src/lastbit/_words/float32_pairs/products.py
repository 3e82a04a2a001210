"""`dot_general` from error-free products."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from lastbit._words import loops
from lastbit._words.container import Words, move
from lastbit._words.fusion import kernel
from lastbit._words.reduce import total

_PRODUCTS_AT_ONCE = 1 << 20


def contract(a: Words, b: Words, dimension_numbers: Any) -> Words:
    """`lax.dot_general`."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers

    def as_rows(x: Words, batch: Sequence[int], summed: Sequence[int]) -> tuple[Words, list[int]]:
        free = [i for i in range(len(x.shape)) if i not in (*batch, *summed)]
        sizes = [math.prod(x.shape[i] for i in axes) for axes in (batch, free, summed)]
        rows = move(lambda w: w.transpose([*batch, *free, *summed]).reshape(sizes), x)
        return rows, [x.shape[i] for i in free]

    (left, down), (right, across) = as_rows(a, a_batch, a_summed), as_rows(b, b_batch, b_summed)
    shape = [*(a.shape[i] for i in a_batch), *down, *across]
    result: Words = move(lambda w: w.reshape(shape), _row_products(left, right))
    return result


@kernel
def _row_products(a: Words, b: Words) -> Words:
    """Each row of `a` with each of `b`, in memory that grows as the operands' and the result's."""

    def with_all_of_b(rows: Words) -> Words:
        return total(rows[:, :, None, :] * b[:, None, :, :], [3])

    (batch, m, k), n = a.shape, b.shape[1]
    if batch * m * n * k <= _PRODUCTS_AT_ONCE:
        return with_all_of_b(a)
    height = max(1, _PRODUCTS_AT_ONCE // (batch * n * k))
    count = -(-m // height)

    def in_chunks(w: Any) -> Any:
        padded = jnp.pad(w, [(0, 0), (0, count * height - m), (0, 0)])
        return padded.reshape(batch, count, height, k).swapaxes(0, 1)

    _, chunks = loops.scan(lambda _, rows: (None, with_all_of_b(rows)), None, move(in_chunks, a))
    result: Words = move(lambda w: w.swapaxes(0, 1).reshape(batch, -1, n)[:, :m], chunks)
    return result
