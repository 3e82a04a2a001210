import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import lastbit as lb
from lastbit._words import windows
from oracle import error, exact, random_numbers

BIG = np.float32(2**30)
SMALL = np.float32(np.random.default_rng(0).permutation(48).reshape(2, 4, 6))


def convolve(x, **options):
    weights = jnp.float32(np.arange(12).reshape(2, 2, 3) % 5)
    weights = weights[:, :, :] if "feature_group_count" in options else jnp.tile(weights, (1, 2, 1))
    return lax.conv_general_dilated(x, weights, (2,), [(2, -1)], **options)


def pool(x, initial=-jnp.inf, op=lax.max):
    return lax.reduce_window(x, initial, op, (1, 2, 3), (1, 1, 2), "SAME")


def sharded(fun):
    mesh = Mesh(np.array(jax.devices()[:4]), ("i",))
    return jax.shard_map(fun, mesh=mesh, in_specs=P(None, "i"), out_specs=P(None, "i"))


def with_ref(x):
    total = jax.new_ref(x)
    total[0] += x[1]
    return total[...]


# Each commutes with a shift of its input, up to the shift's own image.
AFFINE = {
    "convolution": functools.partial(convolve, lhs_dilation=(2,), rhs_dilation=(2,)),
    "grouped convolution": functools.partial(convolve, feature_group_count=2),
    "convolution's gradient": lambda x: jax.grad(lambda y: (convolve(y) * convolve(x)).sum())(x),
    "window sum": functools.partial(pool, initial=0.0, op=lax.add),
    "window max": pool,
    "window of the user's": functools.partial(pool, initial=0.0, op=lambda a, b: b + a),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: b + a, (0, 2)),
    "top_k": lambda x: lax.top_k(x, 3)[0],
    "apply": lambda x: x.at[jnp.array([1, 1])].apply(lambda y: y + y),
    "psum": sharded(lambda x: lax.psum(x, "i")),
    "pmax": sharded(lambda x: lax.pmax(x, "i")),
    "psum_scatter": sharded(lambda x: lax.psum_scatter(jnp.tile(x, (2, 1, 1)), "i", tiled=True)),
    "ppermute": sharded(lambda x: lax.ppermute(x, "i", [(0, 1), (1, 0)])),
    "named vmap": jax.vmap(lambda x: lax.pmean(x, "i"), axis_name="i"),
    "ref": with_ref,
    "ldexp": lambda x: jnp.ldexp(x, 3),
    "copysign": lambda x: jnp.copysign(x, -1.0),
}


@pytest.mark.slow_except(
    "convolution", "window max", "top_k", "psum", "pmax", "ppermute", "ref", "ldexp", "copysign"
)
@pytest.mark.parametrize("name", AFFINE)
def test_small_values_survive_beside_a_large_one(name):
    fun = AFFINE[name]

    def shifted(x, big):
        return fun(x + big) - fun(0 * x + big)

    expected = jax.jit(fun)(SMALL)
    np.testing.assert_array_equal(jax.jit(lb.doubledouble(shifted))(SMALL, BIG), expected)
    report = lb.audit(shifted, blame=False)(SMALL, BIG)
    np.testing.assert_array_equal(report.accurate, expected)
    assert report.digits < 1


def test_choices_read_the_tail():
    def fun(x, big):
        y = x + big
        slope = jax.grad(lambda y: pool(y).sum())(y)
        found = jnp.searchsorted(jnp.sort(y.ravel()), y[0, 0])
        return slope, jax.jvp(pool, (y,), (x * x,))[1], lax.top_k(y, 2)[1], found

    jax.tree.map(np.testing.assert_array_equal, lb.doubledouble(fun)(SMALL, BIG), fun(SMALL, 0))


@pytest.mark.slow
def test_long_windows_are_taken_in_parts(monkeypatch):
    monkeypatch.setattr(windows, "_PATCH_ELEMENTS", 1)
    rng = np.random.default_rng(1)
    x, y = random_numbers(rng, 30, np.float32), random_numbers(rng, 11, np.float32)
    result = lb.doubledouble(lambda x, y: jnp.convolve(x, y), keep_tail=True)(x, y)
    assert error(result, *(np.convolve(f(exact(x)), f(exact(y))) for f in (np.array, abs))) <= 16


def test_a_collective_under_an_outer_pmap():
    fun = lb.doubledouble(lambda x: lax.psum(x, "i"))
    np.testing.assert_array_equal(jax.pmap(fun, "i")(np.float32([1e20, 1, -1e20, 2])), [3] * 4)


def test_bit_tricks():
    def fun(x):
        mantissa, power = jnp.frexp(x)
        up = jnp.nextafter(x, jnp.inf)
        return mantissa, power, up - x, jnp.nextafter(up, 0.0), jnp.signbit(x - 4), x.view(np.int32)

    x = lb.DoubleDouble(4) - 2.0**-40
    mantissa, power, ulp, back, below, bits = lb.doubledouble(fun, keep_tail=True)(x)
    assert (exact(mantissa), power, exact(ulp), exact(back)) == (
        exact(x) / 4,
        2,
        2.0**-21,
        exact(x),
    )
    assert below and bits == np.float32(4).view(np.int32)
    assert np.asarray(lb.doubledouble(jnp.nextafter)(0.0, 1.0)).view(np.int32) == 1


@pytest.mark.slow
def test_random_draws_are_those_of_plain_jax():
    def fun(key, x):
        draws = jax.random.normal(key, (8,)), jax.random.gamma(key, 2.5, (8,))
        return *draws, jax.random.permutation(key, x + BIG) - BIG

    key, x = jax.random.key(1), SMALL.ravel()
    expected = *jax.jit(fun)(key, x)[:2], jax.random.permutation(key, x)
    # XLA contracts a sampler's products or not, depending on what surrounds it.
    same = functools.partial(np.testing.assert_allclose, rtol=1e-6)
    jax.tree.map(same, lb.doubledouble(fun)(key, x), expected)
    jax.tree.map(same, lb.audit(fun, blame=False)(key, x).accurate, expected)


@pytest.mark.filterwarnings("error")
def test_callbacks_see_the_dtype_that_they_were_written_for():
    seen = []

    def fun(x):
        y = x + BIG - BIG
        jax.debug.callback(seen.append, y, ordered=True)
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct((), y.dtype), y)

    assert lb.doubledouble(fun)(1.0) == -1
    jax.effects_barrier()
    assert [(x.dtype, x) for x in seen] == [(np.float32, 1)]


def make_primitive(impl):
    primitive = Primitive("third_of")
    primitive.def_impl(impl)
    primitive.def_abstract_eval(lambda x, **_: x)
    mlir.register_lowering(primitive, mlir.lower_fun(lambda x, parts: x / parts, False))
    return primitive


def test_a_primitive_defined_in_jax_is_expanded():
    primitive = make_primitive(lambda x, parts: x / parts)
    result = lb.doubledouble(lambda x: primitive.bind(x, parts=3), keep_tail=True)(1.0)
    assert error(result, exact(1.0) / 3) <= 15


def test_register_rule():
    primitive = make_primitive(lambda x, parts: np.asarray(x) / parts)

    def fun(x):
        return primitive.bind(primitive.bind(x, parts=3), parts=3)

    with pytest.raises(lb.UnsupportedPrimitiveError, match="third_of"):
        lb.doubledouble(fun)(1.0)
    with pytest.warns(UserWarning, match="third_of") as caught:
        lb.doubledouble(fun, unsupported="round")(1.0)
    assert len(caught) == 1

    lb.register_rule(primitive, lambda x, parts: x.to_array() / parts)
    with pytest.raises(TypeError, match="must return a DoubleDouble"):
        lb.doubledouble(fun)(1.0)

    lb.register_rule(primitive, lambda x, parts: x / parts)
    for words in (2, 4):
        assert error(lb.doubledouble(fun, words=words, keep_tail=True)(1.0), exact(1.0) / 9) <= 30
    assert lb.audit(fun)(1.0).accurate == np.float32(1 / 9)


def test_checkify_outside_sees_the_checks_inside():
    def fun(x):
        checkify.check(x + BIG > BIG, "absorbed")
        return 1 / (x - 2)

    checked = checkify.checkify(lb.doubledouble(fun), checkify.all_checks)
    assert checked(1.0)[0].get() is None
    assert "absorbed" in checked(0.0)[0].get()
    assert "division by zero" in checked(2.0)[0].get()


@pytest.mark.slow
def test_sparse_products():
    matrix = sparse.BCOO.fromdense(jnp.float32([[BIG, 1, -BIG], [0, 0, 3]]))
    np.testing.assert_array_equal(lb.doubledouble(jnp.dot)(matrix.todense(), jnp.ones(3)), [1, 3])
    np.testing.assert_array_equal(lb.doubledouble(lambda m, x: m @ x)(matrix, jnp.ones(3)), [1, 3])


@pytest.mark.slow
def test_the_derivative_of_erf_has_its_constant_in_full():
    slope = jax.grad(lb.doubledouble(lambda x: jax.scipy.special.erf(x)))(lb.DoubleDouble(0))
    assert error(slope, Fraction("1.1283791670955125738961589")) <= 16
