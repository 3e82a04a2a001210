"""The worst errors of the elementary functions against mpmath, in float64 pairs and four words.

Run it to print them: `python tools/accuracy_elementary.py [--words N] [--size N] [NAME...]`.
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from jax import lax

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 2400  # holds any sum of float64 words exactly
ORACLE_BITS = 320
TINY, HUGE = float(np.finfo(float).tiny), float(np.finfo(float).max)

Draw = Callable[[np.random.Generator], Any]  # a number, or a tuple of them


class Case(NamedTuple):
    function: Callable[..., Any] | None  # None where this JAX lacks it
    oracle: Callable[..., Any]
    draws: Sequence[Draw]


def fraction(rng: np.random.Generator) -> Any:
    return mp.ldexp(int.from_bytes(rng.bytes(40), "big"), -320)


def between(low: float, high: float) -> Draw:
    return lambda rng: low + (high - low) * fraction(rng)


def sizes(low: int, high: int, signs: Sequence[int] = (-1, 1)) -> Draw:
    """Magnitudes from 2**low up to 2**high; half of the significands are where u² is least."""

    def draw(rng: np.random.Generator) -> Any:
        significand = 1 + fraction(rng) / int(rng.choice([1, 64]))
        return int(rng.choice(signs)) * mp.ldexp(significand, int(rng.integers(low, high)))

    return draw


def near(centre: Any, signs: Sequence[int] = (-1, 1), closest: int = -130) -> Draw:
    return lambda rng: centre + sizes(closest, -1, signs)(rng)


def near_multiples(step: Any, bits: int) -> Draw:
    def draw(rng: np.random.Generator) -> Any:
        multiple = mp.nint(sizes(0, bits)(rng))
        return multiple * step + sizes(-250, -1)(rng)

    return draw


def both(first: Draw, second: Draw) -> Draw:
    return lambda rng: (first(rng), second(rng))


def large_power(base: Draw) -> Draw:
    """A base, and an exponent that takes it anywhere in the range."""

    def draw(rng: np.random.Generator) -> Any:
        x = base(rng)
        with mp.workprec(ORACLE_BITS):
            return x, between(-700, 709)(rng) / mp.log1p(x - 1)

    return draw


def near_product(rng: np.random.Generator) -> Any:
    y = mp.mpf(rng.uniform(1, 2))
    return near_multiples(y, 60)(rng), y


def exact_remainder(x: Any, y: Any) -> Any:
    a, b = (Fraction(int(mp.ldexp(abs(z), 1100)), 1 << 1100) for z in (x, y))
    return mp.sign(x) * mp.ldexp(int(a % b * (1 << 1100)), -1100)


def wide(fun: Callable[..., Any]) -> Callable[..., Any]:
    """`fun` with no rounding of its argument on the way."""
    return mp.workprec(2400)(fun)


def new(name: str) -> Callable[..., Any] | None:
    return getattr(lax, name, None)


def tanpi(x: Any) -> Any:
    return mp.sinpi(x) / mp.cospi(x) if mp.cospi(x) else mp.inf


POSITIVE = (1,)
ANY, SMALL = sizes(-1020, 1024), sizes(-14, 1)
EXPONENTS = [between(-720, 710), between(709, 710.5), between(-3, 3), SMALL, sizes(-1020, 0)]
BINARY_EXPONENTS = [between(-1030, 1024), between(-3, 3), SMALL, sizes(-1020, 0)]
LOGS = [sizes(-1020, 1024, POSITIVE), between(0.5, 2), near(1), near(1, closest=-14)]
SHIFTED_LOGS = [sizes(-1020, 1024, POSITIVE), sizes(-1020, 0), sizes(-14, 0), near(-1, POSITIVE)]
ANGLES = [between(-7, 7), sizes(-14, 0), sizes(0, 51), ANY, near_multiples(mp.pi / 2, 50)]
HALF_TURNS = [between(-2, 2), sizes(-14, 60), ANY, near_multiples(0.5, 60)]
SINES = [between(-1, 1), sizes(-14, 0), sizes(-1020, 0), near(1, (-1,)), near(-1, POSITIVE)]
SLOPES = [between(-3, 3), sizes(-14, 14), ANY]
POINTS = [both(ANY, ANY), both(SMALL, SMALL), both(sizes(1018, 1024), sizes(1018, 1024))]
POINTS += [both(sizes(-1020, -900), sizes(-1020, -900))]
BASES = [*LOGS[:2], near(1, closest=-14), near(1, closest=-100)]
POWERS = [*map(large_power, BASES), both(between(0, 10), between(-10, 10))]
QUOTIENTS = [both(ANY, ANY), both(sizes(0, 45), sizes(-2, 2)), near_product]

PRIMITIVES = {
    "exp": Case(lax.exp, mp.exp, EXPONENTS),
    "exp2": Case(lax.exp2, lambda x: mp.power(2, x), BINARY_EXPONENTS),
    "expm1": Case(lax.expm1, mp.expm1, EXPONENTS),
    "exp2m1": Case(new("exp2m1"), lambda x: mp.expm1(x * mp.ln2), BINARY_EXPONENTS),
    "log": Case(lax.log, mp.log, LOGS),
    "log2": Case(jnp.log2, lambda x: mp.log(x) / mp.ln2, LOGS),
    "log1p": Case(lax.log1p, wide(mp.log1p), SHIFTED_LOGS),
    "log2p1": Case(new("log2p1"), wide(lambda x: mp.log1p(x) / mp.ln2), SHIFTED_LOGS),
    "pow": Case(lax.pow, lambda x, y: mp.exp(y * mp.log(x)), POWERS),
    "cbrt": Case(lax.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)), [ANY, SMALL]),
    "rsqrt": Case(lax.rsqrt, lambda x: 1 / mp.sqrt(x), LOGS),
    "logistic": Case(lax.logistic, lambda x: 1 / (1 + mp.exp(-x)), EXPONENTS),
    "sin": Case(lax.sin, mp.sin, ANGLES),
    "cos": Case(lax.cos, mp.cos, ANGLES),
    "tan": Case(lax.tan, mp.tan, ANGLES),
    "sinpi": Case(new("sinpi"), mp.sinpi, HALF_TURNS),
    "cospi": Case(new("cospi"), mp.cospi, HALF_TURNS),
    "tanpi": Case(new("tanpi"), tanpi, HALF_TURNS),
    "asin": Case(lax.asin, mp.asin, SINES),
    "acos": Case(lax.acos, mp.acos, SINES),
    "atan": Case(lax.atan, mp.atan, SLOPES),
    "atan2": Case(lax.atan2, mp.atan2, POINTS),
    "asinpi": Case(new("asinpi"), lambda x: mp.asin(x) / mp.pi, SINES),
    "acospi": Case(new("acospi"), lambda x: mp.acos(x) / mp.pi, SINES),
    "atanpi": Case(new("atanpi"), lambda x: mp.atan(x) / mp.pi, SLOPES),
    "atan2pi": Case(new("atan2pi"), lambda y, x: mp.atan2(y, x) / mp.pi, POINTS),
    "sinh": Case(lax.sinh, mp.sinh, EXPONENTS),
    "cosh": Case(lax.cosh, mp.cosh, EXPONENTS),
    "tanh": Case(lax.tanh, mp.tanh, [*EXPONENTS, between(-80, 80)]),
    "asinh": Case(lax.asinh, mp.asinh, SLOPES),
    "acosh": Case(
        lax.acosh, wide(mp.acosh), [sizes(0, 1024, POSITIVE), between(1, 3), near(1, POSITIVE)]
    ),
    "atanh": Case(lax.atanh, wide(mp.atanh), SINES),
    "rem": Case(lax.rem, wide(exact_remainder), QUOTIENTS),
}

# Functions into which JAX writes a constant, rounded to the dtype.
FUNCTIONS = {
    "log10": Case(jnp.log10, mp.log10, LOGS),
    "deg2rad": Case(jnp.deg2rad, mp.radians, [SMALL]),
    "rad2deg": Case(jnp.rad2deg, mp.degrees, [SMALL]),
    "sinc": Case(jnp.sinc, mp.sincpi, HALF_TURNS),
    "logaddexp": Case(
        jnp.logaddexp, lambda x, y: mp.log(mp.exp(x) + mp.exp(y)), [both(between(0, 9), SMALL)]
    ),
    "logaddexp2": Case(
        jnp.logaddexp2,
        lambda x, y: mp.log(mp.power(2, x) + mp.power(2, y), 2),
        [both(between(0, 9), SMALL)],
    ),
}


def to_words(values: Sequence[Any], count: int) -> lb.DoubleDouble:
    rows, rest = [], list(values)
    for _ in range(count):
        rows.append([float(value) if abs(value) >= TINY else 0.0 for value in rest])
        rest = [value - word for value, word in zip(rest, rows[-1], strict=True)]
    return lb.DoubleDouble.from_words(*np.array(rows))


def to_numbers(x: Any) -> list[Any]:
    words = x.words if isinstance(x, lb.DoubleDouble) else [x]
    columns = zip(*(np.asarray(word).astype(float).ravel().tolist() for word in words), strict=True)
    return [mp.fsum(column) for column in columns]


def operands(case: Case, words: int, size: int) -> list[lb.DoubleDouble]:
    rng = np.random.default_rng(words)
    rows = [draw(rng) for draw in itertools.islice(itertools.cycle(case.draws), size)]
    columns = zip(*rows, strict=True) if isinstance(rows[0], tuple) else [rows]
    return [to_words(column, words) for column in columns]


def expected(oracle: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    rows = list(zip(*map(to_numbers, arguments), strict=True))
    with mp.workprec(ORACLE_BITS):
        return [oracle(*row) for row in rows]


def errors(result: Any, truth: Sequence[Any], words: int) -> list[float]:
    """For each element, the least k such that it is within k·u**words·|truth| + k·tiny."""
    info = jnp.finfo(result.dtype)
    unit = mp.ldexp(1, -(int(info.nmant) + 1) * words)
    tiny = float(info.smallest_subnormal if info.dtype == np.float16 else info.tiny)

    def error(value: Any, exact: Any) -> float:
        if not mp.isfinite(value):
            return 0 if mp.isinf(value) and abs(exact) > float(info.max) else np.inf
        return float(abs(value - exact) / (unit * abs(exact) + tiny))

    return [error(*both) for both in zip(to_numbers(result), truth, strict=True)]


def worst_error(case: Case, words: int, size: int = 4000) -> float:
    with jax.enable_x64(True):
        arguments = operands(case, words, size)
        result = jax.jit(lb.doubledouble(case.function, keep_tail=True))(*arguments)
        return max(errors(result, expected(case.oracle, arguments), words))


def running_sum_error(words: int, size: int = 1000) -> float:
    """Of `cumlogsumexp`, on terms whose results stay clear of zero."""
    with jax.enable_x64(True):
        (x,) = operands(Case(None, mp.exp, [between(1, 9)]), words, size)
        result = jax.jit(lb.doubledouble(lax.cumlogsumexp, keep_tail=True))(x)
        sums = itertools.accumulate(expected(mp.exp, [x]))
        return max(errors(result, [mp.log(total) for total in sums], words))


def measure() -> dict[str, tuple[float, float]]:
    """By primitive: the worst error of float64 pairs in u², and of four words in u⁴."""
    cases = {name: case for name, case in PRIMITIVES.items() if case.function}
    worst = {name: (worst_error(case, 2), worst_error(case, 4)) for name, case in cases.items()}
    return worst | {"cumlogsumexp": (running_sum_error(2), running_sum_error(4))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--words", type=int, choices=(2, 4))
    parser.add_argument("--size", type=int, default=4000, help="arguments for each function")
    options = parser.parse_args()
    cases = {name: case for name, case in (PRIMITIVES | FUNCTIONS).items() if case.function}
    for name in options.names or [*cases, "cumlogsumexp"]:
        worst = (
            worst_error(cases[name], words, options.size)
            if name in cases
            else running_sum_error(words)
            for words in ([options.words] if options.words else (2, 4))
        )
        print(f"{name:14}", *(f"{error:8.3g}" for error in worst), flush=True)
