"""Fits a line to sensor readings. The script is plain JAX, and knows nothing of lastbit.

Run it with `lastbit run examples/train.py` to see how many digits each function gets right.
"""

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def variance_one_pass(x):
    return jnp.mean(x * x) - jnp.mean(x) ** 2


@jax.jit
def variance_two_pass(x):
    return jnp.mean((x - jnp.mean(x)) ** 2)


def loss(params, x, y):
    return jnp.mean((params["slope"] * x + params["offset"] - y) ** 2)


@jax.jit
def step(params, x, y):
    value, gradient = jax.value_and_grad(loss)(params, x, y)
    return jax.tree.map(lambda p, g: p - 0.25 * g, params, gradient), value


def main():
    rng = np.random.default_rng(0)
    pressure = rng.normal(1013.0, 0.8, 10_000).astype(np.float32)
    print(f"variance in one pass:   {variance_one_pass(pressure):.6f}")
    print(f"variance in two passes: {variance_two_pass(pressure):.6f}")

    x = (pressure - pressure.mean()) / pressure.std()
    y = 3 * x + 2 + rng.normal(0, 0.1, x.shape)
    for dtype in (jnp.float32, jnp.bfloat16):
        params = {"slope": jnp.zeros((), dtype), "offset": jnp.zeros((), dtype)}
        for _ in range(20):
            params, value = step(params, x.astype(dtype), y.astype(dtype))
        print(f"loss in {value.dtype}: {float(value):.6f}")


if __name__ == "__main__":
    main()
