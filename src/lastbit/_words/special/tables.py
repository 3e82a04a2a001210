"""The generators of every coefficient. Each runs once, at first use, for `count` words.

A table of power series has the shape (terms, pieces, words), highest power first.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lastbit._words.exact import mp, to_fraction

ERFCX_PIECES = 33  # centred on 0, 1/2, ... 16; then the asymptotic series, then erf's own
LARGEST_FACTORIAL = 1024


PI = to_fraction(mp.pi)
LN2 = to_fraction(mp.ln2)
SQRT_2 = to_fraction(mp.sqrt(2))
SQRT_PI = to_fraction(mp.sqrt(mp.pi))
LN_SQRT_2PI = to_fraction(mp.log(2 * mp.pi) / 2)


def target_bits(count: int) -> int:
    """Where a series is cut: a little below the last word."""
    return 53 * count + 3


def stirling_start(count: int) -> float:
    """Stirling's series reaches exp(-2πx), which is enough from here on."""
    return 6.5 * count


def bessel_start(count: int) -> float:
    """Hankel's series reaches exp(-2x), which is enough from here on."""
    return 20.0 * count


def bessel_unit(count: int) -> float:
    """The Bessel series are in x over this power of two, or their coefficients would underflow."""
    return 16.0 * count


def _words(value: Any, count: int) -> list[float]:
    words, rest = [], mp.mpf(value)
    for _ in range(count):
        words.append(float(rest))
        rest -= words[-1]
    return words


def _cut(series: Iterable[Any], radius: float, count: int) -> list[Any]:
    """The coefficients that matter within `radius`; a single small one may be an accident."""
    kept, sizes = [], []
    for power, coefficient in enumerate(itertools.islice(series, 300)):
        kept.append(coefficient)
        sizes.append(abs(float(coefficient)) * radius**power)
        if power > 2 and max(sizes[-2:]) < max(sizes) * 2.0 ** -target_bits(count):
            return kept[:-1]
    raise ArithmeticError("The series does not reach the precision of the words.")


def _table(pieces: Sequence[tuple[Iterable[Any], float]], count: int) -> np.ndarray:
    columns = [_cut(series, radius, count) for series, radius in pieces]
    rows = itertools.zip_longest(*columns, fillvalue=0)
    return np.array([[_words(value, count) for value in row] for row in rows])[::-1]


def _erfcx_taylor(centre: Any) -> Iterator[Any]:
    """From the equation y' = 2xy - 2/√π."""
    before, current = -1 / mp.sqrt(mp.pi), mp.exp(centre**2) * mp.erfc(centre)
    for n in itertools.count(1):
        yield current
        before, current = current, 2 * (centre * current + before) / n


def _erfcx_asymptotic() -> Iterator[Any]:
    """x erfcx(x), in 1/x²."""
    term = 1 / mp.sqrt(mp.pi)
    for n in itertools.count():
        yield term
        term *= -(n + 0.5)


@functools.cache
def erfcx(count: int, slope: bool) -> np.ndarray:
    """erfcx about each centre, x erfcx(x) in 1/x², and erf(x)/x in x².

    With `slope`: erfcx' about each centre, and x² erfcx'(x) in 1/x².
    """
    near = [_erfcx_taylor(mp.mpf(i) / 2) for i in range(ERFCX_PIECES)]
    others: list[tuple[Iterable[Any], float]]
    if slope:
        near = [(n * c for n, c in enumerate(series) if n) for series in near]
        others = [((2 * c for c in itertools.islice(_erfcx_asymptotic(), 1, None)), 1 / 256)]
    else:
        first = 2 / mp.sqrt(mp.pi)
        erf = (first * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in itertools.count())
        others = [(_erfcx_asymptotic(), 1 / 256), (erf, 0.25)]
    return _table([*((series, 0.25) for series in near), *others], count)


def _reciprocal_gamma() -> Iterator[Any]:
    """(1/Γ(1 + t) - 1)/t, from its logarithmic derivative γ - ζ(2)t + ζ(3)t² - ..."""
    slopes, known = [+mp.euler], [mp.one]
    for n in itertools.count(1):
        known.append(mp.fdot(slopes, known[::-1]) / n)
        slopes.append((-1) ** n * mp.zeta(n + 1))
        yield known[-1]


@functools.cache
def gamma(count: int) -> np.ndarray:
    """(1/Γ(1 + t) - 1)/t for |t| <= 1/2, and x times Stirling's remainder, in 1/x²."""
    stirling = (mp.bernoulli(n) / (n * (n - 1)) for n in itertools.count(2, 2))
    return _table([(_reciprocal_gamma(), 0.5), (stirling, stirling_start(count) ** -2)], count)


@functools.cache
def digamma(count: int) -> np.ndarray:
    """x²(log x - 1/2x - ψ(x)) in 1/x², from twice Stirling's start."""
    series = (mp.bernoulli(n) / n for n in itertools.count(2, 2))
    return _table([(series, (2 * stirling_start(count)) ** -2)], count)


@functools.cache
def euler_maclaurin(count: int) -> np.ndarray:
    """B(n)/n! times 2**n for even n, last first: shape (terms, words)."""
    orders = range(30 * count, 0, -2)
    return np.array([_words(mp.bernoulli(n) * 2**n / math.factorial(n), count) for n in orders])


@functools.cache
def atanh(count: int) -> np.ndarray:
    """(atanh(v)/v - 1)/v² in v², for |v| <= 1/2."""
    return _table([((mp.one / n for n in itertools.count(3, 2)), 0.25)], count)


@functools.cache
def factorials(count: int) -> tuple[np.ndarray, np.ndarray]:
    """The significands and the exponents of 0!, 1!, ..."""
    values = itertools.accumulate(range(1, LARGEST_FACTORIAL + 1), int.__mul__, initial=1)
    split = [mp.frexp(value) for value in values]
    return np.array([_words(m, count) for m, _ in split]), np.array([e for _, e in split])


@functools.cache
def bessel(count: int, order: int) -> np.ndarray:
    """With z = x/unit: I(x)/x**order in z², and √x exp(-x) I(x) in 1/z."""
    unit = mp.mpf(bessel_unit(count))

    def ascending() -> Iterator[Any]:
        term = mp.one / 2**order
        for k in itertools.count(1):
            yield term
            term *= unit**2 / (4 * k * (k + order))

    def hankel() -> Iterator[Any]:
        term = 1 / mp.sqrt(2 * mp.pi)
        for k in itertools.count(1):
            yield term
            term *= ((2 * k - 1) ** 2 - 4 * order) / (8 * k * unit)

    edge = bessel_start(count) / bessel_unit(count)
    return _table([(ascending(), edge**2), (hankel(), 1 / edge)], count)
