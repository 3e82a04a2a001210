"""Running a site that adds in a stated accumulator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.across import across_p
from lastbit._arithmetics.native import run_in
from lastbit._arithmetics.rules import find_rule
from lastbit._arithmetics.rules.collectives import all_reduce
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS, count_of
from lastbit._arithmetics.rules.reductions import local_first
from lastbit._arithmetics.statistic import Statistic, statistic_p
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT32, FLOAT64, complex_dtype, is_complex, is_inexact, real_dtype
from lastbit._formats.names import float_dtype
from lastbit._hardware.methods import MATRIX_PRODUCTS
from lastbit._interpreter.arithmetic import Call, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.parameters import require_known_parameters
from lastbit._interpreter.sites import sites_of
from lastbit._reductions import moments, sums
from lastbit._reductions.over import Over
from lastbit._words import Format, Words, order
from lastbit._words.convert import convert, from_integer, working_format
from lastbit._words.error_free import rounded
from lastbit._words.reduce import total

EXACT, PAIRS = "exact", "doubledouble"


def accumulator_name(accumulate: Any) -> str:
    """`accumulate` as "exact", "doubledouble" or the name of a real float dtype."""
    if isinstance(accumulate, str) and accumulate in (EXACT, PAIRS):
        return accumulate
    return real_dtype(float_dtype(accumulate, "accumulate", (EXACT, PAIRS))).name


def _format(accumulator: str, dtype: np.dtype) -> Format:
    """What values of `dtype` are added in."""
    if accumulator == PAIRS:
        return working_format(Format(dtype, 2))
    real = jnp.dtype(accumulator)
    if is_complex(dtype) and real.itemsize < 4:
        raise TypeError(f"There is no complex {real} to accumulate in. Use float32 or wider.")
    return Format(complex_dtype(real) if is_complex(dtype) else real, 1)


def _kept(x: Words) -> Words:
    """XLA drops a narrowing cast or a 16-bit rounding whose reader computes wider."""
    return x.map(rounded) if x.dtype.itemsize == 2 else x


def accumulated(accumulator: str, call: Call) -> Sequence[Value]:
    """A site that adds, on one-word operands."""
    if accumulator in (EXACT, PAIRS) and not call.run.has_float64:
        jaxpr = jax.make_jaxpr(lambda: list(_accumulated(accumulator, call)))()
        avals = (aval for site in sites_of(jaxpr) for aval in site.in_avals + site.out_avals)
        if any(has_float_dtype(aval) and real_dtype(aval.dtype) == FLOAT64 for aval in avals):
            statistic = call.site.params.get("of")
            what = f"`lastbit.{statistic.kind}`" if statistic else call.site
            raise UnsupportedPrimitiveError(
                f"{what} needs float64 to add exactly, and a TPU has no true float64.\n"
                "Run it on the host, or write it in float32 under lastbit.doubledouble."
            )
    return _accumulated(accumulator, call)


def _accumulated(accumulator: str, call: Call) -> Sequence[Value]:
    if accumulator in (EXACT, PAIRS):
        if call.site.name not in EXACT_SUMS:
            raise UnsupportedPrimitiveError(
                f"{call.site} has no rule for accumulate={accumulator!r}.\n"
                'Use accumulate="float64", or keep it out of the policy\'s scope.'
            )
        require_known_parameters(call.site)
    if accumulator == EXACT or (accumulator, call.site.name) == (PAIRS, across_p.name):
        return EXACT_SUMS[call.site.name](call)
    if call.site.name == statistic_p.name:
        results: Sequence[Value] = [_statistic(accumulator, call)]
    elif call.site.name == across_p.name:
        arrays = [x.head if isinstance(x, Words) else x for x in _operands(accumulator, call)]
        results = [Words([replace(call.params["of"], dtype=arrays[0].dtype).plain(*arrays)], 1)]
    elif accumulator == PAIRS:
        pairs = Widened(FLOAT32, 2)
        operands = [
            convert(x, pairs.format(x.dtype)) if isinstance(x, Words) else x for x in call.operands
        ]
        inner = call.under(pairs, operands)
        results = find_rule(inner)(inner)  # type: ignore[assignment, misc]
    else:
        results = run_in(
            call, _operands(accumulator, call), lambda d: _format(accumulator, d).dtype
        )
    return [
        convert(_kept(x), format) if format else x
        for x, format in zip(results, call.out_formats, strict=True)
    ]


def _operands(accumulator: str, call: Call) -> list[Value]:
    """Matrix units take narrow factors, and add their products in float32."""
    dtypes = {x.dtype for x in call.operands[:2]}
    is_narrow = len(dtypes) == 1 and dtypes.pop().itemsize < 4
    if call.site.name in MATRIX_PRODUCTS and accumulator == FLOAT32.name and is_narrow:
        return list(call.operands)
    return [
        convert(_kept(x), _format(accumulator, x.dtype)) if isinstance(x, Words) else x
        for x in call.operands
    ]


def _statistic(accumulator: str, call: Call) -> Words:
    """The sums round as their accumulator does. Only the last division is done wider."""
    of: Statistic = call.params["of"]
    x, mask, centre = of.unpack(call.operands)
    over, (result,) = Over.of(of.axes, call.run.devices), call.out_formats
    format = _format(accumulator, x.dtype if is_inexact(x.dtype) else of.dtype)
    x = convert(_kept(x), format) if isinstance(x, Words) else from_integer(x, format)

    def summed(y: Words) -> Words:
        if format.count > 1:
            return all_reduce(total, local_first(y, over.axes, over.devices), axes=over.names)[0]
        return _kept(Words([over.across(lax.reduce_sum(y.head, over.axes))], 1))

    def mean(format: Format) -> Words:
        return sums.total(summed(x), Over(), format, count_of(x, mask, over))

    if of.kind in ("sum", "mean"):
        return summed(x) if of.kind == "sum" else mean(result)
    if of.kind != "norm":
        centre = mean(format).map(over.spread) if centre is None else convert(centre, format)
        x = x - centre if format.count > 1 else _kept(Words([x.head - centre.head], 1))
    parts = [x.real, x.imag] if x.is_complex else [x]
    if format.count > 1:
        squares = sum((part * part for part in parts[1:]), parts[0] * parts[0])
    else:
        heads: list[Array] = [part.head * part.head for part in parts]
        squares = _kept(Words([sum(heads[1:], heads[0])], 1))
    value = summed(squares if mask is None else order.where(mask, squares, 0))
    value = convert(value, Format(FLOAT64, format.count))
    if of.kind != "norm":
        value = moments.per_degree_of_freedom(value, count_of(x, mask, over), of.ddof)
    return value if of.kind == "var" else moments.square_root(value)
