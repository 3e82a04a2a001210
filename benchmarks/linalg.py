"""Matrix products and linear solves in float64 pairs, beside Arb at 106 bits on all cores."""

import functools
import os
from typing import Any

import flint
import jax
import jax.numpy as jnp
import numpy as np

import lastbit as lb
from benchmarks.timing import header, milliseconds, peak_flops, race, row


def by_lu(a: Any, b: Any) -> Any:
    """What `jnp.linalg.solve` comes to when float64 cannot resolve the matrix."""
    return jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), b)


def arb_solve(a: Any, b: Any) -> Any:
    return a.solve(b, algorithm="approx")


PRODUCTS = 10  # of three slices of each factor: six are exact, and four are rounded
# Our function, Arb's, the second operand's shape, and the speed-ups that are floor and goal.
WORK = {
    "matrix product, n = 512": (jnp.matmul, lambda a, b: a * b, (512, 512), 5, 10),
    "linear solve, n = 256": (jnp.linalg.solve, arb_solve, (256, 1), 2, 10),
    "linear solve by LU in pairs, n = 256": (by_lu, arb_solve, (256, 1), "-", "-"),
}


def to_arb(x: Any) -> Any:
    head, tail = (flint.arb_mat(np.asarray(word).tolist()) for word in x.words)
    return (head + tail).mid()


@jax.enable_x64(True)
def main() -> None:
    flint.ctx.prec, flint.ctx.threads = 106, os.cpu_count()
    rng = np.random.default_rng(0)
    header("work", "lastbit", "Arb", "speed-up", "floor", "goal")
    for name, (fun, peer_fun, (n, width), floor, goal) in WORK.items():
        ours = [lb.DoubleDouble(rng.normal(size=shape)) / 3 for shape in ((n, n), (n, width))]
        theirs = [to_arb(x) for x in ours]
        extended = jax.jit(lb.doubledouble(fun, keep_tail=True))
        difference = max(
            abs(float(x)) for x in (to_arb(extended(*ours)) - peer_fun(*theirs)).entries()
        )
        assert difference < 1e-25, "the two must compute the same thing"
        mine, peer = race(functools.partial(extended, *ours), functools.partial(peer_fun, *theirs))
        row(name, milliseconds(mine), milliseconds(peer), f"{peer / mine:.1f}", floor, goal)
    limit = milliseconds(PRODUCTS * 2 * 512**3 / peak_flops())
    print(f"\nThe {PRODUCTS} float64 products in a product of pairs take {limit} at the peak.")
