"""The worst errors of arithmetic, sums, convolution and the FFT, for the table of primitives."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax

import lastbit as lb

SIZE, LENGTH = 20_000, 256
to_mpmath = np.frompyfunc(mpmath.mpmathify, 1, 1)


def exact(x: Any) -> np.ndarray:
    return sum(to_mpmath(np.asarray(word).astype(object)) for word in x.words)


def worst(fun: Callable[..., Any], oracle: Callable[..., Any], size: int, words: int) -> float:
    """Sums are of positive terms, so that the relative error is the normwise one."""
    rng = np.random.default_rng(0)
    scales = 2.0 ** (-53 * np.arange(words))[:, None]
    x, y = (
        lb.DoubleDouble.from_words(*(rng.uniform(0.5, 2, (words, size)) * scales)) for _ in "xy"
    )
    result, expected = lb.doubledouble(fun, keep_tail=True)(x, y), oracle(exact(x), exact(y))
    scale = np.max(abs(expected)) if result.dtype == np.complex128 else abs(expected)
    return float(np.max(abs(exact(result) - expected) / scale)) * 2.0 ** (53 * words)


def fourier(x: np.ndarray, _: Any) -> np.ndarray:
    n = len(x)
    roots = np.array([mpmath.expjpi(mpmath.mpf(-2 * k) / n) for k in range(n)])
    return roots[np.outer(range(n), range(n)) % n] @ (x - 1.25)


CASES: dict[str, tuple[Any, Any, int]] = {
    "add": (operator.add, operator.add, SIZE),
    "sub": (operator.sub, operator.sub, SIZE),
    "mul": (operator.mul, operator.mul, SIZE),
    "div": (operator.truediv, operator.truediv, SIZE),
    "sqrt": (lambda x, _: jnp.sqrt(x), lambda x, _: x**0.5, SIZE),
    "square": (lambda x, _: jnp.square(x), lambda x, _: x * x, SIZE),
    "integer_pow": (lambda x, _: x**3, lambda x, _: x**3, SIZE),
    "reduce_sum": (lambda x, _: x.reshape(-1, 1000).sum(1),) * 2 + (SIZE,),
    "reduce_prod": (lambda x, _: x.reshape(-1, 10).prod(1),) * 2 + (SIZE,),
    "cumsum": (lambda x, _: x.cumsum(),) * 2 + (SIZE,),
    "cumprod": (lambda x, _: x.reshape(-1, 10).cumprod(1),) * 2 + (SIZE,),
    "scatter-add": (
        lambda x, _: jax.ops.segment_sum(x, np.arange(SIZE) % 20, 20),
        lambda x, _: x.reshape(-1, 20).sum(0),
        SIZE,
    ),
    "reduce_window_sum": (
        lambda x, _: lax.reduce_window(x, 0.0, lax.add, (100,), (100,), "VALID"),
        lambda x, _: x.reshape(-1, 100).sum(1),
        SIZE,
    ),
    "conv_general_dilated": (lambda x, y: jnp.convolve(x, y), np.convolve, LENGTH),
    "fft": (lambda x, _: jnp.fft.fft(x - 1.25), fourier, LENGTH),
}


@jax.enable_x64(True)
@mpmath.workprec(400)
def measure() -> dict[str, tuple[float, float]]:
    return {name: (worst(*case, 2), worst(*case, 4)) for name, case in CASES.items()}
