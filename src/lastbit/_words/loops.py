"""JAX's control flow on pytrees that hold `Words`, which cross each boundary packed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from lastbit._words.container import pack, unpack


def _on_packed(fun: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: pack(fun(*unpack(args)))


def scan(step: Callable[..., Any], initial: Any, inputs: Any, **options: Any) -> Any:
    return unpack(lax.scan(_on_packed(step), pack(initial), pack(inputs), **options))


def while_loop(go_on: Callable[[Any], Any], step: Callable[[Any], Any], initial: Any) -> Any:
    return unpack(lax.while_loop(_on_packed(go_on), _on_packed(step), pack(initial)))


def fori_loop(start: Any, stop: Any, step: Callable[[Any, Any], Any], initial: Any) -> Any:
    """As `lax.fori_loop`; Python bounds give an int32 index."""
    start, stop = (np.int32(n) if isinstance(n, int) else n for n in (start, stop))
    return unpack(lax.fori_loop(start, stop, _on_packed(step), pack(initial)))


def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    return unpack(lax.switch(index, [_on_packed(b) for b in branches], *pack(operands)))


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    return unpack(lax.cond(predicate, _on_packed(if_true), _on_packed(if_false), *pack(operands)))
