"""`dot`, `segment_sum` and `cumsum` with `axis_name`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import Mesh

import lastbit as lb
from oracle import exact, nearest, same_floats

RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 3)) * 2.0 ** RNG.integers(-12, 12, (24, 3))
X[[1, 22]] = 2.0**14 * np.array([[1], [-1]])
IDS = RNG.integers(-1, 4, 24).astype(np.int32)
IDS[[1, 22]] = 0


def sums(x, ids, **options):
    products = (
        lb.dot(x.T, x[:, ::-1], **options),
        lb.dot(x[:, 0], jnp.ones_like(x[:, 0]), **options),
    )
    return *products, lb.segment_sum(x, ids, 3, **options), lb.cumsum(x, 0, **options)


def plain_sums(x, ids):
    return x.T @ x[:, ::-1], x[:, 0].sum(), jax.ops.segment_sum(x, ids, 3), x.cumsum(0)


def true_sums(x):
    values = exact(x)
    segments = np.stack([values[IDS == i].sum(0) for i in range(3)])
    results = values.T @ values[:, ::-1], values[:, 0].sum(), segments, values.cumsum(0)
    return tuple(nearest(result, x.dtype) for result in results)


def on_devices(shape, **options):
    names = ("i", "j")[: len(shape)]
    mesh = Mesh(np.array(jax.devices()[: np.prod(shape)]).reshape(shape), names)
    specs = {"in_specs": P(names), "out_specs": (P(), P(), P(), P(names))}
    return jax.shard_map(lambda *xs: sums(*xs, axis_name=names, **options), mesh=mesh, **specs)


def by_vmap(x, ids):
    mapped = jax.vmap(lambda *xs: sums(*xs, axis_name="i"), 0, (None, None, None, 0), "i")
    *totals, prefixes = mapped(x.reshape(4, 6, 3), ids.reshape(4, 6))
    return *totals, prefixes.reshape(x.shape)


WAYS = {"4": on_devices((4,)), "1": on_devices((1,)), "2x3": on_devices((2, 3)), "vmap": by_vmap}


@pytest.mark.slow_except("float32-4")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", ["float32", "float64"], indirect=True)
def test_they_round_once_on_any_devices(dtype, way):
    x = X.astype(dtype)
    jax.tree.map(same_floats, jax.jit(WAYS[way])(x, IDS), true_sums(x))
    assert all(
        np.any(a != b) for a, b in zip(plain_sums(jnp.asarray(x), IDS), true_sums(x), strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["4", "vmap"])
def test_their_derivatives_and_batches_are_those_of_jax(way):
    x = jnp.float32(RNG.integers(-9, 9, X.shape))

    def transformed(fun):
        def loss(x):
            return sum((y * y).sum() for y in fun(x, IDS))

        batch = jax.vmap(fun, (2, None))(jnp.stack([x, 2 * x], 2), IDS)
        return jax.grad(loss)(x), jax.jvp(lambda x: fun(x, IDS), (x,), (x[::-1],)), batch

    ours, theirs = (jax.jit(lambda f=f: transformed(f))() for f in (WAYS[way], plain_sums))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.slow
def test_long_vectors_and_special_values_cross_devices():
    x = RNG.standard_normal(4 * 270_000).astype(np.float32)
    ids, mesh = RNG.integers(0, 5, x.size), Mesh(np.array(jax.devices()[:4]), "i")

    def long_sums(x, ids, name=None):
        return lb.dot(x, x, axis_name=name), lb.segment_sum(x, ids, 5, axis_name=name)

    mapped = jax.shard_map(
        lambda *xs: long_sums(*xs, "i"), mesh=mesh, in_specs=P("i"), out_specs=P()
    )
    jax.tree.map(same_floats, jax.jit(mapped)(x, ids), long_sums(x, ids))
    x = X.astype(np.float32)
    x[7, 0], x[20, 0] = np.inf, -np.inf
    jax.tree.map(same_floats, jax.jit(WAYS["4"])(x, IDS), sums(x, IDS))


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("accumulate", ["float32", "doubledouble"])
def test_a_stated_accumulator_reaches_across_devices(accumulate):
    x = RNG.integers(-99, 99, X.shape).astype(jnp.bfloat16)
    jax.tree.map(
        same_floats, jax.jit(on_devices((4,), accumulate=accumulate))(x, IDS), true_sums(x)
    )


def test_integers_add_as_in_jax():
    x = RNG.integers(-9, 9, X.shape, np.int32)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(WAYS["4"])(x, IDS), plain_sums(x, IDS))


@pytest.mark.parametrize("name", ["int8", "bool"])
def test_narrow_integers_keep_their_dtype(name):
    def both(x, name=None):
        return lb.dot(x, x, axis_name=name), lb.cumsum(x, axis_name=name)

    x = (15 * jnp.arange(8)).astype(name)
    product, prefixes = jax.vmap(lambda x: both(x, "i"), axis_name="i")(x.reshape(4, 2))
    for found, wanted in ((product[0], jnp.dot(x, x)), (prefixes.ravel(), jnp.cumsum(x))):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_an_axis_is_named_once():
    with pytest.raises(ValueError, match="each axis once"):
        lb.sum(X, axis_name=("i", "i"))


def test_a_running_sum_needs_its_axes_from_the_outside_in():
    def nested(names):
        inner = jax.vmap(lambda x: lb.cumsum(x, axis_name=names), axis_name="j")
        return jax.vmap(inner, axis_name="i")(jnp.ones((2, 3, 2)))

    assert nested(("i", "j")).ravel().tolist() == list(range(1, 13))
    with pytest.raises(ValueError, match="list the vmap's 'j' last"):
        nested(("j", "i"))
