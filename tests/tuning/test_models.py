"""Plans over ranges, for deep models, and as patches."""

import functools
import pickle
import runpy
import subprocess
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb

RNG = np.random.default_rng(0)


def exprel(x):
    return (jnp.exp(x) - 1) / x


def test_a_plan_for_a_range_holds_all_over_it():
    x = np.float32(np.geomspace(1e-20, 50, 2000))
    exact = np.expm1(np.float64(x)) / x

    def digits(plan):
        return -np.log10(np.abs(np.float64(jax.jit(plan.apply(exprel))(x)) / exact - 1).max())

    assert digits(lb.repair(exprel)(jnp.float32(1e-4))) < 1
    plan = lb.repair(exprel)(lb.between(1e-20, 50))
    assert digits(plan) >= max(plan.digits - 0.2, 6.2) and "the plan is worst at x = " in str(plan)


@pytest.mark.slow
def test_a_range_that_no_plan_covers_is_refused():
    with pytest.raises(lb.TargetNotReachedError, match="worst at x = ") as caught:
        lb.repair(lambda x: jnp.sqrt(x * x + 1), allow_float64=False)(lb.between(1, 1e30))
    assert caught.value.plan.digits < 1


@pytest.mark.slow
def test_tuning_over_a_range_keeps_the_digits_everywhere():
    def fun(x):
        return jnp.exp(x) + jnp.tanh(x)

    plan, x = lb.tune(fun, digits=2)(lb.between(0, 30)), np.float32(np.linspace(0, 30, 3000))
    exact = np.exp(np.float64(x)) + np.tanh(np.float64(x))
    assert plan.changes and np.abs(jax.jit(plan.apply(fun))(x) / exact - 1).max() <= 1e-2


def layer(x, w, positions):
    angles = positions.astype(x.dtype)[:, None] * jnp.linspace(0.1, 1, 64, dtype=x.dtype)
    x = x * jnp.cos(angles).astype(x.dtype)
    for _ in range(4):
        x = x + jnp.tanh(x @ w) / 8
    return x


def model(x, weights, positions, scale=1.0):
    for w in weights:
        x = layer(x, w, positions) * scale
    return x


def arguments(depth):
    x, *weights = jnp.asarray(RNG.normal(size=(depth + 1, 64, 64)) / 8, "bfloat16")
    return x, weights, 4000 + jnp.arange(64)


@pytest.mark.slow
def test_a_model_is_mended_on_its_faulty_lines_and_at_any_depth():
    made = lb.repair(model, metric="rms", tolerance=0.05)(*arguments(4))
    plan, deeper = lb.Plan.from_json(made.to_json()), arguments(7)
    assert all("angles" in x.source and "float32" in x.description for x in plan.changes)
    assert lb.audit(model, metric="rms", blame=False)(*deeper).metric > 0.5
    assert lb.audit(plan.apply(model), metric="rms", blame=False)(*deeper).metric < 0.05
    assert "positions.astype(jnp.float32)" in plan.patch
    with pytest.raises(ValueError, match="another computation"):
        plan.apply(functools.partial(model, scale=2.0))(*deeper)


def test_a_plan_for_one_layer_alone_fits_no_other_depth():
    def centred(x, depth):
        for _ in range(depth):
            x = jnp.tanh(x - jnp.mean(x))
        return x

    x = np.float32(1e4 + RNG.normal(size=100))
    plan = lb.repair(functools.partial(centred, depth=2), digits=5)(x)
    with pytest.raises(ValueError, match="alike each time"):
        plan.apply(functools.partial(centred, depth=3))(x)


SPREAD = """\
import jax.numpy as jnp

def spread(x):
    mean = jnp.mean(x)  # the centre
    return jnp.mean(x * x) - mean * mean
"""


@pytest.mark.slow_except("bfloat16*")
@pytest.mark.parametrize(("name", "offset"), [("bfloat16", 30), ("float32", 3000)])
def test_a_patch_does_what_the_plan_does(tmp_path, monkeypatch, name, offset):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "stats.py").write_text(SPREAD)
    x, other = jnp.asarray(offset + RNG.normal(size=(2, 100)), name)
    exact = np.float64(other).var()
    with jax.enable_x64(name == "float32"):
        spread = runpy.run_path(str(path))["spread"]
        plan = lb.repair(spread)(x)
        assert lb.Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))
        subprocess.run(["git", "apply"], input=plan.patch.encode(), check=True)
        value = jax.jit(runpy.run_path(str(path))["spread"])(other)
        assert abs(jax.jit(spread)(other) / exact - 1) > 0.02
    assert value.dtype == name and float(value) == pytest.approx(
        exact, rel=2.0 ** -jnp.finfo(name).nmant
    )
    assert "# the centre" in path.read_text() and "Patch" in plan.to_html()


def test_there_is_no_patch_in_float64_without_x64_or_for_a_changed_file(tmp_path):
    (path := tmp_path / "stats.py").write_text(SPREAD)
    spread, x = runpy.run_path(str(path))["spread"], 30 + RNG.normal(size=100)
    assert lb.repair(spread)(np.float32(100 * x + 1e5)).patch is None
    path.write_text(SPREAD.replace("jnp.mean(x)", "jnp.amin(x)"))
    assert lb.repair(spread)(jnp.asarray(x, "bfloat16")).patch is None


def diffuse(heat):
    def step(_, heat):
        return heat + 0.1 * (jnp.roll(heat, 1) + jnp.roll(heat, -1) - 2 * heat)

    return jax.lax.fori_loop(0, 20, step, heat)


@pytest.mark.slow_except("2.0")
@pytest.mark.parametrize("seconds", [2.0, 0.5])
def test_tuning_to_float32_says_first_if_it_is_slower(x64, monkeypatch, seconds):
    times = iter([1.0])  # the clock is not what is tested
    monkeypatch.setattr("lastbit._tuning.goal._seconds", lambda *_: next(times, seconds))
    heat = 300 + np.sin(np.arange(64.0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = lb.tune(diffuse, to="float32", digits=5)(heat)
    value, exact = jax.jit(plan.apply(diffuse))(heat), heat
    for _ in range(20):
        exact = exact + 0.1 * (np.roll(exact, 1) + np.roll(exact, -1) - 2 * exact)
    assert value.dtype == "float64" and 1e-12 < np.abs(value / exact - 1).max() < 1e-5
    assert ("slower" in str(plan).split("\n")[0]) == (seconds > 1)
    assert any("slower" in str(warning.message) for warning in caught) == (seconds > 1)
