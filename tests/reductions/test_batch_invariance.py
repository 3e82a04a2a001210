"""Under `Policy(accumulate="exact")`, a row has the same bits in any batch and on any devices."""

import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import exact, nearest, same_floats

EXACT = lb.Policy(accumulate="exact")
RNG = np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_llama_has_the_same_logits_in_a_batch_in_decoding_and_on_four_devices(dtype, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example, model = map(importlib.import_module, ("batch_invariance", "language_model"))

    def draw(*shape):
        return jnp.asarray(RNG.normal(size=shape) / shape[-1] ** 0.5, dtype)

    def layer():
        rows = {"query": 96, "key": 32, "value": 32, "out": 96, "gate": 400, "up": 400}
        gains = {name: 1 + draw(96) for name in ("norm_1", "norm_2")}
        return {name: draw(n, 96) for name, n in rows.items()} | {"down": draw(96, 400)} | gains

    weights = {"embedding": draw(500, 96), "layers": [layer(), layer()], "norm": 1 + draw(96)}
    inputs = (config := model.Config(16)), weights, jnp.asarray(RNG.integers(500, size=12))
    plain = functools.partial(example.step, config)
    assert list(example.differences(lb.with_policy(plain, EXACT), *inputs).values()) == [0, 0, 0]
    assert any(example.differences(plain, *inputs).values())


def test_elementwise_results_do_not_depend_on_the_shape():
    def fun(x):
        size = jnp.abs(x).sum(-1) * 0.05
        functions = jnp.exp, jnp.log, jnp.tanh, jax.lax.erf, lambda s: s**3 + s
        z = jax.lax.complex(x[:, :3], x[:, 3:6])
        return (
            [f(size) for f in functions],
            z * z[:, ::-1],
            z**3,
            x / jnp.sqrt(size[:, None]) * 1.7 + 0.3,
        )

    def differs(fun):
        whole, found = jax.tree.leaves(fun(x)), 0
        for n in (1, 3, 20):
            parts = (jax.tree.leaves(fun(x[i : i + n])) for i in range(0, len(x), n))
            joined = map(np.concatenate, zip(*parts, strict=True))
            found += sum(np.any(a != b) for a, b in zip(joined, whole, strict=True))
        return found

    x = RNG.normal(size=(600, 37)).astype(np.float32)
    assert not differs(lb.with_policy(fun, EXACT)) and differs(jax.jit(fun))


def test_a_16_bit_rounding_is_never_skipped():
    a, b = (RNG.normal(size=20_000).astype(jnp.bfloat16) for _ in "ab")

    def fun(a, b):
        return (a * b).astype("float32"), lb.segment_sum(
            (a * b)[:, None], np.arange(20_000) % 50, 50
        )

    jax.tree.map(same_floats, lb.with_policy(fun, EXACT)(a, b), fun(jnp.asarray(a), b))
    same_floats(jax.jit(fun)(a, b)[1], fun(jnp.asarray(a), b)[1])


def test_explain_names_what_may_still_depend_on_shapes():
    def fun(a):
        return jnp.linalg.solve(a, a.sum(0)).prod()

    text = EXACT.explain(fun, jnp.eye(3))
    assert "triangular_solve is left as it is" in text and "reduce_prod is left" in text
    assert "is left" not in lb.Policy(accumulate="float64").explain(fun, jnp.eye(3))


def test_a_product_is_rounded_unless_it_is_cast_straight_to_a_wider_dtype():
    a, b = (RNG.normal(size=shape).astype(jnp.bfloat16) for shape in ((3, 40), (40, 900)))

    def fun(a, b):
        return (a @ b).T.astype("float32"), jnp.where(True, a @ b, 0).astype("float32")

    (rounded, wide), truth = lb.with_policy(fun, EXACT)(a, b), exact(a) @ exact(b[:, :50])
    same_floats(rounded.T[:, :50], nearest(truth, a.dtype).astype(np.float32))
    same_floats(wide.astype(a.dtype), rounded.T.astype(a.dtype))
    assert abs(exact(wide[:, :50]) / truth - 1).max() < 2.0**-23
