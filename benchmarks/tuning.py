"""`repair` and `tune`: on a network with a bad normalisation, a transformer and a Llama."""

import re
import runpy
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import lastbit as lb
from benchmarks.timing import header, milliseconds, race, row, seconds

PROGRAMS = Path(__file__).parents[2] / "shared" / "cases" / "user_programs.py"
LLAMA = PROGRAMS.with_name("llama.py")
COMPILATIONS = []


def network(weights, x):
    for i, w in enumerate(weights):
        if i == 0:  # the inputs are far from zero, and this variance takes one pass
            mean = jnp.mean(x, -1, keepdims=True)
            x = (x - mean) * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) - mean * mean)
        else:
            x = jax.nn.standardize(x, algorithm="stable")
        x = jax.nn.gelu(x @ w)
    return x


def searched(search, *args):
    """The plan, and the seconds and the compilations that it took."""
    jax.clear_caches()
    COMPILATIONS.clear()
    started = time.perf_counter()
    return search(*args), f"{time.perf_counter() - started:.0f} s", sum(COMPILATIONS)


def repairs():
    rng = np.random.default_rng(0)
    x = jnp.asarray(100 + rng.standard_normal((512, 512), np.float32))
    header("layers", "digits", "search", "compilations", "plain", "repaired", "float64", "pairs")
    for layers in (4, 16):
        weights = list(jnp.asarray(rng.standard_normal((layers, 512, 512), np.float32) / 22))
        plan, *cost = searched(lb.repair(network, digits=5), weights, x)
        ways = [
            network,
            plan.apply(network),
            lb.upcast(network, "float64"),
            lb.doubledouble(network),
        ]
        plain, *others = race(*(partial(jax.jit(f), weights, x) for f in ways), rounds=9)
        digits = f"{lb.audit(network, blame=False)(weights, x).digits:.1f} to {plan.digits:.1f}"
        row(layers, digits, *cost, milliseconds(plain), *(f"{t / plain:.2f}" for t in others))


def narrow_share(fun, *args):
    """Of the matrix products in the lowered program, by their multiplications."""
    text, totals = jax.jit(fun).lower(*args).as_text(), {True: 0, False: 0}
    pattern = r"dot_general.*contracting_dims = \[(.*?)\].*: \(tensor<(\S*)>, .*-> tensor<(\S*)>"
    for summed, left, result in re.findall(pattern, text):
        *shape, dtype = left.split("x")
        sizes = [shape[int(i)] for i in re.findall(r"\d+", summed)] + result.split("x")[:-1]
        totals[dtype == "bf16"] += np.prod(list(map(int, sizes)))
    return totals[True] / sum(totals.values())


def tunings():
    fun, args = runpy.run_path(str(PROGRAMS))["w_transformer"]()
    rng = np.random.default_rng(0)

    def fresh():
        return args[0], jnp.asarray(rng.integers(0, 32, args[1].shape), jnp.int32)

    header("asked", "plan", "10 fresh batches", "products narrow", "search", "compilations", "time")
    for digits in (1.5, 2):
        search = lb.tune(fun, digits=digits, samples=[fresh() for _ in range(3)])
        plan, *cost = searched(search, *args)
        tuned = plan.apply(fun)
        audit = lb.audit(tuned, blame=False)
        least = min(output.digits for _ in range(10) for output in audit(*fresh()).outputs)
        before, after = race(*(partial(jax.jit(f), *args) for f in (fun, tuned)))
        share = f"{narrow_share(tuned, *args):.0%}"
        row(digits, f"{plan.digits:.2f}", f"{least:.2f}", share, *cost, f"{after / before:.2f}")


def llama():
    model = runpy.run_path(str(LLAMA))
    header("task", "KL", "lines changed", "first call", "search over it", "time over plain")
    for search, dtype, start, faults in (
        (lb.repair, "bfloat16", 4000, ("rope",)),
        (lb.tune, "float32", 0, ()),
    ):
        fun = partial(model["forward"], faults=faults)
        args = model["load"](dtype=dtype), *model["prompt"](start=start)
        jax.clear_caches()
        first = seconds(partial(plain := jax.jit(fun), *args))
        started = time.perf_counter()
        plan = search(fun, metric="kl", tolerance=0.01)(*args)
        cost = (time.perf_counter() - started) / first
        before, after = race(
            partial(plain, *args), partial(jax.jit(plan.apply(fun)), *args), rounds=15
        )
        figures = re.search(r"kl: (.*),", str(plan))[1]
        row(
            search.__name__,
            figures,
            len(plan.changes),
            milliseconds(first),
            f"{cost:.0f}",
            f"{after / before:.2f}",
        )


def main():
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: COMPILATIONS.append(event.endswith("backend_compile_duration"))
    )
    repairs()
    print()
    if PROGRAMS.exists():
        tunings()
        print()
        llama()
    else:
        print(f"The transformer and the Llama are left out: they need flax, optax and {PROGRAMS}.")
