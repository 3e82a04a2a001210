"""The engine's reference and budget, through each kind of control flow."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from lastbit._audit.blame import examiner
from lastbit._engine import blocks, chains, products
from lastbit._engine.backward import tape
from lastbit._engine.shadow import Shadow
from lastbit._engine.subject import Subject
from lastbit._reference import reference

f32, bf16 = np.float32, jnp.bfloat16
RNG = np.random.default_rng(0)


@pytest.fixture
def attributions(monkeypatch):
    """The signed shares, before a report scales them to add up."""
    found, follow = [], examiner.follow

    def recorded(case, run, attribution, has_flips):
        follow(case, run, attribution, has_flips)
        found.append([seen.share for seen in attribution.sites])

    monkeypatch.setattr(examiner, "follow", recorded)
    return found


def step(x, w):
    return x * w + jnp.sin(x) / 8


def scanned(x, ws, reverse=False):
    return lax.scan(lambda x, w: (step(x, w), x * w), x, ws * 0.99, reverse=reverse)


def counted(x, ws):
    def body(state):
        return state[0] + 1, step(state[1], ws[state[0] % len(ws)])

    return lax.while_loop(lambda state: state[0] < len(ws), body, (0, x))[1]


def nested(x, ws):
    def outer(x, w):
        x = lax.cond(w > 0.9, step, lambda x, w: x / w * 0.8, x, w)
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1], w)), (0, x))[
            1
        ], ()

    return lax.scan(outer, x, ws)[0]


def only_moving(x, ws):
    def swap(x, w):
        return lax.cond(w > 0.95, jnp.flip, lambda x: x, x)

    def outer(x, w):
        return lax.cond(w > 0.9, swap, lambda x, w: x, step(x, w), w), ()

    return lax.scan(outer, x, ws)[0]


def batched(x, ws):
    def one(x, count):
        return lax.while_loop(
            lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[1], ws[0])), (0, x)
        )

    return jax.vmap(one)(x, jnp.arange(len(x)) + len(ws))[1]


def mapped(x, ws):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",))

    def local(x, ws):
        x = scanned(x, ws)[0]
        return x * lax.psum(jnp.sum(x * x), "i")

    return jax.shard_map(local, mesh=mesh, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))(
        x, ws
    )


def disagreeing(x, ws):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("i",))

    def local(x):
        return lax.cond(lax.axis_index("i") > 1, jnp.exp, jnp.tanh, x * 1.1) * 0.7

    return jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(x)


PROGRAMS = {
    "scan": scanned,
    "reverse scan": lambda x, ws: scanned(x, ws, reverse=True),
    "gradient of a scan": jax.grad(lambda x, ws: scanned(x, ws)[1].sum(), (0, 1)),
    "while": counted,
    "nested": nested,
    "branches that only move": only_moving,
    "batched while": batched,
    "shard_map": mapped,
    "devices that disagree": disagreeing,
    "checkpoint and solve": lambda x, ws: jnp.linalg.solve(
        jnp.eye(8) + jnp.outer(x, x) / 9, jax.checkpoint(step)(x, ws[0])
    ),
}


@pytest.mark.slow_except("*-short", "scan-long", "while-long")
@pytest.mark.parametrize("steps", [5, 700], ids=["short", "long"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_reference_is_float64_s_and_the_shares_add_up(name, steps, attributions):
    args = f32(RNG.uniform(0.5, 1.5, 8)), f32(RNG.uniform(0.8, 1.0, steps))
    report = lb.audit(PROGRAMS[name])(*args)
    with jax.enable_x64(True):
        expected = jax.tree.leaves(jax.jit(PROGRAMS[name])(*map(np.float64, args)))
    for found, wanted in zip(jax.tree.leaves(report.accurate), expected, strict=True):
        np.testing.assert_allclose(found, np.asarray(wanted), rtol=6.1e-8, atol=1e-37)
    assert report.verdict in ("accurate", "expected")
    assert sum(attributions[0]) == pytest.approx(1, abs=1e-4)


def test_the_shares_are_those_of_exact_arithmetic():
    def fun(x, y):
        product = x * y
        total = product + x
        return total * 3

    x, y = f32(RNG.uniform(1, 2, (2, 50)))
    first, second, third = x * y, x * y + x, (x * y + x) * f32(3)
    a, b, p, t, r = (
        np.array([Fraction(float(v)) for v in z]) for z in (x, y, first, second, third)
    )
    own = {"product": 3 * (p - a * b), "total": 3 * (t - p - a), "return": r - 3 * t}
    error = r - 3 * (a * b + a)
    expected = {name: float(part @ error / (error @ error)) for name, part in own.items()}
    found = {line.source.split()[0]: line.share for line in lb.audit(fun)(x, y).lines}
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("steps", [60, 3000])
def test_what_is_computed_again_gives_the_same_shares(steps, monkeypatch, attributions):
    args = f32(RNG.uniform(0.5, 1.5, 8)), f32(RNG.uniform(0.8, 1.0, steps))
    lb.audit(lambda *args: scanned(*args))(*args)
    monkeypatch.setattr(blocks, "_SEGMENT", 1)
    for name in ("_TAPE_BYTES", "_MARK_BYTES", "_BUFFER_BYTES"):
        monkeypatch.setattr(tape, name, 0)
    lb.audit(lambda *args: scanned(*args))(*args)
    np.testing.assert_allclose(*attributions, atol=1e-6)


def test_a_fault_at_one_step_of_a_long_loop_is_found_there():
    def each(x):
        squared = x * x
        return x * lax.rsqrt(squared)

    x = np.full(5000, 1.5, np.float16)
    x[3777] = 300
    (finding,) = lb.audit(lambda x: lax.map(each, x))(x).findings
    assert (finding.kind, finding.source, finding.iteration) == (
        "overflow",
        "squared = x * x",
        3777,
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_a_huge_product_is_taken_in_blocks(transposed, monkeypatch, attributions):
    monkeypatch.setattr(products, "_HUGE", 1000)
    x, w = RNG.normal(size=(2, 3, 70)).astype(bf16), RNG.normal(size=(70, 1001)).astype(bf16)
    fun = lambda x, w: (x * x) @ (w.T if transposed else w)  # noqa: E731
    report = lb.audit(fun)(x, w.T if transposed else w)
    true = np.float64(x) ** 2 @ np.float64(w)
    np.testing.assert_allclose(np.float64(report.accurate), true, rtol=2.0**-8)
    square, product = attributions[0]
    assert square + product == pytest.approx(1, abs=1e-5) and 0.3 < square < 0.7


def test_compilations_follow_the_distinct_kernels_and_not_the_sites():
    def compilations(layers, width):
        def fun(x, w):
            for _ in range(layers):
                x = x + jnp.tanh(x @ w) / 9
            return x

        seen = []

        def listener(event, *_, **__):
            seen.append(event.endswith("backend_compile_duration"))

        args = f32(RNG.normal(size=(3, width))), f32(RNG.normal(size=(width, width)) / 9)
        jax.monitoring.register_event_duration_secs_listener(listener)
        assert lb.audit(fun)(*args).lines
        jax.monitoring.unregister_event_duration_listener(listener)
        return sum(seen)

    assert 0 < compilations(40, 13) <= compilations(3, 11)


@pytest.mark.slow
def test_short_loops_inside_short_loops_are_compiled(monkeypatch, attributions):
    def solve(x, w):
        return counted(x, jnp.full(100, w)), ()

    computed, compute = [], Shadow.compute
    monkeypatch.setattr(Shadow, "compute", lambda *args: computed.append(1) or compute(*args))
    args = f32(RNG.uniform(0.5, 1.5, 8)), f32(RNG.uniform(0.8, 1.0, 150))
    lb.audit(lambda x, ws: lax.scan(solve, x, ws)[0])(*args)
    assert len(computed) < 150 * 100 and sum(attributions[0]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("scale", "offset", "width"),
    [(1, 0, "float64"), (2.0**-110, 0, "float64"), (1, 2.0**60, "float64 pairs")],
    ids=["ordinary", "one row near float32's end", "one row that float64 loses"],
)
def test_a_huge_result_is_checked_row_by_row(scale, offset, width, monkeypatch):
    def fun(ws, x, offsets):
        return lax.map(lambda row: jnp.outer(row[0], x) + row[1] - row[1], (ws, offsets))

    ws, x = RNG.uniform(1, 2, (3, 512)), RNG.uniform(1, 2, 256).astype(bf16)
    args = (ws * [[1], [scale], [1]]).astype(bf16), x, np.array([0, offset, 0], bf16)
    monkeypatch.setattr(reference, "HUGE", 1000)
    report = lb.audit(fun, blame=False)(*args)
    assert report.trusted and report._diagnosis.reference == width
    true = np.float32(args[0])[:, :, None] * np.float32(x)  # which is exact
    np.testing.assert_array_equal(np.float32(report.accurate), np.float32(true.astype(bf16)))


@pytest.mark.slow
def test_keys_and_random_draws_pass_through_a_long_loop():
    def walk(key, x):
        def move(state, _):
            key, own = jax.random.split(state[0])
            return (key, state[1] * 0.9 + jax.random.normal(own, ())), own

        return lax.scan(move, (key, x), length=500)

    report = lb.audit(walk)(jax.random.key(0), f32(1))
    assert report.verdict == "accurate" and (report.value[1] == report.accurate[1]).all()


def test_a_block_is_cut_between_its_layers_and_not_where_they_are_wide(monkeypatch):
    def layers(x):
        for _ in range(4):
            x = jnp.sin(jnp.outer(x, x)).sum(0)
        return x

    monkeypatch.setattr(blocks, "_SEGMENT", 3000)
    block = Subject(jax.make_jaxpr(layers)(np.ones(64, f32))).graph.block
    assert [block.schedule[cut - 1].site.name for cut in block.cuts[1:]] == ["reduce_sum"] * 3


def test_the_tape_keeps_no_attention_matrix_of_a_long_input(monkeypatch):
    monkeypatch.setattr(chains, "TILE", 1 << 40)  # as on an accelerator

    def layers(x):
        for _ in range(20):
            x = jax.nn.softmax(x @ x.T / 8) @ x
        return x

    tokens = jax.ShapeDtypeStruct((8192, 64), f32)
    block = Subject(jax.make_jaxpr(layers)(tokens)).graph.block
    kept = [block.schedule[cut - 1].sizes for cut in block.cuts[1:]]
    assert kept == [[tokens.size]] * 19
