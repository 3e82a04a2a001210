"""`lb.audit`, against exact arithmetic."""

import gc
import inspect
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import lastbit as lb
from lastbit._audit import program

FLOAT32_DIGITS = 24 * math.log10(2)
f32 = np.float32


def exact(x):
    return Fraction(float(x))


def cancel(x, y):
    return x + y - x


@pytest.mark.slow_except("bfloat16-8", "float32-24", "float64-53")
@pytest.mark.parametrize(
    ("dtype", "bits"), [("bfloat16", 8), ("float16", 11), ("float32", 24), ("float64", 53)]
)
def test_errors_agree_with_fractions(dtype, bits):
    x, y = np.array([[19.3, 27.1, -41.7], [0.37, -0.83, 0.59]]).astype(jnp.dtype(dtype))

    def fun(x, y):
        return (x + y) * y - x * y

    with jax.enable_x64(dtype == "float64"):
        report = lb.audit(fun)(x, y)
        np.testing.assert_array_equal(report.value, jax.jit(fun)(x, y), strict=True)
    truth = [exact(b) ** 2 for b in y]
    errors = [abs(exact(v) - t) for v, t in zip(np.asarray(report.value), truth, strict=True)]
    spacing = [Fraction(2) ** (math.frexp(t)[1] - bits) for t in truth]
    (output,) = report.outputs
    assert (output.path, output.dtype) == ("", dtype)
    assert output.max_abs_error == pytest.approx(max(errors), rel=1e-6, abs=0)
    assert output.max_rel_error == pytest.approx(max(np.divide(errors, truth)), rel=1e-6, abs=0)
    assert output.max_ulps == pytest.approx(max(np.divide(errors, spacing)), rel=1e-6)
    assert report.digits == pytest.approx(-math.log10(max(errors) / max(truth)))
    assert report.digits_lost == pytest.approx(bits * math.log10(2) - report.digits)
    assert report.accurate.dtype == dtype
    for rounded, t, gap in zip(np.asarray(report.accurate), truth, spacing, strict=True):
        assert abs(exact(rounded) - t) <= gap / 2


def test_a_transcendental_function_agrees_with_mpmath():
    x = f32(1e-5)
    report = lb.audit(lambda x: jnp.exp(x) - 1)(x)
    with mpmath.workdps(40):
        truth = float(mpmath.expm1(float(x)))
    assert report.accurate == f32(truth)
    assert report.digits == pytest.approx(-math.log10(abs(float(report.value) / truth - 1)))


def test_inputs_count_as_jit_saw_them():
    for x in (0.1, np.float64(0.1), np.full(2, 0.1)):
        assert lb.audit(lambda x: 2 * x)(x).outputs[0].max_abs_error == 0


def test_the_leaf_that_lost_most_decides():
    def fun(x, y):
        return {"narrow": y.astype(jnp.bfloat16), "wide": [cancel(x, y)], "count": 3}

    report = lb.audit(fun)(f32(1000), y=f32(1.1))
    narrow, wide = report.outputs
    assert (narrow.path, wide.path) == ("['narrow']", "['wide'][0]")
    assert narrow.digits < wide.digits == report.digits
    assert jax.tree.map(jnp.result_type, report.accurate) == jax.tree.map(
        jnp.result_type, report.value
    )


def test_elementwise_judges_small_elements_by_their_own_size():
    args = f32([0, 1e8]), f32([1e9, 1])
    assert lb.audit(cancel)(*args).digits == pytest.approx(FLOAT32_DIGITS)
    assert lb.audit(cancel, elementwise=True)(*args).digits == 0


def test_a_wrong_infinity_is_worst_in_any_dtype():
    report = lb.audit(lambda h, x, y: (h * h / h, cancel(x, y)))(np.float16(300), 1e6, 1.1)
    assert (report.digits, report.outputs[0].max_abs_error) == (0, math.inf)
    assert report.digits_lost == pytest.approx(11 * math.log10(2))
    assert report.accurate[0] == 300


def test_a_wrong_nan_has_no_digits():
    report = lb.audit(lambda x, y: y * cancel(x, y) / cancel(x, y))(1e10, 1.0)
    assert np.isnan(report.value) and report.accurate == 1 and report.digits == 0


def test_nans_and_infinities_that_the_reference_shares_hide_nothing():
    report = lb.audit(cancel)(f32([0, 0, 1e8]), f32([np.nan, np.inf, 1]))
    assert (report.digits, report.outputs[0].max_abs_error) == (0, 1)
    assert lb.audit(cancel)(f32([0, 0]), f32([np.nan, -np.inf])).digits_lost == 0


@pytest.mark.parametrize("x", [np.zeros(0, f32), np.zeros((2, 3), f32)], ids=["empty", "zero"])
def test_exact_nothings_lose_nothing(x):
    report = lb.audit(lambda x: x * x)(x)
    assert report.digits == pytest.approx(FLOAT32_DIGITS)
    assert (report.outputs[0].max_rel_error, report.outputs[0].max_ulps) == (0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_a_gradient_that_vanishes_by_symmetry_is_judged_against_the_largest_leaf(seed):
    x = np.random.default_rng(seed).normal(size=5).astype(f32)
    assert lb.audit(shift_invariant_gradient)(x, f32(0.3)).digits > 6


def shift_invariant_gradient(x, shift):
    return jax.grad(lambda x, shift: jax.nn.log_softmax(x + shift)[0], (0, 1))(x, shift)


def test_a_small_leaf_that_is_wrong_is_not_excused():
    assert lb.audit(lambda x, y: (x, cancel(x, y)))(1e10, 1.0).digits == 0
    assert lb.audit(lambda x, y: (x, y * y))(1.0, 1e-30).digits == 0


def test_integers_and_keys_pass_through_and_a_changed_one_is_named():
    def fun(x, y, key):
        return jnp.argmax(cancel(x, y)), jax.random.split(key)

    report = lb.audit(fun)(f32([1e8, 1e8]), f32([1, 2]), jax.random.key(0))
    assert (report.value[0], report.accurate[0]) == (0, 1)
    assert (report.value[1] == report.accurate[1]).all()
    assert (report.outputs, report.digits, report.digits_lost) == ((), math.inf, 0)
    assert "result[0] is not a float, and rounding changed it" in str(report)
    assert "result[1]" not in str(report)


def test_complex_errors_are_moduli():
    report = lb.audit(cancel)(np.complex64(1e9 + 1e9j), np.complex64(3 + 4j))
    assert (report.accurate, report.outputs[0].max_abs_error) == (3 + 4j, 5)
    assert report.accurate.dtype == np.complex64


def test_a_doubledouble_is_one_leaf_with_all_its_digits():
    x, y = f32(1.1), f32(3.3)
    report = lb.audit(lb.doubledouble(jnp.divide, keep_tail=True))(x, y)
    (output,) = report.outputs
    truth = exact(x) / exact(y)
    error = abs(sum(map(exact, report.value.words)) - truth)
    assert output.max_abs_error == pytest.approx(error, abs=2**-53 * truth)
    assert report.digits > 13
    assert abs(sum(map(exact, report.accurate.words)) - truth) <= 2**-48 * truth


def test_static_arguments():
    def fun(x, n, *, how, again=None):
        return getattr(jnp, how)(x[:n])

    x = f32([1, 2, 4])
    assert lb.audit(fun, static_argnums=1)(x, 2, how="sum").accurate == 3
    assert lb.audit(fun, static_argnames="n")(x, n=3, how="max").accurate == 4


def test_it_keeps_the_name_and_the_signature():
    assert lb.audit(cancel).__name__ == "cancel"
    assert inspect.signature(lb.audit(cancel)) == inspect.signature(cancel)


def test_a_second_audit_neither_traces_nor_compiles(caplog):
    traces = []

    def fun(x):
        traces.append(x)
        return jnp.sum(x * x), jnp.argmax(x)

    lb.audit(fun)(f32([1, 2]))
    with jax.log_compiles(), jax.no_tracing():
        assert lb.audit(fun)(f32([3, 4])).accurate[0] == 25
    assert len(traces) == 1 and not caplog.records


def test_the_cache_does_not_keep_the_function_alive():
    def fun(x):
        return x * x

    lb.audit(fun)(1.0)
    alive = weakref.ref(fun)
    del fun
    gc.collect()
    assert alive() is None


def test_effects_happen_once():
    seen = []

    def fun(x):
        jax.debug.callback(seen.append, x)
        return x * x

    lb.audit(fun)(3.0)
    jax.effects_barrier()
    assert seen == [3]


def test_it_refuses_tracers():
    with pytest.raises(TypeError, match="outermost"):
        jax.grad(lambda x: lb.audit(cancel)(x, x).value)(1.0)


def test_the_text_gives_both_views_and_escapes_control_characters():
    def fun(x, y):
        return cancel(x, y)

    fun.__name__ = "[red]\x1b[2J"
    text = str(lb.audit(fun)(f32([0, 1e8]), f32([1e9, 1])))
    assert text.startswith(r"[red]\x1b[2J: 7.2 of 7.2 digits correct in float32")
    assert text.splitlines()[-2].split()[2:6] == ["7.2", "of", "7.2", "0.0"]


def test_a_function_keeps_only_its_latest_programs(monkeypatch):
    monkeypatch.setattr(program, "_MOST_PROGRAMS", 2)
    made, build = [], program.Program
    monkeypatch.setattr(program, "Program", lambda *args: made.append(args) or build(*args))
    audited = lb.audit(lambda x: x / 3, blame=False)
    for size in (1, 2, 1, 3, 1, 2):
        audited(np.ones(size, "float32"))
    assert [jaxpr.in_avals[0].size for jaxpr, _ in made] == [1, 2, 3, 2]


def test_threads_can_audit_one_function_at_once():
    def drift(x):
        return jax.lax.fori_loop(0, 300, lambda _, t: t + x / 1000, x + 1000) - 1000

    inputs = [np.float32([n / 7, 1]) for n in range(1, 7)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        together = list(pool.map(lambda x: str(lb.audit(drift)(x)), inputs))
    assert together == [str(lb.audit(drift)(x)) for x in inputs] and len(set(together)) > 1


def test_a_transformed_function_is_named_as_the_repair_needs_it():
    def loss(table, tokens):
        return table[tokens].astype("float32").sum()

    args = jnp.ones((4, 2), "bfloat16"), jnp.zeros(3000, int)
    text = str(lb.audit(jax.jit(jax.grad(loss)))(*args))
    assert text.startswith("grad(loss): ") and "lastbit.repair(jax.grad(loss))(*args)" in text
