"""A Llama of 30 layers in bfloat16 under `Policy(accumulate="exact")`, beside the plain one."""

import runpy
from functools import partial

import jax
import jax.numpy as jnp

import lastbit as lb
from benchmarks.timing import header, milliseconds, peak_flops, race, row, seconds
from benchmarks.tuning import LLAMA


def main():
    if not LLAMA.exists():
        print(f"This is left out: it needs {LLAMA}.")
        return
    model = runpy.run_path(str(LLAMA))
    weights, (tokens, positions) = model["load"](), model["prompt"]()
    plain = partial(model["forward"], return_cache=True)
    ways = jax.jit(plain), jax.jit(lb.with_policy(plain, lb.Policy(accumulate="exact")))
    caches = [way(weights, tokens[:, :-1], positions[:-1])[1] for way in ways]
    cases = {
        "prefill": (tokens, positions, [None] * 2),
        "batch 8": (tokens + jnp.arange(8)[:, None], positions, [None] * 2),
        "decoding": (tokens[:, -1:], positions[-1:], caches),
    }
    flops = 2 * sum(w.size for w in weights.values())
    header("work", "plain", "exact", "limit", "ratio", "first call's ratio", "logits that differ")
    expected = None
    for name, (given, places, pasts) in cases.items():
        jax.clear_caches()
        runs = [
            partial(way, weights, given, places, cache=past)
            for way, past in zip(ways, pasts, strict=True)
        ]
        firsts, times = [seconds(run) for run in runs], race(*runs, rounds=9)
        logits = [run()[0][0, -1] for run in runs]
        expected = expected or logits
        differ = " and ".join(str((a != b).sum()) for a, b in zip(logits, expected, strict=True))
        ratios = (f"{exact / usual:.1f}" for usual, exact in (times, firsts))
        row(name, *map(milliseconds, (*times, flops * given.size / peak_flops())), *ratios, differ)
