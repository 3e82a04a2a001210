"""Runs compiled programs in every way but a plain jitted call. Each loses `small` to `big`."""

import os

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import equinox as eqx  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

big, small = jnp.full(2, 1e8), jnp.ones(2)


def lowered(x, y, power):
    print("tracing lowered")
    return (x + y - x) ** power


def traced(x, y):
    return x + y - x


compiled = jax.jit(lowered, static_argnums=2).lower(big, small, 1).compile()
print(compiled(big, small), isinstance(compiled, jax.stages.Compiled), bool(compiled.as_text()))
like = jax.ShapeDtypeStruct((2,), "float32")
given = big + 0
print(jax.jit(traced, donate_argnums=0).trace(like, like).lower().compile()(given, small))
print(given.is_deleted())


def mapped(power, pair):
    print("tracing mapped")
    return {"total": lax.psum(pair["x"] + pair["y"] - pair["x"], "i") ** power}


parallel = jax.pmap(mapped, "i", static_broadcasted_argnums=0)
print([parallel(1, {"x": big, "y": small}) for _ in range(2)])


def scanned(carry, y):
    print("tracing scanned")
    return {"x": carry["x"]}, carry["x"] + y - carry["x"]


def counted(_, state):
    return {"y": big + state["y"] - big}


def repeated(state):
    return state[0] + 1, big + state[1] - big


def each(y):
    return big + y - big


print(lax.scan(scanned, {"x": big}, small), lax.fori_loop(0, 2, counted, {"y": small}))
print(lax.while_loop(lambda state: state[0] < 2, repeated, (0, small)), lax.map(each, small))


def differentiated(x, _):
    return x * x, None


print(jax.grad(lambda x: lax.scan(differentiated, x, length=2)[0])(1.5))


class Shift(eqx.Module):
    offsets: list
    name: str


@eqx.filter_jit
def filtered(model, x):
    print("tracing filtered")
    return Shift([x + model.offsets[0] - x], model.name)


print(filtered(Shift([small], "shift"), big).offsets)
# Libraries' own programs, which get no row.
print(eqx.filter_jit(jnp.cumsum)(small), jnp.searchsorted(small, 1.0), jax.pmap(jnp.exp)(small))
