import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import lastbit as lb

f32, f16, bf16 = np.float32, np.float16, jnp.bfloat16
FAULTS = {}


def fault(kind, advice, *args):
    """Register a function whose line marked `here` must be the first finding."""

    def register(fun):
        FAULTS[fun.__name__] = pytest.param(fun, args, kind, advice, id=fun.__name__)
        return fun

    return register


@fault("cancellation", "two-pass", f32([300.1, 300.4, 299.7]))
def variance(x):
    mean = jnp.mean(x)
    mean_square = jnp.mean(x * x)
    spread = mean_square - mean * mean  # here
    return jnp.sqrt(spread)


@fault("cancellation", "log1p", f32(3e-7))
def logarithm(x):
    grown = 1 + x
    return 2 * jnp.log(grown)  # here


@fault("accumulation", "accumulator", np.full(1000, 0.01, bf16))
def loop_carry(terms):
    def step(total, term):
        scaled = 1.5 * term
        return total + scaled, None  # here

    return 3 * lax.scan(step, jnp.zeros((), terms.dtype), terms)[0]


@fault("accumulation", "accumulator", np.ones(2, bf16))
@jax.grad
def lookups(table):
    rows = table[np.zeros(900, int)]  # here
    return rows.astype(f32).sum()


@fault("narrowing cast", "wider dtype", f32([0.71, 0.43]), f32(500))
def narrowed_frequency(frequency, time):
    stored = frequency.astype(bf16)  # here
    phase = time * stored
    return jnp.sin(phase)


@fault("inaccurate primitive", "Condition", f32(np.linspace(0, 1, 5)))
def factorization(x):
    gram = jnp.exp(-0.25 * (x[:, None] - x) ** 2)
    factor = lax.linalg.cholesky(gram, symmetrize_input=False)  # here
    return factor[-1, -1] * 2


@fault("cancellation", "cancel", f32(-12))
def alternating_series(x):
    total = term = jnp.ones_like(x)
    for n in range(1, 50):
        term = term * x / n
        total = total + term  # here
    return total


@fault("accumulation", "accumulator", f32(1e-3))
def clock(step):
    def advance(_, state):
        time = state[0] + step  # here
        return time, jnp.sin(3 * time)

    return lax.fori_loop(0, 10_000, advance, (f32(0), f32(0)))[1]


@fault("overflow", "maximum", f32([95, 100]))
def softmax(x):
    weights = jnp.exp(x)  # here
    return weights / weights.sum()


@fault("underflow", "Scale", f16([1e-4, 2e-4]))
def root_mean_square(x):
    squares = x * x  # here
    return x * lax.rsqrt(jnp.mean(squares))


@fault("underflow", "Scale", f32(1e-40))
def flushed_input(x):
    return x * 1e30  # here


@fault("constant", "float32", f16([0, 1]))
def epsilon(x):
    safe = x + 1e-8  # here
    return x / safe


@fault("constant", "float32", np.ones(2, bf16))
def decay(x):
    return lax.fori_loop(0, 500, lambda _, x: 0.999 * x, x)  # here


@fault("comparison", "integers", f32(0.1), f32(1.0000001))
def trip_count(step, end):
    def goes_on(state):
        return state[0] < end  # here

    return lax.while_loop(goes_on, lambda s: (s[0] + step, 2 * s[1]), (f32(0), f32(1)))[1]


@fault("comparison", "tolerance", f32([1e8, 1e8]), f32([1, 2]))
def index(a, b):
    scores = a + b
    return jnp.argmax(scores)  # here


@fault("compiler", "factor", f32([0.3, 0.7, 1.3, 2.9]), f32(1))
def contraction(a, one):
    b = a * one
    difference = b * b - a * a  # here
    return 1 + jnp.sqrt(difference)


@fault("narrowing cast", "wider dtype", bf16(1))
def positions(frequency):
    position = jnp.arange(2048).astype(frequency.dtype)  # here
    return jnp.sin(position * frequency)


@fault("cancellation", "cancel", f32(1e6), f32(1.001e6))
def in_two_steps(k, rate):
    first = k * jnp.log(rate)
    second = first - jax.lax.lgamma(k + 1)
    return second - rate  # here


@jax.custom_vjp
def softplus(x):
    return jnp.logaddexp(x, 0)


def softplus_backward(x, cotangent):
    grown = jnp.exp(x)
    return (cotangent * grown / (1 + grown),)


softplus.defvjp(lambda x: (softplus(x), x), softplus_backward)


def test_a_fault_in_a_backward_rule_is_named_there():
    (finding,) = lb.audit(jax.grad(softplus))(100.0).findings
    assert (finding.kind, finding.source, finding.backward) == (
        "overflow",
        "grown = jnp.exp(x)",
        True,
    )


@pytest.mark.slow
def test_a_harmless_constant_after_an_overflow_is_not_blamed():
    report = lb.audit(lambda x: x * lax.rsqrt(x * x + 1e-6))(f16([300, 400]))
    assert [finding.kind for finding in report.findings] == ["overflow"]


def test_a_nan_that_the_reference_shares_is_mentioned():
    assert "NaN in the reference too" in str(lb.audit(jnp.sqrt)(-1.0))


def versine(x):
    cosine = jnp.cos(x)
    return (1 - cosine) / x  # here


@jax.custom_jvp
def with_custom_slope(x):
    return x


with_custom_slope.defjvp(lambda x, t: (x[0], t[0] * versine(x[0])))


@pytest.mark.parametrize(("fun", "args", "kind", "advice"), FAULTS.values())
def test_the_first_finding_is_the_guilty_line(fun, args, kind, advice):
    report = lb.audit(fun)(*args)
    first = report.findings[0]
    assert report.trusted
    assert (first.file, first.kind) == (__file__, kind)
    assert first.source.endswith("# here")
    assert first.source in inspect.getsource(fun)
    assert advice in first.advice
    assert first.backward == (fun is lookups)
    shares = [finding.share for finding in report.findings]
    assert shares == sorted(shares, reverse=True)
    assert 0.4 < shares[0] <= sum(shares) <= 1 + 1e-9
    assert report.verdict == "faulty" and first.stack[-1] == first.location
    if report.outputs:
        assert first.digits_if_fixed > report.digits + 0.5


def on_devices(x):
    mesh = Mesh(np.array(jax.devices()[:4]), ("i",))
    return jax.shard_map(versine, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: lax.cond(x[0] > 0, jax.checkpoint(jax.jit(versine)), jnp.negative, x),
        lambda x: lax.map(lambda y: lax.while_loop(lambda z: z == y, versine, y), x),
        jax.vmap(jax.grad(with_custom_slope)),
        on_devices,
    ],
    ids=["cond and checkpoint", "while in scan", "custom derivative", "shard_map"],
)
def test_findings_inside_control_flow(fun):
    (finding,) = lb.audit(fun)(f32([1e-2, 2e-2, 3e-2, 1.5e-2])).findings
    assert (finding.kind, finding.location.function) == ("cancellation", "versine")
    assert "sin(x / 2)" in finding.advice


def test_a_finding_tells_the_whole_story():
    x = f32([300.1, 300.4, 299.7])
    report = lb.audit(variance)(x)
    (finding,) = report.findings
    wide = x.astype(np.float64)
    np.testing.assert_allclose(
        [x.accurate for x in (*finding.operands, finding.result)],
        [np.mean(wide**2), np.mean(wide) ** 2, np.var(wide)],
        rtol=1e-9,
    )
    assert finding.digits_before > 6.5 > 3 > finding.digits_after
    assert {where.line for where in finding.fed_by} == {finding.line - 1, finding.line - 2}
    assert not report._diagnosis.ill_conditioned
    assert not lb.audit(variance, blame=False)(x).findings


def test_a_loss_inside_a_library_names_both_frames():
    (finding,) = lb.audit(lambda x: jnp.linalg.norm(x))(np.full(9, 100, f16)).findings
    assert (finding.kind, finding.file) == ("overflow", __file__)
    assert "norm" in finding.library.function


def test_the_first_nan_is_named():
    def root(x, y):
        difference = (x + y) - x - y / 2
        return jnp.sqrt(difference)

    (finding,) = lb.audit(root)(f32(1e8), f32(1)).findings
    assert finding.line == root.__code__.co_firstlineno + 1
    assert f"first nan follows on line {finding.line + 1}" in finding.detail


def test_two_faults_are_ranked_by_their_shares():
    def fun(x, one, four):
        small = (x + one) - one
        large = (x + four) - four
        return jnp.stack([small, large])

    first, second = lb.audit(fun)(f32(np.linspace(1e-4, 2e-4, 200)), 1.0, 4.0).findings
    assert (first.source[:5], second.source[:5]) == ("large", "small")
    assert first.share / second.share == pytest.approx(4, rel=0.2)


def test_a_loops_error_is_recorded_as_it_grows():
    (loop,) = lb.audit(loop_carry)(np.full(1000, 0.01, bf16))._diagnosis.loops
    assert (loop.steps[0], loop.steps[-1]) == (1, 1000)
    assert loop.digits_lost[0] < 0.5 < 2 < loop.digits_lost[-1]


def kahan(terms):
    def step(carry, term):
        total, lost = carry
        adjusted = term - lost
        new = total + adjusted
        return (new, (new - total) - adjusted), None

    return lax.scan(step, (f32(1e4), f32(0)), terms)[0][0]


@pytest.mark.parametrize("fun", [kahan, jnp.var, jax.nn.log_softmax, lambda x: (x + 1e4) - x])
def test_accurate_code_gets_no_finding(fun):
    report = lb.audit(fun)(f32(np.random.default_rng(0).uniform(0, 1e-3, 2000)))
    assert report.trusted
    assert report.findings == []


def test_ill_conditioning_is_told_from_a_bad_algorithm():
    unstable = lb.audit(logarithm)(f32(3e-7))
    assert not unstable._diagnosis.ill_conditioned
    assert not lb.audit(positions)(bf16(1))._diagnosis.ill_conditioned
    report = lb.audit(lambda x: jnp.sin(1000.1 * x))(f32(777.7))
    assert report._diagnosis.ill_conditioned
    assert "ill-conditioned" in str(report)
