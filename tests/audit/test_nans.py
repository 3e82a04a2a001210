"""The source of a NaN. Each fault has a twin that follows the advice, which plain JAX runs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import lastbit as lb
from lastbit import testing

f32, f16 = np.float32, np.float16
FAULTS = {}


def fault(cause, advice, *args, is_measured=True):
    """Register a function of `fixed` and `args`, whose line marked `here` makes the NaN."""

    def register(fun):
        FAULTS[fun.__name__] = pytest.param(fun, args, cause, advice, is_measured, id=fun.__name__)
        return fun

    return register


def gradient(fun):
    def slope(fixed, *args):
        return jax.grad(lambda x: fun(fixed, x, *args[1:]).sum())(args[0])

    slope.__name__ = fun.__name__
    return slope


def guarded_root(s):
    return jnp.where(s > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0)


@fault("norm at zero is 0/0", "guarded norm", f32([[1, 2], [0, 0]]))
@gradient
def norm(fixed, x):
    squares = (x * x).sum(-1)
    length = guarded_root(squares) if fixed else jnp.sqrt(squares)  # here
    return 3 * length


@fault("`sqrt` at zero", "Guard the root", f32([0, 4]))
@gradient
def infinite_slope(fixed, x):
    return guarded_root(x) if fixed else jnp.sqrt(x)  # here


@fault("`pow` at zero", "Guard the root", f32([0, 0.5]))
@gradient
def gamma_curve(fixed, x):
    return jnp.where(x > 0, jnp.where(x > 0, x, 1) ** 0.45, 0) if fixed else x**0.45  # here


@fault("slope of `acos`", "Clip the argument", f32([0, 0, 1]))
@gradient
def angle(fixed, v):
    cosine = v[2] * 1.0
    return jnp.arccos(jnp.clip(cosine, -1 + 1.2e-7, 1 - 1.2e-7) if fixed else cosine)  # here


@fault("`atan2` at (0, 0)", "Replace that point", f32([0, 0]))
@gradient
def heading(fixed, x):
    return jnp.arctan2(x[0], jnp.where(x.any(), x[1], 1) if fixed else x[1])  # here


@fault("discards", "Mask the argument", f32([-1, 4]))
@gradient
def discarded_root(fixed, x):
    root = jnp.sqrt(jnp.where(x > 0, x, 1) if fixed else x)  # here
    return jnp.where(x > 0, root, x)


@fault("discards", "Mask the argument", f32([0, 0.5]))
@gradient
def discarded_logarithm(fixed, p):
    terms = p * jnp.log(jnp.where(p > 0, p, 1) if fixed else p)  # here
    return jnp.where(p > 0, terms, 0)


@fault("discards", "Mask the argument", f32([0, 0.5]))
@gradient
def discarded_quotient(fixed, x):
    ratio = jnp.sin(x) / (jnp.where(x == 0, 1, x) if fixed else x)  # here
    return jnp.where(x == 0, 1, ratio)


@fault("discards", "Mask the argument", f32([1000, 100, 1]))
@gradient
def discarded_overflow(fixed, x):
    grown = jnp.exp(jnp.where(x < 20, x, 0) if fixed else x)  # here
    return jnp.where(x < 20, jnp.log1p(grown), x)


MASK = np.array([[True, False, True], [False, False, False]])


@fault("fully masked", "finfo", f32([[1, 2, 3], [4, 5, 6]]))
def masked_softmax(fixed, scores):
    scores = jnp.where(MASK, scores, jnp.finfo(f32).min if fixed else -jnp.inf)
    weights = jax.nn.softmax(scores)  # here
    return weights @ jnp.ones(3)


@fault("fully masked", "unmasked", f32([[1, 2, 3], [4, 5, 6]]))
def multiplied_mask(fixed, scores):
    weights = jnp.exp(scores) * (MASK | np.eye(2, 3, dtype=bool) if fixed else MASK)
    return weights / weights.sum(-1, keepdims=True)  # here


@fault("not positive definite in float32", "jitter", f32(np.linspace(0, 1, 12)))
def kernel(fixed, x):
    gram = jnp.exp(-((x[:, None] - x) ** 2)) + (1e-4 if fixed else 0) * jnp.eye(12)
    return jnp.linalg.cholesky(gram)  # here


@fault("not positive definite,", "no width", f32([[1, 2], [2, 1]]), is_measured=False)
def indefinite(fixed, a):
    return jnp.linalg.cholesky(a @ a.T if fixed else a)  # here


@fault("singular", "identity", f32([[1, 2], [2, 4]]))
def singular(fixed, a):
    return jnp.linalg.solve(a + 1e-3 * jnp.eye(2) if fixed else a, a[0])  # here


@fault("out of bounds", "fill_value=0", f32([1, 2, 3]), np.int32([0, 3]))
def lookup(fixed, table, labels):
    return 2 * jnp.take(table, labels, **({"fill_value": 0} if fixed else {}))  # here


@fault("chooses to return NaN", "domain", f32([0.5]), f32(-1), is_measured=False)
def library_choice(fixed, x, a):
    return 1 + stats.beta.logpdf(x, abs(a) if fixed else a, 2)  # here


@fault("log(0)", "xlogy", f32([0, 1]))
def entropy(fixed, p):
    logarithms = jnp.log(p)
    return (special.xlogy(p, p) if fixed else p * logarithms).sum()  # here


@fault("divides 0 by zero", "Guard the divisor", f32([1, 2]), np.zeros(2, bool))
def empty_mean(fixed, x, mask):
    count = mask.sum()
    return (x * mask).sum() / (jnp.where(count == 0, 1, count) if fixed else count)  # here


@fault("divides 1 by zero", "Guard the divisor", f32([0, 2]))
def pole(fixed, r):
    return 1 / (jnp.where(r == 0, 1, r) if fixed else r)  # here


@fault("outside its domain", "Clip", f32([-1, 4]), f32([1, -4]))
def after_a_discarded_nan(fixed, x, y):
    harmless = jnp.where(x > 0, jnp.log(x), 0)
    root = jnp.sqrt(jnp.maximum(y, 0) if fixed else y)  # here
    return harmless + root


@fault("outside its domain", "Clip", f32([[-1], [4]]), f32([[1], [-4]]))
def beside_a_discarded_row(fixed, x, y):
    root = jnp.sqrt(jnp.maximum(y, 0) if fixed else y)  # here
    rows = (jnp.log(x) + root) @ jnp.ones((1, 2))
    return rows[1]


@fault("`log` of -1", "Clip", f32([0, -1, 2]))
def after_an_exact_infinity(fixed, x):
    return jnp.log(jnp.maximum(x, 1e-37) if fixed else x)  # here


@fault("`sqrt` of -1", "Clip", f32([4, -1, 2]))
def before_a_library_that_sees_it(fixed, x):
    roots = jnp.sqrt(jnp.maximum(x, 0) if fixed else x)  # here
    return jnp.median(roots)


@fault("largest value", "logarithms", f32([1000]), is_measured=False)
def beyond_every_range(fixed, x):
    return x if fixed else jnp.exp(x)  # here


@pytest.mark.parametrize(("fun", "args", "cause", "advice", "is_measured"), FAULTS.values())
def test_the_line_the_cause_and_advice_that_works(fun, args, cause, advice, is_measured):
    report = lb.audit(fun, static_argnums=0)(False, *args)
    assert not np.isfinite(report.value).all()
    (finding,) = report.findings
    assert report.verdict == "faulty" and finding.source.endswith("# here")
    assert cause in finding.detail and advice in finding.advice
    assert (finding.digits_if_fixed is not None) == is_measured
    assert np.isfinite(jax.jit(fun, static_argnums=0)(True, *args)).all()
    assert str(lb.Report.from_json(report.to_json())) == str(report)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.where(x > 0, jnp.log(x), 0),
        lambda x: jnp.sqrt(x)[2:],
        lambda x: jnp.where(x > 0, x, -jnp.inf),
        lambda x: jnp.log(jnp.abs(x)) + 1,
        lambda x: jax.nn.log_softmax(jnp.where(x > 0, x, -jnp.inf)),
        lambda x: special.logit(jnp.abs(jnp.sign(x))),
        lambda x: jnp.nansum(jnp.sqrt(x)),
        lambda x: stats.expon.logpdf(x),
    ],
)
def test_a_discarded_nan_and_an_exact_infinity_raise_no_alarm(fun):
    report = lb.audit(fun)(f32([-1, 0, 1, 2]))
    assert (report.verdict, report.findings) == ("accurate", [])


def test_a_nan_that_came_in_names_its_argument():
    def loss(params, batch):
        return jnp.sum((params["w"] * batch["x"] - batch["y"]) ** 2)

    batch = {"x": f32([1, 2]), "y": f32([3, np.nan])}
    report = lb.audit(loss)({"w": f32(2)}, batch=batch)
    (finding,) = report.findings
    assert (finding.kind, finding.argument) == ("input", "batch['y']")
    assert "batch['y']" in str(report) and report._fewest_digits > 7


def test_a_nan_in_masked_data_reaches_only_the_gradient():
    def loss(w, y):
        return jnp.where(jnp.isnan(y), 0, (w - y) ** 2).sum()

    args = f32(2), f32([3, np.nan])
    assert lb.audit(loss)(*args).verdict == "accurate"
    (finding,) = lb.audit(jax.grad(loss))(*args).findings
    assert finding.argument == "y" and "only in the forward pass" in finding.detail


@pytest.mark.parametrize("steps", [20, 3000])
def test_a_nan_in_a_loop_has_its_iteration(steps):
    def drain(level):
        def step(level, _):
            harmless = jnp.where(level > 1e9, jnp.sqrt(-level), 0)
            return level - 1 + harmless, jnp.log(level)

        return lax.scan(step, level, length=steps)[1].sum()

    (finding,) = lb.audit(drain)(f32(steps - 7.5)).findings
    assert (finding.primitive, finding.iteration) == ("log", steps - 7)
    assert "-0.5" in finding.detail


def test_two_sources_are_two_findings():
    def energy(x):
        length = jnp.linalg.norm(x[:2])
        return length + jnp.arcsin(x[2])

    first, second = lb.audit(jax.grad(energy))(f32([0, 0, 1])).findings
    assert second.line == first.line + 1 and first.digits_if_fixed > 7


def test_a_nan_on_one_of_several_devices():
    mesh = Mesh(np.array(jax.devices()[:4]), ("i",))

    def total(x):
        return lax.psum(jnp.sqrt(x).sum(), "i")

    fun = jax.shard_map(total, mesh=mesh, in_specs=P("i"), out_specs=P())
    (finding,) = lb.audit(fun)(f32([1, 2, 3, 4, 5, -6, 7, 8])).findings
    assert finding.primitive == "sqrt" and "-6" in finding.detail


def root_trace(a):
    values, vectors = jnp.linalg.eigh(a)
    return ((vectors * jnp.sqrt(values)) @ vectors.T)[0].sum()


def test_equal_eigenvalues():
    (finding,) = lb.audit(jax.grad(root_trace))(f32(np.diag([1, 1, 4]))).findings
    assert "eigenvalues coincide" in finding.detail and "custom_jvp" in finding.advice
    assert finding.primitive == "eigh" and finding.digits_if_fixed > 5
    vector = jax.grad(lambda a: jnp.linalg.eigh(a)[1][0, 0] ** 2)
    (finding,) = lb.audit(vector)(f32(np.diag([1, 1, 4]))).findings
    assert "no derivative" in finding.advice and finding.digits_if_fixed is None


def test_a_nan_fails_a_threshold_but_the_assertion_ignores_one_that_the_reference_shares():
    x = f32([-1, 4])
    for blame, verdict in ((True, "faulty"), (False, "unknown")):
        report = lb.audit(jnp.sqrt, blame=blame)(x)
        assert (report.verdict, report._fewest_digits) == (verdict, 0)
    assert "To repair it" not in str(lb.audit(jnp.sqrt)(x))
    testing.assert_accurate(jnp.sqrt, x)


def test_a_guard_that_misses_the_limit_is_not_promised_digits():
    def turned(w, root=jnp.sqrt):
        angle = root(w @ w)
        return jnp.sin(angle) * w[0] / jnp.where(angle == 0, 1, angle)

    finding = lb.audit(jax.grad(turned))(f32([0, 0])).findings[0]
    assert "Taylor series" in finding.advice and finding.digits_if_fixed is None
    guarded, near = jax.grad(turned)(f32([0, 0]), guarded_root), jax.grad(turned)(f32([1e-3, 0]))
    assert guarded[0] == 0 and near[0] == pytest.approx(1, abs=1e-3)


def test_a_select_inside_a_library_is_no_where_of_the_users():
    def spread(x):
        return jnp.triu(jnp.sqrt((x[:, None] - x) ** 2), 1).sum()

    (finding,) = lb.audit(jax.grad(spread))(f32([1, 2, 4])).findings
    assert "`sqrt` at zero" in finding.detail and "discards" not in finding.detail


def test_a_mask_is_not_blamed_for_the_line_that_multiplies_it():
    def masked_entropy(scores):
        logarithms = jax.nn.log_softmax(jnp.where(MASK[0], scores, -jnp.inf))
        terms = jnp.exp(logarithms) * logarithms
        return jnp.where(MASK[0], terms, 0).sum()

    (finding,) = lb.audit(jax.grad(masked_entropy))(f32([1, 2, 3])).findings
    assert finding.source.startswith("terms") and "discards" in finding.detail
