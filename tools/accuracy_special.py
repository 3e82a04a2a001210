"""The worst errors of the special functions against mpmath, in float64 pairs and four words.

Run it to print them: `python tools/accuracy_special.py [NAME...]`.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import mpmath
import numpy as np
from jax import lax
from jax.scipy import special

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 400

Draw = Callable[[np.random.Generator, int], Sequence[np.ndarray]]


class Case(NamedTuple):
    function: Callable[..., Any]
    oracle: Callable[..., Any]
    regions: Sequence[Draw]  # each gives the heads of all the operands
    floor: Callable[..., Any] = lambda *_: 0  # near a zero, the size that errors are relative to


def even(low: float, high: float) -> Draw:
    return lambda rng, n: [rng.uniform(low, high, n)]


def decades(low: float, high: float, sign: int = 1) -> Draw:
    return lambda rng, n: [sign * 10 ** rng.uniform(low, high, n)]


def below_one(low: float, high: float) -> Draw:
    return lambda rng, n: [1 - 10 ** rng.uniform(low, high, n)]


def whole(low: int, high: int) -> Draw:
    return lambda rng, n: [rng.integers(low, high, n)]


def each(*draws: Draw) -> Draw:
    return lambda rng, n: [draw(rng, n)[0] for draw in draws]


def gamma_peak(low: float, high: float, deviations: float) -> Draw:
    def draw(rng: np.random.Generator, n: int) -> Sequence[np.ndarray]:
        a = 10 ** rng.uniform(low, high, n)
        return a, a * np.exp(rng.uniform(-deviations, deviations, n) / np.sqrt(a))

    return draw


def beta_peak(low: float, high: float, deviations: float) -> Draw:
    def draw(rng: np.random.Generator, n: int) -> Sequence[np.ndarray]:
        a, b = 10 ** rng.uniform(low, high, (2, n))
        odds = a / b * np.exp(rng.uniform(-deviations, deviations, n) * np.sqrt(1 / a + 1 / b))
        return a, b, np.minimum(odds / (1 + odds), 1 - 1e-15)

    return draw


def _series(ratio: Callable[[int], Any]) -> Any:
    """1 + ratio(0) + ratio(0) ratio(1) + ..., for positive ratios."""
    total, term, k = mp.one, mp.one, 0
    while term > total * mp.eps:
        term *= ratio(k)
        total, k = total + term, k + 1
    return total


def _lower_gamma(a: Any, x: Any) -> Any:
    return mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * _series(lambda k: x / (a + 1 + k))


def _upper_gamma(a: Any, x: Any) -> Any:
    with mp.workprec(1400):
        return 1 - _lower_gamma(a, x)


def _gamma_slope(a: Any, x: Any) -> Any:
    with mp.workprec(1600 if x > a else 700):
        step = mp.ldexp(min(a, 1), -150)
        return (_lower_gamma(a + step, x) - _lower_gamma(a - step, x)) / (2 * step)


def _betainc(a: Any, b: Any, x: Any) -> Any:
    def lower(a: Any, b: Any, x: Any) -> Any:
        front = x**a * (1 - x) ** b / (a * mp.beta(a, b))
        return front * _series(lambda k: (a + b + k) * x / (a + 1 + k))

    if x < 0.9 and (a + b) * x < a + 1000:
        return lower(a, b, x)
    with mp.workprec(1400):
        return 1 - lower(b, a, 1 - x)


def _zeta(s: Any, q: Any) -> Any:
    if q < 0:
        count = int(-q) + 1
        return mp.fsum((q + k) ** -s for k in range(count)) + _zeta(s, q + count)
    with mp.workprec(300 + max(0, int(s * mp.log(q, 2)))):  # mpmath's tolerance is absolute
        return mp.zeta(s, q)


def _polygamma(n: Any, x: Any) -> Any:
    return (-1) ** (n + 1) * mp.factorial(n) * _zeta(n + 1, x) if n else mp.digamma(x)


def _erfcx(x: Any) -> Any:
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 100 else mp.exp(x * x) * mp.erfc(x)


def _erfcinv(y: Any) -> Any:
    if y > 1e-3:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda z: mp.log(mp.erfc(z) / y), mp.sqrt(-mp.log(y)))


def _log_gamma(x: Any) -> Any:
    return mp.loggamma(x).real


_ERF = [even(-1, 1), even(-7, 7), even(5, 27), decades(-200, 0)]
_GAMMA = [even(0, 3), even(3, 40), even(-30, 0), decades(-200, 0), decades(-200, 0, -1)]
_GAMMA_FAR = [*_GAMMA, decades(1, 300), decades(1, 14, -1)]
_BESSEL = [even(-3, 3), even(-100, 100), decades(-200, 300)]
_PROBABILITY = [even(0, 1), decades(-300, 0), below_one(-15, 0)]
_INCOMPLETE_GAMMA = [
    each(decades(-2, 2), decades(-2, 2.7)),
    each(decades(-30, 0), decades(-3, 1)),
    each(decades(-3, 0), decades(-200, 0)),
    each(whole(1, 30), even(0, 60)),
    gamma_peak(2, 3.5, 20),
    gamma_peak(0, 5, 1),
]

PRIMITIVES = {
    "erf": Case(lax.erf, mp.erf, _ERF),
    "erfc": Case(lax.erfc, mp.erfc, _ERF),
    "erf_inv": Case(lax.erf_inv, mp.erfinv, [even(-1, 1), decades(-200, 0), below_one(-15, 0)]),
    "lgamma": Case(lax.lgamma, _log_gamma, _GAMMA_FAR, lambda x: int(x < 0)),
    "digamma": Case(lax.digamma, mp.digamma, _GAMMA_FAR, lambda x: 1),
    "polygamma": Case(
        lax.polygamma,
        _polygamma,
        [
            each(whole(0, 6), decades(-3, 6)),
            each(whole(1, 4), even(-30, 0)),
            each(whole(100, 300), even(60, 300)),
        ],
        lambda n, x: int(n == 0 or x < 0),
    ),
    "zeta": Case(
        lax.zeta,
        _zeta,
        [
            each(even(1, 8), decades(-3, 3)),
            each(even(1, 1.001), decades(-30, 30)),
            each(even(8, 120), even(0.1, 120)),
            each(whole(2, 6), even(-30, 0)),
        ],
        lambda s, q: int(q < 0),
    ),
    "igamma": Case(lax.igamma, _lower_gamma, _INCOMPLETE_GAMMA),
    "igammac": Case(lax.igammac, _upper_gamma, _INCOMPLETE_GAMMA),
    "igamma_grad_a": Case(lax.igamma_grad_a, _gamma_slope, _INCOMPLETE_GAMMA),
    "regularized_incomplete_beta": Case(
        lax.betainc,
        _betainc,
        [
            each(decades(-2, 2), decades(-2, 2), even(0, 1)),
            each(decades(-20, 1), decades(-20, 1), below_one(-12, 0)),
            each(decades(-3, 0), decades(-3, 3), decades(-200, 0)),
            each(whole(1, 30), whole(1, 30), even(0, 1)),
            beta_peak(2, 3.5, 20),
            beta_peak(0, 4, 1),
        ],
    ),
    "bessel_i0e": Case(lax.bessel_i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), _BESSEL),
    "bessel_i1e": Case(lax.bessel_i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), _BESSEL),
}

# The functions of jax.scipy.special that this release of JAX calls by name.
RECIPES = {
    "erfcx": Case(special.erfcx, _erfcx, [even(-26, 30), even(-1, 1), decades(1, 200)]),
    "log_ndtr": Case(
        special.log_ndtr,
        lambda x: mp.log1p(-mp.ncdf(-x)) if x > 0 else mp.log(mp.ncdf(x)),
        [even(-40, 38), even(-2, 2), decades(1, 8, -1)],
    ),
}
if jax.__version_info__ >= (0, 12):
    RECIPES |= {
        "ndtr": Case(special.ndtr, mp.ncdf, [even(-38, 10), even(-2, 2)]),
        "ndtri": Case(special.ndtri, lambda p: -mp.sqrt(2) * _erfcinv(2 * p), _PROBABILITY),
        "erfcinv": Case(special.erfcinv, _erfcinv, [*_PROBABILITY, even(1, 2)]),
        "gamma": Case(special.gamma, mp.gamma, [*_GAMMA, even(-170, 171)]),
        "betaln": Case(
            special.betaln,
            lambda a, b: _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b),
            [
                each(decades(-2, 2), decades(-2, 2)),
                each(decades(-20, 20), decades(-20, 20)),
                each(even(-8, 8), even(-8, 30)),
            ],
            lambda a, b: 1,
        ),
    }


def with_tail(rng: np.random.Generator, heads: Sequence[np.ndarray], words: int) -> Any:
    """The heads of several regions as one number, with random tails unless they are integers."""
    parts = [np.concatenate(heads).astype(float)]
    has_tail = np.concatenate([np.full(len(x), x.dtype.kind == "f") for x in heads])
    for _ in range(words - 1):
        word = parts[-1] * has_tail * rng.uniform(-1, 1, len(has_tail)) * 2.0**-54
        parts.append(np.where(np.abs(word) < np.finfo(float).tiny, 0, word))
    return lb.DoubleDouble.from_words(*parts)


def values(x: Any) -> list[Any]:
    """The exact values of a vector, plain or of several words."""
    words = x.words if isinstance(x, lb.DoubleDouble) else [x]
    with mp.workprec(2200):
        return [mp.fsum(column) for column in np.array(words).astype(float).T.tolist()]


def errors(case: Case, operands: Sequence[Any], result: Any, words: int) -> np.ndarray:
    """For each element, the least k such that it is within k·u**words, as the docs define it."""
    info = jax.numpy.finfo(result.dtype)
    unit, found = mp.ldexp(1, -(info.nmant + 1) * words), []
    for actual, *point in zip(values(result), *map(values, operands), strict=True):
        expected = case.oracle(*point)
        allowed = unit * max(abs(expected), case.floor(*point)) + float(info.tiny)
        found.append(float(abs(actual - expected) / allowed))
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf)


def sample(case: Case, words: int, points: int) -> list[Any]:
    rng = np.random.default_rng(0)
    heads = zip(*(draw(rng, points) for draw in case.regions), strict=True)
    return [with_tail(rng, operand, words) for operand in heads]


def worst_error(case: Case, words: int, points: int = 40) -> float:
    with jax.enable_x64(True):
        operands = sample(case, words, points)
        result = lb.doubledouble(case.function, words=words, keep_tail=True)(*operands)
        return float(errors(case, operands, result, words).max())


def measure() -> dict[str, tuple[float, float]]:
    """By primitive: the worst error of float64 pairs in u², and of four words in u⁴."""
    return {name: (worst_error(case, 2), worst_error(case, 4)) for name, case in PRIMITIVES.items()}


if __name__ == "__main__":
    cases = PRIMITIVES | RECIPES
    for name in sys.argv[1:] or cases:
        pair, quad = (worst_error(cases[name], words) for words in (2, 4))
        print(f"{name:28} {pair:8.1f} u²  {quad:8.1f} u⁴", flush=True)
