"""Elementary functions on a million float64 pairs, and the time to compile a hundred calls."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy_quaddtype import QuadPrecDType

import lastbit as lb
from benchmarks.arithmetic import to_xprec
from benchmarks.timing import header, milliseconds, race, row, seconds

SIZE = 10**6
FLOOR, GOAL = 6, 20
RANGES = {"exp": (-20, 20), "log": (0.01, 100), "sin": (-100, 100)}


def to_quad(x: Any) -> np.ndarray:
    return sum(np.asarray(word).astype(QuadPrecDType()) for word in x.words)


def hundred_calls(x: jax.Array) -> jax.Array:
    for i in range(20):
        x = jnp.tanh(jnp.cos(jnp.log(jnp.exp(jnp.sin(x)) + i)))
    return x


def run_times() -> None:
    rng = np.random.default_rng(0)
    header("work", "lastbit", "xprec", "numpy-quaddtype", "speed-up", "floor", "goal")
    for name, (low, high) in RANGES.items():
        x = lb.DoubleDouble(3 * rng.uniform(low, high, SIZE)) / 3
        extended = jax.jit(lb.doubledouble(getattr(jnp, name), keep_tail=True))
        peers = [functools.partial(getattr(np, name), to(x)) for to in (to_xprec, to_quad)]
        difference = (to_quad(extended(x)) / peers[1]() - 1).astype(float)
        assert np.abs(difference).max() < 1e-25, "the two must compute the same thing"
        mine, *theirs = race(functools.partial(extended, x), *peers)
        speed_up = f"{min(theirs) / mine:.1f}"
        row(name, *map(milliseconds, (mine, *theirs)), speed_up, FLOOR, GOAL)


def compile_times() -> None:
    header("a hundred calls", "words", "first call", "later calls")
    for size, words in ((8, 2), (10**5, 2), (8, 4)):
        run = functools.partial(lb.doubledouble(hundred_calls, words=words), jnp.ones(size))
        row(f"{size:,} elements", words, milliseconds(seconds(run)), milliseconds(seconds(run)))


@jax.enable_x64(True)
def main() -> None:
    run_times()
    print()
    compile_times()
