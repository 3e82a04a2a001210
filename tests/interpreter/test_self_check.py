"""A JAX that breaks what lastbit assumes must fail loudly."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import source_info_util

import lastbit as lb
from lastbit import _compat
from lastbit._arithmetics.extended import Extended
from lastbit._interpreter import self_check
from lastbit._interpreter.arithmetic import Run
from lastbit._interpreter.walk import interpret
from lastbit._words import error_free

USES = {
    "doubledouble": lambda: lb.doubledouble(lambda x: x * x)(1.5),
    "audit": lambda: lb.audit(lambda x: x * x)(1.5),
}
FAULTS = {
    "fuses a product": (error_free, "rounded", lambda x: x),
    "lacks jax._src.source_info_util.Scope": (source_info_util, "Scope", None),
    "are not recognized": (_compat, "recipe_of", lambda equation: None),
    "constant in deg2rad": (_compat, "author_of_literals", lambda *equations: None),
}


@pytest.fixture
def first_use():
    self_check._first_fault.cache_clear()
    jax.clear_caches()
    yield
    self_check._first_fault.cache_clear()
    jax.clear_caches()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_the_versions(first_use, monkeypatch, fault, use):
    owner, name, stand_in = FAULTS[fault]
    monkeypatch.setattr(owner, name, stand_in) if stand_in else monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"lastbit .* jax {jax.__version__} and jaxlib.*{fault}"):
        USES[use]()


def test_the_check_runs_once_even_under_a_trace_and_a_mesh(first_use):
    with jax.set_mesh(jax.make_mesh((2,), ("x",))), jax.debug_nans(True):
        for _ in range(2):
            assert jax.jit(jax.grad(lb.doubledouble(lambda x: x * x)))(1.5) == 3
    assert self_check._first_fault.cache_info().misses == 1


@pytest.mark.slow
def test_fast_math_is_refused():
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"}
    script = "import lastbit, jax; lastbit.doubledouble(jax.numpy.square)(1.5)"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode and b"or a flag in XLA_FLAGS" in done.stderr


@pytest.mark.parametrize("fun", [jnp.exp, jnp.sum, lambda x: jax.lax.map(jnp.square, x)])
def test_a_rule_refuses_a_parameter_that_it_does_not_know(fun):

    x = np.ones(2, np.float32)
    jaxpr = _compat.rewritten(
        jax.make_jaxpr(fun)(x), lambda e: e.replace(params=e.params | {"rounding": "up"})
    )
    with pytest.raises(lb.UnsupportedPrimitiveError, match="parameter 'rounding'"):
        interpret(jaxpr, [Extended(2).enter(jnp.asarray(x))], Extended(2), Run(x64=False))
