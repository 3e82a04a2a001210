"""Reading a site's record: what kind of loss it would be, and how guilty it looks."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._audit.blame.observation import Record, shown_operands
from lastbit._audit.blame.shadow import own_arithmetic
from lastbit._audit.findings import Element
from lastbit._formats import precision, real_dtype
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site

ADDITIONS = frozenset({"add", "sub", "add_any"})
SUMS = frozenset(
    """
    conv_general_dilated cumsum dot_general psum psum_invariant reduce reduce_scatter reduce_sum
    reduce_window reduce_window_sum scatter-add scatter-sub select_and_scatter_add
    """.split()
)
PRODUCTS = frozenset({"mul", "square", "integer_pow"})
CASTS = frozenset({"convert_element_type", "reduce_precision", "lastbit_cast"})
OUT_OF_RANGE = frozenset({"overflow", "underflow", "constant"})
_STEPS = frozenset({"floor", "ceil", "round", "sign"})
_MAGNIFIES = 6  # the factor from which an error's growth counts as a loss of its own


@dataclass(frozen=True)
class Suspect:
    number: int
    site: Site
    record: Record
    sources: list[int]  # for each operand, the sites that made it

    @cached_property
    def dtype(self) -> np.dtype:
        avals = self.site.out_avals + self.site.in_avals
        traced = real_dtype(next((a.dtype for a in avals if has_float_dtype(a)), np.float32))
        narrow = self.narrowed_to
        return own_arithmetic(self.site).format(traced).dtype if narrow is None else narrow

    @cached_property
    def narrowed_to(self) -> np.dtype | None:
        """The dtype that a policy or a plan casts the operands to."""
        return own_arithmetic(self.site).narrow_dtype(self.site)

    @property
    def unit(self) -> float:
        return 2.0 ** -precision(self.dtype)

    @property
    def operands(self) -> tuple[Element, ...]:
        return self.record.operands

    @property
    def result(self) -> Element:
        return self.record.result

    @cached_property
    def is_elementwise(self) -> bool:
        return _compat.is_elementwise(self.site.equation)

    @property
    def only_widens(self) -> bool:
        """A widening cast is exact: switched on, it would repeat its operand's rounding."""
        if self.site.name != "convert_element_type":
            return False
        avals = source, target = self.site.in_avals[0], self.site.out_avals[0]
        floats = all(map(has_float_dtype, avals))
        return floats and not source.weak_type and source.dtype.itemsize < target.dtype.itemsize

    @property
    def is_written_cast(self) -> bool:
        """A narrowing cast, other than the one with which JAX ends a sum of 16-bit floats."""
        if self.kind != "narrowing cast":
            return False
        return not any(f.file_name.endswith("reductions.py") for f in self.site.all_frames())

    @property
    def gain(self) -> float:
        return max(self.record.gain, self.record.element_gain)

    @property
    def magnifies(self) -> bool:
        return self.gain >= _MAGNIFIES or self.kind == "comparison"

    @cached_property
    def damaged_constant(self) -> Element | None:
        """A constant that the dtype could not hold, or whose rounding alone this site magnifies."""
        record, name, invars = self.record, self.site.name, self.site.equation.invars
        shown = list(
            zip(shown_operands(self.site), self.operands, record.operand_errors, strict=True)
        )
        if name in CASTS and invars[0].aval.weak_type and not self.sources[0]:
            shown = [(0, self.result, record.error_after)]
        inexact = [item for item in shown if item[2]]
        sensitive = self.gain >= _MAGNIFIES and name not in ADDITIONS | PRODUCTS | {"div"}
        for position, element, error in inexact:
            # Inputs are exact, so an inexact operand that no site made is a literal.
            if not self.sources[position]:
                matters = record.error_after > 4 * record.error_before
                ruined = (error > 2 * self.unit and matters) or abs(element.value) == 1
                if ruined or (sensitive and len(inexact) == 1):
                    return element
        return None

    @cached_property
    def kind(self) -> str:
        name, record, info = self.site.name, self.record, jnp.finfo(self.dtype)
        is_own = record.error_after > 4 * record.error_before
        if self.damaged_constant:
            return "constant"
        reorders = name in ("sort", "top_k") and record.error > 100 * record.error_before
        is_discrete = not any(map(has_float_dtype, self.site.out_avals)) or reorders
        if (record.error and is_discrete) or (name in _STEPS and is_own):
            return "comparison"
        if not math.isfinite(self.result.value) and math.isfinite(self.result.accurate):
            if all(math.isfinite(x.value) for x in self.operands):
                inside_a_sum = name in SUMS and math.isinf(self.result.value)
                return (
                    "overflow"
                    if abs(self.result.accurate) > float(info.max) or inside_a_sum
                    else "nan"
                )
        if self.narrowed_to is not None and name in SUMS:
            return "narrowing cast"
        tiny = float(info.tiny)
        if is_own and record.error_after > 4 * self.unit and name not in SUMS | ADDITIONS:
            if any(0 < abs(x.accurate) < tiny for x in (self.result, *self.operands)):
                return "underflow"
        if is_own and record.error_after > 4 * self.unit and 0 < record.largest < tiny:
            return "underflow"
        if name in CASTS:
            return "narrowing cast"
        if name in SUMS:
            terms = record.operand_sizes
            term = (
                math.prod(terms)
                if name in ("dot_general", "conv_general_dilated")
                else max(terms, default=0)
            )
            return "cancellation" if term > 4 * record.largest else "accumulation"
        if self.gain < _MAGNIFIES:
            return "rounding"
        magnified = name in ADDITIONS or (self.is_elementwise and record.error_before > 0)
        return "cancellation" if magnified else "inaccurate primitive"

    @cached_property
    def suspicion(self) -> float:
        """In digits, more or less. It only orders the search."""
        record, kind = self.record, self.kind
        score = math.log10(max(record.gain, 1)) + math.log10(max(record.element_gain, 1)) / 4
        score += {"comparison": 1.5, "narrowing cast": 0.5, "accumulation": 0.3}.get(kind, 0)
        if kind in OUT_OF_RANGE:
            score += 2
        if self.site.name in ADDITIONS:
            score += math.log10(max(record.runs, 1)) / 4
        return score + 1e-3 * math.log10(max(record.error / self.unit, 1))
