"""Trains a small classifier in bfloat16. The script is plain JAX, and knows nothing of lastbit.

Its loss falls, and yet its gradients have under one correct digit.
`lastbit run examples/train.py` names the line.
"""

import jax
import jax.numpy as jnp
import numpy as np


def layer_norm(x):
    mean = jnp.mean(x, axis=-1, keepdims=True)
    variance = jnp.mean(x * x, axis=-1, keepdims=True) - mean * mean
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5)


def predict(params, x):
    hidden = jnp.tanh(layer_norm(x) @ params["hidden"])
    return hidden @ params["output"]


def loss(params, x, labels):
    log_p = jax.nn.log_softmax(predict(params, x))
    return -jnp.mean(jnp.sum(labels * log_p, axis=-1))


@jax.jit
def train_step(state, x, labels):
    value, gradient = jax.value_and_grad(loss)(state["params"], x, labels)
    momentum = jax.tree.map(lambda m, g: 0.875 * m + g, state["momentum"], gradient)
    params = jax.tree.map(lambda p, m: p - 0.125 * m, state["params"], momentum)
    return {"params": params, "momentum": momentum}, value


@jax.jit
def smooth(average, value):
    return 0.75 * average + 0.25 * value.astype(jnp.float32)


def first_arguments():
    rng = np.random.default_rng(0)
    # The readings share an offset, as raw sensors' do.
    signal = rng.normal(size=(64, 32))
    x = jnp.asarray(10 + signal, jnp.bfloat16)
    labels = jax.nn.one_hot(np.argmax(signal[:, :4], axis=-1), 4, dtype=jnp.bfloat16)
    params = {
        "hidden": jnp.asarray(rng.normal(0, 32**-0.5, (32, 64)), jnp.bfloat16),
        "output": jnp.asarray(rng.normal(0, 64**-0.5, (64, 4)), jnp.bfloat16),
    }
    return {"params": params, "momentum": jax.tree.map(jnp.zeros_like, params)}, x, labels


def main():
    state, x, labels = first_arguments()
    average = jnp.log(jnp.float32(4))  # the loss of a guess
    for step in range(31):
        state, value = train_step(state, x, labels)
        average = smooth(average, value)
        if step % 15 == 0:
            print(f"step {step:2}: loss {average:.3f}")


if __name__ == "__main__":
    main()
