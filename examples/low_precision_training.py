"""Trains a small flax transformer in float32, in bfloat16, and in bfloat16 under a policy.

All three start from the same weights and see the same batches. As is usual with flax, the weights
and Adam's state stay in float32, and `dtype` sets what the layers compute in.

It needs flax, optax and matplotlib: `pip install --group examples`.
"""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import lastbit as lb

VOCABULARY, LENGTH, BATCH, WIDTH, LAYERS = 256, 32, 32, 64, 2


class Transformer(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        dtype, mask = self.dtype, nn.make_causal_mask(tokens)
        x = nn.Embed(VOCABULARY, WIDTH, dtype=dtype, name="tokens")(tokens)
        x += nn.Embed(LENGTH, WIDTH, dtype=dtype, name="positions")(jnp.arange(LENGTH))
        for _ in range(LAYERS):
            attention = nn.MultiHeadDotProductAttention(2, dtype=dtype)
            x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
            hidden = nn.Dense(2 * WIDTH, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
            x += nn.Dense(WIDTH, dtype=dtype)(nn.relu(hidden))
        return nn.Dense(VOCABULARY, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))


def loss_in(dtype):
    def loss(params, tokens):
        logits = Transformer(dtype).apply(params, tokens[:, :-1]).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss


LOSSES = {
    "float32": loss_in("float32"),
    "bfloat16": loss_in("bfloat16"),
    "bfloat16, policy": lb.with_policy(loss_in("bfloat16"), lb.Policy(accumulate="float32")),
}


def make_batches(rng, count):
    """Tokens that follow Zipf's law. Half of them repeat the one three places back."""
    weights = 1 / np.arange(1, VOCABULARY + 1)
    tokens = rng.choice(VOCABULARY, (count, BATCH, LENGTH + 1), p=weights / weights.sum())
    for i in range(3, LENGTH + 1):
        repeats = rng.random((count, BATCH)) < 0.5
        tokens[..., i] = np.where(repeats, tokens[..., i - 3], tokens[..., i])
    return tokens.astype(np.int32)


def train(loss, params, batches):
    """The last weights, each step's loss, and the first step's gradient of the embedding."""
    optimizer = optax.adam(optax.cosine_decay_schedule(3e-3, len(batches)))

    @jax.jit
    def step(params, state, tokens):
        value, gradient = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradient, state)
        embedding = gradient["params"]["tokens"]["embedding"]
        return optax.apply_updates(params, updates), state, value, embedding

    state, curve, first = jax.jit(optimizer.init)(params), [], None
    for tokens in batches:
        params, state, value, embedding = step(params, state, tokens)
        curve.append(float(value))
        first = embedding if first is None else first
    return params, np.array(curve), first


def plot(curves, path):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for (name, curve), style in zip(curves.items(), ("k-", "C1--", "C0:"), strict=True):
        losses.plot(curve, style, label=name, linewidth=1, antialiased=False)
        gaps.plot(curve - curves["float32"], style, linewidth=1, antialiased=False)
    losses.set(xlabel="step", ylabel="training loss")
    gaps.set(xlabel="step", ylabel="difference from float32")
    losses.legend()
    figure.savefig(path, dpi=80)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default="low-precision-training.png")
    options = parser.parse_args(argv)
    if options.steps < 1 or options.seed < 0:
        parser.error("--steps must be at least 1, and --seed at least 0")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")

    rng = np.random.default_rng(options.seed)
    held_out, batches = make_batches(rng, 16), make_batches(rng, options.steps)
    start = jax.jit(Transformer("float32").init)(jax.random.key(options.seed), batches[0, :, :-1])
    evaluate = jax.jit(LOSSES["float32"])
    curves, gradients = {}, {}
    print(f"{'':16}  held-out loss in float32  error of the embedding's first gradient")
    for name, loss in LOSSES.items():
        params, curves[name], gradients[name] = train(loss, start, batches)
        final = np.mean([evaluate(params, tokens) for tokens in held_out])
        reference = gradients["float32"]
        error = np.linalg.norm(gradients[name] - reference) / np.linalg.norm(reference)
        print(f"{name:16}  {final:<24.4f}  {error:.2%}", flush=True)
    plot(curves, options.plot)


if __name__ == "__main__":
    main()
