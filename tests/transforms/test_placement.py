"""A transform changes only what it says: the options and the placement of a program stay."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on

import lastbit as lb

TRANSFORMS = {
    "doubledouble": lb.doubledouble,
    "upcast": lambda fun: lb.upcast(fun, "float64"),
    "policy": lambda fun: lb.with_policy(fun, lb.Policy("bfloat16", "float64")),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
SQUARE = np.arange(64, dtype=np.float32).reshape(8, 8) / 64


def for_a_tpu(fun, *args):
    return jax.jit(fun).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def mesh(kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("x",), (kind,))


def test_compiler_options_reach_the_audited_and_the_transformed_function():
    def fun(x):
        return (x + 1).astype("float32") - 1 + (x @ x).astype("float32") * 0

    strict = jax.jit(fun, compiler_options={"xla_allow_excess_precision": False})
    x = jnp.asarray([0.003, 0.3], "bfloat16")
    assert (strict(x) != jax.jit(fun)(x)).all()
    np.testing.assert_array_equal(lb.audit(strict, blame=False)(x).value, strict(x))
    policy = lb.with_policy(strict, lb.Policy(accumulate="float32"))
    np.testing.assert_array_equal(policy(x), strict(x))
    np.testing.assert_array_equal(lb.audit(policy, blame=False)(x).value, strict(x))
    np.testing.assert_allclose(lb.upcast(strict)(x), x.astype("float32"), rtol=1e-4)
    assert lb.repair(strict, digits=4)(x).digits >= 4


@each_transform
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_out_shardings_stay(transform, kind):
    wanted = jax.NamedSharding(mesh(kind), jax.P(None, "x"))
    fun = jax.jit(lambda a: a @ a, out_shardings=wanted)
    x = jax.device_put(SQUARE, wanted.update(spec=jax.P()))
    assert transform(fun)(x).sharding.is_equivalent_to(wanted, 2)
    report = lb.audit(fun)(x)
    assert all(x.sharding.is_equivalent_to(wanted, 2) for x in (report.value, report.accurate))


@each_transform
def test_device_put_stays(transform):
    wanted = jax.NamedSharding(mesh(), jax.P("x"))
    x = jax.device_put(SQUARE, jax.NamedSharding(mesh(), jax.P()))
    fun = jax.jit(lambda a: jax.device_put(a @ a, wanted))
    assert transform(fun)(x).sharding.is_equivalent_to(fun(x).sharding, 2)
    on_host = transform(lambda a: jax.device_put(a @ a, jax.memory.Space.Host))
    assert "pinned_host" in for_a_tpu(on_host, SQUARE)


OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["hidden"],
    offload_src="device",
    offload_dst="pinned_host",
)


def offloading_loss(w, transform=lambda fun: fun):
    layer = transform(lambda x, w: jnp.square(checkpoint_name(x @ w, "hidden")))
    step = jax.checkpoint(lambda x, _: (layer(x, w), None), policy=OFFLOAD)
    return lax.scan(step, w, length=3)[0].sum()


@each_transform
@pytest.mark.parametrize("place", ["outside the gradient", "inside it", "inside the checkpoint"])
def test_offloading_stays(transform, place):
    gradient = {
        "outside the gradient": transform(jax.grad(offloading_loss)),
        "inside it": jax.grad(transform(offloading_loss)),
        "inside the checkpoint": jax.grad(lambda w: offloading_loss(w, transform)),
    }[place]
    assert "pinned_host" in for_a_tpu(gradient, SQUARE)
    expected = jax.jit(jax.grad(offloading_loss))(SQUARE / 2)
    np.testing.assert_allclose(jax.jit(gradient)(SQUARE / 2), expected, rtol=0.1)


def on_the_host(fun):
    space = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
    calls = [getattr(compute_on, "compute_on2", compute_on.compute_on)(fun, **space)]
    if jax.__version_info__ < (0, 11):
        calls.append(compute_on.compute_on("device_host")(jax.jit(fun)))
    return calls


@each_transform
def test_compute_on_stays(transform):
    for fun in on_the_host(lambda a: a @ a):
        assert '_xla_compute_type = "host"' in for_a_tpu(transform(fun), SQUARE)
        np.testing.assert_allclose(transform(fun)(SQUARE), SQUARE @ SQUARE, rtol=1e-2)
        assert lb.audit(fun)(SQUARE).verdict == "accurate"


@pytest.mark.parametrize("transform", [*TRANSFORMS.values(), lb.audit])
def test_an_unreduced_sharding_is_refused(transform):
    def product(a, b):
        return jax.reshard(jnp.dot(a, b, out_sharding=jax.P(unreduced={"x"})), jax.P())

    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        a, b = jax.device_put(SQUARE, jax.P(None, "x")), jax.device_put(SQUARE, jax.P("x"))
        with pytest.raises(lb.UnsupportedPrimitiveError, match="test_placement.py.*unreduced"):
            transform(product)(a, b)


@each_transform
def test_the_gradient_for_a_reduced_sharding_is_refused(transform):
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        x, w = jax.device_put(SQUARE, jax.P("x")), jax.device_put(SQUARE, jax.P(reduced={"x"}))
        loss = transform(lambda w, x: (x @ w).sum())
        np.testing.assert_allclose(loss(w, x), (SQUARE @ SQUARE).sum(), rtol=1e-2)
        with pytest.raises(lb.UnsupportedPrimitiveError, match="unreduced"):
            jax.jit(jax.grad(loss))(w, x)


HALF = lax.DotAlgorithmPreset.F16_F16_F16
ALGORITHMS = {"preset": HALF, "algorithm": lax.DotAlgorithm(*[np.float16] * 3)}


@pytest.mark.parametrize(
    "widen", [lb.upcast, lb.with_policy(policy=lb.Policy(accumulate="float32"))]
)
def test_widening_overrides_an_algorithm(widen):
    def fun(a):
        return jnp.dot(a, 20 * a.T, precision=HALF, preferred_element_type="float32")

    a = jnp.ones((8, 4096), "float16")
    assert np.isinf(jax.jit(fun)(a)).all() and (widen(fun)(a) == 81920).all()


def test_widening_asks_for_the_highest_precision():
    half = SQUARE.astype("float16")
    assert "precision = [HIGHEST, HIGHEST]" in for_a_tpu(lb.upcast(jnp.dot), half, half)


@pytest.mark.parametrize("accumulate", ["float32", "float64", "doubledouble", "exact"])
def test_a_wider_accumulator_leaves_no_fewer_digits(accumulate):
    def fun(x, w):
        return (x @ w.T).astype("float32")

    x, w = jax.random.normal(jax.random.key(0), (2, 64, 576), "bfloat16")
    true = np.float64(x) @ np.float64(w).T
    wider = lb.with_policy(fun, lb.Policy(accumulate=accumulate))
    before, after = (np.abs(jax.jit(f)(x, w) - true).max() for f in (fun, wider))
    assert after <= 2 * before


def test_a_policy_treats_an_algorithm_and_its_preset_alike():
    def explained(precision, a):
        policy = lb.Policy("float8_e4m3fn")
        return policy.explain(lambda a: jnp.dot(a, a, precision=precision), a).splitlines()[-1]

    half = SQUARE.astype("float16")
    assert len({explained(x, half) for x in ALGORITHMS.values()}) == 1
    assert "float8" in explained(HALF, half)
    for whole in (lax.DotAlgorithmPreset.F32_F32_F32, lax.DotAlgorithm(*[np.float32] * 3)):
        assert explained(whole, SQUARE) == "The policy changes nothing."


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_policy_reaches_attention(dtype):
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q)

    q, policy = (
        jax.random.normal(jax.random.key(0), (1, 8, 2, 16), dtype),
        lb.Policy("float8_e4m3fn"),
    )
    assert "2 times" in policy.explain(attend, q)
    gap = jnp.abs(lb.with_policy(attend, policy)(q) - attend(q)).max()
    assert 0.03 < gap < 0.5


@pytest.mark.parametrize("compute", ["bfloat16", "float8_e4m3fn"])
def test_a_policy_reaches_a_ragged_product(compute):
    def experts(x, w):
        return lax.ragged_dot(x, w, jnp.array([3, 5]))

    def by_hand(x, w):
        return jnp.concatenate([x @ w[0], x @ w[1]])[np.r_[:3, 11:16]]

    x, w = SQUARE + 1 / 3, np.stack([SQUARE + 1 / 7, SQUARE[::-1] + 1 / 7])
    found, expected = (lb.with_policy(f, lb.Policy(compute))(x, w) for f in (experts, by_hand))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert not np.allclose(found, experts(x, w), rtol=1e-5)
    slopes = jax.grad(lambda w: lb.with_policy(experts, lb.Policy(compute))(x, w).sum())(w)
    np.testing.assert_allclose(slopes, jax.grad(lambda w: experts(x, w).sum())(w), rtol=0.1)


@pytest.mark.parametrize(
    ("given", "made"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("int8", "float32")]
)
@each_transform
def test_a_product_with_an_out_dtype(transform, given, made):
    def fun(x):
        return lax.mul(x, x, out_dtype=made).astype("float32").sum()

    x = jnp.asarray([3, 101], given)
    assert lb.audit(fun)(x).accurate == 10210
    assert transform(fun)(x) == pytest.approx(10210, rel=2**-8 * (made == "bfloat16"))


EXPORTED = {
    "elementwise": lambda x: jnp.exp(x) * x - 1,
    "a sum": lambda x: x.mean(0),
    "a product": lambda x: x.T @ x,
    "a running sum": lambda x: jnp.cumsum(x, 0),
}


@pytest.mark.parametrize("name", EXPORTED)
@pytest.mark.parametrize(
    "transform",
    [*TRANSFORMS.values(), lambda f: lambda x: lb.sum(f(x)), lambda f: lambda x: lb.var(f(x))],
)
def test_symbolic_shapes_work_or_are_refused_in_a_sentence(transform, name):
    fun = jax.jit(transform(EXPORTED[name]))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), "float32")
    try:
        exported = jax.export.export(fun)(rows)
    except lb.UnsupportedPrimitiveError as error:
        assert "not symbolic" in str(error) and "\n" not in str(error)
    else:
        np.testing.assert_array_equal(exported.call(SQUARE), fun(SQUARE))
