"""NumPy must give what XLA gives, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lastbit._engine.host import host_program
from lastbit._words import Words
from lastbit._words.matmul import matmul

MOVES = {
    "broadcast": lambda x, i: jnp.broadcast_to(x[:, None], (6, 300, 4)),
    "reshape": lambda x, i: lax.reshape(x, (4, 6), (1, 0)),
    "slices": lambda x, i: (x[1::2, ::-1], x.T[1], *jnp.split(x, [1, 4]), *jnp.unstack(x)),
    "joins": lambda x, i: (jnp.concatenate([x, x], 1), jnp.stack([x, x], 1)),
    "pad": lambda x, i: lax.pad(x, x[0, 0], [(1, 2, 1), (0, 1, 2)]),
    "cropping pad": lambda x, i: lax.pad(x, x[0, 0], [(-1, 0, 0), (0, 1, 0)]),
    "window past the end": lambda x, i: lax.dynamic_slice(x, (i[0] + 9, i[1]), (2, 3)),
    "update past the end": lambda x, i: lax.dynamic_update_slice(x, x[:2, :3], (i[0] + 9, i[1])),
    "select": lambda x, i: (lax.select_n(i[0] % 3, x, x[::-1], -x), jnp.where(x != x, x[0], x)),
    "arithmetic": lambda x, i: (x + x[::-1], x - x[0], x * x[:, :1]),
    "casts": lambda x, i: [x.astype(name) for name in ("bfloat16", "float32", "float64", "int32")],
    "logical shifts": lambda x, i: [lax.shift_right_logical(i, np.int32(n)) for n in (1, 32)],
    "integers": lambda x, i: (i * 2**30 + 7, i >> 1, i << 31, ~i ^ 5, abs(-i), i.astype("uint8")),
}


@pytest.mark.parametrize("name", MOVES)
def test_the_bits_are_xla_s(name, dtype):
    x = np.random.default_rng(0).uniform(1, 9, (6, 4)) * [1, -1, 1, -1]
    x[2] = [np.nan, np.inf, -0.0, 0.0]
    with jax.enable_x64(True):
        args = x.astype(dtype), np.int32([1, -3, 2**31 - 1])
        program = host_program(jax.make_jaxpr(MOVES[name])(*args), False, True)
        expected = jax.tree.leaves(jax.jit(MOVES[name])(*args))
        for found, wanted in zip(program(args), expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            found, wanted = np.float64(found), np.float64(np.asarray(wanted))
            np.testing.assert_array_equal(found, wanted)
            assert (np.signbit(found) == np.signbit(wanted))[found == 0].all()


@pytest.mark.parametrize("words", [2, 4])
def test_a_multi_word_product_has_xla_s_bits(words, x64):
    def product(a, b):
        return matmul(Words([a], words), Words([b], words)).parts

    rng = np.random.default_rng(0)
    args = rng.normal(size=(1, 3, 40)), rng.normal(size=(1, 40, 1))
    program = host_program(jax.make_jaxpr(product)(*args), True, True)
    np.testing.assert_array_equal(program(args), jax.jit(product)(*args))


@pytest.mark.parametrize("name", ["bfloat16", "float32", "float64"])
def test_subnormals_are_left_to_xla(name, x64):
    tiny = np.array([jnp.finfo(name).tiny], name)
    product = host_program(jax.make_jaxpr(jnp.multiply)(tiny, tiny), False, True)
    for operands in ((tiny / 4, np.array([2.0**40], name)), (tiny, np.array([0.3], name))):
        with pytest.raises(FloatingPointError):
            product([np.asarray(x).astype(name) for x in operands])
    assert product([tiny, tiny * 0])[0] == 0
