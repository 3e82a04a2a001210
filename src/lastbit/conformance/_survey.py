"""The accuracy survey: every 16-bit input, and hard cases for the wider dtypes."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit.conformance._cases import Case

_UNARY = """
    acos acosh asin asinh atan atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1 log log1p
    logistic rsqrt sin sinh sqrt tan tanh
""".split()
_BINARY = ("atan2", "div", "pow")
# The float32 and the float64 nearest to a multiple of π/2, as found by Kahan and by Muller.
_WORST_ANGLES = (math.ldexp(16367173, 72), math.ldexp(6381956970095103, 797))


def _hard_cases(dtype: np.dtype) -> np.ndarray:
    """Every binade, and both sides of where functions vanish, change method or overflow."""
    info, rng = jnp.finfo(dtype), np.random.RandomState(0)
    powers = np.arange(info.minexp, info.maxexp)
    binades = np.ldexp(rng.uniform(1, 2, (2, len(powers))), powers).ravel()
    ends = np.log([float(info.max), float(info.tiny)])
    marks = [
        0.5,
        1,
        2,
        *(np.arange(1, 33) * np.pi / 2),
        *ends,
        *(ends / np.log(2)),
        ends[0] + np.log(2),
    ]
    steps = np.ldexp(1.0, -np.arange(1, info.nmant + 1))
    near = np.outer(marks, np.concatenate([1 + steps, 1 - steps, [1]])).ravel()
    specials = [0, np.inf, np.nan, float(info.max), float(info.tiny), *_WORST_ANGLES]
    sizes = np.concatenate([binades, near, rng.uniform(0, 30, 2000), specials])
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes]).astype(dtype)


def _build(name: str, dtype: np.dtype) -> tuple[Callable[..., Any], list[np.ndarray]]:
    x = (
        np.arange(1 << 16, dtype=np.uint16).view(dtype)
        if dtype.itemsize == 2
        else _hard_cases(dtype)
    )
    others = [np.random.RandomState(1).permutation(x)] if name in _BINARY else []
    return getattr(lax, name), [x, *others]


def cases() -> Iterator[Case]:
    for name in (*_UNARY, *_BINARY):
        for dtype in map(jnp.dtype, ("float16", "bfloat16", "float32", "float64")):
            build = functools.partial(_build, name, dtype)
            params = {"inputs": "all" if dtype.itemsize == 2 else "hard"}
            yield Case(f"survey_{name}_{dtype}", "elementary", name, dtype.name, params, build)
