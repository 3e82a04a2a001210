"""Random programs, whose values reach past float64's range, against mpmath."""

import operator
import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lastbit as lb

mp = mpmath.MPContext()
mp.prec = 12_000  # the values stay between 2**-5000 and 2**5000


def each(fun):
    return np.vectorize(fun, otypes=[object])


def both(fun):
    return fun, fun


def of_the_first(ours, theirs):
    return lambda x, _: ours(x), lambda x, _: each(theirs)(x)


# Each takes two vectors of three elements to another. The first is JAX's, the second mpmath's.
STEPS = {
    "add": both(operator.add),
    "subtract": both(operator.sub),
    "multiply": both(operator.mul),
    "divide": both(operator.truediv),
    "cube": both(lambda x, _: x**3),
    "plus one": both(lambda x, _: x + 1),
    "reverse": both(lambda x, _: x[::-1]),
    "cumsum": both(lambda x, _: x.cumsum()),
    "cumprod": both(lambda x, _: x.cumprod()),
    "times prod": both(lambda x, y: x * y.prod()),
    "less mean": both(lambda x, y: x - y.sum() / 3),
    "matrix": both(lambda x, y: (x[:, None] - y) @ x),
    "exp": of_the_first(jnp.exp, mp.exp),
    "log": of_the_first(lambda x: jnp.log(abs(x)), lambda x: mp.log(abs(x))),
    "sqrt": of_the_first(lambda x: jnp.sqrt(abs(x)), lambda x: mp.sqrt(abs(x))),
    "sigmoid": of_the_first(jax.nn.sigmoid, lambda x: 1 / (1 + mp.exp(-x))),
    "tanh": of_the_first(jnp.tanh, mp.tanh),
}
programs = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 5)), min_size=2, max_size=6
)


def vectors(dtype):
    """Of any size; or near where exp leaves float64's range."""
    top = np.finfo(dtype).maxexp - 30
    powers = st.one_of(st.integers(-top, top), st.integers(8, 10), st.integers(-3, 3))
    numbers = st.builds(np.ldexp, st.sampled_from([1.0, -1.0, 1.1, -1.3, 1.7]), powers)
    return st.lists(numbers, min_size=3, max_size=3).map(lambda xs: np.array(xs, dtype))


def run(program, side, values, check=lambda name, x: None):
    """Each step reads the last value, and an earlier one."""
    for name, earlier in program:
        check(name, values[-1])
        values = [*values, STEPS[name][side](values[-1], values[earlier % len(values)])]
    check("", values[-1])
    return values[-1]


def require_tractable(name, x):
    limit = 3000 if name in ("exp", "sigmoid", "tanh") else mp.ldexp(1, 5000)
    assume(all(mp.ldexp(1, -5000) < abs(element) < limit for element in x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_audit_is_right_or_says_that_it_is_not(dtype):
    info, seen = np.finfo(dtype), set()

    @settings(max_examples=250)
    @given(programs, vectors(dtype), vectors(dtype))
    def check(program, x, y):
        exact = [each(mp.mpf)(v.astype(float)) for v in (x, y)]
        try:
            true = run(program, 1, exact, require_tractable)
        except ZeroDivisionError:
            assume(False)
        with jax.enable_x64(dtype is np.float64), np.errstate(over="ignore"):
            report = lb.audit(lambda *xs: run(program, 0, xs), blame=False)(x, y)
            rounded = np.array(list(map(float, true))).astype(dtype)
        named = re.search(r"may be off there by up to (\S+),", str(report))
        bounds = {"rtol": 2 * info.eps, "atol": max(info.tiny, float(named[1]) if named else 0)}
        if not report.trusted:
            seen.add("range" if "even float64" in str(report) else "untrusted")
            return
        np.testing.assert_allclose(np.asarray(report.accurate), rounded, **bounds)
        seen.add("plain misses" if not np.allclose(report.value, rounded, **bounds) else "right")

    check()
    assert seen >= {"right", "plain misses", "range"}
