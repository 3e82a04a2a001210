"""The shadow run: each float as the program computes it, beside its reference.

The program's value rides as one more word after the reference's, so that all data
movement carries it. Integers, and so all decisions, are the reference's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._audit.blame.ledger import Ledger, Record, merge
from lastbit._formats import precision
from lastbit._interpreter.arithmetic import Arithmetic, Call, Rule, Value, has_float_dtype
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._interpreter.walk import CALLBACKS, is_sampler
from lastbit._transforms.reference import Reference
from lastbit._words import Format, Words
from lastbit._words.error_free import from_bits, to_bits
from lastbit._words.subnormals import from_float64

NEW_NAN = 1e30  # the score of a NaN or an infinity that the operands and the reference lack


def is_input(site: Site) -> bool:
    """Callbacks and samplers give the reference what they give the program."""
    return site.name in CALLBACKS or is_sampler(site)


def as_traced(
    call: Call, compute: Callable[[Call], Sequence[Value]], operands: Sequence[Value], words: int
) -> list[Value]:
    """The site's results in the program's own dtypes, from and to the reference's format."""
    narrow = [
        Words([from_float64(x, aval.dtype)], 1) if isinstance(x, Words) else x
        for x, aval in zip(operands, call.site.in_avals, strict=True)
    ]
    results = compute(call.under(Plain(), narrow))
    return [Reference(words).enter(x.head) if isinstance(x, Words) else x for x in results]


@dataclass(frozen=True, eq=False)
class Shadow(Arithmetic):
    words: int

    def format(self, dtype: np.dtype) -> Format:
        return Format(Reference(self.words).format(dtype).dtype, self.words // 2 * 2 + 2)

    def _join(self, exact: Value, value: Value) -> Value:
        if not isinstance(exact, Words):
            return exact
        count = self.format(exact.dtype).count
        return Words(Words([*exact.padded(), value.head], count).padded(), count)

    def _exact(self, x: Value) -> Value:
        return Words(x.parts[: self.words], self.words) if isinstance(x, Words) else x

    def _value(self, x: Value) -> Value:
        return Words([x.parts[self.words]], 1) if isinstance(x, Words) else x

    def _compared(self, x: Value) -> tuple[Array, Array, Array]:
        """The program's value, the reference's head, and the rest of the reference."""
        rest = x.parts[1] if self.words > 1 else jnp.zeros(())
        return x.parts[self.words], x.head, rest

    def enter(self, array: Any) -> Value:
        exact = Reference(self.words).enter(array)
        return self._join(exact, exact)

    def constant(self, value: Any, aval: Any) -> Value:
        reference = Reference(self.words)
        return self._join(
            reference.constant(value, aval), Arithmetic.constant(reference, value, aval)
        )

    def rule(self, call: Call, function: str | None) -> Rule | None:
        return Reference(self.words).rule(call, function)

    def unsupported(self, call: Call) -> Sequence[Value]:
        return Reference(self.words).unsupported(call)

    def around(self, inner: Arithmetic) -> Arithmetic:
        return self

    def at_site(self, call: Call, compute: Callable[[Call], Sequence[Value]]) -> Sequence[Value]:
        exact = compute(call.under(Reference(self.words), [self._exact(x) for x in call.operands]))
        if is_input(call.site):
            return [self._join(x, x) for x in exact]
        values = as_traced(call, compute, [self._value(x) for x in call.operands], self.words)
        results = list(map(self._join, exact, values))
        rows = [
            self._observe(call, result, value, aval)
            for result, value, aval in zip(results, values, call.site.out_avals, strict=True)
            if math.prod(aval.shape) and isinstance(aval.dtype, np.dtype)
        ]
        assert isinstance(call.run.notes, Ledger)
        if rows:
            call.run.notes.write(call.site, functools.reduce(merge, rows))
        return results

    def _observe(self, call: Call, result: Value, value: Value, aval: Any) -> Array:
        site = call.site
        floats = [
            (self._compared(x), atom)
            for x, atom in zip(call.operands, site.equation.invars, strict=True)
            if isinstance(x, Words) and math.prod(x.shape)
        ]
        # What a literal or a Python number lost is this site's doing.
        inherited = [
            not isinstance(a, Literal) and not _is_python_number(site, a) for _, a in floats
        ]
        if isinstance(result, Words):
            compared, unit = self._compared(result), 2.0 ** -precision(aval.dtype)
        else:
            compared, unit = (value.astype(float), result.astype(float), jnp.zeros(())), 1.0
        return _observe(
            [operand for operand, _ in floats],
            compared,
            np.array(inherited, bool),
            unit,
            elementwise=_compat.is_elementwise(site.equation),
            is_float=isinstance(result, Words),
        )

    def lost_in(self, x: Value, aval: Any) -> Array | None:
        """The normwise error of a float, in unit roundoffs."""
        if not has_float_dtype(aval) or not math.prod(aval.shape):
            return None
        return _survey(self._compared(x))[0] * 2.0 ** precision(aval.dtype)


def _is_python_number(site: Site, atom: Any) -> bool:
    return site.name == "convert_element_type" and atom.aval.weak_type and not atom.aval.shape


def _errors(compared: Any) -> tuple[Array, Array]:
    """Absolute errors, infinite for a NaN or infinity on one side only; and relative ones."""
    value, head, rest = compared
    gap = jnp.abs(value - head - rest)
    same = (value == head) | ((value != value) & (head != head))
    gap = jnp.where(gap < np.inf, gap, jnp.where(same, 0, np.inf))
    return gap, jnp.where(gap == 0, 0, jnp.where(gap < jnp.abs(head), gap / jnp.abs(head), 1))


def _peaks(*arrays: Array) -> tuple[Array, Array]:
    """The largest of each nonnegative array, to six digits, and its flat place.

    The place rides in the low bits, so that one plain reduction finds them all.
    """
    bits = to_bits(jnp.stack([x.ravel() for x in arrays]))
    low = (1 << 31) - 1
    best = (bits & ~low | (low - lax.iota(np.int64, bits.shape[1]))).max(1)
    return from_bits(best & ~low, np.dtype(float)), low - (best & low)


def _survey(compared: Any, *more: Array) -> tuple[Array, Array, Array]:
    """The normwise error; and the peaks and places of error, size, inverse size and `more`."""
    size = jnp.abs(compared[1])
    size = jnp.where(size < np.inf, size, 0)
    peaks, places = _peaks(_errors(compared)[0], size, jnp.where(size > 0, 1 / size, 0), *more)
    return jnp.where(peaks[0] < peaks[1], peaks[0] / peaks[1], jnp.sign(peaks[0])), peaks, places


def _at(compared: Any, place: Array, shape: Any = None) -> list[Array]:
    picked = [
        lax.dynamic_index_in_dim(
            jnp.broadcast_to(x, shape or compared[0].shape).ravel(), place, 0, False
        )
        for x in compared
    ]
    return [jnp.abs(x) if jnp.iscomplexobj(x) else x for x in picked]


def _is_wrongly_special(compared: Any) -> Array:
    return ~jnp.isfinite(compared[0]) & jnp.isfinite(compared[1])


@functools.partial(jax.jit, static_argnames=("elementwise", "is_float"))
def _observe(
    operands: list[Any],
    result: Any,
    inherited: Array,
    unit: Array,
    elementwise: bool,
    is_float: bool,
) -> Array:
    """One site's row of the ledger."""

    def observe(operands: list[Any], result: Any, inherited: Array, unit: Array) -> Array:
        surveys = [_survey(x) for x in operands]
        before, local, tainted = jnp.zeros(()), jnp.zeros(()), jnp.bool_(False)
        for i, (x, (error, peaks, _)) in enumerate(zip(operands, surveys, strict=True)):
            before = jnp.maximum(before, inherited[i] * error)
            local = jnp.maximum(local, inherited[i] * (_errors(x)[1] if elementwise else error))
            wrong = _is_wrongly_special(x) if elementwise else peaks[0] == np.inf
            tainted = tainted | (inherited[i] & wrong)
        gains = _errors(result)[1] / jnp.maximum(local, unit)
        scores = jnp.where(_is_wrongly_special(result) & ~tainted, NEW_NAN * (1 + gains), gains)
        after, peaks, places = _survey(result, scores)
        gain, score = after / jnp.maximum(before, unit), peaks[3]
        # The element that carries the error, unless only a small one shows a loss.
        by_size = (score < NEW_NAN) & ((gain > 3) | (score < 8) | (not elementwise)) & is_float
        place = jnp.where(by_size, places[0], places[3])
        shown = [
            _at(x, place, result[0].shape) if elementwise else _at(x, survey[2][1])
            for x, survey in zip(operands, surveys, strict=True)
        ]
        here, missing = _at(result, place), [jnp.nan] * 3
        first, second = [*shown, missing, missing][:2]
        errors = [inherited[i] * _errors(x)[1] for i, x in enumerate(shown)]
        row = Record(
            score=1 + jnp.where(by_size, 1e3 * (gain > 3) * gain + after / unit, score),
            first_value=first[0],
            first_accurate=first[1],
            second_value=second[0],
            second_accurate=second[1],
            value=here[0],
            accurate=here[1],
            error_before=functools.reduce(jnp.maximum, errors, 0.0) if elementwise else before,
            error_after=_errors(here)[1] if elementwise or not is_float else after,
            gain=gain,
            element_gain=jnp.where(score < NEW_NAN, score, score / NEW_NAN - 1),
            error=after,
            largest=peaks[1],
            inverse_smallest=peaks[2],
            flipped=(after > 0) & (not is_float),
            runs=1,
        )
        return jnp.stack([jnp.asarray(x, float) for x in row])

    # In a branch of its own, this code is the same at each site, and XLA compiles it once.
    always = lax.optimization_barrier(jnp.bool_(True))
    nothing = jnp.zeros(len(Record._fields))
    row: Array = lax.cond(always, observe, lambda *_: nothing, operands, result, inherited, unit)
    return row
