"""What a GPU or a TPU would get from lastbit. None of this needs one."""

import functools
import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

import lastbit as lb
from lastbit._engine import subject
from lastbit._interpreter import transformed
from lastbit._words import pairs

RNG = np.random.default_rng(0)
X = RNG.uniform(0.5, 2, (8, 8)).astype("float32")


def lowered(fun, platform, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=(platform,))


def as_on_a_gpu(fun, *args):
    """StableHLO's own interpreter keeps subnormals."""
    module = lowered(fun, "cuda", *args).compiler_ir()
    with module.context, ir.Location.unknown():
        results = stablehlo.eval_module(module, list(map(ir.DenseElementsAttr.get, args)))
        return [np.array(result) for result in results]


@pytest.fixture
def without_fma(monkeypatch):
    """That interpreter has none."""
    monkeypatch.setattr("lastbit._compat.fma", None)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
def test_logarithms_and_powers_of_subnormals(x64, without_fma):
    x = np.array([5e-324, 3e-320, 1.5e-308, 1e-300])
    funs = (jnp.log, jnp.log2, lambda x: x**0.3, lambda x: x**-0.75)
    results = as_on_a_gpu(lb.doubledouble(lambda x: [fun(x) for fun in funs]), x)
    trues = (mpmath.log, lambda x: mpmath.log(x, 2), lambda x: x**0.3, lambda x: x**-0.75)
    with mpmath.workprec(200):
        for result, true in zip(results, trues, strict=True):
            assert result.tolist() == [float(true(mpmath.mpf(each))) for each in x.tolist()]


@pytest.mark.parametrize("ulps", [-2, 2])
def test_a_quotient_that_is_two_ulps_off_keeps_the_bound(monkeypatch, ulps):
    def off(a, b):
        exact = a / b
        return jnp.where(exact == 0, 0, (exact.view("int32") + ulps).view("float32"))

    monkeypatch.setattr(pairs, "quotient", off)
    heads = RNG.uniform(1, 2, (2, 2000)).astype("float32")
    x, y = ([head, (RNG.uniform(-1, 1, 2000) * 2.0**-24).astype("float32")] for head in heads)
    result = jax.jit(lambda x, y: pairs.divide(x, y))(x, y)
    sums = ([sum(map(Fraction, pair)) for pair in np.array(z, float).T] for z in (x, y, result))
    assert max(abs(q * b / a - 1) for a, b, q in zip(*sums, strict=True)) < 12 * Fraction(1, 2**48)


def exact_convolution(image, kernel):
    convolve = functools.partial(lax.conv, window_strides=(1, 2), padding="SAME")
    return lb.with_policy(convolve, lb.Policy(accumulate="exact"))(image, kernel)


@pytest.mark.slow
def test_an_exact_convolution_leaves_no_choice_to_a_library(monkeypatch):
    image, kernel = (RNG.normal(size=shape).astype("f4") for shape in ((2, 9, 5, 6), (4, 9, 3, 3)))
    assert (
        "stablehlo.convolution" not in lowered(exact_convolution, "cuda", image, kernel).as_text()
    )
    on_cpu = exact_convolution(image, kernel)
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    assert np.array_equal(exact_convolution(image, kernel), on_cpu)
    assert not np.array_equal(lax.conv(image, kernel, (1, 2), "SAME"), on_cpu)


def test_a_scatter_picks_one_update_for_all_the_words():
    def overwrite(x, places):
        return x.at[places].set(x[:3] / 3)

    extended, places = lb.doubledouble(overwrite, words=4, keep_tail=True), np.array([1, 1, 9])
    text = lowered(extended, "cuda", X[0], places).as_text()
    assert text.count('"stablehlo.scatter"') == 1
    words = np.array(extended(X[0], places).words, float).T
    numbers = [sum(map(Fraction, row)) for row in words]
    assert min(abs(3 * numbers[1] - Fraction(float(x))) for x in X[0, :2]) < 1e-27
    assert numbers[2:] == X[0, 2:].tolist()


def test_only_a_cpu_gets_fences():
    @lb.doubledouble
    def chain(x):
        return functools.reduce(lambda y, _: y * x + x, range(40), x)

    texts = [lowered(chain, platform, X).as_text() for platform in ("cpu", "cuda", "tpu")]
    assert ["stablehlo.reduce" in text for text in texts] == [True, False, False]
    assert not any(re.search("stablehlo.(case|while)", text) for text in texts[1:])


def network(x):
    return jnp.log(jnp.exp(jnp.sin(x) @ x / 3).sum(-1))


@pytest.mark.slow_except("sum", "float8")
@pytest.mark.parametrize(
    "fun",
    [
        pytest.param(lb.doubledouble(network), id="pairs"),
        pytest.param(lb.doubledouble(lambda x: x * x / (x + 1), words=4), id="four words"),
        pytest.param(lambda x: lb.sum(jnp.tile(x, (64, 64))), id="sum"),
        pytest.param(lambda x: lb.mean(x, 0), id="mean"),
        pytest.param(lambda x: lb.cast(x, jnp.float8_e4m3fn, saturate=True), id="float8"),
        pytest.param(lambda x: lb.cast(x, "bfloat16", rounding="toward_zero"), id="bfloat16"),
    ],
)
def test_a_tpu_gets_no_float64(fun):
    assert "f64" not in lowered(fun, "tpu", X).as_text()


@pytest.mark.slow
def test_the_pairs_of_a_tpu_have_their_digits(monkeypatch):
    plain = transformed._interpreted
    monkeypatch.setattr(transformed, "_interpreted", lambda *args: plain(*args[:-1], ("tpu",)))
    words = lb.doubledouble(lambda x: network(x), keep_tail=True)(X).words
    wide = X.astype(float)
    true = np.log(np.exp(np.sin(wide) @ wide / 3).sum(-1))
    assert np.abs(np.array(words, float).sum(0) / true - 1).max() < 1e-13


@pytest.mark.parametrize(
    "fun", [lb.doubledouble(lambda x: jnp.linalg.cholesky(x)), lambda x: lb.var(x)]
)
def test_what_needs_float64_is_refused_for_a_tpu(fun):
    with pytest.raises(lb.UnsupportedPrimitiveError, match=r"test_lowerings.py:\d+.*TPU"):
        lowered(fun, "tpu", X)


def test_the_reference_of_a_tpu_runs_on_the_host(monkeypatch):
    """Another CPU device stands for the TPU, and its products for the TPU's are left out."""
    host, other = jax.devices()[:2]
    x, seen = jax.device_put(X + 300, other), []
    monkeypatch.setattr(subject, "host_for_a_tpu", lambda: host)
    arrays = subject.Subject.arrays
    monkeypatch.setattr(subject.Subject, "arrays", lambda *a: seen.append(arrays(*a)) or seen[-1])
    report = lb.audit(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2)(x)
    assert seen[0][0].devices() == {host} and report.accurate.devices() == {other}
    assert report.findings[0].kind == "cancellation"
    np.testing.assert_allclose(report.accurate, np.asarray(x, float).var(-1), 1e-7)
