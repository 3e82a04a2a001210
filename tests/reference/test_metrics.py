"""`metric=` and `outputs=`, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import lastbit as lb

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(jnp.bfloat16) for shape in ((4, 300, 16), (16, 50)))
TRUE = np.float64(X) ** 2 @ np.float64(W)


def model(x, w):
    return {"logits": (x * x) @ w, "total": x.sum(), "count": 3}


def logits(result):
    return result["logits"]


def kl(value, true):
    return special.rel_entr(special.softmax(true, -1), special.softmax(value, -1)).sum(-1).mean()


@pytest.mark.parametrize(
    ("metric", "oracle"),
    [
        ("kl", kl),
        ("top1", lambda value, true: (value.argmax(-1) != true.argmax(-1)).mean()),
        ("rms", lambda value, true: np.linalg.norm(value - true) / np.linalg.norm(true)),
        (lambda value, true: jnp.abs(value - true).max(), lambda v, t: abs(v - t).max()),
    ],
)
@pytest.mark.parametrize("copies", [1, 3], ids=["host", "device"])
def test_each_metric_agrees_with_its_definition(metric, oracle, copies):
    report = lb.audit(model, metric=metric, outputs=logits)(np.tile(X, (copies, 1, 1)), W)
    assert 0 < report.metric == pytest.approx(oracle(np.float64(report.value[:4]), TRUE), rel=1e-9)
    assert lb.Report.from_json(report.to_json()).metric == report.metric
    assert f": {report.metric:.3g}\n" in str(report)


def test_outputs_picks_what_is_judged():
    assert len(lb.audit(model)(X, W).outputs) == 2
    report = lb.audit(model, outputs=lambda result: result["logits"][:, -1])(X, W)
    assert (report.verdict, report.value.shape, report.metric) == ("accurate", (4, 50), None)
    cancels = lambda x, y: (x * 2, x + y - x)  # noqa: E731
    assert lb.audit(cancels)(1e8, 1.0).verdict == "faulty"
    assert lb.audit(cancels, outputs=lambda result: result[0])(1e8, 1.0).verdict == "accurate"


def test_masked_logits_count_for_nothing_and_a_nan_is_the_worst():
    masked = lb.audit(lambda x: jnp.where(x > 0, x * x, -jnp.inf), metric="kl")(abs(X) - 0.2)
    assert 0 < masked.metric < 1e-3
    overflows = lb.audit(lambda x: x * x / (x * x), metric="kl")(np.float16([[300, 1]]))
    assert overflows.metric == np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "mse"}, 'no metric \'mse\'. Use "kl", "top1", "rms", or a function'),
        ({"metric": ["kl"]}, "no metric"),
        ({"metric": "kl"}, r"needs logits.*bfloat16\[\].*outputs="),
        ({"metric": "rms", "outputs": lambda r: r["count"]}, "needs a float result"),
        ({"metric": lambda v, r: v - r, "outputs": logits}, r"a scalar.*float64\[4, 300, 50\].*kl"),
        ({"metric": lambda v, r: None}, "a scalar, and returned NoneType"),
        ({"outputs": "logits"}, "must be a function"),
        ({"outputs": lambda r: r["logit"]}, r"KeyError.*returns .*result\['logits'\]"),
        ({"outputs": lambda r: None}, "picked no array"),
        ({"seconds": -1}, "seconds must be"),
    ],
)
def test_a_wrong_option_says_what_is_allowed(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lb.audit(model, **options)(X, W)


def test_repair_meets_a_tolerance_on_the_part_that_is_judged():
    def classify(x, w):
        centred = (x + 64) - 64
        return {"logits": centred @ w, "noise": ((x + 300) - (x * x + 300)).sum()}

    plan = lb.repair(classify, metric="kl", tolerance=1e-3, outputs=logits)(X, W)
    assert [change.source for change in plan.changes] == ["centred = (x + 64) - 64"]
    true = np.float64(X) @ np.float64(W)
    before, after = (
        kl(np.float64(f(X, W)["logits"]), true) for f in (classify, plan.apply(classify))
    )
    assert after < 1e-3 < before and "kl: " in str(plan)
    with pytest.raises(lb.TargetNotReachedError, match="its kl is"):
        lb.repair(classify, metric="kl", tolerance=0, outputs=logits)(X, W)


def test_tune_narrows_as_far_as_the_tolerance_allows():
    args = [RNG.normal(size=x.shape).astype(np.float32) for x in (X, W)]
    loose, tight = (lb.tune(jnp.matmul, metric="rms", tolerance=t)(*args) for t in (1e-2, 1e-4))
    assert loose.changes and not tight.changes
    with pytest.raises(ValueError, match="go together"):
        lb.tune(jnp.matmul, metric="rms")


def test_repair_by_element():
    fun, args = lambda x, y: x + y - x, (np.float32([0, 1e8]), np.float32([1e9, 1]))
    assert not lb.repair(fun)(*args).changes
    assert lb.repair(fun, elementwise=True)(*args).apply(fun)(*args)[1] == 1


def test_tuning_leaves_alone_what_only_feeds_a_result_that_is_not_judged():
    def both(x):
        return x @ x.T, jnp.exp(x + 12)

    x = jnp.linspace(0.1, 1, 32).reshape(4, 8)
    plan = lb.tune(both, to="float16", digits=2, outputs=lambda result: result[0])(x)
    product, large = jax.jit(plan.apply(both))(x)
    assert not np.array_equal(product, both(x)[0])
    np.testing.assert_array_equal(large, jax.jit(both)(x)[1])


def test_a_tolerance_of_zero_that_is_missed_still_gives_the_best_plan():
    repair = lb.repair(lambda x: jnp.mean(x * x) - jnp.mean(x) ** 2, metric="rms", tolerance=0)
    with pytest.raises(lb.TargetNotReachedError, match=r"has 7\.\d+ correct digits"):
        repair(jnp.linspace(999.0, 1001.0, 64))


def test_a_metric_with_other_parameters_is_refused_at_once():
    with pytest.raises(TypeError, match=r"metric must take \(value, reference\)"):
        lb.audit(jnp.exp, metric=lambda value: 0.0)
