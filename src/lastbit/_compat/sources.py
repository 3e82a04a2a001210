"""Where an equation came from: its frames, its scopes, and JAX's own functions."""

import os
from collections.abc import Iterator
from typing import Any

from jax._src import core, source_info_util

from lastbit._compat.programs import Equation, Jaxpr, rewritten

user_frames: Any = source_info_util.user_frames
user_context: Any = source_info_util.user_context
_JAX_SOURCE = os.path.dirname(core.__file__) + os.sep


def jax_source_file(equation: Equation) -> str:
    """Where in `jax._src` the function that `equation` calls is defined; "" for any other."""
    body = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
    source = getattr(getattr(body, "debug_info", None), "func_src_info", "")
    return source.partition(_JAX_SOURCE)[2].replace(os.sep, "/")


def jax_function_name(equation: Equation) -> str | None:
    """The name of the function of JAX's own that `equation` calls, if it calls one.

    The parts that autodiff splits a function into keep its name, but not its arguments' names.
    """
    if equation.primitive.name == "call_hi_primitive":  # JAX 0.12
        kind = type(equation.params["_prim"])
        return kind.__name__ if kind.__module__.startswith("jax.") else None
    if equation.primitive.name not in ("jit", "custom_jvp_call") or not jax_source_file(equation):
        return None
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    is_part = equation.primitive.name == "jit" and body.debug_info.arg_names is None
    return None if is_part else str(body.debug_info.func_name)


def scope_names(equation: Equation) -> list[str]:
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def all_frames(traceback: Any) -> Iterator[Any]:
    """As `user_frames`, with JAX's own."""
    return (
        map(source_info_util.raw_frame_to_frame, *traceback.raw_frames()) if traceback else iter(())
    )


def without_sources(jaxpr: Jaxpr) -> Jaxpr:
    """For a jaxpr that stands in for a site, whose lines and scopes are then the only ones."""
    return rewritten(jaxpr, lambda e: e.replace(source_info=source_info_util.new_source_info()))


def in_scope(equation: Equation, name: str) -> Equation:
    """`equation` as if traced in one more `jax.named_scope`, which autodiff and vmap pass on."""
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(name)))
