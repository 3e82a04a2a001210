"""Exact sums beside xsum, `math.fsum` and plain JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import xsum

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row, seconds


def with_xsum(x):
    accumulator = xsum.xsum_large_accumulator()
    xsum.xsum_add(accumulator, x)
    return xsum.xsum_round(accumulator)


def compiled(fun, *args):
    """A call of `fun`, and its scratch memory over the size of its first argument."""
    program = jax.jit(fun).lower(*args).compile()
    scratch = program.memory_analysis().temp_size_in_bytes / args[0].nbytes
    return lambda: program(*args), f"{scratch:.2f}"


def float64_data(rng, n):
    ordinary = rng.standard_normal(n)
    wide = np.ldexp(ordinary, rng.integers(-1070, 990, n))
    yield "normal", ordinary
    yield "whole range", wide
    yield "whole range, cancelling", rng.permutation(np.append(wide[::2], -wide[::2]))


def main():
    rng = np.random.default_rng(0)
    header("float64 data", "elements", "lb.sum", "over xsum", "over fsum", "/ jnp.sum", "scratch")
    with jax.enable_x64(True):
        for n in (10**6, 10**7):
            for name, data in float64_data(rng, n):
                x = jnp.asarray(data)
                (ours, scratch), (plain, _) = compiled(lb.sum, x), compiled(jnp.sum, x)
                assert float(ours()) == with_xsum(data)
                own, peer, floats = race(ours, lambda data=data: with_xsum(data), plain)
                fsum = seconds(lambda data=data: math.fsum(data.data))
                ratios = (
                    f"{r:.2g}" if r < 10 else f"{r:.0f}"
                    for r in (peer / own, fsum / own, own / floats)
                )
                row(name, f"{n:,}", milliseconds(own), *ratios, scratch)
    print()
    header("work", "elements", "lastbit", "plain JAX", "ratio", "scratch")
    for n in (10**6, 10**7):
        x, ids = jnp.asarray(rng.standard_normal(n, np.float32)), rng.integers(0, 1000, n, np.int32)
        segments = (lambda x, ids, m=m: m.segment_sum(x, ids, 1000) for m in (lb, jax.ops))
        cases = {
            "float32 sum": (lb.sum, jnp.sum, x),
            "bfloat16 sum": (lb.sum, jnp.sum, x.astype(jnp.bfloat16)),
            "float32 rows of 1,000": (
                lambda x: lb.sum(x, 1),
                lambda x: x.sum(1),
                x.reshape(-1, 1000),
            ),
            "float32 in 1,000 segments": (*segments, x, jnp.asarray(ids)),
            "float32 dot": (lb.dot, jnp.dot, x, x[::-1]),
            "float32 var": (lb.var, jnp.var, x),
            "gradient of the sum": (jax.grad(lb.sum), jax.grad(jnp.sum), x),
        }
        for name, (exact, plain, *args) in cases.items():
            ours, scratch = compiled(exact, *args)
            own, theirs = race(ours, compiled(plain, *args)[0])
            row(
                name,
                f"{n:,}",
                milliseconds(own),
                milliseconds(theirs),
                f"{own / theirs:.1f}",
                scratch,
            )
