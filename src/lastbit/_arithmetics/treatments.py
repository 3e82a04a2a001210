"""What a policy, a plan or a stated accumulator can do to one site."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._arithmetics.accumulating import EXACT, PAIRS, accumulated
from lastbit._arithmetics.native import algorithm_of, run_in
from lastbit._arithmetics.pinning import pinned
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS, product_to_odd
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT32, FLOAT64, is_complex, precision, real_dtype
from lastbit._formats.names import at_least
from lastbit._formats.simulated import Narrow, Simulated, bits_of
from lastbit._hardware.factors import quantized
from lastbit._hardware.methods import HIGHEST, MATRIX_PRODUCTS
from lastbit._interpreter.arithmetic import Arithmetic, Call, Value, has_float_dtype, leave
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._words import Format, Words
from lastbit._words.convert import convert, round_to_odd, working_format
from lastbit._words.error_free import exponent, power_of_two

# These sums have no exact rule: their few terms, or their running total, are held wider.
HELD_WIDE = frozenset({"add_any", "select_and_scatter_add"})
_KEEP_THEIR_DTYPE = frozenset(
    {"bitcast_convert_type", "convert_element_type", "nextafter", "reduce_precision", "select_n"}
)


class Action(enum.Enum):
    KEEP = enum.auto()
    WIDEN = enum.auto()  # run in the arithmetic `wide`
    ADD = enum.auto()  # add in the `accumulator`
    NARROW = enum.auto()  # cast the operands to `dtype`; a product adds in float32 or `accumulator`
    UNFUSE = enum.auto()  # round the result, so that no FMA can take it unrounded
    PIN = enum.auto()  # give each element the same bits in an array of any shape
    HIGHEST = enum.auto()  # ask for a product's highest precision


@dataclass(frozen=True)
class Treatment:
    action: Action
    wide: Any = None
    accumulator: Any = None  # "exact", "doubledouble" or the name of a dtype
    dtype: Any = None
    is_policy: bool = False  # which does not promise that the result is rounded to its dtype


KEEP, PINNED = Treatment(Action.KEEP), Treatment(Action.PIN)


def adding_in(accumulator: str | None, is_policy: bool = False) -> Treatment:
    return (
        Treatment(Action.ADD, accumulator=accumulator, is_policy=is_policy) if accumulator else KEEP
    )


def adds(site: Site) -> bool:
    return site.name in EXACT_SUMS and has_float_dtype(site.out_avals[0])


def can_narrow_product(site: Site, dtype: Narrow) -> bool:
    """Whether `site` is a real product with a wider factor, that does not ask for all its bits."""
    avals = site.in_avals[:2] + site.out_avals
    if site.name not in MATRIX_PRODUCTS or not all(
        has_float_dtype(a) and not is_complex(a.dtype) for a in avals
    ):
        return False
    is_wider = any(bits_of(aval.dtype) > bits_of(dtype) for aval in site.in_avals[:2])
    return is_wider and not _asks_for_all_bits(site)


def _asks_for_all_bits(site: Site) -> bool:
    """An algorithm does if it has wide factors, or splits each into several narrow ones."""
    asked, algorithm = site.params["precision"], algorithm_of(site)
    if algorithm is None:
        return type(asked) is tuple and lax.Precision.HIGHEST in asked
    if isinstance(algorithm, lax.DotAlgorithmPreset):
        return algorithm.name.startswith(("F32", "F64")) or "_X" in algorithm.name
    is_wide = jnp.dtype(algorithm.lhs_precision_type).itemsize >= 4
    return is_wide or algorithm.num_primitive_operations > 1


def own_accumulator(site: Site, held: np.dtype) -> np.dtype:
    """What `site` adds in, if its result is `held` in that dtype."""
    named = getattr(algorithm_of(site), "accumulation_type", None)
    return min(held, jnp.dtype(named or held), key=lambda dtype: dtype.itemsize)


def can_run_narrow(site: Site, dtype: Narrow) -> bool:
    """Products, and in a dtype above 8 bits elementwise arithmetic too. Sums never do."""
    if site.name in MATRIX_PRODUCTS or isinstance(dtype, Simulated):
        return can_narrow_product(site, dtype)
    floats = [aval.dtype for aval in site.in_avals + site.out_avals if has_float_dtype(aval)]
    is_arithmetic = _compat.is_elementwise(site.equation) and site.name not in _KEEP_THEIR_DTYPE
    is_wider = all(not is_complex(d) and d.itemsize > dtype.itemsize for d in floats)
    return is_arithmetic and is_wider and dtype.itemsize > 1 and has_float_dtype(site.out_avals[0])


def widens(accumulator: str, dtype: np.dtype) -> str | None:
    """The accumulator for a result of `dtype`, if it is wider than that."""
    if accumulator in (EXACT, PAIRS):
        return accumulator
    wide = at_least(real_dtype(dtype), jnp.dtype(accumulator))
    return wide.name if wide != real_dtype(dtype) else None


def scaled_to(x: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """`x` over a power of two that brings its largest finite element to the top of `dtype`."""
    x = x.astype(at_least(x.dtype, FLOAT32))
    largest = jnp.max(jnp.where(jnp.isfinite(x), jnp.abs(x), 0), initial=0)
    top, limit = float(jnp.finfo(dtype).max), -jnp.finfo(x.dtype).minexp
    shift = jnp.clip(exponent(largest) - int(np.log2(top)), -limit, limit - 1)
    shift += largest * power_of_two(-shift, x.dtype) > top
    return (x * power_of_two(-shift, x.dtype)).astype(dtype), shift


def _narrow_product(call: Call, dtype: Narrow, accumulator: str | None) -> Words:
    """A product of factors cast to `dtype`, added in float32 or the `accumulator`."""
    heads = [x.head for x in call.operands[:2]]
    shifts: list[Array] = []
    if isinstance(dtype, Simulated):
        heads, dtype = quantized(heads, dtype, call.site.name, call.params), FLOAT32
    elif dtype.itemsize == 1:
        heads, shifts = map(list, zip(*(scaled_to(x, dtype) for x in heads), strict=True))  # type: ignore[assignment]
    factors = [convert(Words([x], 1), Format(dtype, 1)) for x in heads]
    factors += call.operands[2:]  # the sizes of a ragged product's groups
    (result,) = accumulated(accumulator or FLOAT32.name, call.under(Widened(FLOAT32), factors))
    if not shifts:
        return result
    # In halves, so that neither the scale nor a step leaves the range needlessly.
    whole, limit = shifts[0].astype(int) + shifts[1], -jnp.finfo(result.dtype).minexp
    a, b = (
        power_of_two(jnp.clip(n, -limit, limit), result.dtype)
        for n in (whole // 2, whole - whole // 2)
    )
    return Words([lax.optimization_barrier(result.head * a) * b], 1)


def _held_wide(call: Call, accumulator: str) -> Sequence[Value]:
    dtype = call.site.out_avals[0].dtype
    if accumulator == PAIRS:
        wide = Widened(working_format(Format(real_dtype(dtype), 2)).dtype, 2)
    elif accumulator == EXACT:
        wide = Widened(FLOAT64, 1 + (precision(dtype) > 24))
    else:
        wide = Widened(jnp.dtype(accumulator))
    if call.site.name != "add_any":
        wide = Widened(FLOAT64 if wide.words > 1 else wide.floor)
    inner = call.under(wide, [convert(x, wide.format(dtype)) for x in call.operands])
    return wide.rule(inner, None)(inner)  # type: ignore[misc, return-value]


def at_highest_precision(call: Call) -> Sequence[Value]:
    arrays = map(leave, call.operands, call.site.in_avals)
    return list(map(call.arithmetic.enter, call.bind(*arrays, precision=HIGHEST)))


def treated(treatment: Treatment, call: Call) -> Sequence[Value]:
    """The results of a site that adds wider, runs narrower, or stays unfused."""
    name, accumulator, dtype = call.site.name, treatment.accumulator, treatment.dtype
    if treatment.action is Action.UNFUSE:
        results = call.run_as_traced()
        return [Arithmetic.enter(Plain(), x.head) if isinstance(x, Words) else x for x in results]
    if treatment.action is Action.PIN:
        return [pinned(call)]
    if treatment.action is Action.HIGHEST:
        return at_highest_precision(call)
    if treatment.action is Action.NARROW and name in MATRIX_PRODUCTS:
        return [convert(_narrow_product(call, dtype, accumulator), call.out_formats[0])]
    if treatment.action is Action.NARROW:
        narrow = [
            convert(x, Format(dtype, 1)) if isinstance(x, Words) else x for x in call.operands
        ]
        return run_in(call, narrow, lambda _: dtype)
    if name in HELD_WIDE:
        return _held_wide(call, accumulator)
    if treatment.is_policy and name in MATRIX_PRODUCTS and call.out_formats[0].dtype.itemsize == 2:
        return [_in_float32(call, accumulator)]
    return accumulated(accumulator, call)


def _in_float32(call: Call, accumulator: str) -> Words:
    """A 16-bit product, which its reader rounds. A cast does not, just as XLA's would not.

    It is rounded to odd, so that a second rounding is as good as one.
    """
    if accumulator == EXACT and call.site.key in call.run.rounded:
        return accumulated(EXACT, call)[0]
    if accumulator == EXACT and (odd := product_to_odd(call)):
        return odd
    words = 1 + (accumulator != FLOAT32.name)
    (wide,) = accumulated(accumulator, call.under(Widened(FLOAT32, words), call.operands))
    return Words([wide.head if len(wide.parts) == 1 else round_to_odd(*wide.parts)], 1)
