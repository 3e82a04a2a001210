"""How much the watch of `lastbit run` slows a step, between audits.

The steps run in a script under `lastbit run`: this file. Each takes turns with a twin that was
jitted past lastbit. The ratio is of total times, so it includes the watch's rare copies.
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

TURN, SECONDS = 4, 24.0  # calls of one side, and the time for both sides of a case


def loss(layers: list[Any], x: jax.Array) -> jax.Array:
    for weights, bias in layers:
        x = x + 0.1 * jnp.tanh(x @ weights + bias)
    return (x * x).mean()


def descend(layers: list[Any], x: jax.Array) -> Any:
    value, slopes = jax.value_and_grad(loss)(layers, x)
    return jax.tree.map(lambda w, slope: w - 1e-3 * slope, layers, slopes), value


def adam(state: Any, x: jax.Array) -> Any:
    layers, mean, square = state
    value, slopes = jax.value_and_grad(loss)(layers, x)
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, slopes)
    square = jax.tree.map(lambda v, g: 0.99 * v + 0.01 * g * g, square, slopes)
    layers = jax.tree.map(lambda w, m, v: w - 1e-4 * m / jnp.sqrt(v + 1e-8), layers, mean, square)
    return (layers, mean, square), value


def diffuse(u: jax.Array, rate: jax.Array) -> Any:
    return u + rate * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u), u[0, 0]


def gradient(layers: list[Any], x: jax.Array) -> Any:
    return None, jax.grad(loss)(layers, x)


def network(depth: int, width: int) -> list[Any]:
    rng = np.random.default_rng(0)
    shape = (width, width)
    return [
        (jnp.float32(rng.normal(0, width**-0.5, shape)), jnp.zeros(width)) for _ in range(depth)
    ]


def with_moments(depth: int, width: int) -> Any:
    layers = network(depth, width)
    return layers, *(jax.tree.map(jnp.zeros_like, layers) for _ in range(2))


def batch(rows: int, width: int) -> np.ndarray:
    return np.float32(np.random.default_rng(1).normal(size=(rows, width)))


# A step, what makes its state, its other argument, and whether it donates.
CASES: dict[str, tuple[Any, Callable[[], Any], Callable[[], Any], bool]] = {
    "Gradient descent": (
        descend,
        lambda: network(4, 512),
        lambda: jnp.array(batch(256, 512)),
        False,
    ),
    "Adam, donated": (adam, lambda: with_moments(4, 512), lambda: jnp.array(batch(256, 512)), True),
    "Adam, donated, a NumPy batch": (
        adam,
        lambda: with_moments(4, 512),
        lambda: batch(256, 512),
        True,
    ),
    "Adam, donated, 600 leaves": (
        adam,
        lambda: with_moments(100, 64),
        lambda: jnp.array(batch(256, 64)),
        True,
    ),
    "A stencil on 64 MB, donated": (
        diffuse,
        lambda: jnp.array(batch(4096, 4096)),
        lambda: jnp.float32(0.1),
        True,
    ),
    "A gradient alone": (
        gradient,
        lambda: network(4, 512),
        lambda: jnp.array(batch(256, 512)),
        False,
    ),
    "A gradient alone, 200 leaves": (
        gradient,
        lambda: network(100, 64),
        lambda: jnp.array(batch(256, 64)),
        False,
    ),
}


def turns(step: Any, state: Any, x: Any) -> Any:
    """Yields the time of each turn. The script reads a result of every step, as most do."""
    while True:
        start = time.perf_counter()
        for _ in range(TURN):
            new, value = step(state, x)
            state = state if new is None else new
            jax.block_until_ready(value)
        jax.block_until_ready(state)
        jnp.zeros(()).block_until_ready()  # the watch's own work is ahead of this in the queue
        yield time.perf_counter() - start


def measure(name: str) -> None:
    fun, state, other, donates = CASES[name]
    jits = jax.jit.__wrapped__, jax.jit  # type: ignore[attr-defined]
    options = {"donate_argnums": 0} if donates else {}
    sides = [turns(jit(functools.partial(fun), **options), state(), other()) for jit in jits]
    for _ in range(3):  # compiling, and the first call's audit
        list(map(next, sides))
    times: list[list[float]] = [[], []]
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        for side in (0, 1, 1, 0):
            times[side].append(next(sides[side]))
    plain, watched = times
    median = statistics.median(b / a for a, b in zip(plain, watched, strict=True))
    cells = f"{1e3 * statistics.median(plain) / TURN:.0f} ms", f"{median:.3f}"
    print(f"| {name} | {' | '.join(cells)} | {sum(watched) / sum(plain):.3f} |", flush=True)


def main() -> None:
    from benchmarks.timing import header

    header("step", "plain", "median turn", "all turns")
    for name in CASES:
        command = [sys.executable, "-m", "lastbit", "run", "--seconds", "0", __file__, name]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    measure(sys.argv[1])
