"""Calls and control flow, which are the same in every arithmetic.

A custom derivative's primal is simply run: `transformed_p` differentiates
the user's program before it is interpreted.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._formats import FLOAT32
from lastbit._interpreter import placement
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.mixing import as_factor, branch_formats, held_in, loop_formats, settled
from lastbit._words import Format, Words, loops, order
from lastbit._words.container import pack, unpack

Handler = Callable[[Call], Sequence[Value]]

_BODY_PARAMS = {
    "jit": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "composite": "jaxpr",
    "remat2": "jaxpr",
    "compute_on": "jaxpr",
}


def inlined_body(equation: _compat.Equation) -> _compat.Jaxpr | None:
    """The jaxpr of a plain call, which takes the equation's operands one for one."""
    name = _BODY_PARAMS.get(equation.primitive.name)
    if name is None:
        return None
    return _compat.closed(equation.params.get(name) or equation.params["jaxpr"])


def _inline(call: Call) -> Sequence[Value]:
    return call.interpret(inlined_body(call.site.equation), call.operands)


def _jit(call: Call) -> Sequence[Value]:
    given = placement.constrained(call, call.operands, call.params["in_shardings"])
    results = call.interpret(inlined_body(call.site.equation), given)
    return placement.constrained(call, results, call.params["out_shardings"])


def _compute_on(call: Call) -> Sequence[Value]:
    def body(*packed: Any) -> Any:
        return pack(call.interpret(inlined_body(call.site.equation), unpack(packed)))

    if not call.run.is_the_program:
        return _inline(call)
    return list(unpack(_compat.computed_on(call.params, body, pack(list(call.operands)))))


def _barrier(call: Call) -> Sequence[Value]:
    results: list[Value] = unpack(lax.optimization_barrier(pack(list(call.operands))))
    return results


def _checkpoint(call: Call) -> Sequence[Value]:
    recomputes = call.params["differentiated"] and call.params["prevent_cse"]
    operands = _barrier(call) if recomputes else call.operands
    return call.interpret(inlined_body(call.site.equation), operands)


def _split(values: Sequence[Value], *sizes: int) -> list[list[Value]]:
    edges = [0, *np.cumsum(sizes).tolist(), len(values)]
    return [list(values[start:stop]) for start, stop in zip(edges, edges[1:], strict=False)]


def _scan(call: Call) -> Sequence[Value]:
    params = call.params
    constants, initial, inputs = _split(call.operands, *_compat.scan_counts(params))

    site, arithmetic = call.site, call.arithmetic

    def first_step(carry: list[Value]) -> list[Value]:
        slices = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), inputs)
        return call.interpret(params["jaxpr"], [*constants, *carry, *slices])[: len(carry)]

    formats = loop_formats(call, first_step, initial)
    initial = held_in(initial, formats)

    # Packing a head that stands alone would store a tail of zeros for every step.
    counts = [x.count if isinstance(x, Words) and len(x.parts) == 1 else 0 for x in inputs]
    scanned = [x.head if count else x for x, count in zip(inputs, counts, strict=True)]

    def step(carry: list[Value], slices: list[Value]) -> Any:
        slices = [Words([x], n) if n else x for x, n in zip(slices, counts, strict=True)]
        results = call.interpret(params["jaxpr"], [*constants, *carry, *slices])
        carry, outputs = _split(results, len(initial))
        carry = held_in(carry, formats)
        outputs = settled(arithmetic, outputs, site.out_avals[len(carry) :])
        if factors := call.run.factors.get(site.key):
            pairs = zip(outputs, factors, strict=True)
            outputs = [as_factor(arithmetic, x) if is_factor else x for x, is_factor in pairs]
        return carry, outputs

    # Unrolling copies of a body that is many times the user's size only slows the compiler.
    options = {"length": params["length"], "reverse": params["reverse"]}
    if arithmetic.format(FLOAT32) == Format(FLOAT32, 1):
        options["unroll"] = params["unroll"]
    final, stacked = loops.scan(step, initial, scanned, **options)
    return [*final, *stacked]


def _choose(which: jax.Array, new: Value, old: Value) -> Value:
    which = lax.broadcast_in_dim(which, new.shape, tuple(range(which.ndim)))
    return (
        order.select(which, [old, new]) if isinstance(new, Words) else lax.select(which, new, old)
    )


def _while(call: Call) -> Sequence[Value]:
    params = call.params
    test_constants, body_constants, initial = _split(
        call.operands, params["cond_nconsts"], params["body_nconsts"]
    )
    # Under vmap the test is an array, and each element stops in its own time.
    batched = bool(params["cond_jaxpr"].out_avals[0].shape)

    def test(carry: list[Value]) -> Value:
        return call.interpret(params["cond_jaxpr"], [*test_constants, *carry])[0]

    def advance(carry: list[Value]) -> list[Value]:
        return call.interpret(params["body_jaxpr"], [*body_constants, *carry])

    formats = loop_formats(call, advance, initial)
    initial = held_in(initial, formats)

    def body(carry: list[Value]) -> list[Value]:
        results = held_in(advance(carry), formats)
        if batched:
            return list(map(functools.partial(_choose, test(carry)), results, carry))
        return results

    return list(loops.while_loop(lambda carry: jnp.any(test(carry)), body, initial))


def _cond(call: Call) -> Sequence[Value]:
    index, *operands = call.operands

    bodies = [functools.partial(call.interpret, jaxpr) for jaxpr in call.params["branches"]]
    formats = branch_formats(call, bodies, operands)

    def branch(body: Callable[..., Any], *packed: Any) -> Any:
        return pack(held_in(body(unpack(packed)), formats))

    branches = [functools.partial(branch, body) for body in bodies]
    platforms = call.params.get("branches_platforms")
    if platforms is None:
        chosen = lax.switch(index, branches, *pack(operands))
    else:  # a branch for another platform may not lower on this one, so it must stay marked
        pairs = zip(platforms, branches, strict=True)
        by_platform = {name: fun for names, fun in pairs for name in names or ["default"]}
        chosen = lax.platform_dependent(*pack(operands), **by_platform)
    return list(unpack(chosen))


def _linear_solve(call: Call) -> Sequence[Value]:
    *constants, right_hand_side = _split(call.operands, *call.params["const_lengths"])
    return call.interpret(call.params["jaxprs"].solve, [*constants[2], *right_hand_side])


def _shard_map(call: Call) -> Sequence[Value]:
    params = call.params

    def on_device(*packed: Any) -> Any:
        return tuple(pack(call.interpret(_compat.closed(params["jaxpr"]), unpack(packed))))

    mapped = jax.shard_map(
        on_device,
        mesh=_compat.automatic(params["mesh"]),
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )
    return list(unpack(mapped(*pack(call.operands))))


def _forward_mode_custom_vjp(call: Call) -> Sequence[Value]:
    raise TypeError(
        f"Forward-mode autodiff (jvp) cannot be applied to a custom_vjp function: {call.site}."
    )


CONTROL: dict[str, Handler] = dict.fromkeys(_BODY_PARAMS, _inline) | {
    "jit": _jit,
    "compute_on": _compute_on,
    "remat2": _checkpoint,
    "optimization_barrier": _barrier,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "custom_lin": _forward_mode_custom_vjp,
    "shard_map": _shard_map,
}
