"""Integers that wrap, arguments that JAX narrows, updates that are absorbed, and notes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import lastbit as lb
from lastbit import testing

f32, i32, u32, u8, bf16 = np.float32, np.int32, np.uint32, np.uint8, jnp.bfloat16


def pixel_mean(a, b):
    total = a + b  # here
    return total / 2


def triangle(n):
    return n * (n + 1) // 2  # here


def factorial(n):
    return lax.fori_loop(1, 21, lambda i, p: p * i, n).astype(f32)  # here


def checksum(x):
    return lax.scan(lambda total, v: (total + v, None), i32(0), x)[0]  # here


def nearest(points, query):
    gaps = points - query  # here
    return jnp.argmin(jnp.abs(gaps))


def narrowed(x):
    small = x.astype(jnp.int8)  # here
    return small * 0.5


def microseconds(seconds):
    return (seconds * 1e6).astype(i32)  # here


def quantized_product(a, b):
    return (a @ b) * f32(0.01)  # here


WRAPS = [
    (pixel_mean, (u8([200, 3]), u8([100, 5])), "300 becomes 44", "int32"),
    (triangle, (i32(70_000),), "4900070000 becomes", "int64"),
    (factorial, (i32(1),), f"{math.factorial(13)} becomes", "float32"),
    (checksum, (np.full(3000, 1_000_000, i32),), "2148000000 becomes", "int64"),
    (nearest, (u8([9, 200, 14]), u8(10)), "-1 becomes 255", "int32"),
    (narrowed, (i32([200, 1]),), "200 becomes -56", "int32"),
    (microseconds, (f32(4096),), "4096000000 becomes 2147483647", "int64"),
    (quantized_product, (np.int8([100, 100]), np.int8([3, 4])), "700 becomes", "int32"),
]


@pytest.mark.parametrize(
    ("fun", "args", "numbers", "dtype"), WRAPS, ids=lambda x: getattr(x, "__name__", "")
)
def test_a_wrap_that_changes_the_result(fun, args, numbers, dtype):
    report = lb.audit(fun)(*args)
    (finding,) = report.findings
    assert (report.verdict, finding.kind) == ("faulty", "integer overflow")
    assert finding.source.endswith("# here") and numbers in finding.detail
    assert dtype in finding.advice and report._fewest_digits < 1
    with pytest.raises(AssertionError, match="integer overflows"):
        testing.assert_accurate(fun, *args)


def test_a_wrap_of_int64(x64):
    (finding,) = lb.audit(lambda n: 1.0 / jnp.prod(jnp.arange(1, 26) * n))(1).findings
    assert finding.kind == "integer overflow" and "1.5511210043331e+25" in finding.detail


def murmur(h):
    h = (h ^ (h >> 16)) * u32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * u32(0xC2B2AE35)
    return h.astype(f32) / 2.0**32


def fnv(data):
    return lax.scan(lambda h, byte: ((h ^ byte) * 16777619, None), i32(7), data.astype(i32))[0]


@pytest.mark.parametrize(
    "fun",
    [
        murmur,
        fnv,
        lambda x: ((x.astype(i32) * 1103515245 + 12345) & 0x7FFFFFFF) / 2.0**31,
        lambda x: (x.astype(i32) * 73856093) % 1024,
        lambda x: (x * u32(1664525) + u32(1013904223)) / 2.0**32,
        lambda x: (x - u32(50_000)) + u32(50_000),
        lambda x: jnp.where(x > 5000, x - u32(5000), 0) * 0.5,
        lambda x: 3 ** (x.astype(i32) % 19),
        lambda x: jax.random.uniform(jax.random.fold_in(jax.random.key(0), x[0])),
    ],
)
def test_a_wrap_on_purpose_or_without_effect_raises_no_alarm(fun):
    assert lb.audit(fun)(u32([1234, 9876, 18])).verdict == "accurate"


def speed(distance, times):
    return distance / (times[-1] - times[0])


def test_a_narrowed_argument_is_named_with_its_cost():
    times = 1.7e9 + np.array([0, 100, 1000.5])
    report = lb.audit(speed)(np.float64(0.1), times)
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.argument) == ("faulty", "input", "times")
    assert report.digits > 7 and report.accurate == report.value
    true = 0.1 / 1000.5
    assert finding.digits_after == pytest.approx(
        -math.log10(abs(report.value / true - 1)), abs=0.01
    )
    assert "origin" in finding.advice and finding.digits_if_fixed > 6.5
    assert jax.jit(speed)(0.1, times - times.min()) == pytest.approx(true, rel=2e-7)
    testing.assert_accurate(speed, 0.1, times, digits=1)
    for bound in ({}, {"digits": 3}, {"max_ulps": 100}):
        with pytest.raises(AssertionError, match="narrows the argument `times`"):
            testing.assert_accurate(speed, 0.1, times, **bound)


def test_an_origin_is_advised_only_where_it_keeps_the_result():
    (finding,) = lb.audit(lambda t: jnp.sin(t))(np.array([123456.789, 123457.1])).findings
    assert "origin" not in finding.advice and "jax_enable_x64" in finding.advice


def test_a_narrowed_integer():
    ids = np.int64([2**32 + 5, 5])
    (finding,) = lb.audit(lambda ids: (ids == ids[1]).sum())(ids).findings
    assert finding.kind == "input" and "4294967301 becomes 5" in finding.detail
    assert lb.audit(lambda ids: ids & 255)(ids).verdict == "accurate"


def test_ordinary_float64_arguments_raise_no_alarm():
    x = np.random.default_rng(0).normal(size=(20, 20))
    assert not lb.audit(lambda x, n: jnp.tanh(x @ x) * n)(x, np.arange(20)).findings
    testing.assert_accurate(jnp.sin, np.linspace(0, np.pi, 50), max_ulps=1)


def descend(params, grads):
    return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)  # here


WEIGHTS = np.linspace(0.5, 2, 200).astype(bf16)


def test_one_step_shows_an_absorbed_update():
    grads = np.full(200, 0.01, bf16)
    grads[:10] = 0.5 * WEIGHTS[:10]
    report = lb.audit(descend)({"w": WEIGHTS}, {"w": grads})
    (finding,) = report.findings
    assert (report.verdict, finding.kind) == ("faulty", "absorbed update")
    assert finding.share == np.mean(report.value["w"] == WEIGHTS) == 0.95
    assert "95% of the update to `params['w']`" in finding.detail and "float32" in finding.advice
    assert finding.source.endswith("# here") and "To repair it" not in str(report)
    assert lb.audit(descend)({"w": f32(WEIGHTS)}, {"w": f32(grads)}).verdict == "accurate"
    assert report._fewest_digits > 2
    testing.assert_accurate(descend, {"w": WEIGHTS}, {"w": grads})


def test_the_scale_of_a_norm_stalls_while_the_weights_move():
    params = {"scale": np.ones(8, bf16), "w": np.full(64, 0.02, bf16)}
    optimizer = optax.adam(1e-3)

    def step(params, state, grads):
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    report = lb.audit(step)(params, optimizer.init(params), params)
    (finding,) = (f for f in report.findings if f.kind == "absorbed update")
    assert "['scale']" in finding.detail and "['w']" not in finding.detail


def test_a_clock_and_an_average_that_stand_still():
    clock = lb.audit(lambda t, dt: t + dt)(f32(1e6), 0.01)
    average = lb.audit(lambda m, x: m + (x - m) / 1000)(WEIGHTS, WEIGHTS * bf16(1.5))
    assert [f.kind for f in clock.findings + average.findings] == ["absorbed update"] * 2


ROOTS = f32(np.sqrt(np.arange(2.0, 50)))


@pytest.mark.parametrize(
    ("fun", "args"),
    [
        (lambda x: x + 1e-8, [ROOTS]),
        (lambda x, eps: x + eps, [ROOTS, f32(1e-9)]),
        (lambda a: a + 1e-9 * jnp.eye(2), [f32([[2, 1], [1, 3]])]),
        (lambda x, a: x - (x * x - a) / (2 * x), [ROOTS, f32(np.arange(2.0, 50))]),
        (descend, [[ROOTS, ROOTS], [ROOTS, f32(1e-7) * ROOTS]]),
        (descend, [ROOTS, np.r_[ROOTS[:2], f32(1e-7) * ROOTS[2:]]]),
        (descend, [WEIGHTS, np.zeros(200, bf16)]),
    ],
    ids=["epsilon", "scalar", "jitter", "newton", "one leaf", "most elements", "zero"],
)
def test_an_epsilon_and_a_converged_step_raise_no_alarm(fun, args):
    assert lb.audit(fun)(*args).verdict == "accurate"


def test_a_function_that_only_the_compiler_saves_gets_a_note():
    def remainder(a, b, product):
        return a * b - product

    a, b = f32([1.1, 2.3]), f32([3.3, 0.7])
    report = lb.audit(remainder)(a, b, a * b)
    if report.verdict != "accurate":
        pytest.skip("This processor has no FMA.")
    assert not remainder(jnp.asarray(a), b, a * b).any()
    assert "run eagerly it has only 0.0 digits" in str(report) and not report.findings


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.round(x / 4) * 4,
        lambda x: x.astype(i32) * 0.5,
        lambda x: (x + 12582912.0) - 12582912.0,
    ],
)
def test_rounding_to_integers_gets_a_note(fun):
    report = lb.audit(fun)(f32([1.3, 2.7, -0.4]))
    assert "rounds to integers on purpose" in " ".join(str(report).split())
    assert not report.findings


def test_an_index_and_a_remainder_get_no_note():
    report = lb.audit(lambda x: x[x.astype(i32)] % 0.3 + jnp.median(x) + jnp.quantile(x, x[2]))(
        f32([1.3, 2.7, 0.4])
    )
    assert "on purpose" not in str(report)


def test_a_compensated_update_is_not_absorbed():
    def step(total, lost, term):
        new = total + (term - lost)
        return new, (new - total) - (term - lost)

    report = lb.audit(step)(WEIGHTS, 0 * WEIGHTS, np.full(200, 1e-4, bf16))
    assert (report.value[0] == WEIGHTS).all() and report.value[1].all()
    assert "absorbed update" not in [finding.kind for finding in report.findings]


def test_a_wrap_before_a_shift_gets_only_a_note():
    report = lb.audit(lambda a, b: (a + b) >> 1)(u8(200), u8(100))
    assert report.verdict == "accurate" and "turns 300 into 44 in uint8" in str(report)
    assert "turns" not in str(lb.audit(murmur)(u32(12345)))


def test_a_narrowed_argument_shows_the_element_that_left_the_range():
    (finding,) = lb.audit(jnp.log)(np.array([0.2, 1e-60])).findings
    assert "1e-60 becomes 0" in finding.detail
