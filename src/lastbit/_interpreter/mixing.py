"""Where values meet, in an arithmetic that holds values of one dtype in several formats."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit._formats.names import at_least
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Format, Words
from lastbit._words.convert import convert

Formats = tuple[Format | None, ...]


def formats_of(values: Sequence[Value]) -> Formats:
    return tuple(x.format if isinstance(x, Words) else None for x in values)


def widest(*formats: Any) -> Any:
    first, *others = formats
    for other in others:
        if other != first:
            dtype = at_least(first.dtype, other.dtype)
            # One float64 word holds what two narrower ones do.
            first = Format(
                dtype,
                max(f.count for f in (first, other) if f.dtype == dtype or dtype.itemsize < 8),
            )
    return first


def held_in(values: Sequence[Value], formats: Sequence[Format | None]) -> list[Value]:
    return [convert(x, f) if f else x for x, f in zip(values, formats, strict=True)]


def joined(values: Sequence[Value]) -> list[Value]:
    """The floats among `values`, in one format."""
    format = widest(*filter(None, formats_of(values)))
    return [convert(x, format) if isinstance(x, Words) else x for x in values]


def _result_formats(fun: Callable[[Any], Sequence[Value]], values: Sequence[Value]) -> Formats:
    return formats_of(jax.eval_shape(lambda: list(fun(values))))


def loop_formats(
    call: Call, step: Callable[[Any], Sequence[Value]], initial: Sequence[Value]
) -> Formats:
    """The narrowest formats of a loop's carry that its `step` does not widen."""
    formats = formats_of(initial)
    if not call.arithmetic.mixes:
        return formats
    key = (call.site.key, call.arithmetic, formats_of(call.operands))
    while key not in call.run.formats:
        stepped = _result_formats(lambda xs: step(held_in(xs, formats)), initial)  # noqa: B023
        wider = tuple(map(widest, formats, stepped))
        if wider == formats:
            call.run.formats[key] = formats
        formats = wider
    return call.run.formats[key]


def branch_formats(
    call: Call, branches: Sequence[Callable[[Any], Sequence[Value]]], operands: Sequence[Value]
) -> Formats:
    if not call.arithmetic.mixes:
        return tuple(call.out_formats)
    key = (call.site.key, call.arithmetic, formats_of(call.operands))
    if key not in call.run.formats:
        each = [_result_formats(branch, operands) for branch in branches]
        call.run.formats[key] = tuple(map(widest, *each))
    return call.run.formats[key]
