"""Advice that is given must work, and give about the digits that it promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb

f32, bf16 = np.float32, jnp.bfloat16
SMALL, LARGE = f32([1e-4, 3e-4]), f32([3000.1, 3000.4, 2999.7])


def _recomputed(time, step):
    return (time + step) - time


REWRITINGS = {
    "expm1": (lambda x: jnp.exp(x) - 1, jnp.expm1, SMALL),
    "log1p": (lambda x: jnp.log(1 + x), jnp.log1p, SMALL),
    "sin(x / 2)": (lambda x: 1 - jnp.cos(x), lambda x: 2 * jnp.sin(x / 2) ** 2, 30 * SMALL),
    "sigmoid(-x)": (lambda x: 1 - jax.nn.sigmoid(x), lambda x: jax.nn.sigmoid(-x), f32([13, 14])),
    "conjugate": (
        lambda x: jnp.sqrt(x + 1) - jnp.sqrt(x),
        lambda x: 1 / (jnp.sqrt(x + 1) + jnp.sqrt(x)),
        LARGE,
    ),
    "b itself": (lambda x: _recomputed(x[0], x[1] / 1e6), lambda x: x[1] / 1e6, LARGE),
    "two-pass": (lambda x: jnp.mean(x**2) - jnp.mean(x) ** 2, jnp.var, LARGE),
    "(a - b) * (a + b)": (
        lambda x: x[0] ** 2 - x[1] ** 2,
        lambda x: (x[0] - x[1]) * (x[0] + x[1]),
        LARGE,
    ),
}


@pytest.mark.parametrize("advice", REWRITINGS)
def test_a_rewriting_gives_the_digits_that_it_promises(advice):
    fun, rewritten, x = REWRITINGS[advice]
    report = lb.audit(fun)(x)
    (finding,) = report.findings
    assert advice in finding.advice
    reached = lb.audit(rewritten, blame=False)(x).digits
    assert (
        reached == pytest.approx(finding.digits_if_fixed, abs=1.2) and reached > report.digits + 2
    )


def test_a_determinant_is_not_factored():
    (finding,) = lb.audit(lambda x: x[0] * x[1] - x[2] * x[0])(LARGE).findings
    assert "(a - b)" not in finding.advice and "float64" in finding.advice
    assert finding.digits_if_fixed > 7


def test_a_rewriting_is_dropped_if_its_operand_is_spoilt_too():
    def decay(x, offset):
        rate = (x + offset) - offset
        return jnp.exp(rate) - 1

    report = lb.audit(decay)(SMALL, f32(1e3))
    assert report.findings[0].source.startswith("rate") and "expm1" not in report.findings[0].advice


@pytest.mark.parametrize("terms", [1, 2000])
def test_no_wider_accumulator_for_a_product_that_has_one(terms):
    def wave(a, b):
        phase = a.astype(bf16) @ b.astype(bf16)
        return jnp.sin(phase.astype(f32) * 100)

    rng = np.random.default_rng(0)
    a, b = (f32(rng.uniform(1, 2, s).astype(bf16)) for s in ((4, terms), (terms, 4)))
    assert not any("accumulator" in finding.advice for finding in lb.audit(wave)(a, b).findings)


def test_the_advised_dtype_has_the_range():
    def length(x):
        return jnp.sqrt(jnp.sum(x * x))

    x = jnp.array([1e25, 2e25], bf16)
    (finding,) = lb.audit(length)(x).findings
    assert "float64" in finding.advice and "pairs" not in finding.advice
    assert np.isinf(length(x.astype(f32))) and np.isfinite(lb.upcast(length, "float64")(x))


def test_no_width_is_advised_for_a_result_that_cannot_hold_the_truth():
    (finding,) = lb.audit(jnp.exp)(f32(100)).findings
    assert "itself beyond float32's range" in finding.advice and finding.digits_if_fixed is None


def test_the_cause_is_blamed_and_not_the_comparison():
    def is_spread(x):
        variance = jnp.mean(x * x) - jnp.mean(x) ** 2
        return jnp.where(jnp.abs(variance - 0.08) < 0.01, x, 0)

    (finding,) = lb.audit(is_spread)(LARGE).findings
    assert finding.source.startswith("variance") and "two-pass" in finding.advice
    assert f"`lt` on line {finding.line + 1}" in finding.detail


def test_only_a_symmetric_state_is_told_to_symmetrise():
    def moments(x):
        return lax.fori_loop(1, 16, lambda n, m: 1 - n * m, 1 - jnp.exp(-x))

    (finding,) = lb.audit(moments)(f32([[1, 1], [1, 1]])).findings
    assert finding.kind == "instability" and "Symmetrise" not in finding.advice
