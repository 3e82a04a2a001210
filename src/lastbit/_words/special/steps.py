"""Steps that the special functions share. Each is a loop or a stack, to compile only once."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words import elementary, loops
from lastbit._words.arithmetic import as_words, full_like, scale
from lastbit._words.container import Words, move
from lastbit._words.fusion import fence
from lastbit._words.order import equal, floor, where


def broadcast(*numbers: Words) -> list[Words]:
    shape = jnp.broadcast_shapes(*(x.shape for x in numbers))
    return [x.map(lambda word: jnp.broadcast_to(word, shape)) for x in numbers]


def stack(*values: Any) -> Words:
    """`values` along a new first axis, so that one instance of a kernel serves them all."""
    stacked = move(lambda *leaves: jnp.stack(leaves), *fence(broadcast(*as_words(*values))))
    result: Words = fence(stacked)
    return result


def with_count(x: Words, count: int) -> Words:
    return Words(x.parts[:count], count)


def from_rows(rows: Array) -> Words:
    """The numbers whose words lie along the last axis."""
    return Words([rows[..., i] for i in range(rows.shape[-1])], rows.shape[-1])


def is_integer(x: Words) -> Array:
    return equal(floor(x), x)


def is_positive(x: Words) -> Array:
    """Whether 0 < x < inf."""
    return (x.head > 0) & (x.head < np.inf)


def is_pole(x: Words) -> Array:
    """Whether x is one of 0, -1, -2, ... -inf."""
    return (x.head <= 0) & is_integer(x)


def or_plain(ordinary: Array, result: Words, plain: Callable[..., Array], *xs: Words) -> Words:
    """`result`, or at poles, infinities and NaNs whatever this release of JAX gives there."""
    return where(ordinary, result, plain(*(jnp.where(ordinary, 1.0, x.head) for x in xs)))


def horner(table: np.ndarray, t: Words, piece: Array | None = None) -> Words:
    """The power series of `table` at t; each element reads its own piece."""
    index = 0 if piece is None else piece.astype(np.int32)
    t = fence(t)

    def step(total: Words, row: Array) -> tuple[Words, None]:
        return total * t + from_rows(row[index]), None

    result: Words = loops.scan(step, full_like(t, 0), jnp.asarray(table))[0]
    return result


def times_exp(factor: Words, power: Words) -> Words:
    """factor * exp(power), where exp(power) alone may be out of range.

    `power` may have more words than `factor`: its rounding error would grow with its size.
    """
    root = fence(elementary.exp(fence(scale(with_count(power, factor.count), 0.5))))
    if len(power.parts) > factor.count:
        dropped = jnp.where(jnp.abs(power.head) < 2000, power.parts[factor.count], 0)
        factor = factor + factor.head * dropped
    return factor * root * root


def log_or_log1p(x: Words, is_excess: Array) -> Words:
    """log(x), or where `is_excess` log(1 + x), with a single logarithm."""
    x = fence(x)
    y = fence(where(is_excess, 1 + x, x))
    lost = (x - (y - 1)).head / y.head
    return elementary.log(y) + jnp.where(is_excess, lost, 0)
