"""Arithmetic on a million float64 pairs, beside xprec."""

import functools
import operator
from typing import Any

import jax
import numpy as np
import xprec

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row

SIZE = 10**6


def horner(x: Any, _: Any) -> Any:
    return functools.reduce(lambda p, i: p * x + (0.3 + i / 10), range(12), x)


# The function, and the speed-ups that are its floor and its goal.
WORK = {
    "add": (operator.add, 1, 2),
    "multiply": (operator.mul, 1.5, 3),
    "divide": (operator.truediv, 1, 3),
    "12 Horner steps": (horner, 2.5, 8),
    "sum": (lambda x, _: x.sum(), 2, 8),
}


def to_xprec(x: Any) -> np.ndarray:
    return np.asarray(x.hi).astype(xprec.ddouble) + np.asarray(x.lo)


@jax.enable_x64(True)
def main() -> None:
    rng = np.random.default_rng(0)
    ours = [lb.DoubleDouble(rng.uniform(1, 2, SIZE)) / 3 for _ in range(2)]
    theirs = [to_xprec(x) for x in ours]
    header("work", "lastbit", "xprec", "speed-up", "floor", "goal")
    for name, (fun, floor, goal) in WORK.items():
        extended = jax.jit(lb.doubledouble(fun, keep_tail=True))
        difference = (to_xprec(extended(*ours)) / fun(*theirs) - 1).astype(float)
        assert np.abs(difference).max() < 1e-27, "the two must compute the same thing"
        mine, peer = race(functools.partial(extended, *ours), functools.partial(fun, *theirs))
        row(name, milliseconds(mine), milliseconds(peer), f"{peer / mine:.1f}", floor, goal)
