import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb

RNG = np.random.default_rng(0)


def network(x, w, v, np=jnp):
    hidden = np.tanh(x @ w)
    phase = (x + 1000) @ v[:, :1]
    return hidden @ v + np.sin(phase - 1000 * np.sum(v[:, :1])) / 9


def sample(batch=64):
    return tuple(RNG.standard_normal((n, 32), np.float32) / 4 for n in (batch, 32, 32))


def digits(fun, args):
    true = network(*map(np.float64, args), np=np)
    return -np.log10(np.abs(fun(*args) - true).max() / np.abs(true).max())


@pytest.mark.slow_except("bfloat16-*")
@pytest.mark.parametrize(
    "to, wanted, short", [("bfloat16", 1.8, "bf16"), ("float8_e4m3fn", 1.0, "f8E4M3FN")]
)
def test_all_but_the_sensitive_product_narrows(to, wanted, short):
    first, second = sample(), sample()
    plan = lb.tune(network, to=to, digits=wanted, samples=[second])(*first)
    tuned = jax.jit(lb.Plan.from_json(plan.to_json()).apply(network))
    kinds = re.findall(r"dot_general.*: \(tensor<[\dx]*(\w+)>", tuned.lower(*first).as_text())
    assert sorted(kinds) == sorted([short, "f32", short])
    assert plan.digits == pytest.approx(min(digits(tuned, first), digits(tuned, second)), abs=0.01)
    assert wanted <= digits(tuned, sample(200)) < 4
    assert digits(lb.with_policy(network, lb.Policy(compute=to)), first) < wanted
    assert jax.grad(lambda x: tuned(x, *first[1:]).sum())(first[0]).dtype == np.float32


def test_a_lucky_order_of_tokens_does_not_decide():
    def first_score(tokens, table, w):
        return table[tokens[0]] @ w

    w = np.concatenate([(half := RNG.standard_normal((16, 8), np.float32)), -half * 1.001])
    table = RNG.standard_normal((2, 32), np.float32) + np.float32([[0], [100]])
    plan = lb.tune(first_score, digits=1.5)(np.array([0, 1, 1, 1]), table, w)
    assert not plan.changes
    assert lb.tune(first_score, digits=1.5)(np.array([0, 0, 0, 0]), table, w).changes


def test_tuning_cannot_add_digits():
    with pytest.raises(lb.TargetNotReachedError, match="too few already") as caught:
        lb.tune(network, digits=7)(*sample())
    assert not caught.value.plan.changes and 3 < caught.value.plan.digits < 7
