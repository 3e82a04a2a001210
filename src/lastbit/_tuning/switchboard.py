"""One compiled program that estimates the error of any plan, from a mode for each unit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit import _compat
from lastbit._audit.blame.shadow import as_traced, is_input, narrowed, unfoldable, widened
from lastbit._audit.blame.target import distance
from lastbit._audit.experiment import Subject, compiled
from lastbit._audit.referee import Truth
from lastbit._formats import FLOAT32, FLOAT64, complex_dtype, is_complex, precision
from lastbit._interpreter.arithmetic import Arithmetic, Call, Value, leave
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._transforms.accumulating import PRODUCTS
from lastbit._transforms.policed import scaled_to
from lastbit._transforms.reference import Reference
from lastbit._tuning.goal import Goal
from lastbit._tuning.planned import adds, can_run_narrow
from lastbit._tuning.units import Key, units_of
from lastbit._words import Words, loops, order
from lastbit._words.error_free import power_of_two, rounded
from lastbit._words.fusion import guard_fan_out

# As the reference; as written; rounded to float32, float64 or a pair around it; with only its sums
# wide; a product left unrounded for an FMA, and that FMA; and for `tune`, in the narrow dtype.
WIDEST, TRACED, SINGLE, DOUBLE, PAIR, SUMS_ONLY, FUSED_PRODUCT, FUSED_SUM, NARROW = range(9)


def _number(numbers: Mapping[Key, int], site: Site) -> int | None:
    key = site.key
    return next((numbers[key[:n]] for n in range(len(key), 0, -1) if key[:n] in numbers), None)


def _choose(which: Array, x: Value, y: Value) -> Value:
    return order.where(which, x, y) if isinstance(x, Words) else jnp.where(which, x, y)


@dataclass(frozen=True, eq=False)
class Widening(Reference):
    modes: Array
    numbers: Mapping[Key, int]
    in_float32_range: bool

    def constant(self, value: Any, aval: Any) -> Value:
        return unfoldable(super().constant(value, aval), self.modes)

    def _rounded(self, x: Value, aval: Any, mode: Array, to_own: Array) -> Value:
        if not isinstance(x, Words):
            return x
        steps = [(to_own, aval.dtype)]
        if precision(aval.dtype) < precision(FLOAT32):
            steps.append((mode == SINGLE, FLOAT32))
        if self.words > 1 and precision(aval.dtype) < precision(FLOAT64):
            steps.append((mode == DOUBLE, FLOAT64))
        for applies, dtype in steps:
            dtype = complex_dtype(dtype) if is_complex(x.dtype) else dtype
            x = order.where(applies, widened(narrowed(x, dtype), self.words), x)
        if self.words > 2:
            x = order.where(mode == PAIR, Words(x.parts[:2], x.count), x)
        if self.in_float32_range and precision(aval.dtype) < precision(FLOAT64):
            single = widened(
                narrowed(x, complex_dtype(FLOAT32) if x.is_complex else FLOAT32), self.words
            )
            x = order.where((single.head == 0) | jnp.isinf(single.head), single, x)
        return x

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        site, number = call.site, _number(self.numbers, call.site)
        if number is None or is_input(site):
            return compute(call.under(Reference(self.words), call.operands))
        mode = self.modes[number]
        # `_rounded` is a few operations, where a second copy of the site may be thousands.
        rounds_in = (mode == SUMS_ONLY) | (mode == FUSED_PRODUCT)
        rounds_out = (mode == SUMS_ONLY) | (mode == FUSED_SUM)
        is_traced = (mode == TRACED) | ((mode == SUMS_ONLY) & (not adds(site)))

        def wide(operands: Sequence[Value]) -> list[Value]:
            given = [
                self._rounded(x, a, mode, rounds_in)
                for x, a in zip(operands, site.in_avals, strict=True)
            ]
            results = compute(call.under(Reference(self.words), given))
            return [
                self._rounded(x, a, mode, rounds_out)
                for x, a in zip(results, site.out_avals, strict=True)
            ]

        def traced(operands: Sequence[Value]) -> list[Value]:
            return as_traced(call, compute, operands, self.words)

        if not _compat.is_elementwise(site.equation):  # too dear to run both ways
            return list(loops.cond(is_traced, traced, wide, list(call.operands)))
        return [guard_fan_out(_choose(is_traced, *traced(call.operands), *wide(call.operands)))]


@dataclass(frozen=True, eq=False)
class Narrowing(Plain):
    """A narrow operation is the traced one between roundings."""

    modes: Array
    numbers: Mapping[Key, int]
    dtype: np.dtype

    def constant(self, value: Any, aval: Any) -> Value:
        return unfoldable(super().constant(value, aval), self.modes)

    def _rounded(self, x: Value, applies: Array) -> Value:
        if not isinstance(x, Words):
            return x
        if self.dtype.itemsize == 1:
            narrow, shift = scaled_to(x.head, self.dtype)
            wide = jnp.promote_types(x.dtype, FLOAT32)
            back = (narrow.astype(wide) * power_of_two(shift, wide)).astype(x.dtype)
        else:
            back = rounded(x.head.astype(self.dtype)).astype(x.dtype)
        return Words([jnp.where(applies, back, x.head)], 1)

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        number = _number(self.numbers, call.site)
        if number is None or not can_run_narrow(call.site, self.dtype):
            return compute(call.under(Plain(), call.operands))
        applies = self.modes[number] == NARROW
        results = compute(call.under(Plain(), [self._rounded(x, applies) for x in call.operands]))
        if call.site.name in PRODUCTS:
            return results
        return [guard_fan_out(self._rounded(x, applies)) for x in results]


class Switchboard:
    """`error(modes)` is the largest error on any sample, over the error that the goal allows."""

    def __init__(
        self, goal: Goal, arithmetic: Callable[[Array, Mapping[Key, int], int], Arithmetic]
    ) -> None:
        self._goal, self._arithmetic = goal, arithmetic
        self._programs: dict[tuple[int, int], Callable[..., Any]] = {}
        self._trials = list(map(self._trial, goal.subjects, goal.arrays, goal.truths))

    def _trial(
        self, subject: Subject, arrays: Sequence[Any], truth: Truth
    ) -> Callable[[Any], float]:
        numbers = {site.key: number for number, site in enumerate(units_of(subject.jaxpr))}
        reference = Reference(truth.words)

        def experiment(modes: Array, references: Any, units: Any, *arrays: Any) -> Array:
            arithmetic = self._arithmetic(modes, numbers, truth.words)
            results = subject.interpret(arithmetic, [arithmetic.enter(x) for x in arrays])
            returned = map(leave, results, subject.jaxpr.out_avals)
            return distance(list(map(reference.enter, returned)), references, units)

        program = self._programs.setdefault((id(subject), truth.words), compiled(experiment))
        with jax.enable_x64(True):
            given = jax.device_put([truth.references, self._goal.allowances(truth), *arrays])
        return lambda modes: float(program(modes, *given))

    def add_variants(self, modes: np.ndarray, many: int, vary: Callable[[Any, int], Any]) -> None:
        """Judge by variants of the first sample too, where `modes` meets the goal on them."""
        trials = (self._trial(*variant) for variant in self._goal.variants(many, vary))
        self._trials += [trial for trial in trials if trial(modes) <= 1]

    def error(self, modes: np.ndarray, enough: float = np.inf) -> float:
        """It stops at the first sample whose error is more than `enough`."""
        worst = 0.0
        for trial in self._trials:
            worst = max(worst, trial(modes))
            if worst > enough:
                break
        return worst
