"""Every import from `jax._src`, and every difference between JAX releases."""

import contextlib
import functools
import inspect
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.api_util
import jax.extend.core
import jax.extend.linear_util
from jax import lax
from jax._src import checkify, config, core, source_info_util
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import linalg
from jax._src.state import discharge
from jax._src.util import weakref_lru_cache as _weakref_lru_cache

Jaxpr = Any  # a closed jaxpr: `ClosedJaxpr` before JAX 0.12, `Jaxpr` since
Equation = Any

weakref_lru_cache: Any = _weakref_lru_cache
jvp_jaxpr: Any = ad.jvp_jaxpr
batch_jaxpr: Any = batching.batch_jaxpr2
partial_eval_jaxpr: Any = pe.partial_eval_jaxpr_nounits
partial_eval_jaxpr_for_remat: Any = pe.partial_eval_jaxpr_custom
user_frames: Any = source_info_util.user_frames
user_context: Any = source_info_util.user_context

fma: Callable[..., jax.Array] | None = getattr(lax, "fma", None)  # JAX 0.12.1 and later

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


def register_dead_code_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(used_outputs, equation)`, for a primitive that takes no Ref; JAX 0.12 lists those."""

    def adapted(used: list[bool], *rest: Any) -> Any:
        equation = rest[-1]
        if not any(used) and not pe.has_effects(equation):
            return [False] * len(equation.invars), None
        return rule(used, equation)

    pe.dce_rules[primitive] = adapted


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


def module_cache(module_context: Any) -> dict[Any, Any]:
    """A dictionary that lives as long as the module being lowered."""
    cache: dict[Any, Any] = module_context.cached_primitive_lowerings
    return cache


def automatic_devices(module_context: Any) -> int:
    """How many devices the compiler may split an array among, where it is lowering."""
    axes = module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return int(axes.num_devices)


def automatic(mesh: Any) -> Any:
    """`mesh`, with the compiler in charge of the axes that were explicit."""
    if not mesh.explicit_axes:
        return mesh
    kinds = jax.sharding.AxisType
    types = tuple(kinds.Auto if kind == kinds.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=types)


@contextlib.contextmanager
def untyped_sharding() -> Iterator[None]:
    """Leave sharding to the compiler: kernels reshape and slice any axis, which types forbid."""
    mesh = automatic(jax.sharding.get_abstract_mesh())
    with config._check_vma(False), jax.sharding.use_abstract_mesh(mesh):
        yield


def random_settings(equation: Equation) -> Any:
    """A context in which keys give the bits that they gave where `equation` was traced."""
    with equation.ctx.manager:
        partitionable = config.threefry_partitionable.value
    return jax.threefry_partitionable(partitionable)


def untyped(aval: Any) -> Any:
    """`aval` without its sharding, its varying axes and its weak type."""
    return core.ShapedArray(aval.shape, aval.dtype) if isinstance(aval, core.ShapedArray) else aval


@contextlib.contextmanager
def kernel_settings(x64: bool = True) -> Iterator[None]:
    """What kernels are written for. The user's own settings acted when the program was traced."""
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def lower_untyped(
    fun: Callable[..., Any], context: Any, *operands: Any, x64: bool = True
) -> Sequence[Any]:
    """Lower `fun` with x64 on, as a rule, and with sharding left to the compiler.

    `jax.enable_x64` does not outlive tracing, so it must be entered while lowering.
    """
    bare = context.replace(
        avals_in=[untyped(aval) for aval in context.avals_in],
        avals_out=[untyped(aval) for aval in context.avals_out],
    )
    with kernel_settings(x64), untyped_sharding():
        results = mlir.lower_fun(fun, multiple_results=True)(bare, *operands)
    context.set_tokens_out(bare.tokens_out)
    return [
        mlir.lower_with_sharding_in_types(context, result, aval)
        for result, aval in zip(results, context.avals_out, strict=True)
    ]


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


@functools.cache
def _built_in_primitives() -> frozenset[Any]:
    modules = [module for name, module in sys.modules.items() if name.startswith("jax._src.lax")]
    members = (member for module in modules for member in vars(module).values())
    return frozenset(m for m in members if isinstance(m, core.Primitive)) | {ad.add_jaxvals_p}


def is_built_in(primitive: Any) -> bool:
    """Whether `primitive` is one of `jax.lax`'s, which take any float dtype that XLA does."""
    return primitive in _built_in_primitives()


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


def without_refs(jaxpr: Jaxpr, x64: bool) -> Jaxpr:
    """`jaxpr` with the mutable arrays that it makes turned into values."""
    if not any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects):
        return jaxpr
    with jax.enable_x64(x64):
        return discharge.discharge_state(jaxpr)


def without_varying_types(primitive: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The collective that computes the same where types do not say what varies across devices."""
    twins = {"psum_invariant": lax.psum_p, "all_gather_invariant": lax.all_gather_p}
    if primitive.name not in twins:
        return primitive, params
    return twins[primitive.name], params | {"axis_index_groups": None}


def sparse_definition(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function that a primitive of `jax.experimental.sparse` is lowered through."""
    rule = getattr(mlir._lowerings.get(primitive), "rule", None)
    fun = inspect.getclosurevars(rule).nonlocals.get("fun") if inspect.isfunction(rule) else None
    return fun if getattr(fun, "__module__", "").startswith("jax.experimental.sparse") else None


def register_checkify_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(checkify_jaxpr, error, enabled, *operands, **params)`; JAX 0.12 adds a context."""
    leading = int(hasattr(checkify, "CheckifyContext"))

    def adapted(*args: Any, **params: Any) -> Any:
        transform = functools.partial(checkify.jaxpr_to_checkify_jaxpr, *args[:leading])
        return rule(transform, *args[leading:], **params)

    checkify.error_checks[primitive] = adapted


_WRITTEN: dict[int, tuple[Any, complex]] = {}  # by the id of a literal that is still alive


@functools.cache
def record_literals() -> None:
    """From now on, remember each Python number that tracing rounds into a literal.

    This changes no computation. Nor does keeping the lines of backward rules, which it starts too.
    """
    fold = pe.const_fold_rules[lax.convert_element_type_p]

    def fold_and_record(constants: Any, *rest: Any) -> Any:
        results = fold(constants, *rest)
        if results and (written := as_written(constants[0])) is not None:
            key = id(results[0])
            _WRITTEN[key] = weakref.ref(results[0], lambda _: _WRITTEN.pop(key, None)), written
        return results

    pe.const_fold_rules[lax.convert_element_type_p] = fold_and_record
    _keep_lines_of_backward_rules()


def _keep_lines_of_backward_rules() -> None:
    """JAX gives all that a `custom_vjp` backward rule does the traceback of the forward call."""
    rules = (
        ad.fancy_transposes if ad.custom_lin_p in ad.fancy_transposes else ad.primitive_transposes
    )
    transpose = rules[ad.custom_lin_p]

    def with_own_lines(*args: Any, **params: Any) -> Any:
        state = source_info_util._source_info_context
        outer = state.context
        state.context = source_info_util.SourceInfo(None, outer.name_stack)
        try:
            return transpose(*args, **params)
        finally:
            state.context = outer

    rules[ad.custom_lin_p] = with_own_lines


def as_written(literal: Any) -> complex | None:
    """The Python number that a float literal was made from, if that is known."""
    if isinstance(literal, int | float | complex):
        return complex(literal) if isinstance(literal, complex) else float(literal)
    return _WRITTEN.get(id(literal), (None, None))[1]


def tracing_literals() -> Any:
    """A context that records literals, and so must not reuse what was traced outside it.

    It respells a pattern that is part of JAX's cache keys, and changes no computation.
    """
    record_literals()
    setting = config.hlo_source_file_canonicalization_regex
    return setting(f"(?:{setting.value or '(?!)'})")


_ELEMENTWISE_PARAMS = frozenset(
    """
    accuracy exponent_bits input_dtype mantissa_bits new_dtype out_dtype rounding_method sharding
    unroll weak_type y
    """.split()
)


def is_elementwise(equation: Equation) -> bool:
    """Whether each element of the one result depends on the operands' elements in its place."""
    primitive = equation.primitive
    is_linear_algebra = getattr(linalg, f"{primitive.name}_p", None) is primitive
    simple = _ELEMENTWISE_PARAMS.issuperset(equation.params) and len(equation.outvars) == 1
    return simple and is_built_in(primitive) and not is_linear_algebra and bool(equation.invars)


def scope_names(equation: Equation) -> list[str]:
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def all_frames(traceback: Any) -> Iterator[Any]:
    """As `user_frames`, with JAX's own."""
    return (
        map(source_info_util.raw_frame_to_frame, *traceback.raw_frames()) if traceback else iter(())
    )


def primitive_harnesses() -> list[Any]:
    """JAX's own test cases for its primitives, that the default platform is meant to run."""
    with jax.enable_x64(True):  # or there are no 64-bit ones
        from jax._src.internal_test_util import test_harnesses

        return [h for h in test_harnesses.all_harnesses if h.filter(jax.default_backend())]


def rewritten(jaxpr: Any, rewrite: Callable[[Equation], Equation]) -> Any:
    """An open or closed jaxpr, with each of its own equations replaced."""
    if isinstance(jaxpr, _Jaxpr):
        return jaxpr.replace(eqns=list(map(rewrite, jaxpr.eqns)))
    return _ClosedJaxpr(rewritten(jaxpr.jaxpr, rewrite), jaxpr.consts)


def in_scope(equation: Equation, name: str) -> Equation:
    """`equation` as if traced in one more `jax.named_scope`, which autodiff and vmap pass on."""
    source = equation.source_info
    return equation.replace(source_info=source.replace(name_stack=source.name_stack.extend(name)))


def is_fragile_product(factors: Any, result: Any) -> bool:
    """JAX 0.10 cannot run a widening bfloat16 product on CPU once a transpose is folded into it."""
    return jax.__version_info__ < (0, 12) and factors.name == "bfloat16" and result != factors


def is_widened_to_move(dtype: Any) -> bool:
    """Whether XLA on CPU converts and stores the whole of an array of floats to take its slices."""
    is_old = jax.__version_info__ < (0, 12)
    return bool(dtype.name.startswith("float8") or (is_old and dtype.name == "bfloat16"))


def static_arguments(fun: Any) -> tuple[Any, Any]:
    """The `static_argnums` and `static_argnames` of a jitted function; None for any other."""
    info = getattr(fun, "_jit_info", None) if isinstance(fun, jax.stages.Wrapped) else None
    return (info.static_argnums, info.static_argnames) if info else (None, None)
