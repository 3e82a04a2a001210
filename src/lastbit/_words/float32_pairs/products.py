"""Matrix products from error-free products."""

from typing import Any

import jax.numpy as jnp

from lastbit._words import loops
from lastbit._words.container import Words, move
from lastbit._words.fusion import kernel
from lastbit._words.reduce import total

_PRODUCTS_AT_ONCE = 1 << 20


@kernel
def matmul(a: Words, b: Words) -> Words:
    """Of stacks of matrices, in memory that grows as the operands' and the result's."""
    b = b.map(lambda w: w.swapaxes(1, 2))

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
