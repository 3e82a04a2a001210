"""The `upcast` transform."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.widened import Widened
from lastbit._formats import is_complex
from lastbit._formats.names import at_least, float_dtype
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape, per_function
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._transforms.number import keeping_tails
from lastbit._transforms.staging import extend


@per_function
def _traced_wide(get_fun: Callable[[], Callable[..., Any]]) -> Callable[..., Any]:
    """A function that traces the user's on wide arguments, so that its constants are wide too."""

    def upcast(shape: CallShape, floor: np.dtype, *values: Any) -> Any:
        flat = shape.flat(_compat.nestable(get_fun()))

        def widen(x: Any) -> Any:
            if not has_float_dtype(x) or jax.typeof(x).weak_type:
                return x
            return x.astype(jax.dtypes.canonicalize_dtype(at_least(x.dtype, floor)))

        def restore(result: Any, like: Any) -> Any:
            if jnp.shape(result) != like.shape:
                raise TypeError("A shape depends on a dtype's width.")
            return result if jnp.result_type(result) == like.dtype else result.astype(like.dtype)

        with _compat.tracing_literals():
            narrow, like = jax.make_jaxpr(flat, return_shape=True)(*values)
        try:
            return jax.tree.map(restore, flat(*map(widen, values)), like)
        except (TypeError, jax.dtypes.TypePromotionError):
            # It reads bits, or has narrow arrays of its own where JAX does not promote.
            results = jax.extend.core.jaxpr_as_fun(narrow)(*values)
            return jax.tree.unflatten(jax.tree.structure(like), results)

    upcast._compiler_options = _compat.compiler_options(get_fun())  # type: ignore[attr-defined]
    return upcast


def upcast(
    fun: Callable[..., Any] | None = None,
    to: Any = "float32",
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """Run `fun` in the dtype `to`, and round its results to the dtypes that it would have returned.

    Wider floats and other values are left alone. Inside, `astype` narrows no further than `to`.

    Args:
      fun: any function that `jax.jit` accepts. Without it, the result is a decorator.
      to: a real float dtype of 16 bits or more. "float64" works with x64 off.
      static_argnums, static_argnames: as in `jax.jit`.
    """
    floor = float_dtype(to, "to")
    if floor.itemsize < 2 or is_complex(floor):
        raise ValueError(
            f"to cannot be {floor}. The choices are float64, float32, bfloat16, float16."
        )
    statics = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if fun is None:
        return functools.partial(upcast, to=to, **statics)  # type: ignore[arg-type]
    splitter = ArgumentSplitter(fun, static_argnums, static_argnames)

    @functools.cache
    def staged(narrow: tuple[np.dtype, ...]) -> Callable[..., Any]:
        return extend(_traced_wide(fun), Widened(floor, argument_dtypes=narrow), None, (0, 1))

    @functools.wraps(fun, updated=())
    def widened(*args: Any, **kwargs: Any) -> Any:
        shape, values = splitter.split(args, kwargs)
        dtypes = {x.dtype for x in values if has_float_dtype(x) and not is_complex(x.dtype)}
        narrow = sorted((dtype for dtype in dtypes if at_least(dtype, floor) != dtype), key=str)
        return staged(tuple(narrow))(shape, floor, *values)

    return keeping_tails(widened, static_argnames, static_argnums)
