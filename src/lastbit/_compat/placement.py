"""Where a program runs: a jitted function's options, memory spaces, and `compute_on`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import compute_on, config, core, sharding_impls, xla_metadata

from lastbit._compat.lowering import automatic
from lastbit._compat.programs import Equation, trace

Options = tuple[tuple[str, Any], ...]


def compiler_options(fun: Any) -> Options:
    """Those of a jitted function, or of one that wraps it or stands in for it."""
    inner = inspect.unwrap(fun, stop=lambda f: isinstance(f, jax.stages.Wrapped))
    if hasattr(inner, "_jit_info"):
        return tuple(inner._jit_info.compiler_options_kvs)
    return getattr(inner, "_compiler_options", ()) if inspect.isfunction(inner) else ()


def is_under_jit() -> bool:
    return bool(core.unsafe_am_i_under_a_jit())


def nestable(fun: Any) -> Any:
    """`fun`, for a call inside another `jax.jit`.

    There its `compiler_options` are an error, and `out_shardings` on explicit axes are ignored.
    """
    if not isinstance(fun, jax.stages.Wrapped) or not (info := getattr(fun, "_jit_info", None)):
        return fun
    shardings = info.out_shardings_treedef.unflatten(info.out_shardings_leaves)
    if info.compiler_options_kvs:
        fun = jax.jit(
            inspect.unwrap(fun, stop=lambda f: f is not fun),
            in_shardings=info.in_shardings_treedef.unflatten(info.in_shardings_leaves),
            out_shardings=shardings,
            static_argnums=info.static_argnums,
            static_argnames=info.static_argnames,
        )

    def resharded(sharding: Any, result: Any) -> Any:
        mesh = getattr(sharding, "mesh", jax.sharding.get_abstract_mesh())
        is_typed = is_stated(sharding) and mesh.are_all_axes_explicit
        return jax.reshard(result, sharding) if is_typed else result

    def call(*args: Any, **kwargs: Any) -> Any:
        results = fun(*args, **kwargs)
        return jax.tree.map(resharded, shardings, results, is_leaf=lambda x: x is None)

    return call if any(map(is_stated, info.out_shardings_leaves)) else fun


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
