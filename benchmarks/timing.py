"""Timing and tables."""

import statistics
import time
from collections.abc import Callable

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


def header(*cells: str) -> None:
    row(*cells)
    print("|" + "---|" * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def milliseconds(value: float) -> str:
    return f"{value * 1e3:.3g} ms" if value < 1 else f"{value:.3g} s"
