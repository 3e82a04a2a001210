"""The cost of a repeated audit of a network's gradient, over the plain jitted call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row, seconds

BATCH, WIDTH = 512, 256


def loss(layers: list[Any], x: jax.Array) -> jax.Array:
    """A perceptron whose normalisation takes the variance in one pass."""
    x = x + 100
    mean = x.mean(1, keepdims=True)
    variance = (x * x).mean(1, keepdims=True) - mean * mean
    x = (x - mean) * jax.lax.rsqrt(variance)
    for weights, bias in layers:
        x = jnp.tanh(x @ weights + bias)
    return (x * x).mean()


def arguments(depth: int) -> tuple[list[Any], jax.Array]:
    rng = np.random.default_rng(0)
    layers = [
        (jnp.float32(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))), jnp.zeros(WIDTH))
        for _ in range(depth)
    ]
    return layers, jnp.float32(rng.normal(size=(BATCH, WIDTH)))


def main() -> None:
    header("layers", "plain", "digits alone", "with findings", "first audit")
    for depth in (2, 8, 32):
        gradient, inputs = jax.grad(loss), arguments(depth)
        funs: list[Callable[..., Any]] = [
            jax.jit(gradient),
            lb.audit(gradient, blame=False),
            lb.audit(gradient),
        ]
        runs = [functools.partial(fun, *inputs) for fun in funs]
        first = seconds(runs[-1])
        assert "variance =" in funs[-1](*inputs).findings[0].source
        plain, digits, findings = race(*runs, rounds=3)
        ratios = f"{digits / plain:.1f}", f"{findings / plain:.0f}"
        row(depth, milliseconds(plain), *ratios, milliseconds(first))
