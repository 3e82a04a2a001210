import functools
import inspect
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import lastbit as lb
from oracle import exact

X = np.float32([1.001, 0.9985, 1.0021])


def expanded(x):
    """(x - 1)**3, written so that float32 keeps no digit near 1."""
    return x * x * x - 3 * x * x + 3 * x - 1


def horner(carry, coefficient, x):
    return carry * x + coefficient


def with_scan(x):
    step = lambda carry, c: (horner(carry, c, x), None)  # noqa: E731
    return lax.scan(step, 0 * x, jnp.float32([1, -3, 3, -1]))[0]


def with_while(x):
    coefficients = jnp.float32([1, -3, 3, -1])
    step = lambda s: (s[0] + 1, horner(s[1], coefficients[s[0]], x))  # noqa: E731
    return lax.while_loop(lambda s: s[0] < 4, step, (0, 0 * x))[1]


def with_indexing(x):
    powers = jnp.cumprod(jnp.stack([x, x, x]))
    terms = jnp.zeros(3).at[jnp.array([2, 1, 0])].add(powers * jnp.float32([3, -3, 1]))
    return terms[jnp.array([0, 1, 2])] @ jnp.ones(3) - 1


PROGRAMS = {
    "plain": expanded,
    "jit": jax.jit(expanded),
    "scan": with_scan,
    "cond": lambda x: lax.cond(x > 0, expanded, jnp.negative, x),
    "checkpoint": jax.checkpoint(expanded),
    "indexing": with_indexing,
}


def assert_right(result, derivative):
    distance = exact(X) - 1
    expected = [distance**3, 3 * distance**2, 6 * distance][derivative]
    np.testing.assert_allclose(
        result, expected.astype(float), rtol=2e-5 if not derivative else 2e-7
    )


def forward(fun):
    return lambda x: jax.jvp(fun, (x,), (jnp.ones_like(x),))[1]


def test_plain_jax_misses():
    for order, fun in enumerate((expanded, jax.grad(expanded))):
        with pytest.raises(AssertionError):
            assert_right(jax.vmap(fun)(X), order)


@pytest.mark.slow_except(
    "grad-plain", "grad-scan", "grad-cond", "forward-jit", "forward-checkpoint"
)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("differentiate", [jax.grad, forward])
def test_derivatives_inside_and_outside(name, differentiate):
    fun = PROGRAMS[name]
    assert_right(jax.jit(jax.vmap(differentiate(lb.doubledouble(fun))))(X), 1)
    assert_right(lb.doubledouble(jax.vmap(differentiate(fun)))(X), 1)


@pytest.mark.parametrize(
    "name", [n if n == "scan" else pytest.param(n, marks=pytest.mark.slow) for n in PROGRAMS]
)
def test_values_and_second_derivatives(name):
    fun = lb.doubledouble(PROGRAMS[name])
    assert_right(jax.vmap(fun)(X), 0)
    assert_right([jax.grad(jax.grad(fun))(x) for x in X], 2)
    assert_right(jax.vmap(jax.hessian(fun))(X), 2)


def test_while_loops():
    assert_right(jax.vmap(lb.doubledouble(with_while))(X), 0)
    assert_right(forward(lb.doubledouble(with_while))(X), 1)


def test_a_batched_loop_stops_for_each_element_by_its_tail():
    def steps(x, big):
        loop = lax.while_loop(lambda s: s[0] < big + 3, lambda s: (s[0] + x, s[1] + 1), (big, 0))
        return loop[1]

    counts = jax.vmap(lb.doubledouble(steps), (0, None))(np.float32([1, 0.5]), np.float32(1e20))
    np.testing.assert_array_equal(counts, [3, 6])


@pytest.mark.slow_except("checkpoint", "<lambda>0", "<lambda>3")
@pytest.mark.parametrize(
    "wrap",
    [
        jax.checkpoint,
        lambda f: lambda x: lax.scan(lambda c, _: (c, f(c)), x, length=1)[1][0],
        lambda f: lambda x: lax.scan(lambda c, _: (c, f(x)), 0, length=1)[1][0],
        lambda f: lambda x: lax.cond(x > 0, f, jnp.negative, x),
        lambda f: jax.checkpoint(lambda x: 2 * f(x) / 2),
    ],
)
def test_gradients_through_enclosing_control_flow(wrap):
    values, slopes = jax.vmap(jax.value_and_grad(wrap(lb.doubledouble(with_scan))))(X)
    assert_right(values, 0)
    assert_right(slopes, 1)


def test_linearize_and_transpose():
    _, linear = jax.linearize(lb.doubledouble(expanded), X)
    assert_right(linear(np.ones_like(X)), 1)
    assert_right(jax.linear_transpose(linear, X)(np.ones_like(X))[0], 1)


def test_a_closed_over_tracer():
    assert_right(jax.vmap(jax.grad(lambda x: lb.doubledouble(lambda: expanded(x))()))(X), 1)


@jax.custom_jvp
def by_jvp(x):
    return 0 * x


by_jvp.defjvp(lambda x, t: (by_jvp(*x), t[0] * expanded(*x)))


@jax.custom_vjp
def by_vjp(x):
    return 0 * x


by_vjp.defvjp(lambda x: (0 * x, x * x * x - 3 * x * x + 3 * x), lambda r, g: (g * (r - 1),))


@pytest.mark.parametrize("fun", [by_jvp, by_vjp])
def test_custom_derivatives_are_honoured_in_extended_precision(fun):
    assert_right(jax.vmap(jax.grad(lb.doubledouble(fun)))(X), 0)
    assert_right(jax.grad(lambda x: jax.vmap(lb.doubledouble(fun))(x).sum())(X), 0)
    assert_right(jax.vmap(lb.doubledouble(jax.grad(fun)))(X), 0)


def test_an_unused_output_adds_no_nan_to_a_gradient():
    fun = lb.doubledouble(lambda x: (2 * x, jnp.sqrt(x)))
    assert jax.grad(lambda x: fun(x)[0])(0.0) == 2


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_inputs(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    rows = np.float32([[1e20, 1, -1e20, i] for i in range(8)])
    with jax.set_mesh(mesh):
        x = jax.device_put(rows, NamedSharding(mesh, P("data")))
        sums, columns = lb.doubledouble(lambda x: (x.sum(1), x.sum(0)))(x)
        slopes = jax.grad(lb.doubledouble(lambda x: (x * x)[:, 1::2].sum()))(x)
        local = jax.shard_map(
            lb.doubledouble(lambda x: x.sum(1)), out_specs=P("data"), in_specs=P("data")
        )
        np.testing.assert_array_equal(jax.jit(local)(x), sums)
    np.testing.assert_array_equal(sums, np.arange(1, 9))
    np.testing.assert_array_equal(columns, rows.sum(0))
    np.testing.assert_array_equal(np.asarray(slopes)[:, 3], 2 * rows[:, 3])
    assert sums.sharding.spec == P("data")


def test_arguments_follow_jit():
    @lb.doubledouble(static_argnames="times")
    def scaled(tree, mode, times=2, *, fun=None):
        """The docstring."""
        return {"sum": fun(tree["x"]) * sum(range(times)), "count": tree["n"] + (mode == "more")}

    assert (scaled.__name__, scaled.__doc__) == ("scaled", "The docstring.")
    assert list(inspect.signature(scaled).parameters) == ["tree", "mode", "times", "fun"]
    assert scaled({"x": 2.0, "n": 1}, "more", 4, fun=jnp.square) == {"sum": 24, "count": 2}


def test_integers_and_keys_pass_through():
    def fun(key, x):
        key, other = jax.random.split(key)
        return jax.random.key_data(key), jax.random.bits(other, (2,)) >> 3, x > 0

    key = jax.random.key(0)
    jax.tree.map(np.testing.assert_array_equal, lb.doubledouble(fun)(key, X), fun(key, X))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit, jax.grad, jax.vmap])
def test_a_second_call_neither_traces_nor_compiles(outer):
    events = []
    listener = lambda name, *_, **__: events.append(name)  # noqa: E731
    fun = outer(lb.doubledouble(lambda x: (x * x).sum()))
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        fun(X)
        assert any("backend_compile" in name for name in events)
        events.clear()
        fun(X + 1)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not events


def test_wrapping_a_function_again_does_not_trace_it():
    traces = []
    fun = lambda x: (traces.append(x), x + 1)[1]  # noqa: E731
    assert [lb.doubledouble(fun)(x) for x in (1.0, 2.0)] == [2, 3]
    assert len(traces) == 1


def test_without_jit():
    with jax.disable_jit():
        assert_right(lb.doubledouble(with_scan)(X), 0)


def test_a_primitive_without_a_rule_names_its_line():
    def fun(a):
        return jax.scipy.linalg.hessenberg(a)

    line = fun.__code__.co_firstlineno + 1
    where = rf"`hessenberg` \(test_composition.py:{line}\)"
    with pytest.raises(lb.UnsupportedPrimitiveError, match=rf'(?s){where}.*"round".*float32'):
        jax.jit(lb.doubledouble(fun))(jnp.eye(2))
    with pytest.warns(UserWarning, match=where):
        result = lb.doubledouble(fun, unsupported="round")(jnp.eye(2))
    np.testing.assert_array_equal(result, np.eye(2))


def largest_fusion(fun, *args):
    text = jax.jit(fun).lower(*args).compile().as_text()
    return max(
        body.count("\n") for body in text.split("\n\n") if body.lstrip().startswith("%fused")
    )


def unrolled(x, step=horner):
    return functools.reduce(lambda carry, i: step(carry, 1 / 4, x), range(120), x)


@pytest.mark.parametrize(
    "fun",
    [
        lb.doubledouble(unrolled),
        lambda x: unrolled(lb.DoubleDouble(x)).to_array(),
        lambda x: unrolled(x, lb.doubledouble(horner)),
    ],
    ids=["transform", "class", "calls in a row"],
)
def test_long_chains_stay_in_small_fusions(fun):
    """Past 2,000 operations, a fusion's run time grows exponentially."""
    assert largest_fusion(fun, X / 2) < 2000
    expected = [unrolled(x, lambda a, c, x: a * x + Fraction(c)) for x in exact(X / 2)]
    np.testing.assert_allclose(jax.jit(fun)(X / 2), np.float64(expected), rtol=2e-7)
