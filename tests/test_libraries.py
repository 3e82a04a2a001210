"""Programs written with equinox, lineax, diffrax and flax, against exact arithmetic."""

from fractions import Fraction

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import lineax as lx
import mpmath
import numpy as np
import pytest

import lastbit as lb
from lastbit import testing
from oracle import exact


def error(value, true):
    """Normwise."""
    true = np.asarray(true, float)
    return np.abs(np.asarray(value, float) - true).max() / np.abs(true).max()


def test_equinox_checks_and_loops_keep_their_tails():
    def spread(x):
        x = eqx.error_if(x, jnp.any(x < 0), "a negative value")
        add = lambda state: (state[0] + 1, state[1] + x[state[0]] ** 2)  # noqa: E731
        _, squares = eqx.internal.while_loop(
            lambda state: state[0] < len(x), add, (0, 0 * x[0]), max_steps=8, kind="checkpointed"
        )
        return squares / len(x) - x.mean() ** 2

    x = np.float32(1000 + np.random.default_rng(0).uniform(size=(2, 5)))
    centred = exact(x) - exact(x).mean(1, keepdims=True)
    true = (centred**2).mean(1), 2 * centred / 5
    both = jax.vmap(jax.value_and_grad(spread))
    for fun in (lb.doubledouble(both), jax.vmap(jax.value_and_grad(lb.doubledouble(spread)))):
        assert max(map(error, jax.jit(fun)(x), true)) < 2e-7
    assert min(map(error, jax.jit(both)(x), true)) > 1e-5
    with pytest.raises(Exception, match="a negative value"):
        jax.block_until_ready(lb.doubledouble(spread)(-x[0]))


# Scaled, since CG gives up at an eigenvalue near the `eps` of the dtype that it was traced in.
HILBERT = np.float32(1024 / (1 + np.add.outer(np.arange(5), np.arange(5))))
SOLVERS = {
    "lu": lx.LU(),
    "qr": lx.QR(),
    "cholesky": lx.Cholesky(),
    "cg": lx.CG(rtol=1e-10, atol=1e-10),
}


@pytest.mark.slow_except("lu")
@pytest.mark.parametrize("name", SOLVERS)
def test_lineax_solves_an_ill_conditioned_system(name):
    def solve(a, b):
        operator = lx.MatrixLinearOperator(a, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, b, SOLVERS[name], throw=False).value

    b = np.float32([1, -1, 2, 0.5, 3])
    with mpmath.workdps(50):
        true = list(mpmath.lu_solve(mpmath.matrix(HILBERT.tolist()), mpmath.matrix(b.tolist())))
    # The matrix is symmetric, so the gradient of w·x with respect to b solves the same system.
    gradient = jax.grad(lambda ones: b @ solve(HILBERT, ones))
    assert error(jax.jit(lb.doubledouble(solve))(HILBERT, b), true) < 2e-7
    assert error(lb.doubledouble(gradient)(jnp.ones(5)), true) < 2e-7
    report = lb.audit(solve, blame=False)(HILBERT, b)
    assert report.trusted and error(report.accurate, true) < 2e-7 < 1e-5 < error(report.value, true)


def decay(y, rate):
    """1,024 of Heun's steps, each of which changes y by a few ulps."""
    term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
    return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 2**-10, y, rate).ys[-1]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["value", "gradient"])
def test_diffrax_takes_the_steps_that_exact_arithmetic_would(part):
    y, rate = np.float32(1), np.float32(1e-4)
    step = Fraction(float(rate)) / 1024
    factor = 1 - step + step**2 / 2
    fun, true = decay, factor**1024
    if part == "gradient":
        fun, true = jax.grad(decay, 1), factor**1023 * (step - 1)
    assert error(jax.jit(lb.doubledouble(fun))(y, rate), true) < 1e-7
    report = lb.audit(fun, blame=False)(y, rate)
    assert report.trusted and error(report.accurate, true) < 1e-7 < 1e-6 < error(report.value, true)


def normalised(x, epsilon):
    centred = exact(x) - exact(x).mean(-1, keepdims=True)
    return np.float64(centred) / np.sqrt(np.float64((centred**2).mean(-1, keepdims=True)) + epsilon)


def linen_norm(**options):
    layer = nn.LayerNorm(**options)
    weights = layer.init(jax.random.key(0), jnp.ones((1, 16)))
    return lambda x: layer.apply(weights, x)


def nnx_norm(**options):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    layer = nnx.LayerNorm(16, rngs=nnx.Rngs(0), **options)
    return lambda x: layer(x)


@pytest.mark.parametrize("make", [linen_norm, nnx_norm])
def test_a_flax_layer_is_blamed_advised_and_repaired(make):
    x = np.float32(100 + np.random.default_rng(0).normal(size=(4, 16)))
    fun, true = make(), normalised(x, 1e-6)
    report = lb.audit(fun)(x)
    assert report.verdict == "faulty" and "flax" in report.findings[0].library.file
    assert error(report.accurate, true) < 2e-7 < 1e-4 < error(report.value, true)
    assert "use_fast_variance=False" in report.findings[0].advice
    assert lb.audit(make(use_fast_variance=False))(x).verdict == "expected"
    assert error(jax.jit(lb.repair(fun)(x).apply(fun))(x), true) < 1e-6


def test_a_policy_reaches_into_a_flax_module_by_its_name():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            tables = (nn.Embed(2, 1, param_dtype=jnp.bfloat16, name=name) for name in "ab")
            return sum(table(tokens).astype("float32").sum() for table in tables)

    model, tokens = Model(), jnp.zeros(1024, int)
    safe = lb.with_policy(model.apply, lb.Policy(accumulate="float32", scope="b"))
    slopes = jax.jit(jax.grad(safe))(model.init(jax.random.key(0), tokens), tokens)["params"]
    assert [slopes[name]["embedding"][0, 0] for name in "ab"] == [256, 1024]


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_nnx_step_is_judged_on_the_state_that_it_changes(is_jitted):
    nnx = pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))

    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.ones(2))
            self.frozen = nnx.Param(jnp.ones(2))

    def step(model, big):
        model.second[...] = (model.second[...] + big) - big
        return model.first[...] + model.frozen[...]

    def peek(model, big):
        return model.frozen[...] * big

    model, jit = Tied(), nnx.jit if is_jitted else lambda fun: fun
    report = lb.audit(jit(step))(model, 1e8)
    assert [(x.path, x.digits < 1) for x in report.outputs] == [("", True), (".model.first", True)]
    assert (report.value.tolist(), report.accurate.tolist()) == ([1, 1], [2, 2])
    assert model.first[...].tolist() == [1, 1]
    with pytest.raises(AssertionError, match=r"result\.model\.first has 0"):
        testing.assert_accurate(jit(step), model, 1e8)
    assert [x.path for x in lb.audit(jit(peek))(model, 1e8).outputs] == [""]
    slopes = lb.audit(nnx.grad(lambda model: peek(model, 0.1).sum()))(model)
    assert [x.path for x in slopes.outputs] == [".first", ".frozen"]
