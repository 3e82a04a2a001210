"""The arithmetic of a plan: each marked site runs in its own way, and all others as traced.

A mark is a named scope, so the sites that autodiff and vmap make from a site carry it too.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.accumulating import EXACT, MATRIX_PRODUCTS, PAIRS, accumulated
from lastbit._arithmetics.float32_pairs import NarrowPairs
from lastbit._arithmetics.native import run_in
from lastbit._arithmetics.policies import can_narrow, narrow_product
from lastbit._arithmetics.reference import Reference
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT32, is_complex
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.mixing import widest
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._interpreter.walk import TRANSFORMED, may_hide_sites
from lastbit._words import Format, Words
from lastbit._words.convert import convert

MARK = "lastbit."
UNFUSED, ADD_IN, NARROW_TO = "unfused", "add in ", "narrow to "


@dataclass(frozen=True)
class _Throughout(Widened):
    def around(self, inner: Arithmetic) -> Arithmetic:
        return self


# Their names are stored in plans.
WIDE: dict[str, Arithmetic] = {
    "float32": _Throughout(FLOAT32),
    "float32 pairs": NarrowPairs(),
    "float64": Reference(1),
    "float64 pairs": Reference(2),
    "four float64 words": Reference(4),
}
ACCUMULATORS = ("float32", "float64", PAIRS, EXACT)


def way_of(site: Site) -> str:
    marks = (name for name in reversed(site.scopes) if name.startswith(MARK))
    return next(marks, "").removeprefix(MARK)


def adds(site: Site) -> bool:
    return site.name in EXACT_SUMS and has_float_dtype(site.out_avals[0])


def can_run_narrow(site: Site, dtype: np.dtype) -> bool:
    """Products, and above 8 bits elementwise arithmetic too. Sums never do."""
    if site.name in MATRIX_PRODUCTS:
        return can_narrow(site, dtype)
    floats = [aval.dtype for aval in site.in_avals + site.out_avals if has_float_dtype(aval)]
    is_arithmetic = _compat.is_elementwise(site.equation) and site.name not in _KEEP_THEIR_DTYPE
    is_wider = all(not is_complex(d) and d.itemsize > dtype.itemsize for d in floats)
    return is_arithmetic and is_wider and dtype.itemsize > 1 and has_float_dtype(site.out_avals[0])


_KEEP_THEIR_DTYPE = (
    "bitcast_convert_type",
    "convert_element_type",
    "nextafter",
    "reduce_precision",
    "select_n",
)


def _narrow(dtype: np.dtype, call: Call) -> Sequence[Value]:
    if call.site.name in MATRIX_PRODUCTS:
        return [convert(narrow_product(call, dtype, None), call.out_formats[0])]
    operands = [convert(x, Format(dtype, 1)) if isinstance(x, Words) else x for x in call.operands]
    return run_in(call, operands, lambda _: dtype)


def _unfused(call: Call) -> Sequence[Value]:
    return [
        Arithmetic.enter(Plain(), x.head) if isinstance(x, Words) else x
        for x in call.run_as_traced()
    ]


def _held(value: Value, aval: Any, arithmetic: Arithmetic) -> Value:
    if not isinstance(value, Words):
        return value
    if value.format == Format(aval.dtype, 1) and isinstance(arithmetic, Reference):
        return arithmetic.enter(value.head)  # which keeps its rounding, and a subnormal
    return convert(value, arithmetic.format(aval.dtype))


@dataclass(frozen=True)
class Planned(Plain):
    """A result stays as wide or as narrow as its site made it, until another site reads it."""

    mixes: ClassVar[bool] = True

    ways: frozenset[str]
    allow_float64: bool = True
    mark: Callable[[Any], Any] = field(default=lambda jaxpr: jaxpr, repr=False)

    def prepare(self, jaxpr: Any) -> Any:
        return self.mark(jaxpr)

    def has_x64(self) -> bool:
        return self.allow_float64

    def is_idle(self, jaxpr: Any) -> bool:
        return not self.ways

    def is_observable(self) -> bool:
        return all(WIDE[way].format(FLOAT32).count == 1 for way in self.ways if way in WIDE)

    def is_exact(self, site: Site) -> bool:
        return way_of(site) == ADD_IN + EXACT

    def residual_format(self, dtype: np.dtype) -> Format:
        wide = (WIDE[way].format(dtype) for way in sorted(self.ways) if way in WIDE)
        return widest(self.format(dtype), *wide)

    def constant(self, value: Any, aval: Any) -> Value:
        written = _compat.as_written(value) if has_float_dtype(aval) else None
        wide = [arithmetic for way, arithmetic in WIDE.items() if way in self.ways]
        with np.errstate(all="ignore"):
            if (
                not wide
                or written is None
                or complex(np.array(written).astype(aval.dtype)) == written
            ):
                return super().constant(value, aval)
        return wide[-1].constant(value, aval)

    def narrow_dtype(self, site: Site) -> np.dtype | None:
        if not (way := way_of(site)).startswith(NARROW_TO):
            return None
        dtype = jnp.dtype(way.removeprefix(NARROW_TO))
        return dtype if can_run_narrow(site, dtype) else None

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        site, way = call.site, way_of(call.site)
        if (dtype := self.narrow_dtype(site)) is not None:
            return _narrow(dtype, call)
        arithmetic = WIDE.get(way, Plain())
        operands = [
            _held(x, aval, arithmetic) for x, aval in zip(call.operands, site.in_avals, strict=True)
        ]
        return compute(
            call.under(arithmetic, operands) if way in WIDE else replace(call, operands=operands)
        )

    def rule(self, call: Call, function: str | None) -> Rule | None:
        way = way_of(call.site)
        if way in WIDE:
            return WIDE[way].rule(call.under(WIDE[way], call.operands), function)
        if function or (way and may_hide_sites(call.site) and call.site.name != TRANSFORMED):
            return None
        if way.startswith(ADD_IN) and adds(call.site):
            return functools.partial(_added, way.removeprefix(ADD_IN))
        return _unfused if way == UNFUSED else super().rule(call, function)


def _added(accumulator: str, call: Call) -> Sequence[Value]:
    """A call of JAX's may hold a sum that is wider than its accumulator already."""
    dtype = call.site.out_avals[0].dtype
    is_wider = accumulator in (EXACT, PAIRS) or jnp.finfo(accumulator).bits > jnp.finfo(dtype).bits
    return accumulated(accumulator, call) if is_wider else call.run_as_traced()
