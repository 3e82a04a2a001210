"""`rewrite` on the formulas of Hamming (1987), beside Herbie's published error."""

import statistics
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import lastbit as lb
from benchmarks.timing import header, race, row

DATA = Path(__file__).parents[2] / "shared" / "data" / "hamming.npz"
FITTED = 256  # points, and the rest are judged
TIMED = 1_000_000


def bits(values, truth):
    """The mean of log2(1 + the distance in floats), with 64 for a NaN."""

    def ordinals(x):
        signed = np.asarray(x).view(np.int64).astype(object)
        return np.where(signed < 0, -(signed & (2**63 - 1)), signed)

    distances = np.abs(ordinals(values) - ordinals(truth)).astype(float)
    return np.where(np.isnan(values), 64, np.log2(1 + distances)).mean()


def measured(formula, points):
    *inputs, truth = points
    fun = eval(f"lambda {', '.join('xyz'[: len(inputs)])}: {formula}", {"jnp": jnp})
    started = time.perf_counter()
    better = lb.rewrite(fun)(*(x[:FITTED] for x in inputs))
    search = time.perf_counter() - started
    namespace = {}
    exec(better.source, namespace)  # what is measured is the text that a user would ship
    both = jax.jit(fun), jax.jit(namespace["rewritten"])
    errors = [bits(f(*(x[FITTED:] for x in inputs)), truth[FITTED:]) for f in both]
    order = np.random.default_rng(0).integers(len(truth), size=TIMED)
    many = [jnp.asarray(x[order]) for x in inputs]
    before, after = race(*(partial(f, *many) for f in both), budget=0.03)
    return *errors, after / before, search


def main():
    if not DATA.exists():
        print(f"This is left out: it needs {DATA}.")
        return
    data, rows = np.load(DATA), []
    header("formula", "bits as written", "Herbie", "rewritten", "run time over original", "search")

    def show(name, herbie, before, after, ratio, search):
        row(
            name,
            f"{before:.1f}",
            f"{herbie:.2f}",
            f"{after:.2f}",
            f"{ratio:.2f}",
            f"{search:.1f} s",
        )

    with jax.enable_x64(True):
        for i, (name, formula) in enumerate(zip(data["names"], data["formulas"], strict=True)):
            rows.append(measured(formula, data[f"points_{i}"]))
            show(name, data["herbie_bits"][i], *rows[-1])
    before, after, ratios, searches = zip(*rows, strict=True)
    means = np.mean(before), np.mean(after), statistics.geometric_mean(ratios)
    show(
        "mean (of the ratios geometric, and of the searches the median)",
        data["herbie_bits"].mean(),
        *means,
        statistics.median(searches),
    )
