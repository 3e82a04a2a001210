"""The `doubledouble` transform."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from lastbit._arithmetics.extended import Extended
from lastbit._transforms.number import DoubleDouble
from lastbit._transforms.staging import extend


@dataclass(frozen=True)
class _Made:
    """What a function was made from, so that nesting is resolved before any call."""

    fun: Callable[..., Any]
    arithmetic: Extended
    keep_tail: bool
    statics: tuple[Any, Any]


def doubledouble(
    fun: Callable[..., Any] | None = None,
    *,
    words: int = 2,
    keep_tail: bool = False,
    unsupported: Literal["raise", "round"] = "raise",
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """Run `fun` with each float held as several floats of its own dtype.

    Your constants inside `fun` count as JAX rounded them; pass a `DoubleDouble` for more.

    Args:
      fun: any function that `jax.jit` accepts. Without it, the result is a decorator.
      words: 2 or 4.
      keep_tail: return floats as `DoubleDouble`, and do not round them.
      unsupported: "raise" an `UnsupportedPrimitiveError` at a primitive that has no
        rule, or "round" its operands, run it in the plain dtype and warn.
      static_argnums: as in `jax.jit`. Leaves that are neither arrays nor Python
        numbers are always static.
      static_argnames: as in `jax.jit`.
    """
    if words not in (2, 4):
        raise ValueError(f"words must be 2 or 4, not {words!r}.")
    if unsupported not in ("raise", "round"):
        raise ValueError(f'unsupported must be "raise" or "round", not {unsupported!r}.')
    statics = (static_argnums, static_argnames)
    if fun is None:
        return functools.partial(
            doubledouble,
            words=words,
            keep_tail=keep_tail,
            unsupported=unsupported,
            static_argnums=static_argnums,
            static_argnames=static_argnames,
        )
    arithmetic = Extended(int(words), unsupported == "round")
    inner = getattr(fun, "_lastbit", None)
    # A decorator in between copies the attribute, but wraps something else.
    if isinstance(inner, _Made) and getattr(fun, "__wrapped__", None) is inner.fun:
        fun, arithmetic = inner.fun, arithmetic.around(inner.arithmetic)
        keep_tail = keep_tail or inner.keep_tail
        statics = inner.statics if statics == (None, None) else statics
    result = extend(fun, arithmetic, DoubleDouble if keep_tail else None, *statics)
    result._lastbit = _Made(fun, arithmetic, keep_tail, statics)  # type: ignore[attr-defined]
    return result
