"""Arguments, accumulators and transformations."""

import re
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import error, exact, nearest, same_floats

X = np.random.default_rng(0).integers(-9, 9, (3, 4, 5)).astype(np.float32)
MASK = np.arange(20).reshape(4, 5) % 3 > 0
CANCELS = np.float32([1e30, 1, 1e-30, -1e30, -1])
NAMES = ["sum", "mean", "var", "std"]


def types(fun, *args, **options):
    return jax.eval_shape(lambda *args: fun(*args, **options), *args)


@pytest.mark.parametrize("name", NAMES)
def test_shapes_and_dtypes_are_those_of_jax(name):
    for dtype in ("bool", "int8", "uint32", "bfloat16", "complex64"):
        for options in ({}, {"axis": -1, "keepdims": True}, {"axis": (2, 0)}, {"axis": ()}):
            ours, theirs = (types(getattr(m, name), X.astype(dtype), **options) for m in (lb, jnp))
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


@pytest.mark.slow
def test_masks_integers_and_empty_arrays_behave_as_in_jax():
    def results(m):
        empty, nowhere = np.zeros((0, 2), np.float32), np.arange(4)[:, None] > 0
        return [
            m.sum(X, (0, 2), where=MASK, keepdims=True),
            m.mean(np.where(nowhere, X, np.nan), 2, where=nowhere),
            m.var(X, 1, where=MASK, ddof=2),
            m.std(X, 1, mean=X[:, :1]),
            m.sum(X.astype(np.int8) * 14),
            m.mean(X.astype(np.int32), 0),
            m.cumsum(X > 0),
            m.sum(empty, 0),
            m.mean(empty, 0),
            m.dot(empty.T, empty),
            m.cumsum(empty, 0),
        ]

    for ours, theirs in zip(jax.jit(lambda: results(lb))(), results(jnp), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=3e-7, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "ord, axis",
    [
        (None, None),
        (2, 1),
        (1, 0),
        (np.inf, 1),
        (0, 2),
        ("fro", (0, 2)),
        (1, (2, 1)),
        (-np.inf, (0, 1)),
        (3, 1),
        (-1, 0),
        (2, (2, 0)),
        ("nuc", (1, 2)),
    ],
)
def test_norms_take_the_orders_of_jax(ord, axis):
    for x in (X, X + 1j * X[::-1]):
        expected = jnp.linalg.norm(x, ord, axis, True)
        np.testing.assert_allclose(lb.norm(x, ord, axis, True), expected, rtol=3e-7, strict=True)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: lb.sum(X, accumulate="kahan"), '"exact", "doubledouble", float64'),
        (lambda: lb.sum(X, accumulate="int32"), "be 'int32'"),
        (lambda: lb.sum(X, 3), "out of bounds"),
        (lambda: lb.sum(X, (0, 0)), "repeated"),
        (lambda: lb.sum(X, where=X), "boolean"),
        (lambda: lb.norm(X[0], -2), "doubledouble"),
        (lambda: lb.var(X, ddof=1, correction=1), "not both"),
        (lambda: jax.jit(lb.segment_sum)(X, np.arange(3)), "static num_segments"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_strict_promotion_concerns_only_the_users_program():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for fun in (lb.sum, lb.mean, lb.std, lb.norm):
            jax.jit(jax.value_and_grad(fun)).lower(X.astype(jnp.bfloat16))
        with pytest.raises(ValueError, match="strict"):
            lb.dot(X[0, 0], X[0, 0].astype(np.float16))


def test_a_dtype_casts_first_and_is_the_accumulator():
    x = jnp.ones(4096, jnp.bfloat16)
    assert "f32" not in jax.jit(lambda x: lb.sum(x, dtype=jnp.bfloat16)).lower(x).as_text()
    assert "f32" in jax.jit(jnp.sum).lower(x).as_text()
    pair = np.float32([1 + 2**-10, -1])
    assert lb.sum(pair, dtype=jnp.bfloat16) == 0
    for accumulate in ("float32", "float64", "doubledouble", "exact"):
        result = lb.sum(pair, dtype=jnp.bfloat16, accumulate=accumulate)
        assert result == 2**-10 and result.dtype == jnp.bfloat16


@pytest.mark.slow
def test_a_mean_divides_by_the_true_count():
    x = jnp.zeros(100_000, jnp.bfloat16).at[0].set(101)
    expected = nearest(Fraction(101, 100_000), jnp.bfloat16)
    assert lb.mean(x, dtype=jnp.bfloat16) == expected == lb.mean(x)
    assert nearest(Fraction(101, 99_840), jnp.bfloat16) != expected


@pytest.mark.parametrize(
    "accumulate", ["float32", pytest.param("doubledouble", marks=pytest.mark.slow)]
)
def test_every_reduction_takes_an_accumulator(accumulate):
    x, options = jnp.full(3072, 3, jnp.bfloat16), {"accumulate": accumulate}
    assert lb.segment_sum(x, np.zeros(3072, int), **options) == 9216
    assert lb.segment_sum(x, np.zeros(3072, int), accumulate="bfloat16") == 1024
    assert lb.cumsum(x, **options)[-1] == 9216 == lb.dot(x, x / 3, **options)
    wide = jnp.float16([300, -300, 300, -300])
    assert (lb.std(wide, **options), lb.norm(wide, **options)) == (300, 600)
    assert lb.norm(wide, accumulate="float16") == np.inf


def test_the_table_of_accumulators_is_true():
    """The widest float in each lowered program, and NumPy's sum of a column of ones."""
    page = (Path(__file__).parents[2] / "docs/reductions.md").read_text("utf-8")
    rows = re.findall(r"^\| (b?float\w+|complex\d+)" + r" \| (\w+)" * 5 + r" \|$", page, re.M)
    short = {"f8E4M3FN": "float8_e4m3fn", "f16": "float16", "bf16": "bfloat16"}
    short |= {"f32": "float32", "f64": "float64"}
    short |= {"complex<f32>": "complex64", "complex<f64>": "complex128"}

    def added_in(fun, x):
        text = jax.jit(fun).lower(x).as_text()
        (name,) = re.findall(r"stablehlo.reduce\(.*-> tensor<(.*)>", text)
        return short[name]

    assert [row[0] for row in rows] == list(short.values())
    for name, numpy, jax_numpy, raw, stated, default in rows:
        with jax.enable_x64(True):
            x = jnp.ones(8, name)
            assert added_in(jnp.sum, x) == jax_numpy
            assert added_in(lambda x: jax.lax.reduce_sum(x, (0,)), x) == raw
            assert added_in(lambda x: lb.sum(x, dtype=x.dtype), x) == stated
        info = jnp.finfo(name)
        terms = np.array([1] + [float(info.eps) / 2] * 2, name)
        assert numpy == ("float32" if np.sum(terms) != 1 else name)
        assert default == "exact"  # as test_exact.py shows


@pytest.mark.slow
def test_gradients_are_those_of_jax():
    def loss(m, norm, segment_sum):
        def fun(x, w):
            parts = [m.sum(x, 0) * w, m.mean(x, 0, where=MASK | (x > 0)) * w, m.var(x, 1, ddof=1)]
            parts += [m.std(x, 2, where=MASK), norm(x, axis=2), m.cumsum(x, 1) * w, m.dot(x, w.T)]
            return sum(map(jnp.sum, parts)) + jnp.sum(
                segment_sum(w, np.array([1, 0, 1, 1]), 2) ** 2
            )

        return jax.jit(jax.grad(fun, (0, 1)))(X, X[0])

    ours, theirs = (
        loss(lb, lb.norm, lb.segment_sum),
        loss(jnp, jnp.linalg.norm, jax.ops.segment_sum),
    )
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_second_and_complex_derivatives_are_those_of_jax():
    x = X[0, 0]
    for ours, theirs in ((lb.std, jnp.std), (lb.norm, jnp.linalg.norm)):
        np.testing.assert_allclose(jax.hessian(ours)(x), jax.hessian(theirs)(x), atol=1e-6)
        z = x + 1j * X[0, 1]
        np.testing.assert_allclose(jax.grad(ours)(z), jax.grad(theirs)(z), atol=1e-6)


def test_the_gradient_of_a_sum_is_a_broadcast():
    compiled = jax.jit(jax.grad(lb.sum)).lower(jnp.ones(100_000)).compile()
    assert "while" not in compiled.as_text() and not compiled.memory_analysis().temp_size_in_bytes


def test_tangents_and_batches_are_exact_too():
    assert jax.jvp(lb.sum, (CANCELS,), (CANCELS,)) == (CANCELS[2], CANCELS[2])
    rows = np.stack([CANCELS, 2 * CANCELS], 1)
    same_floats(jax.vmap(lb.sum, 1)(rows), rows[2])
    named = jax.vmap(lambda x: lb.sum(x, axis_name="i"), axis_name="i", out_axes=None)(rows)
    assert named == nearest(exact(rows).sum(), np.float32)
    same_floats(jax.vmap(lambda x: lb.psum(x, "i"), axis_name="i", out_axes=None)(rows), rows[2])


@pytest.mark.slow
def test_sums_stay_exact_under_doubledouble():
    assert lb.doubledouble(lb.sum)(CANCELS) == CANCELS[2] != lb.doubledouble(jnp.sum)(CANCELS)
    thirds = lb.DoubleDouble(np.float32([1e30, 2e30, 5e30])) / 3
    assert error(lb.mean(thirds), exact(thirds).sum() / 3) <= 1
    assert (
        error(
            lb.norm(thirds) / 2.0**100 * (lb.norm(thirds) / 2.0**100),
            (exact(thirds) ** 2).sum() / 2**200,
        )
        < 9
    )


@pytest.mark.slow
@pytest.mark.parametrize("words", [2, 4])
def test_float64_words_are_all_filled(x64, words):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((3, 40)) * 2.0 ** rng.integers(-150, 150, (3, 40))
    fun = lb.doubledouble(
        lambda x: (lb.sum(x, 1), lb.dot(x, x.T), lb.var(x, 1)), words=words, keep_tail=True
    )
    total, products, var = fun(x)
    values = exact(x)
    assert error(total, values.sum(1)) <= 16 and error(products, values @ values.T) <= 16
    assert error(var, ((values - values.sum(1, keepdims=True) / 40) ** 2).sum(1) / 40) <= 64


@pytest.mark.slow
def test_an_audit_trusts_an_exact_sum():
    report = lb.audit(lb.sum)(CANCELS)
    assert report.trusted and report.accurate == CANCELS[2] and report.digits_lost == 0
    assert report._diagnosis.reference == "float64"
