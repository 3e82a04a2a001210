"""Splitting a program into a known part and a later one, with little stored in between."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from lastbit import _compat
from lastbit._formats import FLOAT32
from lastbit._interpreter.arithmetic import Arithmetic, has_float_dtype
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.factors import RESTORED, SAVED, factor_inputs
from lastbit._interpreter.layout import Layout, where
from lastbit._interpreter.mixing import residual_format
from lastbit._interpreter.movement import IDENTITIES, MOVES
from lastbit._interpreter.sites import sites_of
from lastbit._words import Format

_CHEAP = MOVES | IDENTITIES | {"iota"}


@dataclass(frozen=True)
class Split:
    known: _compat.Jaxpr  # from the known inputs, to the known outputs and then the residuals
    residual_layout: Layout
    later: _compat.Jaxpr  # from the values `passed` and the unknown inputs, to the other outputs
    passed: tuple[int, ...]  # positions among the known part's inputs, then its outputs
    unknown_outputs: tuple[bool, ...]


@jax.custom_jvp
def _stand_in(argument: Any, copy: Any) -> Any:
    """`argument`, with the derivative of its wide `copy`.

    Nothing reads the copy, so the compiler does not store it. But a second reverse pass goes
    through it, and so adds all the argument's cotangents in the arithmetic, and rounds once.
    """
    return argument if argument.dtype == copy.dtype else argument.astype(copy.dtype)


_stand_in.defjvp(lambda primals, tangents: (_stand_in(*primals), tangents[1]))


def _is_cheap(jaxpr: _compat.Jaxpr) -> bool:
    """Whether it only fills, moves and maps elements, which fuses into a reader."""
    sites = (s for s in sites_of(jaxpr) if inlined_body(s.equation) is None)
    is_cheap = (s.name in _CHEAP or _compat.is_elementwise(s.equation) for s in sites)
    return not jaxpr.effects and all(is_cheap)


def _constant_outputs(jaxpr: _compat.Jaxpr, first: int) -> dict[int, _compat.Jaxpr]:
    """A cheap program with no inputs for each output, from the `first` on, that has one."""
    if jaxpr.effects != _compat.outer_effects(jaxpr):  # a Ref hides what depends on what
        return {}
    fixed, _, varies, _ = _compat.partial_eval_jaxpr(jaxpr, [True] * len(jaxpr.in_avals), False)
    programs = {
        position: _compat.without_dead_code(fixed, [i == n for i in range(len(fixed.out_avals))])
        for n, position in enumerate(where(varies, range(len(varies)), False))
        if position >= first
    }
    return {position: program for position, program in programs.items() if _is_cheap(program)}


def _idle_casts(jaxpr: _compat.Jaxpr, arithmetic: Arithmetic) -> dict[int, Any]:
    """The source of each cast to a dtype that is held as it was, by the id of its result."""
    casts = (e for e in jaxpr.eqns if e.primitive is lax.convert_element_type_p)
    return {
        id(result): source
        for source, result in ((*cast.invars, *cast.outvars) for cast in casts)
        if has_float_dtype(source.aval)
        and has_float_dtype(result.aval)
        and source.aval.dtype.itemsize < result.aval.dtype.itemsize
        and arithmetic.format(source.aval.dtype) == arithmetic.format(result.aval.dtype)
    }


def _named(values: Sequence[Any], flags: Sequence[bool], name: str) -> list[Any]:
    return [checkpoint_name(x, name) if flag else x for x, flag in zip(values, flags, strict=True)]


def _saving_factors(jaxpr: _compat.Jaxpr, flags: Sequence[bool]) -> _compat.Jaxpr:
    def saving(*operands: Any) -> list[Any]:
        return _named(core.jaxpr_as_fun(jaxpr)(*operands), flags, SAVED)

    return _compat.trace(saving, jaxpr.in_avals) if any(flags) else jaxpr


@_compat.weakref_lru_cache
def split(
    jaxpr: _compat.Jaxpr,
    unknown: tuple[bool, ...],
    arithmetic: Arithmetic,
    inputs: Layout,
    outputs: Layout,
) -> Split:
    """A residual that is a constant is rebuilt, and one that exists already is passed on.

    An enclosing loop would otherwise store it, perhaps once for each step.
    """
    known, later, unknown_outputs, avals = _compat.partial_eval_jaxpr(jaxpr, unknown, False)
    count, first = len(known.in_avals), unknown_outputs.count(False)
    constants = _constant_outputs(known, first)
    layout = where(unknown, inputs, False) + where(unknown_outputs, outputs, False)
    atoms = [*known.jaxpr.invars, *known.jaxpr.outvars]
    earliest = {id(atom): i for i, atom in reversed(list(enumerate(atoms[: count + first])))}
    casts = _idle_casts(known, arithmetic)

    kept = [True] * first
    residual_layout: list[Format | None] = []
    sources: list[list[int]] = []  # for each residual, the values that it is made from
    for position, aval in enumerate(avals, first):
        format = residual_format(arithmetic, aval.dtype) if has_float_dtype(aval) else None
        atom = atoms[count + position]
        atom = casts.get(id(atom), atom)
        twin = earliest.get(id(atom))
        is_plain = format is None or format == Format(atom.aval.dtype, 1)
        if position in constants:
            existing, store = [], False
        elif twin is not None and is_plain and layout[twin] in (None, format):
            existing, store = [twin], False
        else:
            existing, store = [twin] if twin is not None and twin < count else [], True
        sources.append(existing + [len(layout) + len(residual_layout)] * store)
        residual_layout += [format] * store
        kept.append(store)

    uses = zip(factor_inputs(later, arithmetic), kept[first:], avals, strict=False)
    is_factor = [narrow and store and aval.dtype == FLOAT32 for narrow, store, aval in uses]
    known = _compat.without_dead_code(_saving_factors(known, [False] * first + is_factor), kept)
    passed = tuple(sorted({i for source in sources for i in source}))

    def resumed(*operands: Any) -> Sequence[Any]:
        values = dict(zip(passed, operands, strict=False))

        def residual(position: int, source: list[int]) -> Any:
            if not source:
                return core.jaxpr_as_fun(constants[position])()[0]
            return _stand_in(*map(values.get, source)) if source[1:] else values[source[0]]

        residuals = [residual(*item) for item in enumerate(sources, first)]
        residuals = _named(residuals, is_factor, RESTORED)
        results: Sequence[Any] = core.jaxpr_as_fun(later)(*residuals, *operands[len(passed) :])
        return results

    available = [*known.in_avals, *known.out_avals]
    whole = _compat.trace(resumed, [*(available[i] for i in passed), *later.in_avals[len(avals) :]])
    return Split(known, tuple(residual_layout), whole, passed, tuple(unknown_outputs))
