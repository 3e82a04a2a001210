"""Steps that change their nnx arguments."""

import jax.numpy as jnp
from flax import nnx


class Mean(nnx.Module):
    def __init__(self):
        self.parts = nnx.List([nnx.Variable(jnp.ones(2)), nnx.Variable(jnp.ones(2))])


@nnx.jit(donate_argnums=0)
def step(model, x):
    model.parts[1][...] = (model.parts[1][...] + x) - x
    return x * 2


@nnx.jit(graph_updates=False)
def reads(model, x):
    model.parts[1][...] += model.parts[0][...] * x


model = Mean()
step(model, jnp.float32(1e8))
model.parts[0][...] = jnp.full(2, jnp.nan)
reads(model, jnp.float32(1))
