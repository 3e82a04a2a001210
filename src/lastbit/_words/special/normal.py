"""The error function and the normal distribution, all from erfcx(x) = exp(x²) erfc(x)."""

from typing import Any

import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import Array, lax

from lastbit._words import elementary, loops
from lastbit._words.arithmetic import scale
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.order import absolute, less, where, with_sign_of
from lastbit._words.special import tables
from lastbit._words.special.steps import horner, log_or_log1p, times_exp
from lastbit._words.special.tables import SQRT_2, SQRT_PI

_MOST_NEWTON_STEPS = 12


@kernel
def _scaled_tail(size: Words, central: Array | None = None, *, slope: bool = False) -> Words:
    """erfcx(size) or its slope, for size >= 0; erf(size) instead where `central`."""
    size = fence(size)
    far = ~(size.head < 16)
    piece = jnp.where(far, tables.ERFCX_PIECES, jnp.round(2 * size.head))
    base = fence(where(far, 1 / size, size))
    square = base * base
    squared = far
    if central is not None:
        piece, squared = jnp.where(central, tables.ERFCX_PIECES + 1, piece), far | central
    t = where(squared, square, size - piece / 2)
    series = horner(tables.erfcx(size.count, slope), t, piece)
    return series * where(squared, square if slope else base, 1)


@kernel
def gaussian(x: Words, *, rate: float = -1.0) -> Words:
    """exp(rate x²), for ± a power of two. The square's rounding error is put back."""
    x = fence(where(jnp.abs(x.head) > 64, 64, x))
    square, head = fence(x * x), Words([x.head], x.count)
    lost = ((head * head - square) + (x - head) * (x + head)).head
    result = fence(elementary.exp(scale(square, rate)))
    return result + jnp.where(jnp.isfinite(result.head), result.head * (rate * lost), 0)


@kernel
def erf(x: Words) -> Words:
    size = absolute(x)
    central = size.head < 0.5
    series = _scaled_tail(size, central)
    return with_sign_of(where(central, series, 1 - series * gaussian(size)), x.head)


@kernel
def erfc(x: Words) -> Words:
    tail = _scaled_tail(absolute(x)) * gaussian(x)
    return where(x.head < 0, 2 - tail, tail)


@kernel
def erfcx(x: Words) -> Words:
    tail = _scaled_tail(absolute(x))
    return where(x.head < 0, scale(gaussian(x, rate=1.0), 2.0) - tail, tail)


@kernel
def erfcx_slope(x: Words) -> Words:
    """2x erfcx(x) - 2/√π, which cancels as written."""
    tail = _scaled_tail(absolute(x), slope=True)
    return where(x.head < 0, scale(x, 4.0) * gaussian(x, rate=1.0) + tail, tail)


def _normal_tail(x: Words) -> tuple[Words, Words]:
    """Φ(-|x|) as a ratio and exp(-x²/2); only the latter is sensitive to a rounded argument."""
    ratio = scale(_scaled_tail(absolute(x) * (1 / SQRT_2)), 0.5)
    result: tuple[Words, Words] = fence((ratio, gaussian(x, rate=-0.5)))
    return result


@kernel
def ndtr(x: Words) -> Words:
    ratio, bell = _normal_tail(x)
    tail = ratio * bell
    return where(x.head > 0, 1 - tail, tail)


@kernel
def log_ndtr(x: Words) -> Words:
    ratio, bell = _normal_tail(x)
    upper = x.head > 0
    logarithm = log_or_log1p(where(upper, -(ratio * bell), ratio), upper)
    return logarithm - where(upper, 0, scale(x, 0.5) * x)


@kernel
def log_ndtr_slope(x: Words) -> tuple[Words, Words]:
    """r = φ(x)/Φ(x), and x + r, which cancels as written in the lower tail."""
    ratio, bell = _normal_tail(x)
    upper = x.head > 0
    slope = where(upper, bell, 1) * (1 / (SQRT_2 * SQRT_PI)) / where(upper, 1 - ratio * bell, ratio)
    lower = _scaled_tail(absolute(x) * (1 / SQRT_2), slope=True) * (-SQRT_2 / 4) / ratio
    shift = where(upper, x + slope, lower)
    return slope, where(jnp.isinf(x.head), 0, shift)


@kernel
def _invert(x: Words, tail: Words) -> Words:
    """The z with erf(z) = x, given also tail = 1 - |x|: Newton's method, from JAX's own result."""
    central, inside = jnp.abs(x.head) < 0.5, tail.head > 0
    target = fence(where(central, absolute(x), where(inside, tail, 0.5)))
    far = jax.scipy.special.ndtri(jnp.maximum(target.head / 2, np.finfo(float).tiny))
    guess = jnp.where(central, lax.erf_inv(target.head), far * -np.sqrt(0.5))
    settled = 2.0 ** (-tables.target_bits(x.count) / 2 - 5)  # a step squares it, times z² < 2**10

    def step(state: Any) -> Any:
        steps, z, active = state
        series = _scaled_tail(z, central)
        weighted = times_exp(where(central, target - series, target), z * z)
        change = fence(where(central, weighted, series - weighted) * (SQRT_PI / 2))
        moving = jnp.abs(change.head) > settled * z.head
        return steps + 1, where(active, z + change, z), active & moving

    _, z, _ = loops.while_loop(
        lambda state: jnp.any(state[2]) & (state[0] < _MOST_NEWTON_STEPS),
        step,
        (np.int32(0), Words([guess], x.count), inside),
    )
    return with_sign_of(where(inside, z, jnp.where(tail.head == 0, np.inf, np.nan)), x.head)


def _nearer_end(y: Words) -> Words:
    return where(less(1, y), 2 - y, y)


def erf_inv(x: Words) -> Words:
    return _invert(x, 1 - absolute(x))


def erfcinv(y: Words) -> Words:
    return _invert(1 - y, _nearer_end(y))


def ndtri(p: Words) -> Words:
    y = scale(p, 2.0)
    return _invert(y - 1, _nearer_end(y)) * SQRT_2


@kernel
def _inverse_slope(tail: Words, z: Words) -> Words:
    """√π/2 exp(z²), given tail = erfc(|z|); the exponential would magnify z's rounding error."""
    slope = _scaled_tail(absolute(z)) * (SQRT_PI / 2) / tail
    return where(tail.head == 0, np.inf, slope)


def erf_inv_slope(x: Words, z: Words) -> Words:
    """The derivative of erf_inv at x, where its value is z."""
    return _inverse_slope(1 - absolute(x), z)


def erfcinv_slope(y: Words, z: Words) -> Words:
    return -_inverse_slope(_nearer_end(y), z)


def ndtri_slope(p: Words, z: Words) -> Words:
    return _inverse_slope(_nearer_end(scale(p, 2.0)), z * (1 / SQRT_2)) * (2 * SQRT_2)
