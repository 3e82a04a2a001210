"""Complex arithmetic, elementary functions and the FFT."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from lastbit._arithmetics.rules.table import computes, elementwise, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, arithmetic, fft, order
from lastbit._words import complex_functions as functions
from lastbit._words.container import make_complex, move

elementwise(
    {
        "conj": lambda z: make_complex(z.real, -z.imag),
        "sign": lambda z: order.where(z.head == 0, z, z / order.absolute(z)),
    },
    domain="complex",
)


def _function_rule(function: Callable[..., Words]) -> Callable[[Call], Sequence[Value]]:
    def run(call: Call) -> Sequence[Value]:
        operands = widened(call, in_float64=True)
        heads = [x.head if isinstance(x, Words) else x for x in operands]
        result, (plain,) = function(*arithmetic.as_words(*operands)), call.bind(*heads)
        finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, [result.head, *heads]))
        return stored(call, order.where(finite, result, plain))

    return run


_SAME_NAME = "sqrt exp expm1 log log1p logistic sin cos tan asin acos atan atan2"
_FUNCTIONS: dict[str, Callable[..., Words]] = {
    name: getattr(functions, name)
    for name in f"{_SAME_NAME} sinh cosh tanh asinh acosh atanh".split()
} | {
    "pow": functions.power,
    "rsqrt": lambda z: 1 / functions.sqrt(z),
    "exp2": lambda z: functions.exp(z * functions.ln2(z)),
    "log2": lambda z: functions.log(z) / functions.ln2(z),
}
for _name, _function in _FUNCTIONS.items():
    rule(_name, domain="complex")(_function_rule(_function))


def _along(x: Words, axes: Sequence[int], inverse: bool) -> Words:
    for axis in axes:
        swap = functools.partial(jnp.swapaxes, axis1=axis, axis2=-1)
        x = move(swap, fft.transform(move(swap, x), inverse=inverse))
    return x


@computes("fft", domain="complex", in_float64=True)
def _fft(x: Words, *, fft_type: Any, fft_lengths: Sequence[int]) -> Words:
    *others, last = range(-len(fft_lengths), 0)
    n = fft_lengths[-1]
    if fft_type == lax.FftType.RFFT:
        half = _along(make_complex(x.real, x.imag), [last], False)[..., : n // 2 + 1]
        return _along(half, others, False)
    if fft_type == lax.FftType.IRFFT:
        half = _along(x, others, True)
        mirror = arithmetic.conjugate(half[..., 1 : (n + 1) // 2][..., ::-1])
        return _along(move(lambda *xs: jnp.concatenate(xs, -1), half, mirror), [last], True).real
    return _along(x, [*others, last], fft_type == lax.FftType.IFFT)
