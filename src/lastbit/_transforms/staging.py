"""Turning a Python function into a call of `transformed_p`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit import _compat
from lastbit._arithmetics.extended import Extended
from lastbit._interpreter import transformed
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape, per_function
from lastbit._interpreter.arithmetic import Arithmetic, has_float_dtype
from lastbit._interpreter.layout import flatten, group
from lastbit._interpreter.mixing import Mixed
from lastbit._interpreter.self_check import require_sound_jax
from lastbit._transforms.stored import Stored


def _stage(
    fun: Callable[..., Any],
    shape: CallShape,
    arithmetic: Arithmetic,
    wrap: type[Stored] | None,
    values: Sequence[Any],
) -> Any:
    structures: list[Any] = []

    def flat_fun(*arrays: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(shape.flat(fun)(*arrays))
        structures.append(structure)
        for leaf in leaves:
            jax.typeof(leaf)  # names a result that is no array
        return leaves

    functools.update_wrapper(flat_fun, fun, assigned=("__name__",), updated=())
    avals = [x._aval() if isinstance(x, Stored) else jax.typeof(x) for x in values]
    is_wide = not isinstance(arithmetic, Mixed)
    with _compat.tracing_literals() if is_wide else contextlib.nullcontext():
        jaxpr = _compat.without_dead_code(_compat.trace(flat_fun, avals))
    if isinstance(arithmetic, Mixed):
        jaxpr = arithmetic.prepare(jaxpr)
    inputs = tuple(x._format if isinstance(x, Stored) else None for x in values)
    if isinstance(arithmetic, Extended):  # an argument of four words keeps them all
        words = max(arithmetic.words, *(format.count for format in inputs if format), 0)
        arithmetic = Extended(words, arithmetic.round_unsupported)
    # A DoubleDouble that `fun` returns is made of arrays, and must not be wrapped twice.
    returned = jax.tree.leaves(
        structures[0].unflatten(jaxpr.out_avals), is_leaf=lambda x: isinstance(x, Stored)
    )
    outputs = tuple(
        arithmetic.format(aval.dtype) if wrap and aval is x and has_float_dtype(aval) else None
        for x in returned
        for aval in (x._leaves if isinstance(x, Stored) else [x])
    )
    results = transformed.call(
        jaxpr,
        flatten(x._leaves if isinstance(x, Stored) else [x] for x in values),
        arithmetic=arithmetic,
        inputs=inputs,
        outputs=outputs,
        x64=jax.enable_x64.value,
    )
    return structures[0].unflatten(
        wrap._unflatten(format, leaves) if wrap and format else leaves[0]
        for leaves, format in zip(group(results, outputs), outputs, strict=True)
    )


@per_function
def _jitted(get_fun: Callable[[], Callable[..., Any]]) -> Any:
    options = _compat.compiler_options(get_fun())

    def staged(shape: CallShape, arithmetic: Arithmetic, wrap: Any, *values: Any) -> Any:
        require_sound_jax(options)
        return _stage(_compat.nestable(get_fun()), shape, arithmetic, wrap, values)

    staged.__name__ = getattr(get_fun(), "__name__", "doubledouble")
    # Inlined, so that the guard of each call in a chain can see the calls before it.
    jit = functools.partial(jax.jit, staged, static_argnums=(0, 1, 2), inline=_compat.INLINE)
    if not options:
        return jit()
    nested, outermost = jit(), jit(compiler_options=dict(options))
    return lambda *args: (nested if _compat.is_under_jit() else outermost)(*args)


def _twice(x: Any) -> tuple[Any, Any]:
    return x, x


def take_share(x: Any) -> Any:
    """`x` for one use, leaving a copy in its place for the next.

    Autodiff adds the cotangents of a value's uses leaf by leaf, which would round
    them to one word. After this split each leaf has one use, and the sum is the
    transpose of the split, made in full.
    """
    if not isinstance(x, Stored) or not _compat.is_in_current_trace(x._leaves[0]):
        return x
    shape, _ = _SPLITTER.split((x,), {})
    share, kept = _jitted(_twice)(shape, Extended(x._format.count), type(x), x)
    x._leaves = kept._leaves
    return share


_SPLITTER = ArgumentSplitter(_twice, whole=(Stored,))


def extend(
    fun: Callable[..., Any],
    arithmetic: Arithmetic,
    wrap: type[Stored] | None,
    static_argnums: Any = None,
    static_argnames: Any = None,
) -> Callable[..., Any]:
    """`fun` in `arithmetic`. Its float results are rounded, or keep their tails in a `wrap`."""
    splitter = ArgumentSplitter(fun, static_argnums, static_argnames, whole=(Stored,))
    jitted = _jitted(fun)

    @functools.wraps(fun, updated=())
    def extended(*args: Any, **kwargs: Any) -> Any:
        shape, values = splitter.split(args, kwargs)
        return jitted(shape, arithmetic, wrap, *map(take_share, values))

    return extended
