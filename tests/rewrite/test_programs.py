"""`rewrite` on array idioms, and on formulas inside larger programs."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special

import lastbit as lb


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def variance(x):
    mean = x.mean(-1, keepdims=True)
    return jnp.mean(x**2, axis=-1, keepdims=True) - mean * mean


def unbiased(x):
    n = x.shape[0]
    return (jnp.sum(x * x, 0) - jnp.sum(x, 0) ** 2 / n) / (n - 1)


def log_probabilities(x):
    e = jnp.exp(x)
    return jnp.log(e / e.sum(-1, keepdims=True))


def cross_entropy(x):
    probabilities = jax.nn.softmax(x)
    return -jnp.log(probabilities[:, 0])


def distance(x):
    a, b = x[0], x[1]
    return a @ a + b @ b - 2 * (a @ b)


# A function, what makes its inputs hard, and the oracle.
IDIOMS = {
    "variance": (variance, lambda x: 1e3 + x, lambda x: x.var(-1, keepdims=True)),
    "unbiased": (unbiased, lambda x: 1e3 + x, lambda x: x.var(0, ddof=1)),
    "logsumexp": (
        lambda x: jnp.log(jnp.sum(jnp.exp(x), axis=1)),
        lambda x: 100 * x,
        lambda x: special.logsumexp(x, 1),
    ),
    "no source": (
        eval("lambda x: jnp.log(jnp.exp(x).sum(1))"),
        lambda x: 100 * x,
        lambda x: special.logsumexp(x, 1),
    ),
    "log_softmax": (log_probabilities, lambda x: 100 * x, lambda x: special.log_softmax(x, -1)),
    "cross entropy": (
        cross_entropy,
        lambda x: 100 * x,
        lambda x: -special.log_softmax(x, -1)[:, 0],
    ),
    "norm": (
        lambda x: jnp.linalg.norm(x, axis=1),
        lambda x: 1e25 * x,
        lambda x: np.linalg.norm(x, axis=1),
    ),
    "product": (
        lambda p: jnp.log(jnp.prod(p)),
        lambda x: np.abs(x) / 1000,
        lambda p: np.log(p).sum(),
    ),
    "distance": (distance, lambda x: 1 + x / 1e3, lambda x: ((x[0] - x[1]) ** 2).sum()),
}


def error(value, exact):
    return np.nan_to_num(np.abs(np.float64(value) - exact).max() / np.abs(exact).max(), nan=1)


@pytest.mark.slow_except("variance", "log_softmax")
@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_right_at_other_inputs_and_sizes(name):
    fun, harden, oracle = IDIOMS[name]
    better = lb.rewrite(fun)(harden(normal(8, 40)))
    assert better.digits > 5 and better.digits_before < 3
    namespace = {}
    exec(better.source, namespace)
    x = harden(normal(11, 50, seed=1))
    exact = oracle(np.float64(x))
    assert error(jax.jit(fun)(x), exact) > 1e-3
    for rewritten in (better.function, namespace.get(fun.__name__) or namespace["rewritten"]):
        assert error(jax.jit(rewritten)(x), exact) < 1e-5
    assert jnp.isfinite(jax.grad(lambda x: better.function(x).sum())(x)).all()


def test_an_idiom_that_loses_nothing_is_left():
    assert lb.rewrite(variance)(normal(3, 50)).function is variance


@pytest.mark.slow
def test_an_idiom_over_a_range():
    better = lb.rewrite(variance)(lb.between(1000, 1001, shape=30))
    assert "jnp.var(x, axis=-1, keepdims=True)" in better.source
    assert better.digits_before < 1 and better.digits > 3.5 and "near a root" in str(better)


def saturation(u):
    return 1 - jnp.exp(-u)


@jax.jit
def network(x, w):
    return saturation(x @ w) @ w


def test_a_helper_is_mended_and_the_original_stays():
    x, w = 1e-6 * np.abs(normal(6)), np.abs(normal(6, 6))
    exact, before = -np.expm1(-np.float64(x) @ w) @ w, network(x, w)
    better = lb.rewrite(network)(x, w)
    assert "+    return -jnp.expm1(-u)\n" in better.patch
    assert error(better.function(x, w), exact) < 1e-6 < 1e-3 < error(before, exact)
    assert (network(x, w) == before).all() and saturation(jnp.float32(1e-9)) == 0


@pytest.mark.slow
def test_a_formula_in_a_loop():
    def total(rate):
        def step(so_far, dt):
            return so_far + (jnp.sqrt(1 + rate * dt) - 1), None

        return jax.lax.scan(step, 0.0, jnp.arange(1.0, 101))[0]

    better = lb.rewrite(total)(jnp.float32(1e-8))
    exact = sum(mpmath.sqrt(1 + mpmath.mpf(2) ** -25 * i) - 1 for i in range(1, 101))
    assert better.function(2.0**-25) == pytest.approx(float(exact), rel=1e-6)
    assert total(2.0**-25) != pytest.approx(float(exact), rel=1e-3)


@pytest.mark.slow
def test_the_forward_pass_of_a_gradient_is_patched():
    def loss(x):
        return jnp.sum(jnp.sqrt(variance(x)))

    better = lb.rewrite(jax.value_and_grad(loss))(1e3 + normal(4, 20))
    assert "+    return jnp.var(x, axis=-1, keepdims=True)" in better.patch


SHARPNESS = 2.0


def test_a_named_constant_can_still_be_changed(monkeypatch):
    def soft(x):
        return jnp.log(1 + jnp.exp(SHARPNESS * x)) / SHARPNESS

    better = lb.rewrite(soft)(lb.between(-20, 80))
    assert "SHARPNESS = 2.0" in better.source
    monkeypatch.setitem(globals(), "SHARPNESS", 5.0)
    assert better.function(0.1) == pytest.approx(np.log1p(np.exp(0.5)) / 5)


class Soft:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return jnp.log(1 + jnp.exp(x * self.weight))


def test_a_weight_that_is_closed_over_stays_a_weight():
    layer = Soft(jnp.float32(1.5))
    patch = lb.rewrite(lambda x: layer(x))(lb.between(-20, 100)).patch
    assert "+        return jax.nn.softplus(self.weight * x)" in patch


@pytest.mark.slow
def test_no_patch_stands_on_the_value_of_a_parameter():
    def spread(x, n=50):
        return jnp.sum(x * x) / n - (jnp.sum(x) / n) ** 2

    def total(x, keeps=False):
        return jnp.log(jnp.exp(x).sum(-1, keepdims=keeps))

    for fun, x, name in ((spread, 1e3 + normal(50), "n"), (total, 100 * normal(3, 4), "keeps")):
        result = lb.rewrite(fun)(x)
        assert result.patch is None and f"value of `{name}`" in " ".join(str(result).split())


@pytest.mark.slow
def test_an_axis_stays_as_it_was_written():
    better = lb.rewrite(lambda z: jnp.exp(z) / jnp.exp(z).sum(1)[:, None])(100 * normal(3, 4))
    assert "jax.nn.softmax(z, axis=1)" in better.source


def less_one(e, x):
    return (e - 1) / x


@pytest.mark.slow
def test_a_patch_assumes_nothing_of_other_callers_or_flags():
    def through_a_helper(x):
        return less_one(jnp.exp(x), x)

    def by_a_flag(x, flag=True):
        e = jnp.exp(x) if flag else jnp.cos(x)
        return e - 1

    patch = lb.rewrite(through_a_helper)(lb.between(1e-9, 1)).patch
    assert "-        return less_one(" in patch and "-    return (e - 1) / x" not in patch
    flagged = lb.rewrite(by_a_flag)(lb.between(1e-9, 1))
    assert (
        flagged.patch is None and "Python may compute a part" in str(flagged) and flagged.digits > 6
    )


@pytest.mark.slow
def test_an_input_that_cancels_out_still_gives_the_shape():
    better = lb.rewrite(lambda x, y: (x + y) - x)(lb.between(1, 1e9), lb.between(0.1, 1))
    assert better.function(jnp.full(3, 1e9), 0.5).tolist() == [0.5] * 3
