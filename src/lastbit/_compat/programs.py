"""Making, changing and differentiating jaxprs."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.api_util
import jax.extend.core
import jax.extend.linear_util
from jax._src import core
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.state import discharge
from jax._src.util import weakref_lru_cache as _weakref_lru_cache

Jaxpr = Any  # a closed jaxpr: `ClosedJaxpr` before JAX 0.12, `Jaxpr` since
Equation = Any
weakref_lru_cache: Any = _weakref_lru_cache
new_variable: Any = core.Var
jvp_jaxpr: Any = ad.jvp_jaxpr
batch_jaxpr: Any = batching.batch_jaxpr2
partial_eval_jaxpr: Any = pe.partial_eval_jaxpr_nounits
partial_eval_jaxpr_for_remat: Any = pe.partial_eval_jaxpr_custom
# The `inline` option under which `jax.jit` leaves no call in an enclosing jaxpr.
INLINE: Any = getattr(getattr(core, "Inline", None), "JAX_EARLY", True)
_ClosedJaxpr: Any = jax.extend.core.ClosedJaxpr
_Jaxpr: Any = core.Jaxpr


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, _ClosedJaxpr | _Jaxpr)


def closed(jaxpr: Any) -> Jaxpr:
    """`jaxpr` as a closed jaxpr; some primitives hold open ones."""
    return jaxpr if isinstance(jaxpr, _ClosedJaxpr) else pe.close_jaxpr(jaxpr)


@weakref_lru_cache
def _constants_as_inputs(jaxpr: Jaxpr) -> Jaxpr:
    return closed(pe.convert_constvars_jaxpr(jaxpr.jaxpr))


def hoist_constants(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr that takes `jaxpr`'s constants as its first inputs, and those constants."""
    return (_constants_as_inputs(jaxpr), list(jaxpr.consts)) if jaxpr.consts else (jaxpr, [])


def without_dead_code(jaxpr: Jaxpr, used: Sequence[bool] | None = None) -> Jaxpr:
    """`jaxpr` less the equations that reach no `used` output and have no effect."""
    bare, constants = hoist_constants(jaxpr)
    used = [True] * len(bare.out_avals) if used is None else used
    live, _ = pe.dce_jaxpr(bare.jaxpr, used, instantiate=True)
    if not constants:
        return closed(live)
    count = len(constants)
    rebound = live.replace(constvars=live.invars[:count], invars=live.invars[count:])
    return _ClosedJaxpr(rebound, constants)


def prefix(jaxpr: Jaxpr, count: int, outputs: Sequence[Any]) -> Jaxpr:
    """The first so many equations, which return these of their variables."""
    bare = jaxpr.jaxpr
    names = bare.debug_info.with_unknown_names()
    cut = bare.replace(eqns=bare.eqns[:count], outvars=list(outputs), debug_info=names)
    return without_dead_code(_ClosedJaxpr(cut, jaxpr.consts))


def trace(fun: Callable[..., Any], avals: Sequence[Any]) -> Jaxpr:
    """The jaxpr of a flat function on abstract values, with their shardings and weak types."""
    debug_info = jax.api_util.debug_info("lastbit", fun, avals, {}).with_unknown_names()
    wrapped = jax.extend.linear_util.wrap_init(fun, debug_info=debug_info)
    jaxpr, _, constants = pe.trace_to_jaxpr_dynamic(wrapped, avals)
    return _ClosedJaxpr(jaxpr, constants)


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def is_in_current_trace(value: Any) -> bool:
    """Whether `value` is a tracer of the innermost transformation."""
    return isinstance(value, core.Tracer) and value._trace is core.trace_ctx.trace


def is_tracing() -> bool:
    """Whether JAX stages the primitives that are bound now, as under `jax.jit`."""
    return not isinstance(core.trace_ctx.trace, core.EvalTrace)


def outer_effects(jaxpr: Jaxpr) -> Any:
    """The effects of `jaxpr` that a caller can see."""
    return {e for e in jaxpr.effects if not isinstance(e, core.InternalMutableArrayEffect)}


def transpose(fun: Callable[..., Any], avals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """`jax.linear_transpose` on abstract values, for a flat function that mixes dtypes."""
    debug_info = jax.api_util.debug_info("lastbit", fun, avals, {}).with_unknown_names()
    wrapped = jax.extend.linear_util.wrap_init(fun, debug_info=debug_info)
    unknowns = [pe.PartialVal.unknown(aval) for aval in avals]
    linear, _, residuals = pe.trace_to_jaxpr_nounits(wrapped, unknowns, instantiate=True)
    linear = pe.convert_constvars_jaxpr(_ClosedJaxpr(linear, residuals).jaxpr)
    undefined = [ad.UndefinedPrimal(aval) for aval in avals]
    results = ad.backward_pass(linear, False, (), [*residuals, *undefined], cotangents)
    return [ad.instantiate_zeros(result) for result in results[len(residuals) :]]


def without_refs(jaxpr: Jaxpr, x64: bool) -> Jaxpr:
    """`jaxpr` with the mutable arrays that it makes turned into values."""
    if not any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects):
        return jaxpr
    with jax.enable_x64(x64):
        return discharge.discharge_state(jaxpr)


def rewritten(jaxpr: Any, rewrite: Callable[[Equation], Equation]) -> Any:
    """An open or closed jaxpr, with each of its own equations replaced."""
    if isinstance(jaxpr, _Jaxpr):
        return jaxpr.replace(eqns=list(map(rewrite, jaxpr.eqns)))
    return _ClosedJaxpr(rewritten(jaxpr.jaxpr, rewrite), jaxpr.consts)


def with_shapes(
    equation: Equation, given: Sequence[Any], made: Sequence[Any], params: dict[str, Any]
) -> Equation:
    """`equation` with other shapes of its operands and results, and some other parameters."""

    def shaped(atom: Any, shape: Any) -> Any:
        aval = core.ShapedArray(shape, atom.aval.dtype, atom.aval.weak_type)
        return atom if shape == atom.aval.shape else core.Var(aval)

    return equation.replace(
        invars=list(map(shaped, equation.invars, given)),
        outvars=list(map(shaped, equation.outvars, made)),
        params=equation.params | params,
    )


def static_arguments(fun: Any) -> tuple[Any, Any]:
    """The `static_argnums` and `static_argnames` of a jitted function; None for any other."""
    info = getattr(fun, "_jit_info", None) if isinstance(fun, jax.stages.Wrapped) else None
    return (info.static_argnums, info.static_argnames) if info else (None, None)


def variable_of(value: Any) -> Any:
    """The jaxpr's variable that a tracer stood for, beneath any `vmap` or `grad`; or None."""
    while isinstance(value, core.Tracer):
        value = (
            getattr(value, "primal", None)
            if hasattr(type(value), "primal")
            else getattr(value, "val", None)
        )
    return value if isinstance(value, core.Var) else None
