"""Calls and control flow, which are the same in every arithmetic.

A custom derivative's primal is simply run: the carrier primitive differentiates
the user's program before it is interpreted.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, loops, order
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
}


def inlined_body(equation: _compat.Equation) -> _compat.Jaxpr | None:
    """The jaxpr of a plain call, which takes the equation's operands one for one."""
    name = _BODY_PARAMS.get(equation.primitive.name)
    if name is None:
        return None
    return _compat.closed(equation.params.get(name) or equation.params["jaxpr"])


def _inline(call: Call) -> Sequence[Value]:
    return call.interpret(inlined_body(call.site.equation), call.operands)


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

    def step(carry: list[Value], slices: list[Value]) -> tuple[list[Value], ...]:
        results = call.interpret(params["jaxpr"], [*constants, *carry, *slices])
        return tuple(_split(results, len(carry)))

    # Unrolling copies of a body that is many times the user's size only slows the compiler.
    final, stacked = loops.scan(
        step, initial, inputs, length=params["length"], reverse=params["reverse"]
    )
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

    def step(carry: list[Value]) -> list[Value]:
        results = call.interpret(params["body_jaxpr"], [*body_constants, *carry])
        if batched:
            return list(map(functools.partial(_choose, test(carry)), results, carry))
        return results

    results: list[Value] = loops.while_loop(lambda carry: jnp.any(test(carry)), step, initial)
    return results


def _cond(call: Call) -> Sequence[Value]:
    index, *operands = call.operands
    branches = [functools.partial(call.interpret, jaxpr) for jaxpr in call.params["branches"]]
    platforms = call.params.get("branches_platforms")
    if platforms is None:
        results: list[Value] = loops.switch(index, branches, operands)
        return results
    # A branch for another platform may not lower on this one, so it must stay marked.
    by_platform = {
        name: functools.partial(lambda branch, *xs: pack(branch(unpack(list(xs)))), branch)
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    results = unpack(lax.platform_dependent(*pack(operands), **by_platform))
    return results


def _linear_solve(call: Call) -> Sequence[Value]:
    *constants, right_hand_side = _split(call.operands, *call.params["const_lengths"])
    return call.interpret(call.params["jaxprs"].solve, [*constants[2], *right_hand_side])


def _shard_map(call: Call) -> Sequence[Value]:
    params = call.params
    body = _compat.closed(params["jaxpr"])
    mapped = jax.shard_map(
        lambda *operands: tuple(pack(call.interpret(body, unpack(operands)))),
        mesh=_compat.automatic(params["mesh"]),
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=False,
    )
    results: Sequence[Value] = unpack(mapped(*pack(call.operands)))
    return results


def _forward_mode_custom_vjp(call: Call) -> Sequence[Value]:
    raise TypeError(
        f"Forward-mode autodiff (jvp) cannot be applied to a custom_vjp function: {call.site}."
    )


CONTROL: dict[str, Handler] = dict.fromkeys(_BODY_PARAMS, _inline) | {
    "remat2": _checkpoint,
    "optimization_barrier": _barrier,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "custom_linear_solve": _linear_solve,
    "custom_lin": _forward_mode_custom_vjp,
    "shard_map": _shard_map,
}
