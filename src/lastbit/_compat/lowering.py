"""The context in which kernels are lowered, and the compiler's habits."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, xla_bridge
from jax._src.interpreters import mlir

from lastbit._compat.programs import Equation

BARRIERS_END_FUSIONS = jax.__version_info__ >= (0, 12, 1)
# The `inline` option under which XLA optimizes a function once for all its calls.
INLINE_LATE: Any = getattr(getattr(core, "Inline", None), "XLA_LATE", False)


def known_scalar(x: Any) -> float | None:
    """The value of a real scalar that is a literal of the program being traced."""
    literal = getattr(x, "val", None) if isinstance(x, core.Tracer) else None
    is_known = isinstance(literal, core.Literal) and not x.shape and x.dtype.kind == "f"
    return float(literal.val) if is_known else None  # type: ignore[union-attr]


def before_transpose(x: Any) -> tuple[Any, Sequence[int]]:
    """An array and a permutation of its axes that gives `x`, from the program being traced."""
    made_by = getattr(x, "parent", None) if isinstance(x, core.Tracer) else None
    if made_by is None or made_by.primitive is not jax.lax.transpose_p:
        return x, range(x.ndim)
    return made_by.in_tracers[0], made_by.params["permutation"]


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
    if not isinstance(aval, core.ShapedArray):
        return aval
    return core.ShapedArray(aval.shape, aval.dtype, memory_space=aval.memory_space)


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
        dim_var_values=[_as_int64(n) if x64 else n for n in context.dim_var_values],
    )
    with kernel_settings(x64), untyped_sharding():
        results = mlir.lower_fun(fun, multiple_results=True)(bare, *operands)
    context.set_tokens_out(bare.tokens_out)
    return [
        mlir.lower_with_sharding_in_types(context, result, aval)
        for result, aval in zip(results, context.avals_out, strict=True)
    ]


def _as_int64(size: Any) -> Any:
    """With x64 on, JAX passes symbolic sizes in 64 bits."""
    wanted = mlir.ir.RankedTensorType.get((), mlir.ir.IntegerType.get_signless(64))
    return size if size.type == wanted else mlir.hlo.convert(wanted, size)


def is_fragile_product(factors: Any, result: Any) -> bool:
    """JAX 0.10 cannot run a widening bfloat16 product on CPU once a transpose is folded into it."""
    return jax.__version_info__ < (0, 12) and factors.name == "bfloat16" and result != factors


def is_widened_to_move(dtype: Any) -> bool:
    """Whether XLA on CPU converts and stores the whole of an array of floats to take its slices."""
    is_old = jax.__version_info__ < (0, 12)
    return bool(dtype.name.startswith("float8") or (is_old and dtype.name == "bfloat16"))


def quick_compilation(is_small: bool) -> dict[str, Any]:
    """Options under which XLA on CPU compiles several times as fast, and rounds as it did.

    Without LLVM's optimizer a loop over elements runs slower, which only small arrays can afford.
    """
    if jax.default_backend() != "cpu":
        return {}
    options: dict[str, Any] = {"xla_backend_optimization_level": 0} if is_small else {}
    if jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def is_platform(names: Sequence[str]) -> bool:
    """Whether the default backend is among the platforms of a `lax.platform_dependent` branch."""
    backend = xla_bridge.get_backend()
    return not set(names).isdisjoint(xla_bridge.expand_platform_alias(backend.platform))
