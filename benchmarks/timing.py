"""Timing and tables."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def race(*runs: Callable[[], object], rounds: int = 5, budget: float = 0.1) -> list[float]:
    """Each run's time: the best of several rounds' medians.

    The runs take turns, so that a busy moment slows them all.
    """
    repeats = [max(1, int(budget / min(seconds(run), seconds(run)))) for run in runs]
    medians = [
        [
            statistics.median(seconds(run) for _ in range(n))
            for run, n in zip(runs, repeats, strict=True)
        ]
        for _ in range(rounds)
    ]
    return [min(column) for column in zip(*medians, strict=True)]


def in_place(fun: Callable[..., Any], *operands: Any, **options: Any) -> Callable[[], Any]:
    """A run that writes over its last result, as a C++ loop does. `options` are the compiler's.

    A new result would cost page faults in some runs and not in others, as the allocator chooses.
    """
    results = [jax.jit(fun)(*operands)]
    compiled = jax.jit(
        lambda _, *xs: fun(*xs), donate_argnums=0, keep_unused=True, compiler_options=options
    )

    def run() -> Any:
        results[0] = compiled(results[0], *operands)
        return results[0]

    return run


def copy_of(*operands: Any) -> Callable[[], Any]:
    """A run that only reads the operands' bytes, and writes as many as the first has."""

    def added(*leaves: Any) -> list[Any]:
        return [-sum(same[1:], same[0]) for same in zip(*leaves, strict=True)]

    return in_place(added, *map(jax.tree.leaves, operands))


@functools.cache
def peak_flops() -> float:
    """Floating-point operations a second, in a large float64 matrix product."""
    with jax.enable_x64(True):
        x = jax.numpy.ones((1024, 1024))
        return 2 * len(x) ** 3 / race(lambda: x @ x)[0]


def header(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(value: float) -> str:
    return f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"
