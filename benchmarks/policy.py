"""A training step under a policy beside the same casts by hand, and `lb.cast` beside `astype`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row

BATCH, WIDTH, VOCABULARY, LAYERS = 512, 256, 1024, 6


def perceptron(dot, spread, params, tokens):
    x = spread(lambda table: table[tokens], params["table"])
    for w, b in params["layers"]:
        x = layer(dot, spread, x, w, b)
    return jnp.mean(x.astype("float32") ** 2)


def stack(dot, spread, params, x):
    x, _ = lax.scan(lambda x, wb: (layer(dot, spread, x, *wb), None), x, params)
    return jnp.mean(x.astype("float32") ** 2)


def layer(dot, spread, x, w, b):
    return jax.nn.relu(dot(x, w) + spread(lambda b: jnp.broadcast_to(b, x.shape), b))


def as_written(copy, x):
    return copy(x)


def through_float32(copy, x):
    """A lookup or a broadcast whose gradient is added in float32."""
    return copy(x.astype("float32")).astype(x.dtype)


def to_bfloat16(x):
    return x.astype(jnp.bfloat16), 1.0


def to_float8(x):
    fraction, exponent = jnp.frexp(jnp.max(jnp.abs(x)))
    scale = jnp.ldexp(1.0, exponent - 9 + (fraction > 0.875))  # the largest value is 0.875 * 2**9
    # Kept as bytes: XLA's CPU backend converts a whole float8 stack on each step of a scan.
    return (x / scale).astype(jnp.float8_e4m3fn).view("uint8"), scale


def dot_by_hand(narrow):
    """A product with narrow factors, forward and backward. Each tensor is cast once."""

    def product(a, b, axes, dtype):
        x, y = (f.view(jnp.float8_e4m3fn) if f.dtype == "uint8" else f for f in (a[0], b[0]))
        wide = jnp.tensordot(x, y, axes, preferred_element_type="float32")
        return (wide * (a[1] * b[1])).astype(dtype)

    def forward(x, w):
        factors = narrow(x), narrow(w)
        return product(*factors, (1, 0), x.dtype), factors

    def backward(factors, cotangent):
        (x, w), g = factors, narrow(cotangent)
        return product(g, w, (1, 1), cotangent.dtype), product(x, g, (0, 0), cotangent.dtype)

    def dot(x, w):
        return forward(x, w)[0]

    dot = jax.custom_vjp(dot)
    dot.defvjp(forward, backward)
    return dot


# Each has the weights' dtype, the policy, and the product and the copy that match it by hand.
CASES = {
    "bfloat16 compute": ("float32", lb.Policy("bfloat16"), dot_by_hand(to_bfloat16), as_written),
    "float32 accumulate": (
        "bfloat16",
        lb.Policy(accumulate="float32"),
        dot_by_hand(to_bfloat16),
        through_float32,
    ),
    "float8 compute": ("float32", lb.Policy("float8_e4m3fn"), dot_by_hand(to_float8), as_written),
    "no change": ("float32", lb.Policy(accumulate="float32"), jnp.matmul, as_written),
}


def models(dtype, batch=BATCH):
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return jnp.asarray(rng.normal(0, scale, shape).astype(jnp.dtype(dtype)))

    gain = (2 / WIDTH) ** 0.5
    layers = [(normal(WIDTH, WIDTH, scale=gain), normal(WIDTH, scale=0.1)) for _ in range(3)]
    tokens = jnp.asarray(rng.zipf(1.2, batch) % VOCABULARY, "int32")
    yield perceptron, ({"table": normal(VOCABULARY, WIDTH), "layers": layers}, tokens)
    stacked = normal(LAYERS, WIDTH, WIDTH, scale=gain), normal(LAYERS, WIDTH, scale=0.1)
    yield stack, (stacked, normal(batch, WIDTH))


def steps(model, policy, dot, spread):
    """The step by hand, with `grad` outside the policy, and with `grad` inside it."""
    plain = functools.partial(model, jnp.matmul, as_written)
    return (
        jax.value_and_grad(functools.partial(model, dot, spread)),
        jax.value_and_grad(lb.with_policy(plain, policy)),
        lb.with_policy(jax.value_and_grad(plain), policy),
    )


def memory(program):
    sizes = program.memory_analysis()
    return sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def operations(program):
    return sorted(re.findall(r"^ +(?:ROOT )?\S+ = (\S+ [\w-]+)\(", program.as_text(), re.M))


def difference(results, expected):
    """The largest normwise difference of a leaf."""
    pairs = zip(*(map(np.float64, jax.tree.leaves(x)) for x in (results, expected)), strict=True)
    return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in pairs)


def compare(labels, funs, args):
    """A row for each function but the first, which is the one to match."""
    theirs, *ours = programs = [jax.jit(fun).lower(*args).compile() for fun in funs]
    base, *times = race(*(functools.partial(p, *args) for p in programs), rounds=15, budget=0.02)
    for label, program, time in zip(labels, ours, times, strict=True):
        row(
            *label,
            milliseconds(base),
            f"{time / base:.2f}",
            f"{memory(program) / memory(theirs):.2f}",
            f"{difference(program(*args), theirs(*args)):.1g}",
            "yes" if operations(program) == operations(theirs) else "no",
        )


def main():
    columns = ("time ratio", "memory ratio", "results differ by", "same operations")
    header("policy", "model", "grad", "by hand", *columns)
    for name, (dtype, *case) in CASES.items():
        for model, args in models(dtype):
            labels = [(name, model.__name__, where) for where in ("outside", "inside")]
            compare(labels, steps(model, *case), args)
    print()
    header("policy", "model", "memory ratio at a batch of 8,192")
    for name, (dtype, *case) in CASES.items():
        for model, args in models(dtype, 8192):
            theirs, ours = (jax.jit(f).lower(*args).compile() for f in steps(model, *case)[:2])
            row(name, model.__name__, f"{memory(ours) / memory(theirs):.2f}")
    print()
    header("lb.cast of a million float32", "astype", *columns)
    x = jnp.asarray(np.random.default_rng(0).standard_normal(10**6, np.float32))
    for dtype in ("bfloat16", "float16", "float8_e4m3fn"):
        casts = [lambda x, f=f, dtype=dtype: f(x, dtype) for f in (jnp.astype, lb.cast)]
        compare([(dtype,)], casts, (x,))
