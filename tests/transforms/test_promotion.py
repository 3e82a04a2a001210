"""Every pair of dtypes gives the dtype, the weak type or the error that it gives in JAX."""

import functools
import itertools
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb

FLOATS = "float8_e4m3fn float8_e5m2 bfloat16 float16 float32 float64 complex64 complex128".split()
OTHERS = "bool int4 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
SCALARS = [True, 2, 2.5, 2.5j]
FEW = ["float8_e5m2", "bfloat16", "float16", "float64", "int32"]
TRANSFORMS = {
    "doubledouble": lb.doubledouble,
    "upcast": lb.upcast,
    "policy": lambda fun: lb.with_policy(fun, lb.Policy(accumulate="float32")),
    "compute": lambda fun: lb.with_policy(fun, lb.Policy(compute="bfloat16")),
}


@pytest.fixture(params=itertools.product(["x32", "x64"], ["standard", "strict"]), ids="-".join)
def mode(request):
    width, promotion = request.param
    with jax.enable_x64(width == "x64"), jax.numpy_dtype_promotion(promotion):
        yield


@pytest.fixture(params=["few", "all"])
def names(request):
    return FEW if request.param == "few" else FLOATS + OTHERS


def few_and(everything, cases):
    """Those with `everything` get all the dtypes too. The others share their code with one."""
    pairs = [("few", case) for case in cases] + [("all", case) for case in everything]
    return pytest.mark.parametrize(("names", "name"), pairs, indirect=["names"])


def arrays(names):
    """NumPy's, so that the 64-bit ones are there to be canonicalized."""
    return [np.ones(2, jnp.dtype(name)) for name in names]


def operands(names):
    return [*arrays(names), *SCALARS, *(jnp.full(2, scalar) for scalar in SCALARS[1:])]


def outcome(fun, *args):
    """The result's dtype and whether it is weak, or the kind of error. Nothing is compiled."""
    try:
        result = jax.eval_shape(lambda: fun(*args))
    except (TypeError, ValueError) as error:
        return type(error)
    return result.dtype, getattr(result, "weak_type", False)


def differences(ours, theirs, pairs):
    return [
        (x, y, found, expected)
        for x, y in pairs
        if (found := outcome(ours, x, y)) != (expected := outcome(theirs, x, y))
    ]


def product(x, y):
    return jnp.multiply(x, y)


@pytest.mark.slow_except(
    "x64-standard-few-doubledouble", "x32-strict-few-upcast", "x32-standard-few-policy"
)
@few_and(["doubledouble", "upcast"], TRANSFORMS)
def test_a_transform_promotes_as_jax_does(mode, names, name):
    pairs = itertools.combinations_with_replacement(operands(names), 2)
    assert not differences(TRANSFORMS[name](product), product, pairs)


@pytest.mark.slow_except("x32-standard-few")
def test_dot_promotes_as_jax_does(mode, names):
    assert not differences(lb.dot, jnp.dot, itertools.product(operands(names), repeat=2))


OPERATORS = {
    name: getattr(operator, name)
    for name in "add sub mul truediv floordiv mod pow matmul lt eq".split()
} | {"set": lambda x, y: x.at[:].set(y), "clip": lambda x, y: x.clip(y)}


@pytest.mark.slow_except("x32-strict-few-add")
@pytest.mark.filterwarnings("ignore:scatter inputs have incompatible", "ignore:Casting complex")
@few_and(["mul"], OPERATORS)
def test_operators_promote_as_an_array_s_do(mode, names, name):
    def on(make, reflected):
        apply = OPERATORS[name]
        return lambda x, y: apply(y, make(x)) if reflected else apply(make(x), y)

    floats = [jnp.asarray(x) for x in arrays(n for n in names if n in FLOATS)]
    pairs = list(itertools.product(floats, operands(names)))
    for reflected in (False, True)[: 1 + hasattr(operator, name)]:
        assert not differences(on(lb.DoubleDouble, reflected), on(jnp.asarray, reflected), pairs)


@pytest.mark.slow_except("x32-standard-few")
def test_two_doubledoubles_promote_as_arrays_do(mode, names):
    floats = [jnp.asarray(x) for x in arrays(n for n in names if n in FLOATS)]
    pairs = itertools.product(floats, repeat=2)
    assert not differences(lambda x, y: lb.DoubleDouble(x) * lb.DoubleDouble(y), product, pairs)


def as_float(x, y):
    dtype = jnp.result_type(x, y)
    return jnp.zeros((), dtype if jnp.issubdtype(dtype, jnp.inexact) else float)


@pytest.mark.slow_except("x32-strict-few")
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_from_pair_promotes_its_words(mode, names):
    values = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in operands(names)]
    pairs = itertools.combinations_with_replacement(values, 2)
    assert not differences(lb.DoubleDouble.from_pair, as_float, pairs)


@pytest.mark.slow_except("x32-standard")
def test_a_list_promotes_its_items(mode):
    weak = [*SCALARS, jnp.asarray(2.5)]
    items = [jnp.bfloat16(1), jnp.float16(1), jnp.int32(1), np.float16(1), np.float64(1), *weak]
    pairs = itertools.combinations_with_replacement(items, 2)
    assert not differences(lambda *items: lb.DoubleDouble(list(items)), as_float, pairs)


def test_the_cases_that_the_manual_names():
    brain, half = lb.DoubleDouble(1, jnp.bfloat16), lb.DoubleDouble(1, jnp.float16)
    assert outcome(operator.add, brain, half) == (jnp.float32, False)
    for number in (0.1, 10**30, Fraction(1, 3)):
        assert outcome(operator.mul, number, brain) == (jnp.bfloat16, False)
    with jax.numpy_dtype_promotion("strict"):
        assert outcome(operator.add, brain, half) is jax.dtypes.TypePromotionError


def test_from_pair_keeps_a_python_int_s_digits_with_x64_on(x64):
    assert int(lb.DoubleDouble.from_pair(2**60 + 1, 2)) == 2**60 + 3


def test_a_python_bool_is_a_mask():
    assert float(lb.DoubleDouble([1.0, 2.0]).sum(where=True)) == 3


def loss(x):
    return jnp.mean(jax.nn.relu(x) * 0.5) + x @ x / 4


@pytest.mark.slow_except("doubledouble-float32", "policy-bfloat16")
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_strict_program_runs_under_a_transform(name, kind):
    x = jnp.array([1, -2, 3, 4], kind)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        value, slope = jax.jit(jax.value_and_grad(TRANSFORMS[name](loss)))(x)
    assert value.dtype == slope.dtype == x.dtype
    assert (float(value), slope.tolist()) == (8.5, [0.625, -1, 1.625, 2.125])


@pytest.mark.slow_except("bfloat16")
@pytest.mark.parametrize("kind", ["bfloat16", "float32"])
def test_a_strict_program_is_audited(kind):
    x = jnp.array([2**-30, 1], kind)
    with jax.numpy_dtype_promotion("strict"):
        report = lb.audit(lambda x: (x[0] + 1) - x[1], blame=kind == "float32")(x)
    assert report.accurate.dtype == x.dtype
    assert (float(report.value), float(report.accurate)) == (0, 2**-30)


def test_host_values_enter_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        x = lb.DoubleDouble(np.array([2**40 + 1])) + np.array([2.0**-4 + 2**30])
    assert float(x[0]) == 2**40 + 2**30 + 1 + 2**-4


@pytest.mark.slow_except("x32-strict-sum")
@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "norm", "cumsum"])
def test_reductions_and_their_gradients_have_jax_s_dtypes(mode, name):
    ours, theirs = getattr(lb, name), getattr(jnp.linalg if name == "norm" else jnp, name)

    def slope(reduce, x):
        return jax.grad(lambda x: reduce(x).real.sum())(jnp.asarray(x))

    for x in [*arrays(["bfloat16", "float64", "complex64", "int8", "bool"]), jnp.full(2, 2.5)]:
        for use in (lambda reduce, x: reduce(x), slope):
            found, expected = (outcome(functools.partial(use, f), x) for f in (ours, theirs))
            assert found == expected, x
