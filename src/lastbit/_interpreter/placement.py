"""Keeping what a program says of where its arrays live: their devices and their memory."""

from collections.abc import Sequence
from typing import Any

import jax

from lastbit import _compat
from lastbit._interpreter.arithmetic import Call, Value, has_float_dtype, leave
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.sites import sites_of
from lastbit._words import Words


def _as_it_is(x: Any) -> Any:
    return x


def constrained(call: Call, values: Sequence[Value], shardings: Sequence[Any]) -> list[Value]:
    """The operands or the results of a `jax.jit`, in the shardings that it states."""

    def placed(x: Value, sharding: Any) -> Value:
        if not call.run.is_the_program or not _compat.is_stated(sharding):
            return x
        return jax.jit(_as_it_is, out_shardings=_compat.left_to_compiler(sharding))(x)

    return list(map(placed, values, shardings))


def device_put(call: Call) -> Sequence[Value]:
    def placed(x: Value, target: Any) -> Value:
        is_idle = not call.run.is_the_program or target is None
        return x if is_idle else jax.device_put(x, _compat.left_to_compiler(target))

    return list(map(placed, call.operands, call.params["devices"]))


def left_in_place(value: Value, aval: Any) -> Any:
    """`leave`, for a result that may be in the host's memory, where nothing can round it."""
    space = getattr(aval, "memory_space", None)
    if space is not jax.memory.Space.Host or not isinstance(value, Words):
        return leave(value, aval)
    if value.dtype == aval.dtype and len(value.parts) <= 2:
        return value.head
    return jax.device_put(leave(jax.device_put(value, jax.memory.Space.Device), aval), space)


@_compat.weakref_lru_cache
def require_reduced(jaxpr: _compat.Jaxpr, is_transposed: bool = False) -> None:
    """Rules leave sharding to the compiler, which would add unreduced terms a second time.

    The cotangent of a `reduced` value is unreduced.
    """
    for site in sites_of(jaxpr):
        avals = filter(has_float_dtype, site.in_avals + site.out_avals)
        if any(_compat.is_unreduced(a.to_ct_aval() if is_transposed else a) for a in avals):
            raise UnsupportedPrimitiveError(
                f"{site} needs an unreduced sharding, which lastbit cannot run.\nUse shardings "
                "that are neither `reduced` nor `unreduced` inside the transformed function."
            )
