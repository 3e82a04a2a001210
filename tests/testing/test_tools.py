"""Generators, `upcast_reference`, `ignore_warning`, `TestCase` and the plugin."""

import os
import subprocess
import sys
import unittest
import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from lastbit import testing

FLOATS = [name for name in dir(jnp) if name.startswith(("float8", "float4", "float6_"))]
FLOATS += ["bfloat16", "float16", "float32", "float64", "complex64"]


def test_the_seed_is_adler_32():
    assert testing.rng_for("Wikipedia").rand() == np.random.RandomState(0x11E60398).rand()


@pytest.mark.parametrize("name", [*FLOATS, "bool", "int4", "uint4", "int64", "uint64"])
def test_generators(name):
    rng = testing.rng_for(name)
    ordinary, positive = (
        f(rng, (20, 30), name) for f in (testing.ordinary_values, testing.positive_values)
    )
    edges = testing.edge_values(name)
    assert ordinary.dtype == positive.dtype == edges.dtype == name
    assert np.isfinite(ordinary.astype(complex)).all() and (positive.astype(complex).real > 0).all()
    assert len({x.tobytes() for x in edges}) == len(edges) > 1
    assert testing.ordinary_values(rng, (), name).shape == ()
    if name in FLOATS:
        info = jnp.finfo(name)
        assert {float(info.max), float(info.smallest_subnormal)} <= set(edges.astype(complex))


def test_upcast_reference():
    a = jnp.array([[2, 1], [1, 3]], "bfloat16")
    inverse = testing.upcast_reference(np.linalg.inv)(a)
    assert inverse.dtype == a.dtype
    testing.assert_ulps(inverse, np.array([[3, -1], [-1, 2]]) / 5, 0.5)
    assert testing.upcast_reference(np.argmax)(a).dtype == np.intp
    assert testing.upcast_reference(np.add)(a, np.float32(1)).dtype == np.float32
    just_past_a_tie = testing.upcast_reference(lambda x: x + 2.0**-8 + 2.0**-40)
    assert float(just_past_a_tie(a[0, 1])) == 1 + 2.0**-7


def test_ignore_warning():
    quiet = testing.ignore_warning(category=UserWarning, message="old")

    @quiet
    class Tests:
        def test(self):
            warnings.warn("old", stacklevel=1)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with quiet:
            warnings.warn("old", stacklevel=1)
            warnings.warn("new", stacklevel=1)
        quiet(warnings.warn)("old")
        Tests().test()
        warnings.warn("old, outside", stacklevel=1)
    assert [str(w.message) for w in seen] == ["new", "old, outside"]


class TestWithAbsl(testing.TestCase, parameterized.TestCase):
    @parameterized.named_parameters(("_half", "float16"), ("_single", "float32"))
    def test_rng(self, dtype):
        drawn = np.array([self.rng().rand(), self.rng().rand()], dtype)
        self.assert_all_close(drawn, testing.rng_for(self._testMethodName).rand(2).astype(dtype))
        with self.assertRaisesRegex(AssertionError, "dtype"):
            self.assert_dtypes_match(drawn, 1)


def test_unittest_counts_a_failure():
    class Case(testing.TestCase):
        def test(self):
            self.assert_ulps(1.0, 2.0, 1)

    Case("test").run(result := unittest.TestResult())
    assert (len(result.failures), result.errors) == (1, [])
    assert "_assertions.py" not in result.failures[0][1]


USER_TESTS = """
import pytest

@pytest.fixture(params=[1, 2])
def dtype():
    pass

@pytest.mark.lastbit_dtypes("bfloat16", "float64")
def test_marked(dtype, lastbit_rng):
    import jax.numpy as jnp
    from lastbit import testing
    assert jnp.ones(1, dtype).dtype == dtype
    assert lastbit_rng.rand() == testing.rng_for(f"test_marked[{dtype}]").rand()

def test_failing():
    import jax
    from lastbit import testing
    assert not jax.enable_x64.value
    testing.assert_all_close(1.0, 2.0)
"""


def run_pytest(folder, source):
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_lastbit", "--strict-markers", "-q"]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # other plugins import NumPy
    return subprocess.run(
        command, env=env, cwd=folder, capture_output=True, text=True, timeout=120
    ).stdout


@pytest.mark.slow
def test_the_plugin(tmp_path):
    output = run_pytest(tmp_path, USER_TESTS)
    assert "1 failed, 2 passed" in output and "1 of 1 elements" in output
    assert "_assertions.py" not in output and "_leaves.py" not in output


def test_the_plugin_imports_no_jax(tmp_path):
    source = "import sys\ndef test(): assert not {'jax', 'numpy', 'lastbit'} & set(sys.modules)"
    assert "1 passed" in run_pytest(tmp_path, source)


@pytest.mark.slow
def test_the_module_needs_no_test_runner():
    code = "import sys; sys.modules.update(pytest=None, absl=None); import lastbit.testing"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
