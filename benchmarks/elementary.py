"""Elementary functions on a million float64 pairs, and the time to compile a hundred calls."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy_quaddtype import QuadPrecDType

import lastbit as lb
from benchmarks.arithmetic import to_xprec
from benchmarks.timing import copy_of, header, in_place, milliseconds, race, row, seconds

SIZE = 10**6
FLOOR, GOAL = 15, 30
RANGES = {"exp": (-20, 20), "log": (0.01, 100), "sin": (-100, 100)}


def to_quad(x: Any) -> np.ndarray:
    return sum(np.asarray(word).astype(QuadPrecDType()) for word in x.words)


def hundred_calls(x: jax.Array) -> jax.Array:
    for i in range(20):
        x = jnp.tanh(jnp.cos(jnp.log(jnp.exp(jnp.sin(x)) + i)))
    return x


def calls_in_any_order(x: jax.Array) -> jax.Array:
    """No loop can be found in these."""
    functions = jnp.sin, jnp.exp, jnp.cos, jnp.tanh, lambda x: jnp.log(x + 3)
    for i in np.random.default_rng(0).permutation(100):
        x = functions[i % 5](x) * 0.3
    return x


def run_times() -> None:
    rng = np.random.default_rng(0)
    header("work", "lastbit", "xprec", "numpy-quaddtype", "a copy", "speed-up", "floor", "goal")
    for name, (low, high) in RANGES.items():
        x = lb.DoubleDouble(3 * rng.uniform(low, high, SIZE)) / 3
        extended = jax.jit(lb.doubledouble(getattr(jnp, name), keep_tail=True))
        peers = [functools.partial(getattr(np, name), to(x)) for to in (to_xprec, to_quad)]
        difference = (to_quad(extended(x)) / peers[1]() - 1).astype(float)
        assert np.abs(difference).max() < 1e-25, "the two must compute the same thing"
        mine, *theirs, copy = race(in_place(extended, x), *peers, copy_of(x))
        speed_up = f"{min(theirs) / mine:.1f}"
        row(name, *map(milliseconds, (mine, *theirs, copy)), speed_up, FLOOR, GOAL)


def compile_times() -> None:
    header("a hundred calls", "words", "first call", "later calls")
    for fun, words in itertools.product((hundred_calls, calls_in_any_order), (2, 4)):
        run = functools.partial(lb.doubledouble(fun, words=words), jnp.ones(8))
        row(fun.__name__, words, milliseconds(seconds(run)), milliseconds(seconds(run)))


@jax.enable_x64(True)
def main() -> None:
    run_times()
    print()
    compile_times()
