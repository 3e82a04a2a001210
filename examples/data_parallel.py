"""Data-parallel training whose weights have the same bits on 1 and on 4 devices.

A matrix product's bits depend on its shape, so each device works through microbatches of one
fixed size. Their gradients are then added exactly, within and across devices.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import Mesh

import lastbit as lb

MICROBATCHES, SIZE = 16, 32


def loss(weights, x, y):
    return jnp.mean((jnp.tanh(x @ weights["hidden"]) @ weights["out"] - y) ** 2)


def exact_mean(gradients):
    return lb.mean(gradients, axis=0, axis_name="data")


def plain_mean(gradients):
    return jax.lax.pmean(jnp.mean(gradients, axis=0), "data")


def train(devices, mean, steps=50):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((MICROBATCHES, SIZE, 8), np.float32)
    y = np.sin(x[..., 0] * x[..., 1])
    weights = {"hidden": rng.standard_normal((8, 32), np.float32) / 3, "out": np.zeros(32, "f4")}

    @jax.jit
    @jax.shard_map(
        mesh=Mesh(np.array(jax.devices()[:devices]), "data"),
        in_specs=(P(), P("data"), P("data")),
        out_specs=P(),
        check_vma=False,  # or else grad would add the devices' gradients itself, with rounding
    )
    def step(weights, x, y):
        gradients = jax.lax.map(lambda batch: jax.grad(loss)(weights, *batch), (x, y))
        return jax.tree.map(lambda w, g: w - 0.125 * mean(g), weights, gradients)

    for _ in range(steps):
        weights = jax.block_until_ready(step(weights, x, y))
    return np.concatenate([np.ravel(w) for w in weights.values()])


def main():
    differing = {}
    for name, mean in (("jax.lax.pmean", plain_mean), ("lastbit.mean", exact_mean)):
        one, four = train(1, mean), train(4, mean)
        differing[name] = int(np.sum(one != four))
        print(f"{name}: {differing[name]} of {one.size} weights differ between 1 and 4 devices")
    return differing


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
