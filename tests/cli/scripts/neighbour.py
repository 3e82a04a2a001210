"""A module of a script's own."""

import jax


@jax.jit
def halve(x):
    return x / 2
