"""Seeing the calls that bypass `jax.jit`, and making a call again later.

It imports none of its neighbours, since it loads while a script's `import jax` is under way.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.extend.core
from jax._src import array, config, dispatch, mesh, pmap
from jax._src.lax.control_flow import loops
from jax._src.util import weakref_lru_cache as _weakref_lru_cache

ArrayImpl: Any = array.ArrayImpl
trace_settings: Any = config.trace_context  # all that JAX's cache of traces depends on

_meshes: Any = mesh if hasattr(mesh, "device_context") else config  # they moved after JAX 0.10
_MESHES = config.mesh_context_manager, _meshes.abstract_mesh_context_manager, _meshes.device_context
_DIFFERENTIATORS = ("jax._src.interpreters.ad", "jax._src.interpreters.partial_eval")


class EagerLoop(NamedTuple):
    """A `scan` or `while` that runs outside any jit."""

    jitted: Any  # of the flat operands
    body: Any
    length: int | None
    maker: str  # JAX's function, such as "fori_loop"
    caller: str  # the module that called JAX
    is_differentiated: bool
    operand_names: Sequence[str]
    result_paths: Sequence[str]


def intercept_loops(handle: Callable[[EagerLoop, Sequence[Any]], Any]) -> None:
    """From now on, `handle` runs each such loop. Its body has been traced by then."""

    def run(primitive: Any, plain: Any, *operands: Any, **params: Any) -> Any:
        if config.disable_jit.value:
            return plain(*operands, **params)
        frame: Any = sys._getframe(1)
        maker, is_differentiated = primitive.name, False
        while frame and (module := frame.f_globals.get("__name__", "")).startswith("jax."):
            is_differentiated |= module in _DIFFERENTIATORS
            if module == loops.__name__ and frame.f_code.co_name in vars(jax.lax):
                maker = frame.f_code.co_name
            frame = frame.f_back
        body = params.get("jaxpr") or params["body_jaxpr"]
        info = body.jaxpr.debug_info
        loop = EagerLoop(
            dispatch.xla_primitive_callable(primitive, **params),
            body,
            params.get("length"),
            maker,
            module,
            is_differentiated,
            [""] * params.get("cond_nconsts", 0) + list(info.arg_names or ()),
            [_loop_path(path, maker, primitive) for path in info.result_paths or ()],
        )
        return handle(loop, operands)

    for primitive in (loops.scan_p, loops.while_p):
        primitive.def_impl(functools.partial(run, primitive, primitive.impl))


def _loop_path(path: str, maker: str, primitive: Any) -> str:
    """A body's result, as the loop's caller sees it: without the counter that JAX adds."""
    counted = "[0][1]" if primitive is loops.scan_p else "[2]"
    added = {"fori_loop": counted, "map": "[1]"}.get(maker, "")
    return path.removeprefix("result").removeprefix(added)


class Mapped(NamedTuple):
    """A function under `jax.pmap`, which jits it as a function of flat arguments."""

    fun: Any
    tree: Any  # of the `(args, kwargs)` that are not static
    positions: Sequence[int] | None  # of those `args`; None if none is static


def intercept_pmap(stand_in: Callable[[Any, Mapped], Any]) -> None:
    """From now on, a `pmap` outside any jit calls `stand_in(jitted, mapped)` for `jitted`."""
    plain = pmap._cached_shard_map

    @functools.wraps(plain)
    def cached_shard_map(*args: Any) -> Any:
        cached = plain(*args)
        jitted = cached.jitted_f_with_shardings
        if not hasattr(cached.jitted_f, "_stand_in"):
            known = sys._getframe(1).f_locals
            fun = known["fun"] if "fun" in known else known["wrapped_fun"].f
            mapped = Mapped(fun, known["dyn_args_tree"], known["dyn_argnums"])
            cached.jitted_f._stand_in = stand_in(jitted, mapped)
        return cached._replace(jitted_f_with_shardings=cached.jitted_f._stand_in)

    pmap._cached_shard_map = cached_shard_map  # type: ignore[assignment]


def intercept_compilation() -> None:
    """From now on, what `follow_lowered` is given is told of its `Compiled`."""
    plain = jax.stages.Lowered.compile

    @functools.wraps(plain)
    def compile(self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = plain(self, *args, **kwargs)
        if on_compile := getattr(self._lowering, "_on_compile", None):
            on_compile(compiled)
        return compiled

    jax.stages.Lowered.compile = compile  # type: ignore[method-assign]


def follow_lowered(lowered: Any, on_compile: Callable[[Any], None]) -> None:
    """`pmap` puts the lowering in a new `Lowered`, so the mark goes on the lowering."""
    lowered._lowering._on_compile = on_compile


def reroute_compiled(compiled: Any, call: Callable[..., Any]) -> Callable[..., Any]:
    """Make `call` take the calls of `compiled`. Returns what makes the real call."""
    plain = functools.partial(jax.stages.Compiled.__call__, compiled)
    compiled._rerouted = call
    compiled.__class__ = _Rerouted
    return plain


class _Rerouted(jax.stages.Compiled):
    __slots__ = ()
    __call__: Any = property(lambda self: self._rerouted)


def jitted_function(jitted: Any) -> Any:
    return jitted._fun


def donated_arguments(jitted: Any) -> tuple[Sequence[int], Sequence[str]]:
    return jitted._jit_info.donate_argnums or (), jitted._jit_info.donate_argnames or ()


def code_stack(equation: Any) -> Sequence[CodeType]:
    """The functions that made an equation, innermost first, up to the enclosing call."""
    traceback = equation.source_info.traceback
    return traceback.raw_frames()[0] if traceback else ()


@_weakref_lru_cache
def with_outputs(jaxpr: Any, indices: tuple[int, ...]) -> Any:
    """A closed jaxpr that returns only these of its outputs, in this order."""
    bare = jaxpr.jaxpr
    chosen = [bare.outvars[i] for i in indices]
    changed = bare.replace(outvars=chosen, debug_info=bare.debug_info.with_unknown_names())
    return jax.extend.core.ClosedJaxpr(changed, jaxpr.consts)


def current_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """What makes a context in which JAX's settings and mesh are as they are now."""
    values = [(state, state.value) for state in (*config.config_states.values(), *_MESHES)]

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        changed = [(state, state.swap_local(x)) for state, x in values if state.value != x]
        try:
            yield
        finally:
            for state, earlier in changed:
                state.set_local(earlier)

    return restored
