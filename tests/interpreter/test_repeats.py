"""Unrolled Python loops, which are compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import lastbit as lb
from lastbit._arithmetics.extended import Extended
from oracle import error, exact

X = np.float32([0.3, -0.7, 0.99])
C = np.linspace(-1, 1, 101, dtype=np.float32)


def horner(x, c, steps=101):
    p = x
    for i in range(steps):
        p = p * x + C[i].item()
    return p


def indexed(x, c):
    p = x * x  # the first step's value is also one that every step reads
    square = p
    for i in range(101):
        p = p * square + c[100 - i]
    return p


def leapfrog(x, c):
    speed, count = x * 0, jnp.int32(0)
    for i in range(41):
        force = -jnp.where(x > 0, x, 0) * 0.1
        speed, count = speed + force, count + (x[0] > 0) * i
        x = x + speed * 0.3
    return x, force, count


def with_a_look_inside(x, c):
    for i in range(120):
        x = x * 0.9 + 0.1
        if i == 60:
            kept = x
    return x, kept


def two_steps_back(x, c):
    before, now = x * 0 + 1, x
    for _ in range(60):
        before, now = now, 1.9 * x * now - before
    return now


def with_other_parameters(x, c):
    for i in range(60):
        x = lax.integer_pow(x, 2 + (i == 30)) * 0.3 + 0.5
    return x


def gradient(x, c):
    return jax.grad(lambda x: horner(x, c, 50).sum())(x)


@pytest.mark.slow_except("indexed-*", "leapfrog-*")
@pytest.mark.parametrize(
    ("fun", "is_a_loop"),
    [
        (horner, True),
        (indexed, True),
        (leapfrog, True),
        (with_a_look_inside, True),
        (two_steps_back, True),
        (with_other_parameters, False),
        (gradient, False),
    ],
    ids=lambda x: getattr(x, "__name__", None),
)
def test_a_loop_gives_what_its_steps_give(fun, is_a_loop, monkeypatch):
    def compiled():
        lowered = jax.jit(lb.doubledouble(lambda *xs: fun(*xs), keep_tail=True)).lower(X, C)
        return "stablehlo.while" in lowered.as_text(), jax.tree.leaves(lowered.compile()(X, C))

    has_loop, results = compiled()
    monkeypatch.setattr(Extended, "rolls_loops", lambda _: False)
    jax.tree.map(np.testing.assert_array_equal, (has_loop, results), (is_a_loop, compiled()[1]))


def test_a_long_loop_is_accurate_and_no_longer_to_compile():
    def powers(steps):
        def fun(x):
            p = x
            for i in range(steps):
                p = p * x + (i + 1)
            return p

        return fun

    short, long = (jax.jit(lb.doubledouble(powers(n), keep_tail=True)) for n in (100, 1000))
    assert error(long(X[:1]), powers(1000)(exact(X[:1]))) < 10
    assert error(powers(1000)(X[:1]), powers(1000)(exact(X[:1]))) > 1000
    lines = [f.lower(X).as_text().count("\n") for f in (short, long)]
    assert lines[1] < 1.2 * lines[0]


def test_effects_keep_their_number(capsys):
    def fun(x):
        for i in range(50):
            x = x * 0.9 + 0.1
            jax.debug.print("{}", i, ordered=True)
        return x

    lb.doubledouble(fun)(X).block_until_ready()
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == list(map(str, range(50)))
