"""Arithmetic on a million float64 numbers of two and four words, beside QD and xprec."""

import ctypes
import functools
import operator
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xprec

import lastbit as lb
from benchmarks.timing import copy_of, header, in_place, milliseconds, peak_flops, race, row

SIZE = 10**6
# QD's exact sums and products do not survive contraction.
BUILD = "g++ -O3 -march=native -ffp-contract=off -fopenmp -shared -fPIC".split()


def horner(x: Any, _: Any) -> Any:
    return functools.reduce(lambda p, i: p * x + (0.3 + i / 10), range(12), x)


# By name and words: the function, and the speed-ups over QD that are its floor and its goal.
WORK = {
    ("add", 2): (operator.add, 0.8, 1.2),
    ("multiply", 2): (operator.mul, 0.8, 1.2),
    ("divide", 2): (operator.truediv, 0.8, 1.2),
    ("horner", 2): (horner, 4, 10),
    ("sum", 2): (lambda x, _: x.sum(), "2 over xprec", "8 over xprec"),
    ("add", 4): (operator.add, 2, 5),
    ("multiply", 4): (operator.mul, 1.2, 4),
}


def to_xprec(x: Any) -> np.ndarray:
    return np.asarray(x.hi).astype(xprec.ddouble) + np.asarray(x.lo)


def build_qd() -> ctypes.CDLL | None:
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = [*BUILD, Path(__file__).with_name("qd_peer.cpp"), "-o", library.name, "-lqd"]
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            print("QD is left out: it needs g++ and QD's headers (Debian's libqd-dev).\n")
            return None
        return ctypes.CDLL(library.name)


def in_qd(function: Any, *operands: Any) -> Callable[[], np.ndarray]:
    """Its arrays come from JAX too: NumPy's would lie in huge pages, which are quicker."""
    arrays = [jnp.stack(x.words, 1).block_until_ready() for x in (*operands, operands[0])]
    pointers = [ctypes.c_void_p(x.unsafe_buffer_pointer()) for x in arrays]

    def run() -> np.ndarray:
        function(*pointers, ctypes.c_long(SIZE))
        return np.asarray(arrays[-1])

    return run


def measure(name: str, words: int, qd: ctypes.CDLL | None) -> None:
    (fun, floor, goal), rng = WORK[name, words], np.random.default_rng(0)
    third = lb.doubledouble(lambda x: x / 3, words=words, keep_tail=True)
    operands = [third(rng.uniform(1, 2, SIZE)) for _ in range(2)]
    extended = lb.doubledouble(fun, words=words, keep_tail=True)
    runs = {
        "lastbit": in_place(extended, *operands),
        "512": in_place(extended, *operands, xla_cpu_prefer_vector_width=512),
    }
    flops = jax.jit(extended).lower(*operands).compile().cost_analysis()["flops"]
    ours = runs["lastbit"]()
    if hasattr(qd, f"{name}_{words}"):
        runs["QD"] = in_qd(getattr(qd, f"{name}_{words}"), *operands)
        theirs = lb.DoubleDouble.from_words(*runs["QD"]().T)
        assert abs(ours / theirs - 1).max() < 1e-14**words, "they must compute the same thing"
    if words == 2:
        runs["xprec"] = functools.partial(fun, *map(to_xprec, operands))
        difference = (to_xprec(ours) / runs["xprec"]() - 1).astype(float)
        assert np.abs(difference).max() < 1e-27, "the two must compute the same thing"
    runs["copy"] = copy_of(*operands[: 1 + (name not in ("horner", "sum"))])
    times = dict(zip(runs, race(*runs.values(), rounds=9), strict=True))
    moving = times["copy"] / (1 + (name == "sum"))  # a sum writes nothing
    limit = max(moving, flops / peak_flops())
    pairs = ("QD", "lastbit"), ("QD", "512"), ("xprec", "lastbit")
    speed_ups = (f"{times[a] / times[b]:.2f}" if a in times else "-" for a, b in pairs)
    row(name, words, milliseconds(times["lastbit"]), milliseconds(limit), *speed_ups, floor, goal)


@jax.enable_x64(True)
def main() -> None:
    qd = build_qd()
    print(f"The peak is {peak_flops() / 1e9:.0f} GFLOP/s.\n")
    header(
        "work",
        "words",
        "lastbit",
        "limit",
        "over QD",
        "with 512 bits",
        "over xprec",
        "floor",
        "goal",
    )
    for name, words in WORK:
        measure(name, words, qd)
