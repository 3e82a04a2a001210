"""Keeping XLA's fusions small enough to run in linear time.

XLA on CPU fuses a whole chain of elementwise operations into one loop. Past some
2,000 operations the run time of that loop grows exponentially: 70 pair
multiply-adds take 0.3 ms, and 100 take over 10 s. So each kernel's operands pass
through a *guard*. As it is lowered, the guard counts the operations that would
fuse into the kernel, and puts a *fence* before it if they are too many. Other platforms
get no fences.

XLA also computes a chain once for each array that it stores. A fence, and `jointly`, make it
store several arrays from one loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import batching, mlir

from lastbit import _compat
from lastbit._formats import FLOAT32, FLOAT64, is_complex, is_inexact
from lastbit._words.container import pack, tree_map, unpack
from lastbit._words.error_free import from_bits, to_bits

F = TypeVar("F", bound=Callable[..., Any])

_LARGEST_FUSION = 1500
_NOT_WORTH_A_FENCE = 60
_STORED = "case while dot_general sort scatter reduce custom_call dynamic_update_slice".split()
_STORED += ["optimization_barrier"] * _compat.BARRIERS_END_FUSIONS
_STORED_BY_XLA = frozenset(f"stablehlo.{name}" for name in _STORED)
_FREE = frozenset({"stablehlo.constant", "stablehlo.broadcast_in_dim"})


def _bitwise_or(a: Array, b: Array) -> Array:
    if is_complex(a.dtype):
        return lax.complex(_bitwise_or(a.real, b.real), _bitwise_or(a.imag, b.imag))
    return from_bits(to_bits(a) | to_bits(b), a.dtype) if is_inexact(a.dtype) else a | b


@jax.jit
def _in_one_loop(*arrays: Array) -> Sequence[Array]:
    """An identity. Only a reduction can have several results in XLA's loops on CPU, so this
    reduces two copies of each array. LLVM then sees that x | x is x."""
    copies = [lax.broadcast(x, (2,)) for x in arrays]
    zeros = [np.zeros((), x.dtype) for x in arrays]
    return lax.reduce(copies, zeros, lambda xs, ys: list(map(_bitwise_or, xs, ys)), (0,))


def _can_share_a_loop(arrays: Sequence[Any]) -> bool:
    return len(arrays) > 1 and all(x.shape == arrays[0].shape for x in arrays)


def _stored(*arrays: Array) -> Sequence[Array]:
    if _compat.BARRIERS_END_FUSIONS:
        return lax.optimization_barrier(arrays)
    always = lax.optimization_barrier(jnp.bool_(True))  # no fusion crosses a conditional
    return lax.cond(always, list, lambda xs: [lax.full_like(x, 0) for x in xs], arrays)


def _fence_group(*words: Array) -> Sequence[Array]:
    first = words[0]
    if not _can_share_a_loop(words):
        return _stored(*words)
    if len(words) == 2 and first.dtype == words[1].dtype and first.dtype in (FLOAT32, FLOAT64):
        (pair,) = _stored(lax.complex(*words))
        return pair.real, pair.imag
    return _in_one_loop(*words)


def _for_the_cpu(name: str, lowering: Callable[..., Any], cacheable: bool) -> core.Primitive:
    """An identity, which leaves no trace on other platforms."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *values, **_: values)
    primitive.def_abstract_eval(lambda *avals, **_: avals)
    batching.primitive_batchers[primitive] = lambda values, axes, **params: (
        primitive.bind(*values, **params),
        axes,
    )
    mlir.register_lowering(primitive, lambda _, *values, **__: values, cacheable=cacheable)
    mlir.register_lowering(primitive, lowering, platform="cpu", cacheable=cacheable)
    return primitive


def _on_packed_numbers(fun: Callable[[list[Array]], Sequence[Array]], tree: Any) -> Any:
    """`tree`, packed, with `fun` applied to the arrays that store each number."""

    def bound(number: Any) -> Any:
        leaves, structure = jax.tree.flatten(number)
        return jax.tree.unflatten(structure, fun(leaves))

    return tree_map(bound, pack(tree))


_fence_p = _for_the_cpu("lastbit_fence", mlir.lower_fun(_fence_group), True)


def fence(tree: Any) -> Any:
    """`tree`, computed and stored before anything that reads it."""
    return unpack(_on_packed_numbers(lambda arrays: _fence_p.bind(*arrays), tree))


@functools.lru_cache
def _shared(fun: Callable[..., Any], is_late: bool) -> Any:
    def packed(*operands: Any) -> Any:
        return pack_results(fun(*unpack(operands)))

    return jax.jit(packed, inline=_compat.INLINE_LATE if is_late else False)


def apart(fun: Callable[..., Any], *operands: Any, is_local: bool) -> Any:
    """`fun(*operands)`, fused with nothing around it. Unlike a fence, it copies nothing.

    From JAX 0.12, XLA can also optimize it only once for all its calls with the same shapes. That
    needs a call that `is_local` to a device: XLA would gather sharded operands, and it fails on
    some collectives.
    """
    run, packed = _shared(fun, is_local), pack(operands)
    if _compat.BARRIERS_END_FUSIONS:
        return unpack(lax.optimization_barrier(run(*lax.optimization_barrier(packed))))
    like = jax.eval_shape(run, *packed)

    def never(*_: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like)

    def on_cpu(*packed: Any) -> Any:
        # Without the barrier on the operands, XLA copies each word out for the branch.
        always, packed = lax.optimization_barrier((jnp.bool_(True), packed))
        return lax.cond(always, run, never, *packed)

    def elsewhere(*packed: Any) -> Any:
        return run(*lax.optimization_barrier(packed))  # which keeps a 16-bit rounding

    return unpack(lax.platform_dependent(*packed, cpu=on_cpu, default=elsewhere))


def _upstream(values: Sequence[Any], module: Any) -> tuple[int, bool]:
    """How many operations can fuse into a reader of `values`, and whether they reach an input."""
    seen, pending = set(), list(values)
    total, reaches_input = 0, False
    while pending and total <= _LARGEST_FUSION:
        owner = pending.pop().owner
        if isinstance(owner, mlir.ir.Block):
            reaches_input = True
            continue
        operation = owner.operation
        if operation in seen or operation.name in _STORED_BY_XLA:
            continue
        seen.add(operation)
        size, transparent = int(operation.name not in _FREE), True
        if operation.name == "func.call":
            size, transparent = _upstream_of_call(operation.attributes["callee"].value, module)
        total += size
        if transparent:
            pending.extend(operation.operands)
    return total, reaches_input


def _upstream_of_call(name: str, module: Any) -> tuple[int, bool]:
    known = _compat.module_cache(module)
    key = (_upstream_of_call, name)
    if key not in known:
        body = module.symbol_table[name].regions[0].blocks[0].operations
        known[key] = _upstream(list(body[len(body) - 1].operands), module)
    return cast(tuple[int, bool], known[key])


def _lower_guard(context: Any, *values: Any, cost: int, sizes: tuple[int, ...]) -> Sequence[Any]:
    module, results = context.module_context, list(values)
    if _upstream(results, module)[0] + cost <= _LARGEST_FUSION:
        return results
    groups = [slice(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]
    depths = [_upstream(results[group], module)[0] for group in groups]
    for depth, group in sorted(zip(depths, groups, strict=True), key=lambda item: -item[0]):
        if depth <= _NOT_WORTH_A_FENCE:
            break
        avals = context.avals_in[group]
        inner = context.replace(avals_in=avals, avals_out=avals, tokens_out=None)
        results[group] = mlir.lower_fun(_fence_group)(inner, *results[group])
        if _upstream(results, module)[0] + cost <= _LARGEST_FUSION:
            break
    return results


_guard_p = _for_the_cpu("lastbit_guard", _lower_guard, False)


def _lower_jointly(context: Any, *values: Any) -> Sequence[Any]:
    is_dear = _upstream(values, context.module_context)[0] > _NOT_WORTH_A_FENCE
    if is_dear and _can_share_a_loop(context.avals_in):
        return cast(Sequence[Any], mlir.lower_fun(_in_one_loop)(context, *values))
    return values


_jointly_p = _for_the_cpu("lastbit_jointly", _lower_jointly, False)


def jointly(arrays: Sequence[Array]) -> Sequence[Array]:
    """Arrays that are about to be stored, computed in one loop unless they are cheap."""
    return _jointly_p.bind(*arrays) if len(arrays) > 1 else arrays


def pack_results(tree: Any) -> Any:
    """`pack`, for numbers that are about to be stored."""
    return _on_packed_numbers(jointly, tree)


def guard(operands: Any, cost: int) -> Any:
    """`operands`, fenced where `cost` more operations would make their fusion too large."""
    leaves, structure = jax.tree.flatten(operands)
    sizes: list[int] = []
    tree_map(lambda x: sizes.append(len(jax.tree.leaves(x))), operands)
    return jax.tree.unflatten(structure, _guard_p.bind(*leaves, cost=cost, sizes=tuple(sizes)))


def guard_fan_out(operands: Any) -> Any:
    """`operands`, fenced unless they are cheap: XLA computes a broadcast's source for each copy."""
    return guard(operands, _LARGEST_FUSION - 4 * _NOT_WORTH_A_FENCE)


@_compat.weakref_lru_cache
def operation_count(jaxpr: Any) -> int:
    return sum(
        operation_count(equation.params["jaxpr"].jaxpr) if equation.primitive.name == "jit" else 1
        for equation in jaxpr.eqns
    )


def kernel(fun: F) -> F:
    """Trace `fun` once for each signature, and guard its operands.

    Positional arguments are pytrees of `Words` and arrays; keyword arguments are static.
    A kernel of over 1,500 operations must be made of smaller kernels, or loop.
    """

    @functools.cache
    def jitted(options: tuple[tuple[str, Any], ...]) -> Any:
        bound = functools.partial(fun, **dict(options))
        bound.__name__ = fun.__name__  # type: ignore[attr-defined]
        return jax.jit(bound)

    costs: dict[Any, int] = {}

    @functools.wraps(fun)
    def call(*operands: Any, **options: Any) -> Any:
        run = jitted(tuple(options.items()))
        leaves, structure = jax.tree.flatten(operands)
        key = (run, structure, *(leaf.dtype for leaf in leaves))
        if key not in costs:
            costs[key] = operation_count(run.trace(*operands).jaxpr.jaxpr)
        return run(*guard(operands, costs[key]))

    return cast(F, call)
