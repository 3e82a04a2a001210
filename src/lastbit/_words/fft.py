"""The discrete Fourier transform of complex float64 `Words`, along the last axis."""

import functools
import math
from fractions import Fraction

import jax.numpy as jnp
import mpmath
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT64
from lastbit._words import loops
from lastbit._words.arithmetic import conjugate, scale
from lastbit._words.container import Format, Words, move
from lastbit._words.exact import split_number
from lastbit._words.fusion import fence, kernel
from lastbit._words.matmul import matmul

_DIRECT = 48  # lengths up to which the transform is a product with its matrix
_TABLE = 512  # roots of unity computed on the host; more are products of two


@functools.cache
def _host_roots(n: int, step: int, length: int, count: int) -> np.ndarray:
    context = mpmath.mp.clone()
    context.prec = 53 * count + 30

    def words(value: mpmath.mpf) -> np.ndarray:
        exact = Fraction(int(context.ldexp(value, 2 * context.prec)), 4**context.prec)
        return np.array(split_number(exact, Format(FLOAT64, count)))

    turns = [context.mpf(-2 * step * k) / n for k in range(length)]
    return np.array([words(context.cospi(t)) + 1j * words(context.sinpi(t)) for t in turns]).T


def _roots(powers: Array, n: int, count: int) -> Words:
    """exp(-2πi·powers/n), for powers in [0, n)."""

    def look_up(step: int, length: int, index: Array) -> Words:
        return Words([jnp.asarray(w)[index] for w in _host_roots(n, step, length, count)], count)

    if n <= _TABLE:
        return look_up(1, n, powers)
    step = math.isqrt(n) + 1
    result: Words = fence(look_up(step, step, powers // step) * look_up(1, step, powers % step))
    return result


def _power_of_two(x: Words) -> Words:
    """Pease's constant-geometry FFT (1968): each stage has the same shapes, so they form a loop."""
    n = x.shape[-1]
    half, stages = n // 2, n.bit_length() - 1
    index = lax.iota(np.int32, half)
    roots = _roots(index, n, x.count)

    def stage(number: Array, x: Words) -> Words:
        a, b = x[..., :half], x[..., half:]
        twiddles = move(lambda w: w[index >> number << number], roots)
        sums, differences = fence((a + b, (a - b) * twiddles))
        result: Words = move(lambda *ys: jnp.stack(ys, -1).reshape(x.shape), sums, differences)
        return result

    shuffled = loops.fori_loop(0, stages, stage, x)
    places = lax.iota(np.int32, n)
    reversed_bits = sum((places >> bit & 1) << (stages - 1 - bit) for bit in range(stages))
    result: Words = move(lambda y: y[..., reversed_bits], shuffled)
    return result


def _any_length(x: Words) -> Words:
    """Bluestein's transform (1970): a convolution with a chirp, at a power-of-two length."""
    rows, n = x.shape
    length = 1 << (2 * n - 2).bit_length()
    places = lax.iota(np.int64, length)
    distance = jnp.minimum(places, length - places)
    chirp = _roots(distance * distance % (2 * n), 2 * n, x.count)
    signal = move(lambda y: jnp.pad(y, ((0, 0), (0, length - n))), fence(x * chirp[:n]))
    response = conjugate(chirp).map(lambda w: jnp.where(distance < n, w, 0)[None])
    spectra = _power_of_two(move(lambda *ys: jnp.concatenate(ys), signal, response))
    convolved = conjugate(_power_of_two(conjugate(spectra[:rows] * spectra[rows:])))
    return scale(convolved[:, :n], 1 / length) * chirp[:n]


@kernel
def transform(x: Words, *, inverse: bool) -> Words:
    """Within a few log2(n)·u² of the result's 2-norm."""
    n, shape = x.shape[-1], x.shape
    if n == 1 or not math.prod(shape):
        return x
    if inverse:
        return conjugate(transform(conjugate(x), inverse=False)) / Words([jnp.float64(n)], x.count)
    rows = move(lambda y: y.reshape(-1, n), x)
    if n <= _DIRECT:
        index = lax.iota(np.int32, n)
        result = matmul(rows[None], _roots(index[:, None] * index % n, n, x.count)[None])
    else:
        result = _any_length(rows) if n & (n - 1) else _power_of_two(rows)
    reshaped: Words = move(lambda y: y.reshape(shape), result)
    return reshaped
