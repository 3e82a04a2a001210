import itertools
import runpy
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from oracle import exact, random_numbers, same_floats

tool = SimpleNamespace(**runpy.run_path(Path(__file__).parents[2] / "tools/accuracy_elementary.py"))
mp = tool.mp
CASES = {name: case for name, case in (tool.PRIMITIVES | tool.FUNCTIONS).items() if case.function}
BOUND = {2: 16, 4: 256}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 1.5, -1.5, 1e300, -1e300]
SPECIAL += [np.inf, -np.inf, np.nan]
slow = pytest.mark.slow


def extended(fun, **options):
    return jax.jit(lb.doubledouble(fun, keep_tail=True, **options))


def worst(result, oracle, *arguments, words=2):
    return max(tool.errors(result, tool.expected(oracle, arguments), words))


QUICK = {
    2: "exp expm1 log log1p pow sin sinpi atan2 tanh",
    4: "exp",
}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        pytest.param(name, words, marks=[] if name in QUICK[words].split() else slow)
        for name, words in itertools.product(CASES, (2, 4))
    ],
)
def test_bound_and_special_values(name, words, x64):
    case, size = CASES[name], len(SPECIAL) ** 2
    run, arguments = extended(case.function), tool.operands(case, words, size)
    truth = tool.expected(case.oracle, arguments)
    assert max(tool.errors(run(*arguments), truth, words)) <= BOUND[words]
    assert max(tool.errors(jax.jit(case.function)(*(x.hi for x in arguments)), truth, 2)) > 1e12

    specials = np.array(list(itertools.product(SPECIAL, SPECIAL))).T[: len(arguments)]
    result = run(*(lb.DoubleDouble.from_words(x, *np.zeros((words - 1, size))) for x in specials))
    plain, head = np.asarray(jax.jit(case.function)(*specials)), np.asarray(result.hi)
    if name == "sinc":  # JAX 0.10 misses its zeros
        plain = np.where(np.abs(plain) < 1e-16, 0, plain)
    cancels = name == "logaddexp2"  # at (-1, -1), where its bound is absolute
    singular = ~np.isfinite(plain) | ((plain == 0) & (not cancels))
    same_floats(head[singular], plain[singular])
    np.testing.assert_allclose(head[~singular], plain[~singular], rtol=1e-13, atol=1e-16 * cancels)
    assert not np.asarray(result.lo)[singular].any()


@pytest.mark.slow_except("float32-2")
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_narrower_dtypes(dtype, words):
    x = random_numbers(np.random.default_rng(0), 100, dtype, words, signed=False)
    results = extended(lambda x: (jnp.exp(-x), jnp.log10(x), x**-0.75))(x)
    for result, oracle in zip(
        results, (lambda x: mp.exp(-x), mp.log10, lambda x: x**-0.75), strict=True
    ):
        assert result.dtype == dtype
        assert worst(result, oracle, x, words=words) <= BOUND[words]


@pytest.mark.slow
@pytest.mark.parametrize("size", [6, pytest.param(1 << 14, marks=slow)])
def test_hard_angles_leave_their_neighbours_alone(size, x64):
    # The float64 nearest to a multiple of pi/2 (Muller, "Elementary functions"), and near misses.
    hard = [mp.ldexp(6381956970095103, 797), mp.pi, 10**15 * mp.pi / 2, mp.mpf(1e22), 355, 2**40]
    easy = lb.DoubleDouble(np.linspace(-50, 50, size + 6)) / 3
    run = extended(jnp.cos)
    mixed = easy.at[:6].set(tool.to_words(hard, 2))
    assert worst(run(mixed)[:12], mp.cos, mixed[:12]) <= 16
    np.testing.assert_array_equal(run(mixed).lo[6:], run(easy).lo[6:])


@slow
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_each_angle_alone(words, x64):
    """One hard angle sends a whole array down the slow path, which would hide the quick one."""
    draws = [tool.near_multiples(mp.pi / 2, 40), tool.sizes(-1000, 41), tool.sizes(30, 41)]
    (x,) = tool.operands(tool.Case(jnp.tan, mp.tan, draws), words, 1500)
    assert worst(extended(lambda x: lax.map(jnp.tan, x))(x), mp.tan, x, words=words) <= BOUND[words]


@slow
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_tails_far_below_one(words, x64):
    gaps = [mp.ldexp(mp.pi, -n) for n in (60, 200, 700, 990)]
    above, below = (tool.to_words([1 + sign * gap for gap in gaps], words) for sign in (1, -1))
    y = tool.to_words([100 / gap for gap in gaps], words)
    for fun, oracle, *arguments in [
        (jnp.log, mp.log, above),
        (jnp.arccosh, mp.acosh, above),
        (jnp.arccos, mp.acos, below),
        (jnp.arctanh, mp.atanh, below),
        (jnp.power, mp.power, below, y),
    ]:
        result = extended(fun)(*arguments)
        assert worst(result, tool.wide(oracle), *arguments, words=words) <= BOUND[words], fun


@slow
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_exact_results_have_no_tail(words, x64):
    n = np.arange(1.0, 23)

    def roots(n, tens):
        powers = (n**2.0, (n * n) ** 0.5, jnp.cbrt(n * n * n), jnp.exp2(n), jnp.log10(tens))
        return jnp.stack(powers)

    result = extended(roots, words=words)(n, np.array([float(10**k) for k in range(1, 23)]))
    np.testing.assert_array_equal(result.hi, [n * n, n, n, 2**n, n])
    assert not np.asarray(result.lo).any()


@slow
def test_integer_exponents_broadcast(x64):
    x = lb.DoubleDouble([["-1.0001"], ["0.9999"], ["-1"]])
    n = np.array([0, 1, -3, 10**6 + 1, -(10**6)])
    result = extended(lax.pow)(x * np.ones(5), n * np.ones((3, 1), int))
    truth = [base ** int(k) for base in tool.to_numbers(x) for k in n]
    assert max(tool.errors(result, truth, 2)) <= 16
    odd = extended(lax.pow)(np.float64(-1), np.int64(2**62 + 1))
    assert exact(odd) == -1


def test_remainders_are_exact(x64):
    rng = np.random.default_rng(0)
    run = extended(lax.rem)
    for exponents in ((0, 40), (50, 1000)):
        x = random_numbers(rng, 200, np.float64, exponents=exponents)
        y = lb.DoubleDouble(rng.uniform(1, 3, 200))
        truth = [
            (abs(a) % b) * (1 if a > 0 else -1) for a, b in zip(exact(x), exact(y), strict=True)
        ]
        assert list(exact(run(x, y))) == truth
    gapped = lb.DoubleDouble.from_pair(np.ones(200), np.ldexp(rng.uniform(-1, 1, 200), -400))
    assert worst(run(x, gapped), tool.wide(tool.exact_remainder), x, gapped) <= 1


@slow
@pytest.mark.parametrize("words", [2, pytest.param(4, marks=slow)])
def test_cumlogsumexp(words, x64):
    assert tool.running_sum_error(words, size=40) <= BOUND[words]
    x = np.array(
        [[-np.inf, -np.inf, 1e300, 0, np.inf, np.inf, np.nan, 1], [0, -70, *[-np.inf] * 6]]
    )
    run = lambda x: lax.cumlogsumexp(x[:, ::-1], axis=1, reverse=True)  # noqa: E731
    np.testing.assert_allclose(extended(run, words=words)(x).hi, run(x), rtol=1e-15)


QUICK_SLOPES = {"exp2", "log10", "sinc", "sinpi"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_SLOPES else slow)
        for name in CASES
        if name != "rem"
    ],
)
def test_derivatives(name, x64):
    case = CASES[name]
    second = [0.75] * (len(tool.operands(case, 2, 1)) - 1)
    x = (lb.DoubleDouble([2, 3, 5]) + (7 if name == "acosh" else 0)) / 7
    slopes = extended(jax.vmap(jax.grad(lambda x: case.function(x, *second))))(x)
    step = mp.ldexp(1, -100)

    def slope(x):
        return (case.oracle(x + step, *second) - case.oracle(x - step, *second)) / (2 * step)

    assert worst(slopes, slope, x) <= 64


def test_constants_of_jax_survive_an_outer_gradient(x64):
    x = lb.DoubleDouble(3) / 7
    slope = jax.jit(jax.grad(lb.doubledouble(lambda x: jnp.log10(x) + jnp.sinc(x))))(x)
    assert worst(slope, lambda x: mp.diff(lambda t: mp.log10(t) + mp.sincpi(t), x), x) <= 1000


def test_constants_of_the_user_stay_as_written(x64):
    def scaled(x):
        return x * (np.pi / 180), jnp.multiply(np.pi / 180, x), lax.mul(x, np.pi / 180)

    for result in extended(scaled)(np.float64(3)):
        assert exact(result) == 3 * Fraction(np.pi / 180)
    for constant in (1 / 3, np.log(2)):
        slope = extended(jax.grad(lambda x, c=constant: x * c))(np.float64(3))
        assert exact(slope) == Fraction(constant)


@slow
def test_empty_and_sharded_arrays(x64):
    def mixture(x):
        return jnp.sin(x) + jnp.fmod(x, 3.0)

    run = extended(mixture)
    assert run(np.zeros((0, 3))).shape == (0, 3)
    x = np.array([0.5, -7, 1e22, 1e300] * 2)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    assert worst(run(sharded), lambda x: mp.sin(x) + tool.exact_remainder(x, 3), x) <= 16
