"""Where a program runs: a jitted function's options, memory spaces, and `compute_on`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import compute_on, config, sharding_impls, xla_metadata

from lastbit._compat.lowering import automatic
from lastbit._compat.programs import Equation, trace

Options = tuple[tuple[str, Any], ...]


def compiler_options(fun: Any) -> Options:
    """Those of a jitted function, or of one that stands in for it."""
    if not isinstance(fun, jax.stages.Wrapped):
        return getattr(fun, "_compiler_options", ())
    return tuple(fun._jit_info.compiler_options_kvs) if hasattr(fun, "_jit_info") else ()


def nestable(fun: Any) -> Any:
    """`fun` without its `compiler_options`, which count only on the outermost `jax.jit`."""
    if not hasattr(fun, "_jit_info") or not compiler_options(fun):
        return fun
    info = fun._jit_info
    return jax.jit(
        fun.__wrapped__,
        in_shardings=info.in_shardings_treedef.unflatten(info.in_shardings_leaves),
        out_shardings=info.out_shardings_treedef.unflatten(info.out_shardings_leaves),
        static_argnums=info.static_argnums,
        static_argnames=info.static_argnames,
    )


def is_stated(sharding: Any) -> bool:
    return sharding is not None and not isinstance(sharding, sharding_impls.UnspecifiedValue)


def left_to_compiler(sharding: Any) -> Any:
    """`sharding`, for a program whose explicit axes have been made automatic."""
    if not isinstance(sharding, jax.NamedSharding) or not sharding.mesh.explicit_axes:
        return sharding
    return sharding.update(mesh=automatic(sharding.mesh))


@contextlib.contextmanager
def placed_as(equation: Equation) -> Iterator[None]:
    """A context in which new equations get the compute type and the metadata of this one."""
    with equation.ctx.manager:
        compute_type = config.compute_on_context_manager.value
    with contextlib.ExitStack() as stack:
        stack.enter_context(compute_on.extend_compute_type(compute_type))
        if equation.ctx.xla_metadata:
            stack.enter_context(xla_metadata.set_xla_metadata(**equation.ctx.xla_metadata))
        yield


def computed_on(
    params: dict[str, Any], fun: Callable[..., Sequence[Any]], operands: Sequence[Any]
) -> list[Any]:
    """`fun` in a call like the `compute_on` with these `params`. Each result may be a pytree."""
    leaves, given = jax.tree.flatten(list(operands))
    made: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        made.extend(fun(*jax.tree.unflatten(given, arrays)))
        return jax.tree.leaves(made)

    with compute_on.extend_compute_type(params["compute_type"]):
        jaxpr = trace(flat, list(map(jax.typeof, leaves)))
    pairs = zip(made, params["out_memory_spaces"], strict=True)
    spaces = tuple(space for x, space in pairs for _ in jax.tree.leaves(x))
    changes = {"jaxpr": jaxpr, "out_memory_spaces": spaces}
    results = compute_on.compute_on_p.bind(*leaves, **params | changes)
    return list(jax.tree.unflatten(jax.tree.structure(made), results))


def is_unreduced(aval: Any) -> bool:
    """Whether each device holds only a term of the value."""
    spec = getattr(getattr(aval, "sharding", None), "spec", None)
    manual = getattr(aval, "manual_axis_type", None)
    return bool(getattr(spec, "unreduced", None) or getattr(manual, "unreduced", None))
