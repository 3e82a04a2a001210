import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import lastbit as lb
from oracle import exact, nearest, same_floats

WIDE = lb.Policy(accumulate="float32")
N = 3072
ONES, ZEROS = jnp.ones(N, jnp.bfloat16), np.zeros(N, np.int32)
RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((2, 16, 16), np.float32)


def looked_up(table):
    return jnp.sum(table[ZEROS].astype("float32"))


def broadcast(table):
    return jnp.sum(jnp.broadcast_to(table[0], (N,)).astype("float32"))


def scanned(table):
    return lax.scan(lambda s, i: (s + table[i].astype("float32"), None), 0.0, ZEROS)[0]


def nested(table):
    def inner(s, i):
        return lax.cond(i == 0, lambda: s + table[i].astype("float32"), lambda: s), None

    outer = jax.checkpoint(lambda s, row: lax.scan(inner, s, row))
    return lax.scan(outer, 0.0, ZEROS.reshape(-1, 3))[0]


@pytest.mark.slow_except("float32-*", "exact-looked_up")
@pytest.mark.parametrize("loss", [looked_up, broadcast, scanned, nested])
@pytest.mark.parametrize("accumulate", ["float32", "doubledouble", "exact"])
def test_the_sums_that_autodiff_adds_are_reached(loss, accumulate):
    table, policy = jnp.ones(2, jnp.bfloat16), lb.Policy(accumulate=accumulate)
    same_floats(jax.grad(lb.with_policy(loss, policy))(table), [N, 0])
    same_floats(lb.with_policy(jax.grad(loss), policy)(table), [N, 0])
    assert loss is broadcast or jax.grad(loss)(table)[0] < N / 2


def sums(x):
    mesh = Mesh(np.array(jax.devices()[:4]), "i")
    across = jax.shard_map(
        lambda y: (lax.psum(y, "i"), lax.psum_scatter(y, "i", tiled=True)),
        mesh=mesh,
        in_specs=P("i"),
        out_specs=(P(), P("i")),
    )
    column, ones = x.reshape(4, 4)[:, 0], jnp.ones(4, x.dtype)
    return [
        lax.reduce_sum(column, (0,)),
        jnp.cumsum(column)[-1],
        column @ ones,
        (x.reshape(4, 4).T @ jnp.ones((4, 2), x.dtype))[0, 0],
        jnp.convolve(column, ones, "valid")[0],
        lax.reduce_window(column, 0.0, lax.add, (4,), (1,), "VALID")[0],
        jnp.zeros(1, x.dtype).at[ZEROS[:4]].add(column)[0],
        *(y[0] for y in across(x)),
    ]


@pytest.mark.slow_except("exact-*", "float64-*")
@pytest.mark.parametrize(
    "accumulate, big", [("exact", 1e30), ("float64", 2**30), ("doubledouble", 2**30)]
)
def test_every_kind_of_sum_is_reached(accumulate, big):
    x = np.repeat(np.float32([big, 1, -big, 2]), 4)
    same_floats(jax.jit(lb.with_policy(sums, lb.Policy(accumulate=accumulate)))(x), [3] * 9)
    assert 3 not in jax.jit(sums)(x)[:2]


@pytest.mark.slow
def test_exact_sums_do_not_depend_on_the_devices():
    def loss(w, x):
        return jnp.mean(jnp.tanh(x @ w) ** 2)

    x = RNG.standard_normal((512, 16), np.float32)
    sharded = jax.device_put(x, NamedSharding(Mesh(np.array(jax.devices()), "i"), P("i")))
    step = jax.jit(jax.value_and_grad(lb.with_policy(loss, lb.Policy(accumulate="exact"))))
    jax.tree.map(same_floats, step(A, x), step(A, sharded))
    assert np.any(jax.jit(jax.grad(loss))(A, x) != jax.jit(jax.grad(loss))(A, sharded))


def dot_types(fun, *args):
    text = jax.jit(fun).lower(*args).as_text()
    return re.findall(
        r"stablehlo.(?:dot_general|convolution).*: \(tensor<[\dx]*(\w+)>.*-> tensor<[\dx]*(\w+)>",
        text,
    )


def test_products_run_narrow_and_all_else_as_written():
    def layer(a, b):
        return jax.nn.softmax(a @ b + 1e-3)

    narrow = lb.with_policy(layer, lb.Policy(compute="bfloat16"))
    rounded = [x.astype(jnp.bfloat16).astype(np.float32) for x in (A, B)]
    np.testing.assert_allclose(narrow(A, B), layer(*rounded), rtol=1e-5)
    assert dot_types(jax.grad(lambda *x: narrow(*x)[0, 0], (0, 1)), A, B) == [("bf16", "f32")] * 3
    careful = lb.with_policy(lambda a: jnp.dot(a, a, precision="highest"), lb.Policy("bfloat16"))
    assert dot_types(careful, A) == [("f32", "f32")]


@pytest.mark.parametrize("dtype, tolerance", [("float8_e4m3fn", 0.05), ("float8_e5m2", 0.1)])
def test_float8_factors_are_scaled(dtype, tolerance):
    def products(a, b):
        return a @ b, jnp.convolve(a.ravel(), b[0])

    narrow = lb.with_policy(products, lb.Policy(compute=dtype))
    assert all(kind.startswith("f8") for kind, _ in dot_types(narrow, A, B))
    for scales in ((1e6, 1e-9), (1e30, 1e-32), (1e-15, 1e-15)):
        a, b = A * scales[0], B * scales[1]
        for result, true in zip(narrow(a, b), products(a, b), strict=True):
            assert (
                1e-3
                < np.linalg.norm(np.float64(result) - np.float64(true))
                / np.linalg.norm(np.float64(true))
                < tolerance
            )
    assert not np.any(narrow(0 * A, B)[0])
    assert np.isfinite(narrow(jnp.asarray(A).at[0, 0].set(np.inf), B)[0]).sum() == 15 * 16


def test_a_narrow_product_can_be_transposed():
    transposed = lb.with_policy(lambda a, b: (a @ b).T, lb.Policy(compute="bfloat16"))
    same_floats(transposed(np.ones((16, 32), "f4"), np.ones((32, 8), "f4")), np.full((8, 16), 32))


@pytest.mark.slow
def test_attention_has_a_narrow_gradient():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q).sum()

    q = A.reshape(2, 8, 2, 8)
    narrow = lb.with_policy(jax.grad(attend), lb.Policy(compute="bfloat16"))
    np.testing.assert_allclose(narrow(q), jax.grad(attend)(q), atol=0.1)


def scoped(a):
    with jax.named_scope("model"), jax.named_scope("block"):
        inner = jax.jit(lambda a: a @ a)(a)  # in scope
    return jnp.sum(inner @ a)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_loop_saves_narrow_factors_and_gives_the_same_gradient(dtype):
    def layer(x, w):
        return jax.nn.relu(x @ w), None

    def stack(weights, x):
        return jnp.max(lax.scan(layer, x, weights)[0])

    def unrolled(weights, x):
        for w in weights:
            x, _ = layer(x, w)
        return jnp.max(x)

    policy, weights = lb.Policy(compute=dtype), np.stack([A, B] * 8) / 3
    x = RNG.standard_normal((512, 16), np.float32)
    expected = jax.jit(jax.grad(lb.with_policy(unrolled, policy)))(weights, x)
    plain = jax.jit(jax.grad(stack)).lower(weights, x).compile().memory_analysis()
    for step in (jax.grad(lb.with_policy(stack, policy)), lb.with_policy(jax.grad(stack), policy)):
        compiled = jax.jit(step).lower(weights, x).compile()
        np.testing.assert_array_equal(compiled(weights, x), expected)
        assert compiled.memory_analysis().temp_size_in_bytes < 0.75 * plain.temp_size_in_bytes
    in_pairs = lb.doubledouble(jax.grad(lb.with_policy(stack, policy)))(weights[:2], x)
    np.testing.assert_allclose(in_pairs, jax.grad(stack)(weights[:2], x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_differentiated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_audit_follows_the_error_into_a_policy(is_differentiated):
    def model(x, w):
        x = jnp.tanh(x)
        y = x @ w
        return jnp.sum(jnp.exp(y / 8))

    fun = lb.with_policy(model, lb.Policy(compute="bfloat16"))
    report = lb.audit(jax.grad(fun) if is_differentiated else fun)(A, B)
    assert report.lines[0].source == "y = x @ w" and report.lines[0].share > 0.99
    assert report.verdict == "expected" and "rounding in bfloat16" in str(report)


def test_an_audit_blames_a_narrow_product_in_wide_work():
    def model(x, w):
        with jax.named_scope("small"):
            y = x[:1] @ w
        return y + 1e-3 * (x @ w @ w.T @ w)[:1]

    fun = lb.with_policy(model, lb.Policy(compute="bfloat16", scope="small"))
    (finding,) = lb.audit(fun)(A, B).findings
    assert (finding.source, finding.kind) == ("y = x[:1] @ w", "narrowing cast")
    assert (finding.dtype, finding.scope) == ("bfloat16", "small")


@pytest.mark.slow
def test_a_gradient_through_an_upcast_nests_in_pairs():
    inner = lb.upcast(lambda x: jnp.sum(jnp.sin(x) * x), "float64")
    x = np.float32([1, 2])
    true = np.sin(np.float64(x)) + x * np.cos(np.float64(x))
    same_floats(lb.doubledouble(jax.grad(inner))(x), np.float32(true))


@pytest.mark.slow
def test_an_audit_blames_a_line_inside_an_upcast():
    def growth(x):
        x = x / 4096
        return jnp.log(1 + x * x)

    (finding,) = lb.audit(lb.upcast(growth))(jnp.bfloat16(1.3)).findings
    assert (finding.source, finding.dtype) == ("return jnp.log(1 + x * x)", "float32")


@pytest.mark.parametrize("scope", ["block", "model/block"])
def test_a_policy_keeps_to_its_scope(scope):
    policy = lb.Policy(compute="float16", scope=scope)
    kinds = [kind for kind, _ in dot_types(jax.value_and_grad(lb.with_policy(scoped, policy)), A)]
    assert sorted(kinds) == ["f16"] * 3 + ["f32"] * 3
    line, *changes = policy.explain(jax.value_and_grad(scoped), A).split("\n")
    assert line.startswith("test_policy.py:") and line.endswith("# in scope")
    assert changes == [
        "    dot_general takes float16, adds in float32",
        "    dot_general takes float16, adds in float32 (backward), 2 times",
    ]


def test_a_scope_that_is_not_there_is_reported():
    with pytest.warns(UserWarning, match="no scope 'bloc'.*'block', 'model'"):
        lb.with_policy(scoped, lb.Policy(compute="float16", scope="bloc"))(A)


@pytest.mark.parametrize("policy", [lb.Policy(), WIDE, lb.Policy(compute="float32")])
def test_a_policy_that_changes_nothing_compiles_to_the_plain_program(policy):
    def fun(a):
        return jnp.sum(lax.scan(lambda h, _: (jax.nn.relu(h @ a), None), a, length=4, unroll=2)[0])

    def operations(fun):
        text = jax.jit(fun).lower(A).compile().as_text()
        return sorted(re.findall(r"^ +(?:ROOT )?\S+ = (\S+ [\w-]+)\(", text, re.M))

    assert operations(lb.with_policy(fun, policy)) == operations(fun)
    assert operations(lb.with_policy(jax.grad(fun), policy)) == operations(jax.grad(fun))
    assert policy.explain(fun, A) == "The policy changes nothing."


@pytest.mark.slow
def test_policies_nest_with_other_transforms():
    x = np.float32([1e30, 1, -1e30])
    exactly = lb.Policy(accumulate="exact")
    inner = lb.with_policy(jnp.sum, lb.Policy(compute="bfloat16"))
    assert lb.with_policy(inner, exactly)(x) == 1
    assert lb.upcast(lb.with_policy(jnp.sum, exactly), "float64")(x) == 1
    assert lb.with_policy(lb.upcast(jnp.sum), exactly)(x) == 1
    assert lb.doubledouble(lb.with_policy(jnp.sum, exactly))(x) == 1
    report = lb.audit(lb.with_policy(jnp.matmul, lb.Policy(compute="bfloat16")), blame=False)(A, B)
    same_floats(report.accurate, nearest(exact(A) @ exact(B), np.float32))
    assert 2 < report.digits < 3


@pytest.mark.parametrize(
    "options", [{"compute": "bf16"}, {"compute": "exact"}, {"accumulate": "int32"}]
)
def test_an_unknown_dtype_lists_the_choices(options):
    with pytest.raises(ValueError, match="choices are .*float32, bfloat16"):
        lb.Policy(**options)
