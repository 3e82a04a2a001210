"""Short programs on large arrays, which the reference compiles whole."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from lastbit._engine.arrays import LARGE
from lastbit._engine.subject import Subject
from lastbit._engine.whole import compiled_whole

X = np.float32(np.random.default_rng(0).uniform(1, 2, LARGE))
CASES = {
    "in float64": (lambda x: (x + 4096) * (x + 4096) - 4096 * 4096, "float64"),
    "past float64": (lambda x: (x + 2.0**70) * 3 - 3 * 2.0**70, "float64 pairs"),
}


def is_whole(fun, x):
    return compiled_whole(Subject(jax.make_jaxpr(fun)(x)).graph.block) is not None


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_exact_and_checked(name):
    fun, width = CASES[name]
    assert is_whole(fun, X)
    report = lb.audit(fun, blame=False)(X)
    exact = {"in float64": lambda x: x * x + 8192 * x, "past float64": lambda x: 3 * x}[name]
    expected = np.float32([float(exact(Fraction(float(x)))) for x in X[:500]])
    np.testing.assert_array_equal(report.accurate[:500], expected)
    assert report.trusted and report.digits < 4.5 and report._diagnosis.reference == width


def test_a_literal_that_absorbs_is_noticed_in_a_compiled_loop():
    def fun(xs):
        return jax.lax.map(CASES["past float64"][0], xs)

    report = lb.audit(fun, blame=False)(X[:1000])
    np.testing.assert_array_equal(report.accurate, 3 * X[:1000])


def test_equal_terms_still_cancel_exactly():
    def fun(x):
        return jnp.tanh(x / 3) * x - jnp.tanh(x / 3) * x

    assert is_whole(fun, X)
    report = lb.audit(fun, blame=False)(X)
    assert report.trusted and not np.asarray(report.accurate).any()


def test_small_arrays_and_repeated_layers_run_by_kernels():
    def layers(x):
        for _ in range(30):
            x = jnp.tanh(x * 0.9)
        return x

    assert not is_whole(jnp.tanh, X[:100]) and not is_whole(layers, X)
