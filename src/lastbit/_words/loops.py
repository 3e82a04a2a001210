"""JAX's control flow on pytrees that hold `Words`, which cross each boundary packed."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._words.container import pack, unpack
from lastbit._words.error_free import from_bits, to_bits
from lastbit._words.fusion import pack_results


def _on_packed(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: pack_results(fun(*unpack(args)))


def movable(x: Array) -> Array:
    """`x`, or its bits if XLA would convert the whole of it to move a part."""
    return to_bits(x) if _compat.is_widened_to_move(x.dtype) else x


def _restored(moved: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda x, y: x if x.dtype == y.dtype else from_bits(x, y.dtype), moved, like
    )


def scan(step: Callable[..., Any], initial: Any, inputs: Any, **options: Any) -> Any:
    inputs, like = pack(inputs), []

    def on_bits(carry: Any, slices: Any) -> Any:
        carry, outputs = _on_packed(step)(carry, _restored(slices, inputs))
        like.append(jax.tree.map(jax.typeof, outputs))
        return carry, jax.tree.map(movable, outputs)

    final, stacked = lax.scan(on_bits, pack(initial), jax.tree.map(movable, inputs), **options)
    return unpack((final, _restored(stacked, like[-1])))


def while_loop(go_on: Callable[[Any], Any], step: Callable[[Any], Any], initial: Any) -> Any:
    return unpack(lax.while_loop(_on_packed(go_on), _on_packed(step), pack(initial)))


def fori_loop(start: Any, stop: Any, step: Callable[[Any, Any], Any], initial: Any) -> Any:
    """As `lax.fori_loop`; Python bounds give an int32 index."""
    start, stop = (np.int32(n) if isinstance(n, int) else n for n in (start, stop))
    return unpack(lax.fori_loop(start, stop, _on_packed(step), pack(initial)))


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    return unpack(lax.cond(predicate, _on_packed(if_true), _on_packed(if_false), *pack(operands)))
