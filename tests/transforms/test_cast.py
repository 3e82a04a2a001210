"""`lastbit.cast` against a search among all the target's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from oracle import any_floats, exact, nearest, same_floats

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = """
    float4_e2m1fn float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz bfloat16 float16
""".split()


def every(dtype):
    bits = jnp.finfo(dtype).bits
    return np.arange(2**bits, dtype=f"uint{max(bits, 8)}").view(dtype)


def neighbours(x, dtype):
    """For each |x|, the values of `dtype` below and above it, as if there were one past its top."""
    values = every(dtype).astype(np.float64)
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    place = np.clip(np.searchsorted(grid, np.abs(x), "right") - 1, 0, len(grid) - 2)
    return grid[place], grid[place + 1], place


def expected(x, dtype, rounding, saturate):
    x, top = x.astype(np.float64), float(jnp.finfo(dtype).max)
    below, above, place = neighbours(x, dtype)
    middle = (below + above) / 2
    up = (np.abs(x) > middle) | ((np.abs(x) == middle) & (place % 2 == 1))
    size = np.where(up & (rounding == "nearest") | np.isinf(x), above, below)
    size = np.where(size > top, top if saturate else np.inf, size)
    return np.where(np.isnan(x), np.nan, np.copysign(size, x)).astype(dtype)


def near_ties(dtype, source):
    values = np.unique(np.abs(every(dtype).astype(np.float64)))
    middles = ((values[:-1] + values[1:]) / 2).astype(source)
    wild = any_floats(np.random.default_rng(0), 5000, source)
    return np.concatenate([middles, np.nextafter(middles, 0), -np.nextafter(middles, np.inf), wild])


@pytest.mark.slow_except("bfloat16", "float8_e4m3fn")
@pytest.mark.parametrize("target", SMALL)
def test_every_source_rounds_exactly(target, x64):
    sources = [every(name) for name in (*SMALL, "float8_e8m0fnu")]
    sources += [near_ties(target, name) for name in ("float32", "float64")]
    modes = [("nearest", False), ("nearest", True), ("toward_zero", False)]
    cast_all = jax.jit(
        lambda xs: [[lb.cast(x, target, rounding=r, saturate=s) for r, s in modes] for x in xs]
    )
    for x, results in zip(sources, cast_all(sources), strict=True):
        for mode, result in zip(modes, results, strict=True):
            assert result.dtype == target
            same_floats(result, expected(x, target, *mode))


def test_widening_is_exact_and_float32_rounds_once(x64):
    for name in ("bfloat16", "float16", "float8_e8m0fnu"):
        same_floats(lb.cast(every(name), "float64"), every(name))
    rng = np.random.default_rng(1)
    x = rng.standard_normal(500) * 2.0 ** rng.integers(-155, 130, 500)
    same_floats(lb.cast(x, "float32"), nearest(exact(x), np.float32))
    assert (
        lb.cast(1e300 + 0.1j, "complex64", saturate=True)
        == np.finfo("f4").max + np.float32(0.1) * 1j
    )


def test_powers_of_two_only():
    x = np.float32([1.4, 1.6, 2.0**-127, 1e-45, 3e38, 0, -1])
    same_floats(lb.cast(x, "float8_e8m0fnu"), [1, 2, 2.0**-127, 2.0**-127] + [np.nan] * 3)


def test_float64_does_not_go_through_float32():
    above_a_tie = 1 + 2**-8 + 2**-40
    assert lb.cast(above_a_tie, "bfloat16") == 1 + 2**-7  # with x64 off
    assert jax.jit(lambda: lb.cast(np.array([above_a_tie]), "bfloat16"))() == 1 + 2**-7
    assert lb.cast(lb.DoubleDouble(above_a_tie), "bfloat16", saturate=True) == 1 + 2**-7
    assert jnp.asarray(above_a_tie).astype("bfloat16") == 1


def test_the_compiler_keeps_the_rounding():
    assert jax.jit(lambda x: lb.cast(x, "bfloat16").astype("float32") - x)(1 + 2**-10) == -(2**-10)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_stochastic_rounding_has_no_bias(dtype):
    x, n = np.float32([1.001, -3.3, 1e-39, 3e-4, 2, 0]), 100_000
    draws = lb.cast(jnp.tile(x, (n, 1)), dtype, rounding="stochastic", key=jax.random.key(0))
    draws, (below, above, _) = (
        np.asarray(draws).astype(np.float64),
        neighbours(x.astype(float), dtype),
    )
    assert np.all((np.abs(draws) == below) | (np.abs(draws) == above))
    deviation = np.sqrt((np.abs(x) - below) * (above - np.abs(x)) / n)
    assert np.all(np.abs(draws.mean(0) - x) <= 4 * deviation + 1e-30 * (dtype != "bfloat16"))
    assert abs(float(lb.cast(x[0], dtype)) - x[0]) > 4 * deviation[0]


def test_the_gradient_passes_straight_through():
    def quantized(x, key):
        y = lb.cast(x, "float8_e4m3fn", rounding="stochastic", saturate=True, key=key)
        return 3 * y.astype("float32")

    keys = jax.random.split(jax.random.key(0), 3)
    same_floats(jax.vmap(jax.grad(quantized))(jnp.float32([0.3, -7, 1e6]), keys), [3, 3, 3])
    assert len(np.unique(jax.vmap(quantized, (None, 0))(0.297, jax.random.split(keys[0], 50)))) == 2


def test_a_stochastic_cast_has_the_same_bits_when_sharded():
    x = np.full(64, 1.004, np.float32)
    draw = jax.jit(lambda x: lb.cast(x, "bfloat16", rounding="stochastic", key=jax.random.key(0)))
    with jax.set_mesh(jax.make_mesh((8,), ("i",))):
        sharded = draw(jax.device_put(x, jax.P("i")))
    same_floats(sharded, draw(x))
    assert sharded.sharding.spec == jax.P("i")


@pytest.mark.parametrize("dtype", ["float6_e2m3fn", "float6_e3m2fn"])
def test_float6_works_where_the_backend_has_it(dtype):
    x = np.float32([0.3, -1.5, 99, np.inf])
    try:
        jnp.asarray(x).astype(dtype)
    except jax.errors.JaxRuntimeError:
        with pytest.raises(jax.errors.JaxRuntimeError):
            lb.cast(x, dtype)
    else:
        same_floats(lb.cast(x, dtype), x.astype(dtype))


def test_an_audit_reads_it_as_a_cast():
    report = lb.audit(lambda x: lb.cast(x, "bfloat16").astype("float32"))(np.float32([1.001]))
    assert report.accurate == np.float32(1.001) and report.findings[0].kind == "narrowing cast"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"dtype": "float7"}, "choices are float64, float32, bfloat16, float16, float8_e3m4"),
        ({"dtype": "int8"}, "choices"),
        ({"dtype": "float16", "rounding": "up"}, "nearest, toward_zero, stochastic"),
        ({"dtype": "float16", "rounding": "stochastic"}, "needs a key"),
    ],
)
def test_bad_arguments_list_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        lb.cast(1.0, **options)
