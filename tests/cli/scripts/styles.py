"""Uses `jax.jit` in many ways, and prints whatever an audit could disturb."""

import copy
import inspect
from functools import partial

import jax
import jax.numpy as jnp
from jax import jit
from jax.experimental import io_callback
from neighbour import halve

x = jnp.array([1.5, 2.5])
callbacks = []


@jax.jit
def cancel(x, y):
    """Loses y."""
    return x + y - x


@partial(jax.jit, static_argnums=1)
def power(x, n):
    return x**n


@jax.jit(static_argnames="how")
def scale(x, *, how):
    return {"up": 2.0, "down": 0.5}[how] * x


print(cancel(1e8, 1.0), cancel(1.0, 1.0), cancel(x, y=x))
print(power(x, 2), power(x, 3), power(x, 2), scale(x, how="up"))
print(cancel.__name__, cancel.__doc__, inspect.signature(cancel), callable(copy.deepcopy(cancel)))
print(cancel.lower(x, x).compile()(x, x), cancel.trace(x, x).jaxpr, cancel.eval_shape(x, x))
print(isinstance(cancel, jax.stages.Wrapped), hasattr(jax.grad(cancel), "lower"))


@jit
def noisy(x):
    print("tracing")
    jax.debug.print("running {}", x, ordered=True)
    io_callback(lambda x: callbacks.append(x), None, x)
    return x * x


@jit
def reads(x):
    return x + io_callback(lambda: print("reading") or jnp.float32(1), jax.typeof(x[0]))


for function in (noisy, noisy, reads):
    function(x).block_until_ready()
    jax.effects_barrier()
print("callbacks", len(callbacks))


@partial(jit, donate_argnums=0)
def update(state, rate):
    print("tracing update")
    return {"w": state["w"] * rate}


first = {"w": jnp.ones(100)}
second = update(first, 0.5)
third = update(second, 0.5)
print("deleted", first["w"].is_deleted(), second["w"].is_deleted(), third["w"][0])


class Model:
    @partial(jit, static_argnums=0)
    def apply(self, x):
        return x * x

    def __call__(self, x):
        return x + x


def cube(x):
    return x**3


print(Model().apply(x), jit(Model())(x), halve(x), jit(jnp.cumsum)(x))
gradient = jax.grad(cube)
print([jit(gradient)(v) for v in (1.0, 2.0, 3.0)])


@jit
def under_grad(x):
    print("tracing under_grad")
    return x * x


@jit
def inner(x):
    return x * x


@jit
def outer(x):
    return inner(x) + 1


@jit
def mapped(x):
    return x * x


@jit
def counts(x):
    return (x > 2).sum()


def closes(w):
    return jit(lambda x: print("tracing closure") or w * x)(2.0)


print(jax.grad(under_grad)(3.0), outer(x), jax.vmap(mapped)(x), counts(x), jax.grad(closes)(3.0))
counter = jax.new_ref(0.0)


@jit
def increments(x):
    counter[...] += 1
    return x * counter[...]


print(increments(x), counter[...])
