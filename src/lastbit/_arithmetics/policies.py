"""The arithmetic of a policy: narrow products, wide sums, and all else as it was."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.accumulating import EXACT, MATRIX_PRODUCTS, PAIRS, accumulated
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS
from lastbit._arithmetics.statistic import statistic_p
from lastbit._arithmetics.widened import Widened
from lastbit._formats import FLOAT32, FLOAT64, is_complex, precision, real_dtype
from lastbit._formats.names import at_least
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site, sites_of
from lastbit._interpreter.walk import TRANSFORMED, may_hide_sites
from lastbit._words import Format, Words
from lastbit._words.convert import convert, working_format
from lastbit._words.error_free import exponent, from_bits, power_of_two, to_bits

_BFLOAT16 = np.dtype(jnp.bfloat16)

# These have no exact rule: their few terms, or their running total, are held wider.
_HELD_WIDE = frozenset({"add_any", "select_and_scatter_add"})
SUMS = (frozenset(EXACT_SUMS) | _HELD_WIDE | {"ragged_dot_general"}) - {statistic_p.name}


@dataclass(frozen=True)
class Change:
    """What a policy does to one site."""

    compute: np.dtype | None = None
    accumulator: str | None = None

    def __bool__(self) -> bool:
        return self.compute is not None or self.accumulator is not None


def can_narrow(site: Site, dtype: np.dtype) -> bool:
    """Whether `site` is a real product with a wider factor, that does not ask for all its bits."""
    avals = site.in_avals + site.out_avals
    if site.name not in MATRIX_PRODUCTS or not all(
        has_float_dtype(a) and not is_complex(a.dtype) for a in avals
    ):
        return False
    asked = site.params["precision"]
    if asked is not None and not (isinstance(asked, tuple) and lax.Precision.HIGHEST not in asked):
        return False
    return any(aval.dtype.itemsize > dtype.itemsize for aval in site.in_avals)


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


def narrow_product(call: Call, dtype: np.dtype, accumulator: str | None) -> Words:
    """A product of factors cast to `dtype`, added in float32 or the `accumulator`."""
    heads = [x.head for x in call.operands]
    shifts: list[Array] = []
    if dtype.itemsize == 1:
        heads, shifts = map(list, zip(*(scaled_to(x, dtype) for x in heads), strict=True))  # type: ignore[assignment]
    factors = [convert(Words([x], 1), Format(dtype, 1)) for x in heads]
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


def changed(change: Change, call: Call) -> Sequence[Value]:
    if change.compute is not None:
        result = narrow_product(call, change.compute, change.accumulator)
        return [convert(result, call.out_formats[0])]
    assert change.accumulator
    if call.site.name in _HELD_WIDE:
        return _held_wide(call, change.accumulator)
    if call.site.name not in EXACT_SUMS and change.accumulator in (EXACT, PAIRS):
        raise UnsupportedPrimitiveError(
            f"{call.site} has no rule for accumulate={change.accumulator!r}.\n"
            'Use accumulate="float64", or keep it out of the policy\'s scope.'
        )
    return accumulated(change.accumulator, call)


@dataclass(frozen=True)
class Policed(Arithmetic):
    """Autodiff adds a gradient's terms one by one, so those sums stay wide until they are read."""

    mixes: ClassVar[bool] = True

    policies: tuple[Any, ...]  # innermost first
    base: Arithmetic = Plain()

    def change(self, site: Site) -> Change:
        if site.name not in SUMS or not has_float_dtype(site.out_avals[0]):
            return Change()
        active = [p for p in self.policies if p.scope is None or site.is_in_scope(p.scope)]
        compute = next((jnp.dtype(p.compute) for p in active if p.compute), None)
        accumulator = next((p.accumulate for p in active if p.accumulate), None)
        if compute is not None and can_narrow(site, compute):
            return Change(compute, accumulator and widens(accumulator, FLOAT32))
        return Change(
            None, accumulator and widens(accumulator, self.format(site.out_avals[0].dtype).dtype)
        )

    def is_exact(self, site: Site) -> bool:
        return self.change(site).accumulator == EXACT

    def prepare(self, jaxpr: Any) -> Any:
        scope = self.policies[0].scope
        if scope and not any(site.is_in_scope(scope) for site in sites_of(jaxpr)):
            found = sorted({name for site in sites_of(jaxpr) for name in site.scopes})
            message = f"The policy changes nothing: the function has no scope {scope!r}."
            warnings.warn(f"{message} The choices are {found}.", stacklevel=1)
        return jaxpr

    def is_idle(self, jaxpr: Any) -> bool:
        sites = sites_of(jaxpr)
        return self.base == Plain() and not any(self.change(s) or may_hide_sites(s) for s in sites)

    @property
    def _compute(self) -> np.dtype | None:
        """The dtype of all the narrow factors, if they have one, and the other floats are JAX's."""
        dtypes = {jnp.dtype(policy.compute) for policy in self.policies if policy.compute}
        return dtypes.pop() if len(dtypes) == 1 and self.base == Plain() else None

    def narrow_dtype(self, site: Site) -> np.dtype | None:
        return self.change(site).compute

    def factor_format(self) -> Format | None:
        if self._compute is None or self._compute.itemsize > 2:
            return None
        return Format(self._compute if self._compute.itemsize == 2 else _BFLOAT16, 1)

    def as_factor(self, value: Value) -> Value:
        format = self.factor_format()
        if format is None or value.dtype != FLOAT32:
            return value
        if format.dtype == self._compute:
            return convert(value, format)
        # A float8's scale is not known yet. Rounded to odd, a bfloat16 gives the same float8.
        bits = to_bits(value.head)
        return Words([from_bits(((bits >> 16) | (bits << 16 != 0)).astype(np.int16), _BFLOAT16)], 1)

    def is_observable(self) -> bool:
        return self.base == Plain() or self.base.is_observable()

    def format(self, dtype: np.dtype) -> Format:
        return self.base.format(dtype)

    def enter(self, array: Any) -> Value:
        return self.base.enter(array)

    def constant(self, value: Any, aval: Any) -> Value:
        return self.base.constant(value, aval)

    def settled(self, value: Value, aval: Any) -> Value:
        return convert(value, self.format(aval.dtype)) if isinstance(value, Words) else value

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        if call.site.name == "add_any" and self.change(call.site):
            return compute(call)
        return compute(
            replace(call, operands=list(map(self.settled, call.operands, call.site.in_avals)))
        )

    def rule(self, call: Call, function: str | None) -> Rule | None:
        if not function and (change := self.change(call.site)):
            return functools.partial(changed, change)
        is_foreign = may_hide_sites(call.site) and call.site.name != TRANSFORMED
        return None if is_foreign and self.base == Plain() else self.base.rule(call, function)

    def unsupported(self, call: Call) -> Sequence[Value]:
        return self.base.unsupported(call)

    def around(self, inner: Arithmetic) -> Arithmetic:
        if isinstance(inner, Policed):
            return Policed(inner.policies + self.policies, self.base.around(inner.base))
        return replace(self, base=self.base.around(inner)) if isinstance(inner, Widened) else inner

    def widened_by(self, outer: Any) -> Arithmetic:
        return replace(self, base=outer if self.base == Plain() else self.base.widened_by(outer))
