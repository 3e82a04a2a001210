"""The example's language model with small random weights, and where its scopes come from."""

import dataclasses
import functools
import runpy
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from lastbit._audit.blame import examiner
from lastbit._reference import reference

MODEL = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))
LAYERS, WIDTH, WORDS = 6, 32, 100
TOKENS = np.random.default_rng(1).integers(WORDS, size=16)


def weights_of(dtype="bfloat16", stacked=False):
    rng = np.random.default_rng(0)
    rows = {"query": 32, "key": 16, "value": 16, "out": 32, "gate": 64, "up": 64}

    def layer():
        own = {name: rng.normal(0, 0.3, (n, WIDTH)) for name, n in rows.items()}
        norms = {name: rng.uniform(0.8, 1.2, WIDTH) for name in ("norm_1", "norm_2")}
        return own | norms | {"down": rng.normal(0, 0.2, (WIDTH, 64))}

    layers = [layer() for _ in range(LAYERS)]
    weights = {
        "embedding": rng.normal(size=(WORDS, WIDTH)),
        "layers": jax.tree.map(lambda *xs: np.stack(xs), *layers) if stacked else layers,
        "norm": np.ones(WIDTH),
    }
    return jax.tree.map(lambda w: jnp.asarray(w, dtype), weights)


def logits(weights, start=0, **changes):
    config = dataclasses.replace(MODEL["Config"](head_size=8), **changes)
    return MODEL["logits"](config, weights, TOKENS, start + jnp.arange(len(TOKENS)))


def loss(weights):
    return -jax.nn.log_softmax(logits(weights).astype("float32"))[np.arange(15), TOKENS[1:]].mean()


def test_a_healthy_model_has_a_budget_by_layer_and_no_finding():
    report = lb.audit(logits, metric="kl")(weights := weights_of())
    assert report.verdict in ("accurate", "expected") and not report.findings
    assert report.args[0] is weights
    names = {f"layer_{i}/{part}" for i in range(LAYERS) for part in ("attention", "mlp")}
    assert {scope.name for scope in report.scopes} == names | {"rotations", "head"}
    for budget in (report.lines, report.scopes):
        shares = [item.share for item in budget]
        assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1)
    digits = {scope.name: scope.digits for scope in report.scopes}
    assert digits["layer_0/attention"] > digits["head"] == pytest.approx(report.digits, abs=0.3)
    page = report.to_html()
    assert "Error through the depth" in page and page.count("<details") == LAYERS
    assert lb.Report.from_json(report.to_json()).to_html() == page


@pytest.mark.slow
def test_a_float32_loss_is_held_to_the_dtype_that_does_the_work():
    report = lb.audit(loss)(weights_of())
    assert report.digits_lost > 3 and (report.verdict, report.findings) == ("expected", [])
    assert "ordinary rounding in bfloat16" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True], ids=["unrolled", "scan"])
def test_a_gradient_too_large_to_follow_whole(stacked, monkeypatch):
    expected = lb.audit(jax.grad(loss), blame=False)(weights := weights_of(stacked=stacked))
    for module, name in ((reference, "HUGE"), (reference, "LARGE"), (examiner, "HUGE")):
        monkeypatch.setattr(module, name, 1000)
    report = lb.audit(jax.grad(lambda weights: loss(weights)))(weights)
    assert (report.verdict, report.findings) == ("expected", []) and report.lines
    assert report.digits == pytest.approx(expected.digits, abs=1e-4)
    jax.tree.map(np.testing.assert_array_equal, report.accurate, expected.accurate)


@pytest.mark.slow_except("scan")
@pytest.mark.parametrize("stacked", [False, True], ids=["unrolled", "scan"])
def test_narrow_angles_are_found(stacked):
    weights = weights_of(stacked=stacked)
    report = lb.audit(functools.partial(logits, start=4000, narrow_angles=True))(weights)
    first = report.findings[0]
    assert (report.verdict, first.kind, first.scope) == ("faulty", "narrowing cast", "rotations")
    assert first.source.startswith("angles =") and report.lines[0].line == first.line
    assert [frame.function for frame in first.stack][-2:] == ["logits", "rotations"]
    healthy = lb.audit(functools.partial(logits, start=4000), blame=False)(weights)
    assert first.digits_if_fixed == pytest.approx(healthy.digits, abs=0.4)


@pytest.mark.slow_except("scan")
@pytest.mark.parametrize("stacked", [False, True], ids=["unrolled", "scan"])
def test_an_overflow_is_found_in_its_layer(stacked):
    weights = weights_of("float16")
    for name in ("gate", "up"):
        weights["layers"][3][name] *= 100
    weights["layers"][3]["down"] /= 10_000
    if stacked:
        weights["layers"] = jax.tree.map(lambda *xs: jnp.stack(xs), *weights["layers"])
    first = lb.audit(logits)(weights).findings[0]
    assert first.kind == "overflow" and first.source.startswith("h = jax.nn.silu")
    assert (first.scope, first.iteration) == (("mlp", 3) if stacked else ("layer_3/mlp", None))


def spread(x):
    return 1 / (jnp.mean(x * x) - jnp.mean(x) ** 2)


def block(x, offset):
    return jnp.tanh(x) + spread(x + offset) / 9 + spread(x) / 9


def plain_network(x):
    for offset in (0.0, 0.0, 100.0, 0.0):
        x = block(x, offset)
    return jnp.sum(jnp.sin(x))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jit])
def test_plain_functions_get_scopes_from_their_calls(transform):
    report = lb.audit(transform(plain_network))(np.float32([0.3, -1.1, 0.7, 1.9]))
    assert report.findings[0].scope == "block_2/spread_0"
    assert report.scopes[0].name == "block_2/spread_0"


def test_flax_linen_names_its_modules():
    model = nn.Sequential([nn.Dense(4, name="lift"), nn.tanh, nn.LayerNorm(name="norm")])
    x = np.float32([[0.3, -1.1]])
    report = lb.audit(model.apply)(model.init(jax.random.key(0), x), x)
    assert {scope.name.rpartition("/")[2] for scope in report.scopes} >= {"layers_0", "layers_2"}


def test_equinox_modules_are_numbered():
    class Block(eqx.Module):
        linear: eqx.nn.Linear

        def __call__(self, x):
            return x + jnp.tanh(self.linear(x))

    def network(blocks, x):
        for each in blocks:
            x = each(x)
        return x / 3

    blocks = [Block(eqx.nn.Linear(3, 3, key=jax.random.key(i))) for i in range(3)]
    names = {scope.name for scope in lb.audit(network)(blocks, np.float32([1, 2, 3])).scopes}
    assert names == {"", *(f"Block_{i}{part}" for i in range(3) for part in ("", "/Linear"))}


def test_nnx_modules_are_numbered():
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(i)) for i in range(3)))
    report = lb.audit(lambda model, x: model(x) / 3)(model, np.float32([[1, 2, 3]]))
    assert {s.name.rpartition("/")[2] for s in report.scopes} >= {f"Linear_{i}" for i in range(3)}


def test_a_function_that_is_one_loop_over_blocks_numbers_them():
    def block(x):
        return x + jnp.sin(x)

    def network(x):
        for _ in range(3):
            x = block(x)
        return x

    for fun in (network, lambda x: network(x)):  # a loop around the audit numbers nothing
        names = {scope.name for scope in lb.audit(fun)(jnp.linspace(0.1, 1, 8)).scopes}
        assert names == {"block_0", "block_1", "block_2"}


@pytest.mark.slow
def test_a_step_may_return_an_equinox_model():
    @eqx.filter_jit
    def step(model, x):
        return eqx.apply_updates(model, eqx.filter_grad(lambda m: m(x).sum())(model))

    model, x = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0)), jnp.ones(4)
    report = lb.audit(step)(model, x)
    assert (report.verdict, len(report.outputs)) == ("accurate", 4)
    np.testing.assert_array_equal(report.value.layers[0].bias, step(model, x).layers[0].bias)
