"""Checking, once in a process, what lastbit assumes of JAX and of the compiler.

Each fault here would otherwise give wrong digits and no error.
"""

import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._interpreter.literals import exact_number
from lastbit._interpreter.sites import sites_of
from lastbit._words.error_free import product, rounded, term, two_product, two_sum

_NEAR_ONE, _SMALL = 1 + 2.0**-12, 2.0**-30
_EXPECTED = {
    "fuses a product that must be rounded": 0.0,
    "fuses the product of an FMA with zero": 0.0,
    "loses the error of a product": 2.0**-24,
    "loses the error of a sum": _SMALL,
    "skips a rounding to bfloat16": 1.0,
}


def _roundings(near_one: Any, other: Any, square: Any, small: Any) -> list[Any]:
    return [
        product(near_one, near_one) - square,
        term(near_one, other) - square,
        two_product(near_one, near_one)[1],
        two_sum(jnp.ones_like(small), small)[1],
        rounded(near_one.astype(jnp.bfloat16)).astype(np.float32),
    ]


def _compiler_faults(options: _compat.Options) -> Iterator[str]:
    operands = [np.full(16, x, np.float32) for x in (_NEAR_ONE, _NEAR_ONE, 1 + 2.0**-11, _SMALL)]
    results = jax.jit(_roundings, compiler_options=dict(options))(*operands)
    for (fault, expected), result in zip(_EXPECTED.items(), results, strict=True):
        if (np.asarray(result) != expected).any():
            setting = "with these compiler_options" if options else "or a flag in XLA_FLAGS"
            yield f"the compiler for {jax.default_backend()}, {setting}, {fault}"


def _tracing_faults() -> Iterator[str]:
    def sites(fun: Any, dtype: Any) -> list[Any]:
        with _compat.tracing_literals():
            return list(sites_of(jax.make_jaxpr(fun)(np.ones((), dtype))))

    (shifted,) = sites(lambda x: x + 1e-8, np.float16)
    if _compat.as_written(shifted.equation.invars[1].val) != 1e-8:
        yield "literals no longer keep the numbers that they were written as"
    for fun in (jnp.deg2rad, jax.nn.gelu):
        if not any(exact_number(s, x) for s in sites(fun, np.float32) for x in s.equation.invars):
            yield f"the constant in {fun.__name__} is not recognized"
    if not any(_compat.recipe_of(s.equation) for s in sites(jax.scipy.special.dawsn, np.float32)):
        yield "the approximations of jax.scipy.special are not recognized"


@functools.cache
def _first_fault(options: _compat.Options) -> str | None:
    if missing := _compat.missing_names():
        return f"it lacks {missing[0]}"
    # A new thread has none of the caller's traces, meshes and debugging settings.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_first_of_the_faults, options).result()


def _first_of_the_faults(options: _compat.Options) -> str | None:
    with _compat.kernel_settings(False), jax.transfer_guard("allow"), jax.disable_jit(False):
        return next(itertools.chain(_compiler_faults(options), _tracing_faults()), None)


def require_sound_jax(options: _compat.Options = ()) -> None:
    """With these options of the compiler, on the default platform."""
    if fault := _first_fault(options):
        raise RuntimeError(_compat.unsupported_jax(fault))
