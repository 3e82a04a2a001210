"""A plan refuses a function that was edited, at the samples' size and at another."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb

X = np.float32(300 + np.random.default_rng(0).normal(size=100))


def with_a_rule(body):
    fun = jax.custom_jvp(body)
    fun.defjvp(lambda primals, tangents: (body(*primals), tangents[0]))
    return fun


def branches(x, is_edited):
    a, b = jnp.log1p(x * 1e-8), jnp.log(1 + x * 1e-8)
    return jnp.where(x > 0, *((b, a) if is_edited else (a, b)))


def joined(x, is_edited):
    return jnp.concatenate([jnp.sin(x), jnp.cos(x)][:: -1 if is_edited else 1])


def counted(x, bound):
    return lax.while_loop(lambda s: s[0] < bound, lambda s: (s[0] + 1, s[1] * 0.5), (0, x))[1]


EDITS = {
    "swapped branches": branches,
    "swapped parts": joined,
    "swapped results": lambda x, e: (jnp.sin(x), jnp.cos(x))[:: -1 if e else 1],
    "a custom body": lambda x, e: with_a_rule(jnp.cos if e else jnp.sin)(x),
    "a constant in a custom body": lambda x, e: with_a_rule(lambda x: x * (1.3 + e))(x),
    "a fori_loop's bound": lambda x, e: lax.fori_loop(0, 6 + e, lambda _, y: y * 0.5, x),
    "a while loop's bound": lambda x, e: counted(x, 6 + e),
    "a NumPy constant": lambda x, e: x[:, None] * np.float32([1, 2, 3 + e]),
    "a JAX constant": lambda x, e: x[:, None] * jnp.array([1.0, 2.0, 3.0 + e]),
    "indices": lambda x, e: x[np.array([0, 5 + e])] * 2,
    "a pad value": lambda x, e: jnp.pad(x, 1, constant_values=1.5 + e).sum(),
    "a fill value": lambda x, e: jnp.where(x > 300, x, 1.5 + e).sum(),
    "an epsilon": lambda x, e: x + (1e-4 if e else 1e-6),
    "ord": lambda x, e: jnp.linalg.norm(x, ord=1 + e),
    "a higher ord": lambda x, e: jnp.linalg.norm(x, ord=3 + e),
    "ddof": lambda x, e: jnp.var(x, ddof=e),
}


def make(name, is_edited):
    return lambda x: (jnp.mean(x * x) - jnp.mean(x) ** 2, EDITS[name](x, is_edited))


@pytest.mark.slow_except("swapped branches", "ddof", "a NumPy constant")
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_noticed(name):
    made = lb.repair(make(name, 0), digits=4, outputs=lambda results: results[0])(X)
    plan = lb.Plan.from_json(made.to_json())
    for x in (X, X[:64]):
        spread, _ = jax.jit(plan.apply(make(name, 0)))(x)
        assert spread == pytest.approx(np.float64(x).var(), rel=1e-3)
    for x in (X, X[:64])[: 1 if name == "indices" else 2]:  # which may follow a size in any way
        with pytest.raises(ValueError, match="another computation"):
            plan.apply(make(name, 1))(x)


def test_a_jit_a_print_and_a_scope_are_no_edits():
    def spread(x):
        return jnp.mean(x * x) - jnp.mean(x) ** 2

    def dressed(x):
        jax.debug.callback(lambda _: None, x)
        with jax.named_scope("spread"):
            return jax.jit(spread)(x)

    plan = lb.repair(spread)(X)
    assert plan.apply(dressed)(X) == plan.apply(spread)(X)


def test_a_plan_of_version_1_is_checked_as_it_was():
    stored = json.loads(lb.repair(make("ddof", 0), digits=4)(X).to_json())
    assert stored["version"] == 2
    del stored["computation"]["details"]
    plan = lb.Plan.from_json(json.dumps(stored | {"version": 1}))
    assert plan.apply(make("ddof", 0))(X)[0] == pytest.approx(np.float64(X).var(), rel=1e-3)
