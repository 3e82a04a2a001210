"""A long orbit under a symplectic integrator: any drift in its energy is rounding error."""

import jax
import jax.numpy as jnp

import lastbit as lb

STEP = 2.0**-12


def energy(position, velocity):
    return jnp.sum(velocity**2) / 2 - 1 / jnp.linalg.norm(position)


def energy_error(position, velocity, steps):
    def leapfrog(_, state):
        position, velocity = state
        position = position + STEP / 2 * velocity
        velocity = velocity - STEP * position / jnp.linalg.norm(position) ** 3
        return position + STEP / 2 * velocity, velocity

    end = jax.lax.fori_loop(0, steps, leapfrog, (position, velocity))
    return abs(energy(*end) / energy(position, velocity) - 1)


def main():
    start = jnp.float32([1, 0]), jnp.float32([0, 1.1])
    print("    steps   float32     pairs")
    for steps in (10**4, 10**5, 10**6, 4 * 10**6):
        plain, paired = (run(energy_error)(*start, steps) for run in (jax.jit, lb.doubledouble))
        print(f"{steps:9}   {plain:.1e}   {paired:.1e}")
    return plain, paired


if __name__ == "__main__":
    main()
