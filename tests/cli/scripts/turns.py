"""Functions whose results turn non-finite, each in a way of its own."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

LARGE = 100_000  # elements: a state this large is counted only at the end of a window


@partial(jax.jit, donate_argnums=0)
def drains(state, cost):
    """The level falls below zero in call 41, in one element."""
    level = state["level"] - cost
    return {"level": level, "total": state["total"] + jnp.sqrt(level)}, level[0]


state = {"level": (100 * jnp.ones(LARGE)).at[7].set(40.5), "total": jnp.zeros(LARGE)}
cost, donated = np.ones((), np.float32), []
for _ in range(60):
    earlier, cost[...] = state, 1
    state, _ = drains(state, cost)
    jax.block_until_ready(state)
    cost[...] = 0
    donated.append(earlier["level"].is_deleted())
print(all(donated), np.isnan(state["total"]).sum())


@partial(jax.jit, donate_argnums=0)
def recovers(last, x):
    """Its state forgets a NaN at once."""
    return jnp.log(x + jnp.zeros_like(last))


last = jnp.zeros(LARGE)
for i in range(1, 21):
    last = recovers(last, -1.0 if i == 9 else 2.0)


@partial(jax.jit, donate_argnums=0)
def reports(total, x):
    """Its state stays finite, and its loss is NaN once."""
    return total + x, jnp.log(x)


total = jnp.zeros(LARGE)
for i in range(1, 21):
    total, _ = reports(total, -1.0 if i == 13 else 2.0)


@jax.jit
def masked(scores, length, scale):
    return jnp.where(jnp.arange(64) < length, scores * jnp.sqrt(scale), -jnp.inf)


for i in range(1, 61):
    masked(jnp.ones(64), 64 - i, -1.0 if i == 50 else 4.0)


@jax.jit
def only_masked(scores, length):
    return jnp.where(jnp.arange(64) < length, scores, -jnp.inf)


for i in range(1, 61):
    only_masked(jnp.ones(64), 64 - i)


@jax.jit
def saves_steps(start):
    """The reference stops at another step, so its padding starts elsewhere."""

    def improve(state):
        x, steps, i = state
        x = (x + 2 / x) / 2
        return x, steps.at[i].set(x), i + 1

    def goes_on(state):
        return (jnp.abs(state[0] ** 2 - 2) > 1e-9) & (state[2] < 8)

    return jax.lax.while_loop(goes_on, improve, (start, jnp.full(10, jnp.inf), 0))[1]


saves_steps(jnp.float32(1))


@jax.jit
def slope(w):
    return jnp.arccos(w)


@partial(jax.jit, donate_argnums=0)
def moves(w, by):
    return w + 0.25 + 0 * by


w = jnp.zeros(3)
for _ in range(10):
    w = moves(w, slope(w))


@partial(jax.jit, donate_argnums=0)
def prints(x):
    jax.debug.print("{}", x, ordered=True)
    return x * x


x = jnp.float16(2)
for _ in range(6):
    x = prints(x)


@jax.jit
def ends(x):
    print("tracing ends")
    return 1 / jnp.sqrt(x)


with jax.enable_x64(True):
    for x in (1.0, -1.0):
        ends(np.float64(x))
