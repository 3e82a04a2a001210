"""Gives a language model the same logits in any batch, in decoding, and on any devices.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python examples/batch_invariance.py

It downloads the model of `language_model.py` (270 MB), and counts the logits that differ from
those of one prompt alone: first in plain JAX, and then with exact sums.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from language_model import download, normalize, rotations

import lastbit as lb


def attend(config, weights, x, positions, cache):
    """The cache has keys and values by position, head and feature."""
    cos, sin = (part[:, None] for part in rotations(config, positions, x.dtype))

    def heads(name):
        return (x @ weights[name].T).reshape(len(x), -1, config.head_size)

    def turned(h):
        first, second = jnp.split(h, 2, -1)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    keys, values = (
        cache[0].at[positions].set(turned(heads("key"))),
        cache[1].at[positions].set(heads("value")),
    )
    queries = turned(heads("query")).reshape(len(x), keys.shape[1], -1, config.head_size)
    scores = jnp.einsum("qkgf,skf->kgqs", queries, keys).astype(jnp.float32) / config.head_size**0.5
    is_past = jnp.arange(len(keys)) <= positions[:, None]
    attention = jax.nn.softmax(jnp.where(is_past, scores, -jnp.inf)).astype(x.dtype)
    mixed = jnp.einsum("kgqs,skf->qkgf", attention, values).reshape(len(x), -1)
    return mixed @ weights["out"].T, (keys, values)


def step(config, weights, tokens, positions, caches):
    """The logits of one sequence's next tokens, and its new caches."""
    x, updated = weights["embedding"][tokens], []
    for own, cache in zip(weights["layers"], caches, strict=True):
        change, cache = attend(config, own, normalize(config, x, own["norm_1"]), positions, cache)
        h = normalize(config, x := x + change, own["norm_2"])
        x += (jax.nn.silu(h @ own["gate"].T) * (h @ own["up"].T)) @ own["down"].T
        updated.append(cache)
    head = weights.get("head", weights["embedding"])
    return normalize(config, x, weights["norm"]) @ head.T, updated


def differences(model, config, weights, tokens):
    """For each other way to run `model`, how many of the logits of `tokens` differ."""
    batched = jax.jit(jax.vmap(model, (None, 0, None, 0)))
    positions, key = jnp.arange(len(tokens)), weights["layers"][0]["key"]

    def prefill(weights, prompts):
        shape = *prompts.shape, len(key) // config.head_size, config.head_size
        empty = [(jnp.zeros(shape, key.dtype),) * 2] * len(weights["layers"])
        return batched(weights, prompts, positions, empty)[0][0], empty

    alone, caches = prefill(weights, tokens[None])
    decoded = []
    for i in range(len(tokens)):
        logits, caches = batched(weights, tokens[None, i : i + 1], positions[i : i + 1], caches)
        decoded.append(logits[0, 0])

    # Each matrix is split along the axis that its product adds over.
    mesh = jax.sharding.Mesh(jax.devices()[:4], "model")
    split = jax.tree.map(
        lambda w: jax.device_put(
            w, jax.NamedSharding(mesh, jax.P(*[None] * (w.ndim - 1), "model"))
        ),
        weights,
    )
    others = {
        "in a batch of 8": prefill(weights, jnp.stack([jnp.roll(tokens, i) for i in range(8)]))[0],
        "decoded token by token": jnp.stack(decoded),
        "on 4 devices": prefill(split, tokens[None])[0],
    }
    return {way: int((np.asarray(x) != np.asarray(alone)).sum()) for way, x in others.items()}


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    config, weights, tokens = download()
    plain = functools.partial(step, config)
    exact = lb.with_policy(plain, lb.Policy(accumulate="exact"))
    for name, model in {"Plain JAX": plain, "Exact sums": exact}.items():
        print(f"{name}, of {len(tokens) * len(weights['embedding']):,} logits:")
        for way, count in differences(model, config, weights, tokens).items():
            print(f"  {count:,} differ {way}")


if __name__ == "__main__":
    main()
