"""Repairs, against mpmath and `fractions`."""

import json
import runpy
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import lastbit as lb
from oracle import exact

RNG = np.random.default_rng(0)


def digits(value, true):
    true = np.asarray(true, np.float64)
    error = np.max(np.abs(np.asarray(value).astype(np.float64) - true)) / np.max(np.abs(true))
    return -np.log10(error + 1e-300) if np.isfinite(error) else 0


def saved(plan):
    return lb.Plan.from_json(plan.to_json())


def spread(x, gain):
    mean = jnp.mean(x)
    variance = jnp.mean(x * x) - mean * mean
    return jnp.tanh(gain) * variance


def true_spread(x, gain):
    values = exact(x)
    return np.tanh(float(gain)) * float((values**2).sum() / len(x) - (values.sum() / len(x)) ** 2)


def sample(n=64):
    return (300 + RNG.standard_normal(n)).astype(np.float32), np.float32(0.7)


@pytest.fixture(scope="module")
def plan():
    return saved(lb.repair(spread, samples=[sample()])(*sample()))


def test_only_the_lines_that_lose_digits_change(plan):
    assert [change.source.split()[0] for change in plan.changes] == ["mean", "variance"]
    args = sample(1000)  # another size, and other values
    assert digits(jax.jit(spread)(*args), true_spread(*args)) < 4
    assert digits(plan.apply(spread)(*args), true_spread(*args)) > 6.2 and plan.digits > 6.2
    assert "in float64" in str(plan) and " ms before, " in str(plan)


def test_a_plan_works_under_jit_vmap_and_grad(plan):
    rows, gain = np.stack([sample()[0] for _ in range(3)]), np.float32(0.7)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(plan.apply(spread)), (0, None)))(
        rows, gain
    )
    assert digits(values, [true_spread(row, gain) for row in rows]) > 6.2
    true = np.tanh(float(gain)) * (np.float64(rows) - np.float64(rows).mean(1, keepdims=True)) / 32
    assert digits(slopes, true) > 6 > digits(jax.grad(spread)(rows[0], gain), true[0])


def test_a_plan_survives_moved_lines_and_refuses_other_computations(plan):
    @jax.jit
    def moved(y, factor):
        centre = jnp.mean(y)

        gap = jnp.mean(y * y) - centre * centre
        return jnp.tanh(factor) * gap

    def swapped(x, gain):
        mean = jnp.mean(x)
        squares = jnp.mean(x * x)
        variance = mean * mean - squares
        return jnp.tanh(gain) * variance

    args = sample()
    assert plan.apply(moved)(*args) == plan.apply(spread)(*args)
    for fun, given, message in [
        (swapped, args, r"`sub.*test_repair.py:\d+ \(variance = .*reads other operands"),
        (lambda x, gain: jnp.exp(spread(x, gain)), args, r"`exp\(float32\).* is new"),
        (lambda x, gain: spread(x[::-1], gain), args, "moves its data otherwise"),
        (spread, [x.astype(np.float16) for x in args], r"\(float16\).* is new"),
    ]:
        with pytest.raises(ValueError, match=message):
            plan.apply(fun)(*given)


def test_a_changed_constant_is_named_and_a_size_is_not():
    def scaled(factor):
        return lambda x: jnp.sum(x) * factor / x.shape[0]

    plan = lb.repair(scaled(0.3))(np.ones(4, np.float32))
    assert not plan.changes and plan.apply(scaled(0.3))(np.ones(8, np.float32)) == np.float32(0.3)
    with pytest.raises(ValueError, match=r"constants \[0.4\d*\], not \[0.3"):
        plan.apply(scaled(0.4))(np.ones(8, np.float32))


def test_a_constant_may_change_only_as_a_size_does():
    def root(factor):
        return lambda x: jnp.sqrt(x * x - factor) / (x.size - 1) + 0.9189 * x.size

    plan = lb.repair(root(4))(np.full(8, 9, np.float32))
    x = np.full(5, 9, np.float32)
    np.testing.assert_allclose(plan.apply(root(4))(x), root(4)(x), rtol=1e-6)
    with pytest.raises(ValueError, match=r"constants \[3.0\], not \[4.0"):
        plan.apply(root(3))(x)


def test_a_plan_applies_to_a_batch_of_one():
    a = np.sin(np.arange(256, dtype=np.float32)).reshape(4, 8, 8)
    tuned = lb.tune(lambda a, b: a @ b, digits=1)(a, a).apply(lambda a, b: a @ b)
    np.testing.assert_allclose(tuned(a[:1], a[:1]), tuned(a, a)[:1], atol=1e-6)
    assert np.abs(tuned(a[:1], a[:1]) - a[:1] @ a[:1]).max() > 1e-4


@pytest.mark.slow_except("audit", "repair")
@pytest.mark.parametrize("search", ["audit", "repair", "tune"])
def test_a_long_chain_of_constants_compiles(search):
    def gap(x):
        one = jnp.ones(())
        for _ in range(10):
            one = -(one * 2) / 2
        return jnp.sqrt(x * one + 1) - jnp.sqrt(x)

    options = {"digits": 0} if search == "tune" else {}
    result = getattr(lb, search)(gap, **options)(np.float32([3e5, 2e5]))
    assert result.findings if search == "audit" else result.changes


@pytest.mark.slow
def test_the_demo_s_training_step_is_repaired():
    demo = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    args = demo["first_arguments"]()
    assert lb.audit(demo["train_step"], blame=False)(*args).digits < 1
    fixed = lb.repair(demo["train_step"])(*args).apply(demo["train_step"])
    assert lb.audit(fixed, blame=False)(*args).digits >= 1.4


@pytest.mark.slow
def test_a_function_with_collectives_is_repaired():
    mesh = jax.make_mesh((4,), ("i",))

    @jax.shard_map(mesh=mesh, out_specs=jax.P())
    def spread(x):
        mean = jax.lax.pmean(jnp.mean(x), "i")
        return jax.lax.pmean(jnp.mean(x * x), "i") - mean * mean

    x = 300 + np.random.default_rng(0).standard_normal(64, np.float32)
    sharded, true = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i"))), np.float64(x).var()
    fixed = lb.Plan.from_json(lb.repair(spread)(sharded).to_json()).apply(spread)
    assert abs(fixed(sharded) / true - 1) < 1e-6 < 1e-4 < abs(spread(sharded) / true - 1)


def accumulation():
    x, ids = jnp.full(3000, 0.3, jnp.bfloat16), np.zeros(3000, int)
    return lambda x: jax.ops.segment_sum(x, ids, 1), [x], 3000 * float(x[0]), "summed in float32"


def literal():
    x = np.float16([0, 0.001])
    true = np.float64(x) / (np.abs(np.float64(x)) + 1e-8)
    return lambda x: x / (jnp.abs(x) + 1e-8), [x], true, "in float32, with its literal as written"


def contraction():
    def fun(a, b):
        return 1 + jnp.sqrt(a * a - b * b)

    x = np.float32([0.3, 0.7, 1.3, 2.9])
    return fun, [x, x], np.ones(4), "kept from contraction"


def loop():
    def fun(x):
        return jax.lax.fori_loop(0, 50_000, lambda _, total: total + x, jnp.float32(0))

    return fun, [np.float32(0.1)], 50_000 * float(np.float32(0.1)), "add in float64"


def cancelling_sum():
    x = np.float32([1e30, 1.1, -1e30, 2.2])
    return jnp.sum, [x], float(exact(x).sum()), "summed exactly"


def float64():
    with mpmath.workdps(60):
        true = float((1 - mpmath.cos(1e-7)) / mpmath.mpf(1e-7) ** 2)
    return lambda x: (1 - jnp.cos(x)) / x**2, [np.float64(1e-7)], true, "in float64 pairs"


@pytest.mark.slow_except("accumulation", "literal", "contraction", "loop")
@pytest.mark.parametrize(
    "case", [accumulation, literal, contraction, loop, cancelling_sum, float64]
)
def test_each_fault_gets_its_cheapest_way(case):
    with jax.enable_x64(case is float64):
        fun, args, true, way = case()
        plan = saved(lb.repair(fun)(*args))
        value = plan.apply(fun)(*args)
        wanted = (jnp.finfo(value.dtype).nmant + 1) * np.log10(2) - 1
        assert digits(jax.jit(fun)(*args), true) < wanted <= min(digits(value, true), plan.digits)
    assert any(way in change.description for change in plan.changes)


def test_without_float64_it_uses_pairs():
    args = sample()
    repaired = jax.jit(saved(lb.repair(spread, allow_float64=False)(*args)).apply(spread))
    assert digits(repaired(*args), true_spread(*args)) > 6.2
    assert "64>" not in repaired.lower(*args).as_text().replace("array<i64", "")


def test_a_target_out_of_reach_gives_the_best_plan_and_why():
    def ratio(x):
        return x * x / (x + x)

    x = np.float32(3e-25)
    with pytest.raises(lb.TargetNotReachedError, match="0.00 correct digits.*float32's range"):
        lb.repair(ratio, allow_float64=False)(x)
    with pytest.raises(lb.TargetNotReachedError, match="holds only 7.22") as caught:
        lb.repair(ratio, digits=10)(x)
    assert Fraction(float(caught.value.plan.apply(ratio)(x))) == Fraction(float(x)) / 2


def test_a_spent_budget_still_gives_a_checked_plan():
    args = sample()
    plan = lb.repair(spread, seconds=0)(*args)
    assert (
        "time ran out" in str(plan) and digits(plan.apply(spread)(*args), true_spread(*args)) > 6.2
    )


@pytest.mark.slow
def test_the_compilations_do_not_grow_with_the_sites():
    def compilations(copies):
        seen = []

        def listener(event, *_, **__):
            seen.append(event.endswith("backend_compile_duration"))

        jax.monitoring.register_event_duration_secs_listener(listener)
        lb.repair(lambda x, gain: sum(spread(x + i, gain) for i in range(copies)))(*sample())
        jax.monitoring.unregister_event_duration_listener(listener)
        return sum(seen)

    few = compilations(1)
    assert 0 < compilations(8) <= few


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: lb.repair(spread, digits=-1), "digits must be"),
        (lambda: lb.repair(spread, seconds=float("nan")), "seconds must be"),
        (lambda: lb.repair(spread, samples=sample())(*sample()), "tuple of arguments"),
        (lambda: lb.repair(spread, samples=[(1.0,)])(*sample()), "structure"),
        (lambda: lb.tune(spread, to="bf16", digits=1), "choices"),
        (lambda: lb.Plan.from_json("{"), "not JSON"),
        (lambda: lb.Plan.from_json('{"format": "lastbit.plan", "version": 9}'), "Upgrade"),
        (
            lambda: lb.Plan.from_json('{"format": "lastbit.plan", "version": 1}'),
            "missing required field `digits`",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_stored_plan_of_version_1_still_applies():
    def gap(x):
        return (x + 1) * (x + 1) - x * x

    text = Path(__file__).with_name("plan_version_1.json").read_text("utf-8")
    plan, x = lb.Plan.from_json("\ufeff" + text.replace("\n", "\r\n")), np.float32(10000.3)
    assert json.loads(plan.to_json()) == json.loads(text)
    assert plan.apply(gap)(x) == np.float32(2 * float(x) + 1) != gap(x)


def test_a_jitted_function_keeps_its_static_arguments():
    fun = jax.jit(lambda x, k: jnp.sum(x[:k]), static_argnames="k")
    x = np.ones(4, np.float32)
    assert lb.repair(fun)(x, k=3).apply(fun)(x, 3) == 3


@pytest.mark.slow
def test_a_nan_that_the_reference_shares_is_not_taken_for_digits():
    def overflows(x):
        return jnp.exp(x) / jnp.exp(x).sum()

    x = np.float32([800, 799])
    assert lb.audit(overflows, blame=False)(x)._fewest_digits == 0
    with pytest.raises(lb.TargetNotReachedError, match="cannot be measured") as caught:
        lb.repair(overflows)(x)
    assert np.isnan(saved(caught.value.plan).digits)


@pytest.mark.slow  # the README does the same
def test_a_rounding_that_is_exact_by_luck_is_widened_too():
    def gap(x):
        return jnp.sqrt(x + 1) - jnp.sqrt(x)

    fixed = lb.repair(gap)(np.float32(1e6)).apply(gap)
    assert digits(fixed(np.float32(3e5)), float(mpmath.sqrt(300_001) - mpmath.sqrt(300_000))) > 6.2
