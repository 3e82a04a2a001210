"""The exact reductions against `fractions`."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit._reductions import narrow
from oracle import any_floats, exact, nearest, same_floats

SLOW = pytest.mark.slow
DTYPES = [
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    *(
        pytest.param(name, marks=SLOW)
        for name in ("float16", "float8_e5m2", "float8_e4m3fnuz", "float8_e3m4")
    ),
]
WIDE = [
    "float32",
    "float64",
    pytest.param("bfloat16", marks=SLOW),
    pytest.param("float16", marks=SLOW),
]


@pytest.fixture
def dtype(request):
    with jax.enable_x64(request.param in ("float64", "complex128")):
        yield jnp.dtype(request.param)


@pytest.fixture
def lean(monkeypatch):
    """Gives short arrays the way of long ones, whose exact sums would be slow to check."""
    monkeypatch.setattr(narrow, "SMALL", 1000)


def each(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, indirect=True)


def hard_rows(rng, dtype, length=24, each=12):
    """Rows over the whole range, that cancel, that overflow on the way, and near ties."""
    info = jnp.finfo(dtype)
    wild = any_floats(rng, (each, length), dtype)
    cancelling = any_floats(rng, (each, length), dtype)
    half = length // 2 - 1
    cancelling[:, half : 2 * half] = -cancelling[:, :half]
    tiny = (rng.integers(-9, 9, (each, length)) * float(info.smallest_subnormal)).astype(dtype)
    ordinary = rng.standard_normal((each, length)).astype(dtype)
    top, eps, least = float(info.max), float(info.eps), float(info.smallest_subnormal)
    edges = np.zeros((9, length))
    edges[:8, :5] = [
        [top, top, -top, 0, 0],
        [top, top, least, -top, -top],
        [top, top, 0, 0, 0],
        [1, eps / 2, 0, 0, 0],
        [1 + eps, eps / 2, 0, 0, 0],
        [1, eps / 2, least, top, -top],
        [-1 - eps, -eps / 2, least, 0, 0],
        [2, -eps / 2, -least, 0, 0],
    ]
    rows = np.concatenate([wild, cancelling, tiny, ordinary, edges.astype(dtype)])
    return rng.permuted(rows, axis=1)


def same_values(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(*(np.asarray(x).astype(np.float64) for x in (actual, expected)))


@each(DTYPES)
def test_sums_and_means_are_correctly_rounded(dtype):
    x = hard_rows(np.random.default_rng(0), dtype)
    total, mean = jax.jit(lambda x: (lb.sum(x, 1), lb.mean(x, 1)))(x)
    expected = exact(x).sum(1)
    same_floats(total, nearest(expected, dtype))
    same_values(mean, nearest(expected / x.shape[1], dtype))
    plain = np.asarray(jnp.sum(x, 1)).astype(np.float64)
    assert np.any(plain != np.asarray(total).astype(np.float64))


@pytest.mark.parametrize("width", [32, 64])
@given(data=st.data())
def test_any_floats_have_their_exact_sum(width, data):
    floats = st.floats(width=width, allow_nan=False, allow_infinity=False)
    values = data.draw(st.lists(floats, max_size=8))
    values += [-v for v in data.draw(st.lists(st.sampled_from([0.0, *values]), max_size=8))]
    x = np.array(data.draw(st.permutations(values)) + [0] * (16 - len(values)), f"float{width}")
    with jax.enable_x64(width == 64):
        same_floats(lb.sum(x), nearest(exact(x).sum(), x.dtype))


def integer_sum(x):
    """Along the last axis; faster than adding Fractions."""

    def row(values):
        ratios = map(float.as_integer_ratio, values)
        return Fraction(sum(n << (1075 - d.bit_length()) for n, d in ratios), 2**1074)

    return np.array([row(r) for r in np.atleast_2d(x).astype(np.float64).tolist()], object)


@each(DTYPES[:3] + [pytest.param("float16", marks=SLOW), pytest.param("float8_e5m2", marks=SLOW)])
def test_long_sums_are_exact_whether_or_not_one_pass_is_enough(dtype, lean):
    rng, n, info = np.random.default_rng(1), 70_003, jnp.finfo(dtype)
    ordinary, wild = rng.standard_normal(n).astype(dtype), any_floats(rng, n, dtype)
    tie = np.zeros(n, dtype)
    tie[[5, 60_000]] = 1, float(info.eps) / 2
    above = tie.copy()
    above[5 + n // 16] = info.smallest_subnormal
    cases = [ordinary, wild, tie, above, np.zeros(n, dtype), np.full(n, info.smallest_subnormal)]
    cases += [np.concatenate([x[: n // 2], -x[: n // 2][::-1], x[-1:]]) for x in (ordinary, wild)]
    cases.append((ordinary.astype(float) * 2.0 ** rng.integers(-12, 4, n)).astype(dtype))
    for x in cases:
        same_floats(lb.sum(x), nearest(integer_sum(x)[0], dtype))
    # Sums of groups that cancel to below the normal range.
    close = np.resize(
        np.array(
            [float(info.tiny) * (4 + 4 * float(info.eps))] * 24 + [-4 * float(info.tiny)] * 24
        ).repeat(1408),
        n,
    )
    same_floats(lb.sum(close.astype(dtype)), nearest(integer_sum(close)[0], dtype))
    for special in (np.inf, np.nan):
        assert repr(float(lb.sum(jnp.asarray(ordinary).at[9].set(special)))) == repr(special)


@pytest.mark.slow
@each(["float32", "float64"])
def test_errors_of_groups_reach_the_last_level(dtype):
    """Each row is a tie, but for one term that its first group's sum drops."""
    rng, eps = np.random.default_rng(11), float(jnp.finfo(dtype).eps)
    for shape in ((300_000,), (500, 1003)):
        x = np.zeros(shape, dtype)
        x[..., :2] = 1, eps / 2
        for place in (2 * 18_688 % shape[-1], 80, -1):
            y = x.copy()
            y[..., place] = eps**4
            assert np.all(lb.sum(y, -1) == 1 + eps)
        assert np.all(lb.sum(x, -1) == 1)
        x = rng.standard_normal(shape).astype(dtype)
        x -= x.mean(-1, keepdims=True)
        same_floats(np.ravel(lb.sum(x, -1)), nearest(integer_sum(x), dtype))


@pytest.mark.slow
@each(["float32", pytest.param("float64", marks=SLOW)])
def test_row_means_of_a_large_array(dtype):
    rng = np.random.default_rng(2)
    for x in (rng.random((400, 50)).astype(dtype), hard_rows(rng, dtype, 50, 98)[:400]):
        same_values(lb.mean(x.T, 0), nearest(integer_sum(x) / 50, dtype))


@each(DTYPES[1:3] + [pytest.param(name, marks=SLOW) for name in ("bfloat16", "float8_e5m2")])
def test_dot_products_are_correctly_rounded(dtype):
    rng = np.random.default_rng(3)
    a = hard_rows(rng, dtype)
    b = np.where(rng.random((len(a), 1)) < 0.5, np.ones((), dtype), any_floats(rng, a.shape, dtype))
    same_values(jax.jit(jax.vmap(lb.dot))(a, b), nearest((exact(a) * exact(b)).sum(1), dtype))
    same_values(lb.dot(a, b[:5].T), nearest(exact(a) @ exact(b[:5].T), dtype))


@pytest.mark.slow
@each(["bfloat16", "float32", "float64"])
def test_long_products_and_variances_are_exact_whether_or_not_one_pass_is_enough(dtype, lean):
    rng, n, info = np.random.default_rng(9), 17_003, jnp.finfo(dtype)
    a, b = rng.standard_normal((2, n)).astype(dtype)
    a[-1] = 0
    mirrored = np.concatenate([a[: n // 2], -a[: n // 2], a[-1:]]), np.resize(b[: n // 2], n)
    tiny = (a.astype(float) * float(info.tiny)).astype(dtype)
    small = (b.astype(float) * float(info.tiny) ** 0.5).astype(dtype)
    for x, y in [(a, b), mirrored, (tiny, b * dtype.type(2**40)), (small, small)]:
        same_values(lb.dot(x, y), nearest(exact(x) @ exact(y), dtype))
    for x in (a + dtype.type(100), tiny):
        values = exact(x)
        variance = (values @ values - values.sum() ** 2 / n) / n
        within_an_ulp(lb.std(x)[None], root([variance]))


@pytest.mark.slow
@each(["bfloat16", "float32", "float64"])
def test_many_outputs_are_made_in_slabs_with_the_same_values(dtype):
    rng = np.random.default_rng(10)
    x = (rng.standard_normal((9001, 2)) * 2.0 ** rng.integers(-40, 40, (9001, 2))).astype(dtype)
    x[:2] = jnp.finfo(dtype).max
    x[4000:4002] = -x[0]
    values = exact(x)
    same_floats(lb.sum(x, 1), nearest(values.sum(1), dtype))
    same_floats(lb.cumsum(x, 0), nearest(values.cumsum(0), dtype))
    same_floats(lb.cumsum(x, 1), nearest(values.cumsum(1), dtype))
    same_floats(lb.segment_sum(x.T, np.array([1, 1]))[1], nearest(values.sum(1), dtype))
    backward = jax.linear_transpose(lambda x: lb.cumsum(x, 0), x)(x)[0]
    same_floats(backward, nearest(values[::-1].cumsum(0)[::-1], dtype))
    x[100, 0], x[8000, 0] = np.inf, -np.inf
    ends = np.asarray(lb.cumsum(x, 0))[[100, 7999, 8000, 9000], 0]
    same_floats(ends.astype(float), [np.inf, np.inf, np.nan, np.nan])


@pytest.mark.slow_except("float32-cumsum", "bfloat16-short rows")
@pytest.mark.parametrize(
    "work", ["sum", "var", "norm", "dot", "cumsum", "short rows", "row variances", "embedding"]
)
@each(["float8_e5m2", "bfloat16", "float32", "float64"])
def test_scratch_memory_is_within_twice_the_input(dtype, work):
    fun = {
        "short rows": lambda x: lb.sum(x.reshape(-1, 4), 1),
        "row variances": lambda x: lb.var(x.reshape(-1, 50), 1),
        "embedding": lambda x: lb.segment_sum(x.reshape(-1, 200), jnp.arange(20_000), 20_000),
    }.get(work) or getattr(lb, work)
    inputs = [jax.ShapeDtypeStruct((4_000_000,), dtype)] * (1 + (work == "dot"))
    sizes = jax.jit(fun).lower(*inputs).compile().memory_analysis()
    assert sizes.temp_size_in_bytes <= 2 * sizes.argument_size_in_bytes


@each(WIDE)
def test_segments_and_prefixes_are_correctly_rounded(dtype):
    rng = np.random.default_rng(4)
    x = hard_rows(rng, dtype)
    order, ids = rng.permutation(x.size), np.arange(x.size) // x.shape[1]
    totals = lb.segment_sum(x.ravel()[order], ids[order] - 1, len(x))  # drops the first row
    same_floats(totals, nearest(np.append(exact(x).sum(1)[1:], 0), dtype))
    same_floats(lb.cumsum(x, 1), nearest(exact(x).cumsum(1), dtype))


@pytest.mark.slow
def test_long_segments_do_not_drift():
    x = np.random.default_rng(5).random((70_001, 2), np.float32)
    ids = np.arange(len(x)) % 2
    expected = nearest(np.stack([integer_sum(x[i::2].T) for i in range(2)]), np.float32)
    same_floats(lb.segment_sum(x, ids), expected)
    assert np.any(jax.ops.segment_sum(x, ids) != expected)


@each(["float32", pytest.param("bfloat16", marks=SLOW)])
def test_many_terms_in_segments_whether_or_not_two_slices_hold_them(dtype):
    rng, info = np.random.default_rng(12), jnp.finfo(dtype)
    ordinary, ids = rng.standard_normal(20_000).astype(dtype), np.arange(20_000) % 4
    tie = np.zeros_like(ordinary)
    tie[[0, 4]] = 1, float(info.eps) / 2
    cases = [ordinary, any_floats(rng, 20_000, dtype), tie, np.zeros_like(tie)]
    cases += [
        np.where(np.arange(20_000) == 8, dtype.type(x), tie)
        for x in (2.0**-60, 2.0**-100, info.smallest_subnormal)
    ]
    for x in cases:
        same_floats(lb.segment_sum(x, ids, 4), nearest(integer_sum(x.reshape(-1, 4).T), dtype))
    tie[[1, 2]] = -np.inf, np.nan
    same_floats(lb.segment_sum(tie, ids, 4).astype(float), [1, -np.inf, np.nan, 0])


@each(["bfloat16", pytest.param("float16", marks=SLOW), pytest.param("float32", marks=SLOW)])
def test_a_large_product_is_exact_whether_or_not_float64_settles_it(dtype):
    """Each matrix has one doubtful entry at most, which no other can cover for."""
    rng, info = np.random.default_rng(13), jnp.finfo(dtype)
    eps, least, top = float(info.eps), float(info.smallest_subnormal), float(info.max)
    b = rng.uniform(1, 2, (8, 5000)).astype(dtype)
    b[:, 0] = 1, 1, least, top, top, 0, 0, 0
    rows = [
        rng.standard_normal(8),
        [1, eps / 2, 0, 0, 0, 1, 1, 1],
        [1, eps / 2, least, 0, 0, 1, 1, 1],
        [1 + eps, eps / 2, -least, 0, 0, 1, 1, 1],
        [2, -eps / 2, -least, 0, 0, 1, 1, 1],
        [eps, 0, 0, 64, -64, 1, 1, 1],
        [1, -1, -least, 0, 0, 1, 1, 1],
        [0, 0, 3, 0, 0, 1, 1, 1],
        [1, 0, 0, 2, 0, 1, 1, 1],
        [0] * 8,
    ]
    for row in rows:
        a = np.array([row, [0] * 8]).astype(dtype)
        same_floats(lb.dot(a, b)[:, :40], nearest(exact(a) @ exact(b[:, :40]), dtype))
    a[0, 0], a[1, 5] = -np.inf, np.inf
    same_floats(lb.dot(a, b)[:, :2].astype(float), [[-np.inf, -np.inf], [np.nan, np.inf]])


@SLOW
@pytest.mark.parametrize("spec", ["mk,nk->mn", "nk,mk->nm", "bmk,bkn->bnm"])
def test_a_product_in_slabs_has_each_entry_in_its_place(spec):
    rng, sizes = np.random.default_rng(14), {"b": 2, "m": 3, "k": 50, "n": 70_001}
    shapes = ([sizes[axis] for axis in axes] for axes in spec.partition("->")[0].split(","))
    a, b = (rng.integers(-99, 99, shape).astype(np.float32) for shape in shapes)

    def product(a, b):
        return jnp.einsum(spec, a.T, b.T)

    policy = lb.Policy(accumulate="exact")
    same_floats(lb.with_policy(product, policy)(a.T, b.T), np.einsum(spec, a, b))


def within_an_ulp(actual, expected):
    info, rounded = jnp.finfo(actual.dtype), nearest(expected, actual.dtype).astype(np.float64)
    for value, true, best in zip(
        np.asarray(actual).astype(np.float64), expected, rounded, strict=True
    ):
        if value != best and math.isfinite(best):
            ulp = max(
                2.0 ** (math.frexp(best)[1] - 1) * float(info.eps) * bool(best),
                info.smallest_subnormal,
            )
            assert abs(Fraction(value) - true) < Fraction(float(ulp))
        else:
            np.testing.assert_equal(value, best)


def as_fractions(numbers):
    return np.array([int(r.man) * Fraction(2) ** int(r.exp) for r in numbers], object)


def root(values):
    with mpmath.workprec(300):
        return as_fractions(mpmath.sqrt(mpmath.mpf(v.numerator) / v.denominator) for v in values)


@pytest.mark.slow
@each(WIDE + [pytest.param("float8_e4m3fn", marks=SLOW)])
def test_variances_and_norms_are_within_an_ulp_and_never_overflow(dtype):
    rng, info = np.random.default_rng(6), jnp.finfo(dtype)
    close = (1 + rng.integers(0, 2, (3, 24)) * float(info.eps)) * [[1], [float(info.max) / 2], [64]]
    x = np.concatenate([hard_rows(rng, dtype), close.astype(dtype), np.full((1, 24), info.max)])
    var, std, norm = jax.jit(lambda x: (lb.var(x, 1, ddof=1), lb.std(x, 1), lb.norm(x, axis=1)))(x)
    values = exact(x)
    squares = ((values - values.sum(1, keepdims=True) / 24) ** 2).sum(1)
    within_an_ulp(var, squares / 23)
    within_an_ulp(std, root(squares / 24))
    within_an_ulp(norm, root((values**2).sum(1)))


@pytest.mark.slow
@each(["bfloat16", "float32", "float64"])
def test_other_norms_are_within_an_ulp_and_never_overflow(dtype):
    top = float(jnp.finfo(dtype).max)
    x = np.random.default_rng(8).normal(size=(3, 2, 5)) * [[[1]], [[top / 2**30]], [[2**30 / top]]]
    x = x.astype(dtype)
    values = x.astype(float).tolist()
    with mpmath.workprec(300):
        for p in (3, 0.3, -1.5):
            sums = (sum(mpmath.mpf(abs(v)) ** p for v in rows[0]) for rows in values)
            expected = as_fractions(s ** (1 / mpmath.mpf(p)) for s in sums)
            within_an_ulp(lb.norm(x[:, 0], p, 1), expected)
        singular = [mpmath.svd_r(mpmath.matrix(rows), compute_uv=False) for rows in values]
        within_an_ulp(lb.norm(x, 2, (1, 2)), as_fractions(map(max, singular)))
        within_an_ulp(lb.norm(x, "nuc", (1, 2)), as_fractions(map(sum, singular)))
    assert jnp.linalg.norm(x[1, 0], 3) == np.inf


@pytest.mark.slow_except("3-1")
@pytest.mark.parametrize("ord, ndim", [(3, 1), (np.inf, 1), (1, 2), (2, 2), ("nuc", 2)])
def test_other_norms_keep_subnormals_and_have_gradients(ord, ndim):
    x = np.float32([[3, -4], [12, 1]] if ndim == 2 else [3, -4, 12])
    tiny = (x.astype(float) * 2.0**-140).astype(np.float32)
    same_floats(lb.norm(tiny, ord), np.float32(np.linalg.norm(tiny.astype(float), ord)))
    ours, theirs = (jax.grad(lambda x, f=f: f(x, ord))(x) for f in (lb.norm, jnp.linalg.norm))
    np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@pytest.mark.slow
@each(["bfloat16", "float32", "float64"])
def test_one_subnormal_counts_wherever_it_stands(dtype, lean):
    n, info = 20_001, jnp.finfo(dtype)
    least, big = float(info.smallest_subnormal), 2.0 ** (info.maxexp - 1)
    for place in (2, 9_000, n - 10, n - 1):
        x, w = np.zeros((2, n), dtype)
        x[place] = least
        same_floats(lb.sum(x), x[place])
        x[:2] = 1, float(info.eps) / 2
        same_floats(lb.sum(x), dtype.type(1 + float(info.eps)))
        x[:2], w[0], w[place] = least * big, 1, big
        same_floats(lb.dot(x, w), dtype.type(2 * least * big))


@pytest.mark.slow
def test_infinities_and_nans_follow_ieee():
    inf, nan, top = np.inf, np.nan, np.finfo(np.float32).max
    x = np.float32([[inf, -top, -top], [-inf, 1, 2], [inf, -inf, 0], [nan, 1, inf], [1, 2, 3]])
    sums = [inf, -inf, nan, nan, 6]
    same_floats(lb.sum(x, 1), sums)
    same_floats(lb.mean(x, 1), np.divide(sums, 3))
    same_floats(lb.segment_sum(x.ravel(), np.arange(15) // 3), sums)
    same_floats(lb.cumsum(x[2, ::-1]), [0, -inf, nan])
    same_floats(lb.norm(x, axis=1)[:4], [inf, inf, inf, nan])
    same_floats(lb.var(x, 1)[:4], [nan] * 4)
    b = np.float32([[0, -1e-45], [1, 1], [1, 0]])
    products = [[nan, -inf], [nan, inf], [nan, -inf], [nan, nan], [5, 2]]
    same_floats(lb.dot(x, b), products)
    same_floats(lb.dot(x, b[:, 1]), np.array(products)[:, 1])


@pytest.mark.slow
@each(["complex64", pytest.param("complex128", marks=SLOW)])
def test_complex_parts_are_each_correctly_rounded(dtype):
    rng, real = np.random.default_rng(7), jnp.finfo(dtype).dtype
    a, b, c, d = (rng.standard_normal((4, 30)) * 2.0 ** rng.integers(-20, 20, (4, 30))).astype(real)
    x, y = jax.lax.complex(a, b), jax.lax.complex(c, d)
    a, b, c, d = map(exact, (a, b, c, d))
    mean, product, norm = jax.jit(lambda x, y: (lb.mean(x), lb.dot(x, y), lb.norm(x)))(x, y)
    expected = [a.sum() / 30, b.sum() / 30, a @ c - b @ d, a @ d + b @ c]
    same_floats(
        [mean.real, mean.imag, product.real, product.imag], nearest(np.array(expected), real)
    )
    within_an_ulp(norm[None], root([a @ a + b @ b]))
