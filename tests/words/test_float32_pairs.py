"""Pairs of float32 with x64 off, against mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import lastbit as lb
from lastbit import _compat
from lastbit._interpreter.arithmetic import Run
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.walk import interpret
from lastbit._tuning.ways import WAYS
from lastbit._words import Words

pytestmark = pytest.mark.filterwarnings("error")
mp = mpmath.MPContext()
mp.dps = 50
BOUND = 1e-12
SPECIALS = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 2, -2, 3, 1e30, -1e30, 3e38])


def in_pairs(fun, *args):
    """`fun` of float64 arrays that pairs hold exactly, as float64."""
    heads = [np.asarray(x, np.float32) for x in args]
    with np.errstate(invalid="ignore"):
        tails = [np.nan_to_num(x - h).astype(np.float32) for x, h in zip(args, heads, strict=True)]
    with _compat.tracing_literals():
        jaxpr = jax.make_jaxpr(fun)(*heads)

    def run(heads, tails):
        operands = [Words(pair, 2) for pair in zip(heads, tails, strict=True)]
        with _compat.untyped_sharding():
            return interpret(jaxpr, operands, WAYS["float32 pairs"].wide, Run(x64=False))[
                0
            ].padded()

    lowered = jax.jit(run).lower(heads, tails)
    assert "f64" not in lowered.as_text()
    head, tail = (np.asarray(word, np.float64) for word in lowered.compile()(heads, tails))
    return np.where(tail == 0, head, head + tail)


def held(x):
    head = x.astype(np.float32).astype(np.float64)
    return head + (x - head).astype(np.float32)


def between(low, high):
    return held(np.random.default_rng(0).uniform(low, high, 100))


def sizes(low, high):
    return held(np.geomspace(low, high, 100))


def signed(low, high):
    return np.concatenate([sizes(low, high), -sizes(low, high)])


def slope(fun):
    return jax.vmap(jax.grad(fun))


def worst_error(found, oracle, *args):
    exact = [oracle(*map(mp.mpf, point)) for point in zip(*args, strict=True)]
    assert np.isfinite(found).all()
    return max(float(abs(f / e - 1)) for f, e in zip(found.tolist(), exact, strict=True))


def erfcx(x):
    return mp.erfc(x) * mp.exp(x * x)


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


ANGLES = [signed(1e-20, 1e9), (np.arange(1, 100) ** 3 * np.pi / 2).astype(np.float32)]
UNIT = [signed(1e-20, 0.9), between(-1, 1), held(1 - sizes(1e-12, 0.1))]
POSITIVE = [sizes(1e-25, 1e38), between(0.5, 2), held(1 + signed(1e-12, 0.1))]
FUNCTIONS = {
    "exp": (jnp.exp, mp.exp, [between(-58, 88.7), signed(1e-20, 1)]),
    "exp2": (jnp.exp2, lambda x: 2**x, [between(-85, 127.9)]),
    "expm1": (jnp.expm1, mp.expm1, [signed(1e-20, 88), between(-2, 2)]),
    "log": (jnp.log, mp.log, POSITIVE),
    "log2": (jnp.log2, lambda x: mp.log(x, 2), POSITIVE),
    "log10": (jnp.log10, mp.log10, POSITIVE),
    "log1p": (jnp.log1p, mp.log1p, [sizes(1e-20, 1e38), between(-1, 1)]),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x), POSITIVE),
    "cbrt": (jnp.cbrt, mp.cbrt, POSITIVE),
    "logistic": (lax.logistic, mp.sigmoid, [signed(1e-3, 58)]),
    "sin": (jnp.sin, mp.sin, ANGLES),
    "cos": (jnp.cos, mp.cos, ANGLES),
    "tan": (jnp.tan, mp.tan, ANGLES),
    "asin": (jnp.arcsin, mp.asin, UNIT),
    "acos": (jnp.arccos, mp.acos, UNIT),
    "atan": (jnp.arctan, mp.atan, [signed(1e-20, 1e30)]),
    "sinh": (jnp.sinh, mp.sinh, [signed(1e-20, 89.4), between(-2, 2)]),
    "cosh": (jnp.cosh, mp.cosh, [signed(1e-3, 89.4)]),
    "tanh": (jnp.tanh, mp.tanh, [signed(1e-20, 100), between(-2, 2)]),
    "asinh": (jnp.arcsinh, mp.asinh, [signed(1e-20, 1e38)]),
    "acosh": (jnp.arccosh, mp.acosh, [held(1 + sizes(1e-12, 1e38))]),
    "atanh": (jnp.arctanh, mp.atanh, UNIT),
    "erf": (lax.erf, mp.erf, [signed(1e-20, 10), between(-3, 3)]),
    "erfc": (lax.erfc, mp.erfc, [signed(1e-5, 7.4), between(-3, 7.4)]),
    "erfcx": (special.erfcx, erfcx, [sizes(1e-5, 1e9), between(-8, 8)]),
    "ndtr": (special.ndtr, mp.ncdf, [between(-10, 10)]),
    "log_ndtr": (special.log_ndtr, log_ndtr, [between(-10, 10), -sizes(1, 1e8)]),
    "lgamma": (lax.lgamma, lambda x: mp.loggamma(x).real, [sizes(2e-20, 1e35), between(-2, 12)]),
    "digamma": (lax.digamma, mp.digamma, [sizes(1e-20, 1e35), between(-5, 12)]),
    "softplus": (jax.nn.softplus, lambda x: mp.log1p(mp.exp(x)), [between(-50, 50)]),
    "erf slope": (slope(lax.erf), lambda x: mp.diff(mp.erf, x), [between(-6, 6)]),
    "log_ndtr slope": (
        slope(special.log_ndtr),
        lambda x: mp.npdf(x) / mp.ncdf(x),
        [between(-10, 10)],
    ),
    "erfcx slope": (slope(special.erfcx), lambda x: mp.diff(erfcx, x), [between(-5, 5)]),
    "ndtr slope": (slope(special.ndtr), mp.npdf, [between(-10, 10)]),
}
BY_DEFAULT = ("exp", "log1p", "sin")
IS_OLD_JAX = jax.__version_info__ < (0, 11)


@pytest.mark.parametrize(
    "name", [n if n in BY_DEFAULT else pytest.param(n, marks=pytest.mark.slow) for n in FUNCTIONS]
)
def test_function_has_twelve_digits_and_the_specials_of_plain_jax(name):
    fun, oracle, pieces = FUNCTIONS[name]
    x = np.concatenate(pieces, dtype=np.float64)
    both = np.concatenate([x, SPECIALS.astype(np.float32)])
    found, plain = in_pairs(fun, both), np.asarray(jax.jit(fun)(both.astype(np.float32)))
    error = worst_error(found[: x.size], oracle, x)
    print(f"{name}: {error:.1e}")
    assert error < BOUND < np.max(np.abs(plain[: x.size] / found[: x.size] - 1))
    assert_agrees(found[x.size :], plain[x.size :])


def assert_agrees(found, plain):
    # The tolerance is for plain JAX's own error: its lgamma(1) is 5e-7 in 0.10.
    np.testing.assert_allclose(found, plain, rtol=2e-5, atol=1e-6)
    zero = (found == 0) & (plain == 0)
    np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(plain[zero]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fun", "oracle", "on_host", "x", "y"),
    [
        (lax.pow, mp.power, np.power, sizes(1e-3, 1e4), between(-6, 8)),
        (lax.atan2, mp.atan2, np.arctan2, signed(1e-9, 1e9)[::2], between(-6, 8)),
        (lax.rem, mp.fmod, np.fmod, sizes(1e-3, 1e9), between(0.1, 8)),
    ],
    ids=["pow", "atan2", "rem"],
)
def test_function_of_two_operands(fun, oracle, on_host, x, y):
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.append(SPECIALS[:10], [0.5, -0.5])] * 2))
    found = in_pairs(fun, np.append(x, a), np.append(y, b))
    error = worst_error(found[: x.size], oracle, x, y)
    print(f"{on_host.__name__}: {error:.1e}")
    assert error < BOUND
    with np.errstate(all="ignore"):
        assert_agrees(found[x.size :], on_host(a, b))


@pytest.mark.slow
def test_whole_results_are_exact():
    def whole(x):
        return jnp.stack([x ** (x / 5), jnp.log10(x * 100), jnp.exp2(x), lax.lgamma(x / 5)])

    assert in_pairs(whole, np.float64(10)).tolist() == [100, 3, 1024, 0]


@pytest.mark.parametrize(
    ("m", "k", "n"), [(3, 12, 5), pytest.param(70, 200, 90, marks=pytest.mark.slow)]
)
def test_matrix_product(m, k, n):
    rng = np.random.default_rng(0)
    a, b = held(rng.normal(size=(k, 2, m))), held(rng.normal(size=(n, k, 2)))
    found = in_pairs(lambda a, b: jnp.einsum("kbm,nkb->bmn", a, b), a, b)
    exact, size = (np.einsum("kbm,nkb->bmn", *pair) for pair in ((a, b), (abs(a), abs(b))))
    plain = jnp.einsum("kbm,nkb->bmn", a.astype(np.float32), b.astype(np.float32))
    assert np.max(abs(found - exact) / size) < 2e-14 < np.max(abs(np.asarray(plain) - exact) / size)


def window(x, start, combine):
    return lax.reduce_window(x, start, combine, (3,), (1,), "SAME")


PLACES = np.array([0, 2, 2, 5, 0, 1, 1, 1], np.int32)
FROM_THE_TABLE = {
    "arithmetic": lambda x: jnp.sqrt(abs(x)) / (x**3 - 7) + jnp.clip(x, -1, 1) * jnp.sign(x),
    "rounding": lambda x: jnp.floor(x) + jnp.ceil(x) + jnp.round(x) + x.astype(np.int32) + (x > 0),
    "sums": lambda x: x.sum() + x.prod() + x.max() + x.argmin() + jnp.cumsum(x) + jnp.cumprod(x),
    "scatters": lambda x: x.at[PLACES].add(x).at[PLACES].max(x).at[PLACES].mul(x),
    "order": lambda x: jnp.sort(x) + lax.top_k(x, 1)[0] + lax.cummax(x),
    "windows": lambda x: window(x, 0.0, lax.add) + window(x, -np.inf, lax.max),
    "pooling slope": jax.grad(lambda x: (window(x, -np.inf, lax.max) * x).sum()),
    "bits": lambda x: jnp.ldexp(*jnp.frexp(x)) + jnp.copysign(x, -x) / 4 + jnp.arange(8.0),
    "complex": lambda x: abs(lax.complex(x, x * x) ** 2 / lax.complex(x, -x).conj()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FROM_THE_TABLE)
def test_rules_from_the_table_need_no_float64(name):
    fun, x = FROM_THE_TABLE[name], between(-3, 3)[:8]
    with jax.enable_x64(True):
        exact = np.asarray(jax.jit(fun)(x))
    np.testing.assert_allclose(in_pairs(fun, x), exact, rtol=BOUND)


@pytest.mark.parametrize(
    "fun",
    [
        jnp.linalg.cholesky,
        lambda x: jnp.fft.fft(x).real,
        lambda x: jnp.sqrt(lax.complex(x, x)).real,
        special.i0e,
        pytest.param(special.ndtri, marks=pytest.mark.skipif(IS_OLD_JAX, reason="no such recipe")),
        lambda x: lax.reduce_precision(x, 8, 22),
        lambda x: lb.sum(x),
    ],
)
def test_what_needs_float64_is_refused(fun):
    with pytest.raises(UnsupportedPrimitiveError, match=r"without float64.\nPass allow_float64"):
        in_pairs(fun, np.eye(2))
