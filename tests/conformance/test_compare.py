import unittest

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from lastbit import conformance
from lastbit.conformance import _backends, _suites
from lastbit.conformance._judge import judge


def statuses(results):
    return {name: result.status for name, result in results.items()}


@pytest.mark.parametrize("fun", [jnp.log1p, lambda x: 2 * jnp.log1p(x) + x * x])
def test_the_backend_that_is_wrong_is_named(fun, x64):
    results = conformance.compare(fun, np.array([1e-20, 0.5]), backends=("iree", "xla", "eager"))
    assert statuses(results) == {"iree": "fail", "xla": "pass", "eager": "pass"}
    assert results["iree"].max_ulps > 1e15 and results["xla"].max_ulps < 2
    assert results["xla"].ulps_from_first > 1e15 and results["iree"].ulps_from_first == 0
    assert "result[0] is " in results["iree"].detail and "iree   " in str(results)


def test_ulps_are_from_the_true_value():
    x = np.float32(0.7)
    result = conformance.compare(jnp.tanh, x, backends="xla")["xla"]
    error = abs(mpmath.tanh(float(x)) - float(result.value)) / float(np.spacing(result.value))
    assert result.max_ulps == pytest.approx(float(error), abs=1e-6)


def test_pytrees_keys_and_static_arguments_reach_iree():
    def fun(tree, key, mode, scale):
        bits = jax.random.bits(key, (2,))
        return {"y": getattr(jnp, mode)(tree["x"]) * scale, "bits": bits, "key": key}

    args = {"x": jnp.ones(3, jnp.bfloat16)}, jax.random.key(1), "sum", 0.5
    results = conformance.compare(fun, *args)
    assert statuses(results) == {"xla": "pass", "iree": "pass"}
    value = results["iree"].value
    assert value["y"] == 1.5 and value["y"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(value["bits"], jax.random.bits(args[1], (2,)), strict=True)


def test_a_refusal_to_compile_is_an_error():
    results = conformance.compare(jnp.linalg.cholesky, 2 * jnp.eye(2))
    assert statuses(results) == {"xla": "pass", "iree": "error"}
    assert "custom_call" in results["iree"].detail and results["iree"].value is None


def test_an_absent_backend_is_never_a_pass(monkeypatch):
    monkeypatch.setattr(_backends.importlib.util, "find_spec", lambda name: None)
    results = conformance.compare(jnp.negative, 1.0, backends=("iree", "tpu"))
    assert statuses(results) == {"iree": "absent", "tpu": "absent"}
    assert 'pip install "lastbit[iree]"' in results["iree"].detail
    with pytest.raises(ValueError, match="choices are xla, eager, iree"):
        conformance.compare(jnp.negative, 1.0, backends=("ire",))


def test_the_survey_finds_irees_log1p_by_itself():
    cases = {case.name: case for case in _suites.load("elementary")}
    xla, iree = judge(cases["survey_log1p_float64"], ["xla", "iree"])
    assert iree.status == "fail" and " is 0.0 for " in iree.detail.replace("-0.0", "0.0")
    assert xla.max_ulps < 1e3 < iree.max_ulps
    (x,) = cases["survey_exp_bfloat16"]._build()[1]
    assert len(set(x.view(np.uint16))) == 1 << 16


@conformance.each_case(group=["add", "dot_general"], dtype="*float16", each=1)
def test_a_slice_of_the_harnesses_passes_on_iree(case):
    conformance.check(case, "iree")


def test_a_method_becomes_one_test_for_each_case(tmp_path):
    suite, known = tmp_path / "mine.py", tmp_path / "known.toml"
    suite.write_text(
        "import jax.numpy as jnp\n"
        "def case_sound(): return jnp.sum, [jnp.ones(3)]\n"
        "def case_unsound(): return (lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x)), [jnp.float32(1e6)]\n"
        "def case_broken(): return jnp.dot, [jnp.ones(2), jnp.ones(3)]\n"
        "case_mended = case_sound\n"
        "case_known = case_unsound\n"
    )
    entry = 'backend = "xla"\ngroup = ["mended", "known", "broken"]\nreason = "why"\n'
    known.write_text(f"[[limitation]]\n{entry}expect_failure = true\n")

    class Backend(unittest.TestCase):
        @conformance.each_case(suite)
        def test_case(self, case):
            conformance.check(case, limitations=known)

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Backend).run(unittest.TestResult())
    failed = [test.id().rpartition("_")[2] for test, _ in result.failures]
    assert (result.testsRun, len(result.skipped), failed) == (5, 1, ["broken", "mended", "unsound"])


def test_a_filter_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match="No case of elementary"):
        conformance.each_case("elementary", group="sine")


def test_a_users_int64_case_is_not_narrowed(tmp_path):
    suite = tmp_path / "wide.py"
    suite.write_text("import numpy\ndef case_a(): return (lambda x: x + 1), [numpy.int64(2**40)]\n")
    assert [(case.dtype, case._x64) for case in _suites.load(str(suite))] == [("int64", True)]
