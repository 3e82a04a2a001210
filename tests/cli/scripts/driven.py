"""A model of the user's that only a library calls."""

import diffrax
import jax.numpy as jnp


def field(t, y, rate):
    return rate * jnp.sqrt(y)


for start in (1.0, 2.0, -1.0):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Euler(),
        *(0, 1, 0.25, jnp.float32(start), 0.3),
        saveat=diffrax.SaveAt(steps=True),
        max_steps=8,
    )
