"""The one primitive, which stands for a call of a transformed function.

It holds the user's jaxpr and an arithmetic. JAX's transformations act on the user's
jaxpr and wrap the result again (see `transformations`); only lowering runs kernels.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from lastbit import _compat
from lastbit._interpreter.arithmetic import Arithmetic, Run, has_float_dtype
from lastbit._interpreter.constants import is_folded_wider
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.factors import stacked_factors
from lastbit._interpreter.layout import Layout, flatten, group, spread
from lastbit._interpreter.mixing import Mixed, residual_format
from lastbit._interpreter.placement import left_in_place, require_reduced
from lastbit._interpreter.readers import rounded_products
from lastbit._interpreter.sites import TRANSFORMED, line_of, sites_of, user_frame_among
from lastbit._interpreter.walk import interpret
from lastbit._words.container import from_leaves, to_leaves
from lastbit._words.convert import convert
from lastbit._words.fusion import guard, jointly, operation_count

transformed_p = core.Primitive(TRANSFORMED)
transformed_p.multiple_results = True
# Any high-level primitive in the user's jaxpr is expanded by the interpreter.
transformed_p.is_high = lambda *avals, **params: False  # type: ignore[method-assign]


def call(
    jaxpr: _compat.Jaxpr,
    arrays: Sequence[Any],
    *,
    arithmetic: Arithmetic,
    inputs: Layout,
    outputs: Layout,
    x64: bool,
) -> list[Any]:
    """Run a closed jaxpr in `arithmetic`, on and to arrays laid out as `inputs` and `outputs`."""
    jaxpr, constants = _compat.hoist_constants(jaxpr)
    require_reduced(jaxpr)
    if any(isinstance(aval, jax.ref.AbstractRef) for aval in jaxpr.in_avals):
        raise TypeError(
            "A jax.Ref from outside has no room for a tail. Pass its value in, "
            "and return the new one."
        )
    results: list[Any] = transformed_p.bind(
        *constants,
        *arrays,
        jaxpr=jaxpr,
        arithmetic=arithmetic,
        inputs=(None,) * len(constants) + inputs,
        outputs=outputs,
        x64=x64,
    )
    return results


def stored_avals(avals: Sequence[Any], layout: Layout) -> list[Any]:
    stored = [
        aval.update(dtype=format.leaf_dtype, weak_type=False) if format else aval
        for aval, format in zip(avals, layout, strict=True)
    ]
    return spread(stored, layout)


@transformed_p.def_effectful_abstract_eval
def _abstract_eval(
    *_: Any, jaxpr: _compat.Jaxpr, arithmetic: Arithmetic, outputs: Layout, **__: Any
) -> tuple[list[Any], Any]:
    return stored_avals(jaxpr.out_avals, outputs), _compat.outer_effects(jaxpr)


@_compat.weakref_lru_cache
def _interpreted(
    jaxpr: _compat.Jaxpr,
    arithmetic: Arithmetic,
    inputs: Layout,
    outputs: Layout,
    x64: bool,
    devices: int,
    platforms: tuple[str, ...],
) -> Any:
    program: Any = weakref.ref(jaxpr)

    def extended(*arrays: Any) -> list[Any]:
        jaxpr = program()
        operands = [
            convert(from_leaves(leaves, format), residual_format(arithmetic, aval.dtype))
            if format
            else arithmetic.enter(leaves[0])
            for leaves, format, aval in zip(
                group(arrays, inputs), inputs, jaxpr.in_avals, strict=True
            )
        ]
        pure = _compat.without_refs(jaxpr, x64)
        factors = stacked_factors(pure, arithmetic)
        run = Run(x64, devices, True, arithmetic.emulation, platforms, factors=factors)
        if isinstance(arithmetic, Mixed):
            run = replace(run, rounded=rounded_products(pure, list(map(bool, outputs))))
        results = interpret(pure, operands, arithmetic, run)
        return flatten(
            jointly(to_leaves(convert(result, format))) if format else [left_in_place(result, aval)]
            for result, format, aval in zip(results, outputs, jaxpr.out_avals, strict=True)
        )

    return jax.jit(extended)


def _lower(context: Any, *operands: Any, jaxpr: _compat.Jaxpr, **params: Any) -> Sequence[Any]:
    if isinstance(params["arithmetic"], Mixed) and params["arithmetic"].is_idle(jaxpr):
        with jax.enable_x64(params["x64"]):
            return mlir.lower_fun(core.jaxpr_as_fun(jaxpr))(context, *operands)
    options = (params[name] for name in ("arithmetic", "inputs", "outputs", "x64"))
    platforms = tuple(context.platforms or context.module_context.platforms)
    run = _interpreted(
        jaxpr, *options, _compat.automatic_devices(context.module_context), platforms
    )

    literal = [
        has_float_dtype(aval) and is_folded_wider(x, aval, params["arithmetic"].format(aval.dtype))
        for x, aval in zip(operands, context.avals_in, strict=True)
    ]

    def guarded(*given: Any) -> Any:  # calls in a row fuse as kernels in a row do
        pairs = zip(given, literal, strict=True)
        arrays = [jax.lax.optimization_barrier(x) if hide else x for x, hide in pairs]
        return run(*guard(arrays, operation_count(run.trace(*arrays).jaxpr.jaxpr)))

    with jax.disable_jit(False):
        x64 = params["x64"] or params["arithmetic"].has_x64("tpu" not in platforms)
        try:
            return _compat.lower_untyped(guarded, context, *operands, x64=x64)
        except UnsupportedPrimitiveError as error:
            # The sites of lastbit's own functions, such as `var`, have no line of the user's.
            frame = user_frame_among(_compat.frames_being_lowered(context))
            if frame and not any(site.where() for site in sites_of(jaxpr)):
                raise type(error)(f"At {line_of(frame)}, {error}") from None
            raise


mlir.register_lowering(transformed_p, _lower, cacheable=False)  # a guard looks at its surroundings


@_compat.weakref_lru_cache
def _compiled(jaxpr: _compat.Jaxpr, params: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    program: Any = weakref.ref(jaxpr)
    return jax.jit(lambda *arrays: transformed_p.bind(*arrays, jaxpr=program(), **dict(params)))


@transformed_p.def_impl
def _run_eagerly(*arrays: Any, jaxpr: _compat.Jaxpr, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled(jaxpr, tuple(params.items()))(*arrays)
