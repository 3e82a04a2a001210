"""Calling a user's function under `jax.jit`, tracing it once for each signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit import _compat
from lastbit._audit.program import Program, Programs
from lastbit._interpreter.arguments import CallShape, per_function
from lastbit._reference.metrics import picked


class Caller:
    """Runs one function on flat inputs, and keeps what it has compiled."""

    def __init__(
        self, get_fun: Callable[[], Callable[..., Any]], get_outputs: Any = lambda: None
    ) -> None:
        def flat(shape: CallShape, *inputs: Any) -> Any:
            result = picked(get_outputs(), shape.flat(_compat.nestable(get_fun()))(*inputs))
            # An equinox model has such leaves, and `jax.jit` cannot return them.
            return jax.tree.map(lambda x: None if callable(x) or isinstance(x, str) else x, result)

        flat.__name__ = flat.__qualname__ = name_of(get_fun())  # for JAX's error messages
        options = dict(_compat.compiler_options(get_fun()))
        self._jitted = jax.jit(flat, static_argnums=0, compiler_options=options)
        self._programs = Programs()
        self._parts = per_function(lambda get_part: Caller(get_fun, get_part))

    def picking(self, outputs: Callable[[Any], Any] | None) -> "Caller":
        """The caller for a part of the result. It lasts only as long as `outputs` does."""
        return self if outputs is None else self._parts(outputs)

    def call(
        self, shape: CallShape, inputs: Sequence[Any], max_bytes: float | None = None
    ) -> tuple[Any, Program]:
        """The function's result, and the program that computed it."""
        require_concrete(inputs)
        program = self.program(shape, inputs)
        program.require_memory(max_bytes)
        with _compat.tracing_literals():
            value = self._jitted(shape, *inputs)
        require_concrete(jax.tree.leaves(value))
        return value, program

    def program(self, shape: CallShape, inputs: Sequence[Any]) -> Program:
        """The program for `inputs`, without running the function."""
        with _compat.tracing_literals():
            traced = self._jitted.trace(shape, *inputs)
        require_concrete(traced.jaxpr.consts)
        return self._programs.get(traced.jaxpr, traced.out_info)


caller_for = per_function(Caller)


def name_of(fun: Any) -> str:
    return getattr(fun, "__name__", None) or getattr(
        getattr(fun, "func", None), "__name__", type(fun).__name__
    )


def title_of(fun: Any) -> str:
    """The name with its transforms, such as `grad(loss)`, which JAX itself calls `loss`."""
    inner = getattr(fun, "__wrapped__", None)
    if inner is None or not (inspect.isfunction(fun) or isinstance(fun, jax.stages.Wrapped)):
        return name_of(fun)
    if inspect.isfunction(fun) and (transform := _compat.transform_of(fun)):
        return f"{transform}({title_of(inner)})"
    return title_of(inner) if name_of(inner) == name_of(fun) else name_of(fun)


def require_concrete(leaves: Sequence[Any]) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "An audit needs concrete values, so it cannot run under jit, grad or vmap. "
            "Put it outermost, as in lastbit.audit(jax.grad(fun))."
        )
