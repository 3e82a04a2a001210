"""How compile time, run time and memory grow with the work, in float64 pairs."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row


def unrolled(steps: int) -> Callable[[Any], Any]:
    return lambda x: functools.reduce(lambda p, i: p * x + 1 / (i + 1), range(steps), x)


def measure(name: str, fun: Callable[[Any], Any], size: int) -> None:
    x = lb.DoubleDouble(np.linspace(0.1, 0.9, size)) / 3
    start = time.perf_counter()
    compiled = jax.jit(lb.doubledouble(fun, keep_tail=True)).lower(x).compile()
    compiling = time.perf_counter() - start
    (running,) = race(lambda: compiled(x), rounds=3)
    memory = compiled.memory_analysis().temp_size_in_bytes / (16 * size)
    row(name, f"{size:,}", f"{compiling:.1f} s", milliseconds(running), f"{memory:.1f}")


@jax.enable_x64(True)
def main() -> None:
    header("work", "elements", "trace and compile", "run", "scratch memory / input")
    for steps in (10, 100, 1000):
        measure(f"{steps} unrolled multiply-adds", unrolled(steps), 1000)
    for size in (10**5, 10**6, 10**7):
        measure("sum of squares", lambda x: (x * x).sum(), size)
    for size in (10**5, 10**6, 10**7):
        measure("cumulative sum", lambda x: x.cumsum(), size)
