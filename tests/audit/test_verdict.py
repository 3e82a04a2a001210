"""Healthy code raises no alarm, and says why it loses what it does."""

import re

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb

f32, bf16 = np.float32, jnp.bfloat16


def rng():
    return np.random.default_rng(0)


def reason(report):
    return report._diagnosis.reason


def test_a_result_with_all_its_digits_is_accurate_and_has_a_budget():
    report = lb.audit(lambda x: jnp.exp(x) / 3)(f32([0.3, 0.7]))
    assert (report.verdict, report.findings) == ("accurate", [])
    assert "Verdict: accurate." in str(report).splitlines()[0]
    assert sum(line.share for line in report.lines) == pytest.approx(1)


def test_without_blame_lost_digits_are_unknown():
    audited = lb.audit(lambda x, y: x + y - x, blame=False)
    assert [audited(x, 1.0).verdict for x in (1.0, 1e8)] == ["accurate", "unknown"]


def tent_map(x):
    return lax.fori_loop(0, 80, lambda _, x: 1.99 * jnp.minimum(x, 1 - x), x)


def test_chaos_says_how_fast_the_error_grows_and_when_the_digits_are_gone():
    report = lb.audit(tent_map)(f32(np.linspace(0.11, 0.87, 40)))
    assert (report.verdict, report.findings, report.trusted) == ("expected", [], True)
    rate, gone = re.search(r"every ([\d.]+) steps.* gone at step (\d+)", reason(report)).groups()
    # This map doubles an error at each step, so float32's 24 bits last about 24 of them.
    assert float(rate) == pytest.approx(np.log2(10), rel=0.2) and 17 <= int(gone) <= 27
    assert "chaotic" in reason(report) and "To repair" not in str(report)


def lorenz(_, s):
    x, y, z = s
    return s + 0.01 * jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


def predators(_, s):
    def rate(s):
        x, y, z = s
        return jnp.stack([x * (1.5 - y), y * (x - 3), -z])

    a = rate(s)
    b = rate(s + 0.005 * a)
    c = rate(s + 0.005 * b)
    return s + 0.01 / 6 * (a + 2 * b + 2 * c + rate(s + 0.01 * c))


def audit_steps(step, count, start):
    return lb.audit(lambda state: lax.fori_loop(0, count, step, state))(f32(start))


def test_chaos_from_whole_numbers_in_a_long_loop():
    report = audit_steps(lorenz, 2500, [-5, -7, 20])
    assert report.verdict == "expected" and "chaotic" in reason(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "count", "start"),
    [
        (lorenz, 300, [-5, -7, 20]),
        (lorenz, 1000, [1, 1, 1]),
        (lorenz, 1400, [1, 1, 1]),
        (predators, 3000, [10, 5, 1]),
    ],
)
def test_an_integrator_is_not_blamed_for_the_rounding_of_its_state(step, count, start):
    report = audit_steps(step, count, start)
    assert report.verdict in ("accurate", "expected") and not report.findings


def test_a_cancellation_between_the_states_of_a_loop_is_still_faulty():
    report = audit_steps(lambda _, t: (jnp.sqrt(1 + t * t) - 1) / t, 10, 0.57)
    assert (report.verdict, report.findings[0].kind) == ("faulty", "cancellation")


def test_an_unstable_recurrence_in_a_well_conditioned_problem_is_faulty():
    def integral(a):
        """Of x**n / (x + a) from 0 to 1."""

        def step(n, previous):
            return 1 / n.astype(f32) - a * previous

        return lax.fori_loop(1, 12, step, jnp.log1p(1 / a))

    report = lb.audit(integral)(f32(5.3))
    first = report.findings[0]
    assert (report.verdict, first.kind) == ("faulty", "instability")
    assert first.source.startswith("return 1 / n") and not report._diagnosis.ill_conditioned


@pytest.mark.slow
def test_a_krylov_solver_within_its_tolerance():
    basis = np.linalg.qr(rng().normal(size=(24, 24)))[0]
    matrix = f32((basis * np.geomspace(1, 1e-3, 24)) @ basis.T)
    solve = lambda a, b: jax.scipy.sparse.linalg.cg(a, b, tol=1e-3)[0]  # noqa: E731
    report = lb.audit(solve)((matrix + matrix.T) / 2, f32(rng().normal(size=24)))
    assert report.digits_lost > 1.5
    assert (report.verdict, report.findings) == ("expected", []) and "tolerance" in reason(report)


def solved(field, y0):
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5(), 0, 10, 0.01, y0, stepsize_controller=controller
    )
    return solution.ys[-1], solution.stats["num_steps"]


@pytest.mark.slow
def test_an_adaptive_solver_that_takes_other_steps_is_not_at_fault():
    def predation(t, y, _):
        return y * (f32([1.5, -3]) + f32([-1, 1]) * y[::-1])

    report = lb.audit(lambda y: solved(predation, y))(f32([1.1, 0.9]))
    assert report.digits_lost > 1
    assert (report.verdict, report.findings) == ("expected", []) and "tolerance" in reason(report)


@pytest.mark.slow
def test_a_fault_in_a_solver_s_field_is_still_found():
    def field(t, y, _):
        rate = (1 - jnp.cos(y / 100)) * 2e3
        return -rate

    report = lb.audit(lambda y: solved(field, y)[0])(f32([1.1, 0.9]))
    assert report.verdict == "faulty" and report.findings[0].source.startswith("rate =")


def test_a_stall_is_a_fault_and_is_not_ill_conditioned():
    def march(start, least):
        def attempt(state):
            time, done, tries = state
            accepts = (time + least) - time <= least
            return jnp.where(accepts, time + least, time), done + least * accepts, tries + 1

        return lax.while_loop(lambda state: state[2] < 30, attempt, (start, f32(0), 0))[1]

    report = lb.audit(march)(f32(255.5), f32(0.07))
    assert (report.verdict, report.findings[0].kind) == ("faulty", "cancellation")
    assert "changes the result of `le`" in report.findings[0].detail
    assert "ill-conditioned" not in str(report)


@pytest.mark.parametrize(
    "springs", [np.full(8, 1.3), rng().uniform(1, 2, 24)], ids=["equal", "any"]
)
def test_an_arbitrary_basis(springs):
    def modes(k):
        coupling = jnp.roll(jnp.diag(k), 1, 1)
        return jnp.linalg.eigh(jnp.diag(k + jnp.roll(k, 1) + 0.1) - coupling - coupling.T)

    report = lb.audit(modes)(f32(springs))
    assert (report.trusted, report.findings) == (True, [])
    assert report.verdict == "accurate" or (
        report.verdict == "expected" and "basis" in reason(report)
    )
    values = lb.audit(modes, outputs=lambda result: result[0])(f32(springs))
    assert values.verdict == "accurate"


def test_an_ill_conditioned_system():
    hilbert = f32(1 / (1 + np.arange(5) + np.arange(5)[:, None]))
    report = lb.audit(jnp.linalg.solve)(hilbert, f32(rng().normal(size=5)))
    assert report.digits < 5
    assert report.verdict == "expected" and "ill-conditioned" in reason(report)


def diffused(field, steps):
    def step(_, t):
        return t + 0.002 * (jnp.roll(t, 1) + jnp.roll(t, -1) - 2 * t)

    return jnp.diff(lax.fori_loop(0, steps, step, field))


def test_steps_that_a_large_state_absorbs_are_blamed_and_not_the_difference_after():
    wave = 0.2 * np.sin(np.linspace(0, 2 * np.pi, 32, endpoint=False))
    audited = lb.audit(diffused, static_argnums=1)
    (finding,) = audited(f32(300 + wave), 2000).findings
    assert (finding.kind, finding.source[:12]) == ("accumulation", "return t + 0")
    assert "absorbed" in finding.detail and 0 <= finding.iteration < 2000
    assert audited(f32(wave), 2000).verdict in ("accurate", "expected")


def adam_update(gradient, count):
    first, second = 0.1 * gradient / (1 - 0.9**count), 0.001 * gradient**2 / (1 - 0.999**count)
    return first / (jnp.sqrt(second) + 1e-8)


HEALTHY = {
    "a mean near zero": (
        jnp.mean,
        [f32(rng().normal(size=4000)) - f32(rng().normal(size=4000).mean())],
    ),
    "a long product": (jnp.matmul, [f32(rng().normal(size=s)) for s in ((32, 65536), (65536, 32))]),
    "Adam's bias correction": (adam_update, [f32([0.3, -2]), np.int32(1)]),
    "a rate to a high power": (lambda x, n: x * 0.999**n, [f32([0.3, -2]), np.int32(257)]),
    "large logits": (
        lambda x, w: jax.nn.softmax(x @ w),
        [(3 * rng().normal(size=s)).astype(bf16) for s in ((64, 32), (32, 10))],
    ),
    "ties among many": (lambda x: jnp.floor(x * 1000.1), [f32(rng().uniform(size=100_000))]),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_code_raises_no_alarm(name):
    fun, args = HEALTHY[name]
    report = lb.audit(fun)(*args)
    assert report.digits_lost > 0.5
    assert report.verdict in ("accurate", "expected") and not report.findings


def test_a_moment_of_a_gradient_that_vanishes_by_symmetry():
    def moment(old, bias, scores):
        slope = jax.grad(lambda b: jax.nn.softmax(scores + b)[:, 0].sum())(bias)
        return 0.9 * old + 0.1 * slope

    report = lb.audit(moment)(f32(1e-9), f32(0.3), f32(rng().normal(size=(12, 12))))
    assert report.digits < 2 and report.verdict == "expected"


def test_a_solver_whose_padding_starts_at_another_step():
    def saved(x):
        def halve(state):
            x, steps, i = state
            x = (x + 2 / x) / 2
            return x, steps.at[i].set(x), i + 1

        def goes_on(state):
            return (jnp.abs(state[0] ** 2 - 2) > 1e-9) & (state[2] < 8)

        return lax.while_loop(goes_on, halve, (x, jnp.full(10, jnp.inf), 0))[1]

    report = lb.audit(saved)(f32(1))
    assert np.isinf(report.value).sum() != np.isinf(report.accurate).sum()
    assert report.verdict == "expected" and "tolerance" in str(report)


def test_a_difference_that_has_another_form_is_a_fault_however_conditioned():
    report = lb.audit(lambda a, b: a * a - b * b)(f32(1.0001), f32(1.0003))
    assert report.verdict == "faulty" and "(a - b) * (a + b)" in report.findings[0].advice


def test_time_that_has_run_out_gives_what_is_known():
    report = lb.audit(tent_map, seconds=0)(f32(0.3))
    assert (report.verdict, report.trusted, report.accurate) == ("unknown", False, None)
    assert report.value == jax.jit(tent_map)(f32(0.3)) and np.isnan(report.digits)
    stored = lb.Report.from_json(report.to_json())
    assert "time ran out" in str(stored) and "unknown" in stored.to_html()


@pytest.mark.parametrize("allowed", range(0, 40, 3))
def test_the_time_may_run_out_at_any_point(allowed, monkeypatch):
    from lastbit._engine import deadline

    ticks = iter(range(10**6))
    monkeypatch.setattr(deadline, "time", type("Clock", (), {"monotonic": ticks.__next__}))
    report = lb.audit(lambda x, y: (x + y) * 3 - x * 3, seconds=allowed)(f32(1e8), f32(1))
    assert report.verdict == "faulty" or "time ran out" in " ".join(str(report).split())
    assert report.verdict in ("faulty", "unknown") and report.to_html()
    assert allowed < 15 or report.digits == 0
    assert allowed < 39 or report.findings


@pytest.mark.slow
@pytest.mark.parametrize(
    "residual",
    [
        lambda a, b: a @ jnp.linalg.solve(a, b) - b,
        lambda a, b: jnp.sin(a) ** 2 + jnp.cos(a) ** 2 - 1,
    ],
)
def test_a_residual_whose_true_value_is_zero_is_no_fault(residual):
    report = lb.audit(residual)(f32(rng().normal(size=(4, 4))), f32([0.1, 0.2, 0.3, 0.4]))
    assert (report.verdict, report.findings) == ("expected", [])
    assert "true result is zero" in reason(report)


def test_a_zero_that_an_earlier_loss_spoils_is_still_a_fault():
    report = lb.audit(lambda a, b: (a + b) - a - b)(f32(1e8), f32(1.1))
    assert report.verdict == "faulty"


@pytest.mark.parametrize("steps", [10, 25])
def test_a_linear_recurrence_is_unstable_and_never_chaotic(steps):
    def integral(e):
        return lax.fori_loop(1, steps, lambda n, last: 1 - n * last, 1 - 1 / e)

    report = lb.audit(integral)(f32(np.e))
    assert [finding.kind for finding in report.findings] == ["instability"]


def test_a_stored_verdict_must_be_one_of_the_four():
    text = lb.audit(lambda x, y: x + y - x)(1e8, 1.0).to_json()
    with pytest.raises(ValueError, match="damaged: its verdict"):
        lb.Report.from_json(text.replace('"verdict":"faulty"', '"verdict":"x"'))
