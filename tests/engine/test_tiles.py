"""Chains of sites on huge arrays, which run in tiles. Here a few hundred elements are huge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from lastbit._engine import chains
from lastbit._engine.subject import Subject
from lastbit._engine.tiles import Chain

RANDOM = np.random.default_rng(0)


def attention(x):
    scores = jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T / 3, -jnp.inf)
    return jax.nn.softmax(scores) @ x


def distances(x):
    squares = (x * x).sum(1)
    return jnp.abs(squares[:, None] + squares - 2 * x @ x.T).sum(1)


def close_pairs(x):
    return jnp.where(jnp.outer(x[:, 0], x[:, 1]) - 1e6 > 0, x[:, 2], 0).sum(1)


def overflow(x):
    weights = jnp.exp(x @ x.T)
    return (weights / weights.sum(1, keepdims=True)) @ x


def layers(x):
    return jax.lax.scan(lambda x, _: (attention(x), None), x, length=3)[0]


def points(rows, dtype, mean=0, spread=1):
    return jnp.asarray(mean + spread * RANDOM.normal(size=(rows, 4)), dtype)


CASES = {
    "attention": (attention, points(48, "bfloat16")),
    "a ragged last tile": (attention, points(47, "bfloat16")),
    "a gradient": (jax.grad(lambda x: attention(x)[:, 0].sum()), points(48, "bfloat16")),
    "a scan": (layers, points(48, "bfloat16")),
    "cancellation": (distances, points(48, "float32", 100)),
    "pairs": (distances, points(48, "float32", 1e7, 10)),
    "flipped decisions": (close_pairs, points(48, "float32", 1000, 1e-4)),
    "overflow in one tile": (overflow, points(48, "float32").at[30].set(6)),
}


def chains_of(fun, x):
    blocks = [Subject(jax.make_jaxpr(fun)(x)).graph.block]
    blocks += [inner for node in blocks[0].nodes for inner in node.blocks]
    return [node for block in blocks for node in block.schedule if isinstance(node, Chain)]


@pytest.mark.parametrize("name", CASES)
def test_tiles_give_the_report_that_whole_arrays_give(name, monkeypatch):
    fun, x = CASES[name]
    assert not chains_of(fun, x)
    whole = lb.audit(lambda x: fun(x))(x)
    monkeypatch.setattr(chains, "TILE", 400)
    assert chains_of(fun, x)
    tiled = lb.audit(lambda x: fun(x))(x)
    np.testing.assert_array_equal(tiled.accurate, whole.accurate)
    assert tiled.verdict == whole.verdict
    assert [(f.kind, f.line) for f in tiled.findings] == [(f.kind, f.line) for f in whole.findings]
    shares = [{line.line: line.share for line in report.lines} for report in (tiled, whole)]
    assert shares[0] == pytest.approx(shares[1], abs=0.05)


def test_no_attention_matrix_of_a_long_input_is_stored():
    tokens = jax.ShapeDtypeStruct((8192, 64), "float32")
    (chain,) = chains_of(attention, tokens)
    assert chain.sizes == [tokens.size] and chain.is_narrowing and chain.width == 64


def test_a_sharded_input_is_not_cut(monkeypatch):
    monkeypatch.setattr(chains, "TILE", 400)
    fun, x = CASES["cancellation"]
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    spread = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    (chain,) = chains_of(fun, x)
    assert len(chain.tiles([spread])) == 1 < len(chain.tiles([x]))
    np.testing.assert_array_equal(lb.audit(fun)(spread).accurate, lb.audit(fun)(x).accurate)
