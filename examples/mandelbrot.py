"""A Mandelbrot zoom past the reach of float64. `python examples/mandelbrot.py [PICTURE.png]`."""

import sys

import jax
import jax.numpy as jnp

import lastbit as lb

# Seahorse valley. The centre is text, since a Python float would hold too few of its digits.
CENTRE = "-0.743643887037158704752191506114774", "0.131825904205311970493132056385139"
WIDTH = 2e-15


def escape_times(real, imag, pixels, limit):
    offsets = jnp.linspace(-WIDTH / 2, WIDTH / 2, pixels)
    c = jax.lax.complex(*jnp.meshgrid(real + offsets, imag - offsets))

    def step(_, state):
        z, count = state
        inside = z.real**2 + z.imag**2 < 4
        return jnp.where(inside, z * z + c, z), count + inside

    return jax.lax.fori_loop(0, limit, step, (c, jnp.zeros(c.shape, int)))[1]


@jax.enable_x64(True)
def zoom(pixels=300, limit=12_000):
    """The escape times in float64, and in float64 pairs."""
    plain = jax.jit(escape_times, static_argnums=2)(*map(float, CENTRE), pixels, limit)
    paired = lb.doubledouble(escape_times, static_argnums=2)
    return jax.device_get((plain, paired(*map(lb.DoubleDouble, CENTRE), pixels, limit)))


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(7, 3.9), layout="constrained")
    for axis, times, title in zip(axes, zoom(), ("float64", "float64 pairs"), strict=True):
        axis.imshow(times, cmap="magma", norm="log")
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "mandelbrot.png", dpi=100)
