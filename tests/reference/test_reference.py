from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_subnormals_keep_their_value(dtype):
    x = np.array([2.0**-130, -3 * 2.0**-133], dtype)
    report = lb.audit(lambda x: (x * 2.0**100, x * 2))(x)
    for accurate, factor in zip(report.accurate, (2.0**100, 2), strict=True):
        np.testing.assert_array_equal(np.float64(np.asarray(accurate)), np.float64(x) * factor)


@pytest.mark.slow
def test_python_numbers_in_float64_get_a_wider_reference(x64):
    report = lb.audit(lb.doubledouble(jnp.divide, keep_tail=True))(1.0, 3.0)
    assert 0 < report.outputs[0].max_abs_error < 1e-32


@pytest.mark.slow
def test_a_small_leaf_beside_a_large_one_is_not_taken_for_zero():
    moments = lb.audit(lambda x: (x.mean(), jnp.mean(x * x) - x.mean() ** 2))
    assert moments(jnp.float32([1e4, 1e4 + 0.001])).digits == 0


def rump(a, b):
    return (
        333.75 * b**6 + a**2 * (11 * a**2 * b**2 - b**6 - 121 * b**4 - 2) + 5.5 * b**8 + a / (2 * b)
    )


@pytest.mark.slow
def test_rumps_polynomial_needs_four_words():
    report = lb.audit(rump, blame=False)(np.float32(77617), np.float32(33096))
    assert report.trusted
    assert report.accurate == np.float32(Fraction(-54767, 66192))
    assert report._diagnosis.reference == "four float64 words"


@pytest.mark.parametrize(
    ("fun", "expected"),
    [
        (lambda big, small: big + 1 - big, 1),
        (lambda big, small: jnp.stack([big, 1, -big]).sum(), 1),
        (lambda big, small: jnp.stack([big, 1, -big]) @ jnp.ones(3), 1),
        (lambda big, small: ((1 + small) - (1 - small)) / small, 2),
        pytest.param(
            lambda big, small: (1 - jnp.cos(small)) / small**2, 0.5, marks=pytest.mark.slow
        ),
    ],
)
def test_a_term_that_float64_absorbs_too(fun, expected):
    report = lb.audit(fun, blame=False)(np.float32(2.0**70), np.float32(2.0**-56))
    assert (report.trusted, report.accurate, report.digits) == (True, expected, 0)


@pytest.mark.slow
def test_a_reference_that_does_not_settle_says_so_first():
    def fun(x):
        total = x[0] + x[1] + x[2] + x[3] + x[4]
        return total - x[0] - x[1] - x[2] - x[3]

    with jax.enable_x64(True):
        report = lb.audit(fun, blame=False)(np.array([1e200, 1e150, 1e100, 1e50, 1]))
    assert not report.trusted
    assert "trust" in str(report).splitlines()[0].lower()


@pytest.mark.slow
@pytest.mark.parametrize("x", [1000.0, -1000.0])
def test_a_reference_that_leaves_its_range_is_not_trusted(x):
    assert not lb.audit(lambda x: jnp.log(jnp.exp(x)), blame=False)(x).trusted


def test_exact_ties_cause_no_doubt():
    def fun(x):
        share = x / x.sum()
        return jnp.floor(x * 4 / 2), x / x.max() == 1, share == x / x.sum(), jnp.sqrt(x * x - x**2)

    report = lb.audit(fun, blame=False)(np.float32([0.5, 1.5, 0.1]))
    assert (report.trusted, report._diagnosis.reference) == (True, "float64")


def test_literals_count_as_written_even_in_a_function_traced_before():
    fun = jax.jit(lambda x: (x + 1e-8) * 1e4)
    assert fun(np.float16(0)) == 0
    assert lb.audit(fun, blame=False)(np.float16(0)).accurate == np.float16(1e-4)


def test_callbacks_and_thresholds_are_listed_as_limits():
    def fun(x):
        y = jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x)
        return jnp.maximum(y, 3 * jnp.finfo(x.dtype).eps)

    callback, threshold = lb.audit(fun)(1.0)._diagnosis.limits
    assert "callback at test_reference.py" in callback
    assert "float32's eps times 3" in threshold
    assert not lb.audit(lambda x: x / 128 + 0.5)(jnp.bfloat16(1))._diagnosis.limits


def test_an_audit_past_the_memory_limit_is_refused_before_it_runs():
    def fun(x):
        return jnp.exp(x[:, None] * x).sum()

    with pytest.raises(MemoryError, match="max_bytes"):
        lb.audit(fun)(jnp.ones(10**6))
    with pytest.raises(MemoryError, match="max_bytes is 1,000"):
        lb.audit(fun, max_bytes=1000)(jnp.ones(100))
    with pytest.raises(ValueError, match="positive"):
        lb.audit(fun, max_bytes=-1)


def test_memory_does_not_grow_with_the_trip_count():
    def fun(x):
        return jax.lax.scan(lambda x, _: (x * 1.0001, None), x, length=10**5)[0]

    assert lb.audit(fun, max_bytes=10**5)(jnp.ones(100)).findings


def test_explicitly_sharded_inputs():
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        x = jax.device_put(np.full(8, 1e-6, np.float32), jax.P("i"))
        report = lb.audit(lambda x, y: ((x + y) - y, x.sum()))(x, 1.0)
    assert report.findings[0].kind == "cancellation"
    assert report.accurate[0].sharding.spec == x.sharding.spec
