"""How much the watch of `lastbit run` slows a step, between audits.

The steps run in a script under `lastbit run`: this file. Each takes turns with a twin that was
jitted past lastbit. The ratio is of total times, so it includes the watch's rare copies.
"""

import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

TURN, SECONDS = 4, 16.0  # calls of one side, and the time for both sides of a case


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


class Layer(eqx.Module):
    weights: jax.Array
    bias: jax.Array

    def __iter__(self) -> Any:
        return iter((self.weights, self.bias))


class Case(NamedTuple):
    step: Any
    depth: int
    width: int
    rows: int = 256
    donates: bool = False
    batch: Any = jnp.array
    is_equinox: bool = False

    def arguments(self) -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        x = self.batch(rng.normal(size=(self.rows, self.width)).astype("float32"))
        if self.step is diffuse:
            return x, jnp.float32(0.1)
        weights = rng.normal(0, self.width**-0.5, (self.depth, self.width, self.width))
        layers: Any = [(jnp.float32(w), jnp.zeros(self.width)) for w in weights]
        layers = [Layer(*layer) for layer in layers] if self.is_equinox else layers
        moments = [jax.tree.map(jnp.zeros_like, layers) for _ in range(2)]
        return (layers, *moments) if self.step is adam else layers, x

    def jitted(self, jit: Any, name: str) -> Any:
        def step(*args: Any) -> Any:
            return self.step(*args)

        step.__name__ = name  # equinox keeps one jit for each name
        with mock.patch.object(jax, "jit", jit):
            if self.is_equinox:
                return eqx.filter_jit(step)
            return jax.jit(step, donate_argnums=0 if self.donates else ())


CASES = {
    "Gradient descent": Case(descend, 4, 512),
    "Adam, donated": Case(adam, 4, 512, donates=True),
    "Adam, donated, with a NumPy batch": Case(adam, 4, 512, donates=True, batch=np.array),
    "Adam, donated, 600 leaves": Case(adam, 100, 64, donates=True),
    "Adam, 150 equinox modules": Case(adam, 50, 64, rows=512, is_equinox=True),
    "A stencil on 64 MB, donated": Case(diffuse, 0, 4096, rows=4096, donates=True),
    "A gradient alone": Case(gradient, 4, 512),
    "A gradient alone, 200 leaves": Case(gradient, 100, 64),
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
    case = CASES[name]
    jits = {"plain": jax.jit.__wrapped__, "watched": jax.jit}  # type: ignore[attr-defined]
    sides = [turns(case.jitted(jit, side), *case.arguments()) for side, jit in jits.items()]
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
