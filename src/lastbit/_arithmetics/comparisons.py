"""Comparing with a literal, where a wider arithmetic holds that as it was written.

The data hold the literal as their dtype rounds it. So `x == -999.9` must stay true for the float32
nearest to -999.9, and `x >= 0.7` for the one nearest to 0.7, though that is smaller.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._formats import is_complex, precision
from lastbit._interpreter.arithmetic import Call, Rule, Value, has_float_dtype
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.literals import exact_number, is_float_literal
from lastbit._interpreter.sites import Site
from lastbit._words import Words, order, round_to
from lastbit._words.convert import convert

_EQUALITIES = frozenset({"eq", "ne", "eq_to"})
_COMPARISONS = _EQUALITIES | {"lt", "le", "gt", "ge", "lt_to", "le_to"}
_PASS_ON = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"})


def _literal_behind(site: Site, atom: Any) -> complex | None:
    """The number that `atom` was written as, through broadcasts and the calls around `site`."""
    if isinstance(atom, Literal):
        number = exact_number(site, atom)
        if number or not is_float_literal(atom):
            return complex(*map(float, number)) if number else _compat.as_written(atom.val)
        return _compat.as_written(atom.val) or np.asarray(atom.val).item()
    if site.caller is None or (body := inlined_body(site.caller.equation)) is None:
        return None
    if atom in body.jaxpr.invars:
        return _literal_behind(
            site.caller, site.caller.equation.invars[body.jaxpr.invars.index(atom)]
        )
    maker = next((e for e in body.jaxpr.eqns if atom in e.outvars), None)
    if maker is None or maker.primitive.name not in _PASS_ON:
        return None
    return _literal_behind(Site(maker, site.caller), maker.invars[0])


# The literal's position, the dtypes that round it, and whether to round the other operand too.
Tie = tuple[int, tuple[np.dtype, ...], bool]


def tie_with_literal(site: Site, arithmetic: Any = None) -> Tie | None:
    """None unless a dtype rounds the literal without ruining it, as float16 ruins 1e-8."""
    if site.name not in _COMPARISONS or not has_float_dtype(aval := site.in_avals[0]):
        return None
    around = [arithmetic, *(caller.params.get("arithmetic") for caller in site.callers())]
    narrower = [dtype for each in around for dtype in getattr(each, "argument_dtypes", ())]
    for position, atom in enumerate(site.equation.invars):
        if (written := _literal_behind(site, atom)) is not None:
            dtypes = dict.fromkeys([aval.dtype, *(() if is_complex(aval.dtype) else narrower)])
            if rounding := tuple(dtype for dtype in dtypes if _rounds(written, dtype)):
                return position, rounding, site.name in _EQUALITIES
    # A Python number that is an argument reaches the comparison through a cast.
    ranks, is_literal = [a.ndim for a in site.in_avals], map(is_float_literal, site.equation.invars)
    if site.name in _EQUALITIES and ranks.count(0) == 1 and not any(is_literal):
        return ranks.index(0), (aval.dtype,), False
    return None


def _rounds(written: complex, dtype: np.dtype) -> bool:
    with np.errstate(all="ignore"):
        held = complex(np.asarray(written if is_complex(dtype) else written.real).astype(dtype))
    return held != written and abs(held - written) <= abs(written) * 2.0 ** -precision(dtype)


def with_tie(tie: Tie, rule: Rule, call: Call) -> Sequence[Value] | None:
    """`rule`, with each element that the program takes for the literal in the literal's place."""
    (position, dtypes, rounds_both), site = tie, call.site
    literal, other = call.operands[position], call.operands[1 - position]

    def rounded(x: Words, dtype: np.dtype) -> Words:
        return convert(Words([round_to(x, dtype)], 1), x.format)

    ties = jnp.zeros((), bool)
    for dtype in dtypes:
        seen = rounded(other, dtype) if rounds_both and dtype == site.in_avals[0].dtype else other
        ties |= order.equal(seen, rounded(literal, dtype))
    ties &= other.head != 0
    operands = [other, other]
    operands[position] = order.where(ties, other, literal)
    return rule(replace(call, operands=operands))
