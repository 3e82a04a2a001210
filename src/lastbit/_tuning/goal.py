"""The samples, their references, and how near a function comes to the digits asked for."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from operator import is_not
from typing import Any, NamedTuple

import jax
import numpy as np

from lastbit import _compat
from lastbit._audit.calls import require_concrete
from lastbit._audit.experiment import Subject
from lastbit._audit.leaves import Leaf, identical, largest, reference_terms, sizes_of, widen
from lastbit._audit.measure import measure, scale_of
from lastbit._audit.program import uses_refs
from lastbit._audit.referee import Referee, Result, Truth
from lastbit._formats import FLOAT64, is_inexact, precision
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.sites import sites_of
from lastbit._interpreter.walk import CALLBACKS
from lastbit._transforms.stored import Stored

_CEILING = 1e30  # of an error over its allowance


class Sample(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Score:
    """What a compiled function does on all the samples."""

    digits: float  # the fewest of any leaf
    spare: float  # digits beyond those asked for, at the worst leaf; -inf for a wrong integer
    seconds: float


def require_number(value: Any, name: str) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")


class Goal:
    def __init__(
        self,
        fun: Callable[..., Any],
        first: Sample,
        samples: Iterable[Any],
        digits: float | None,
        statics: tuple[Any, Any],
    ) -> None:
        self.fun, self.statics, self._digits = fun, statics, digits
        others = list(samples)
        if not all(isinstance(sample, tuple | list) for sample in others):
            raise TypeError("Each sample must be a tuple of arguments, as in samples=[(x,), (y,)].")
        self.samples = [
            first,
            *(s if isinstance(s, Sample) else Sample(s, first.kwargs) for s in others),
        ]
        self._splitter = ArgumentSplitter(fun, *statics)
        self._shape, inputs = self._splitter.split(*first)
        self._inputs = [self._flat(sample) for sample in self.samples]
        self.arguments = len(inputs)
        self.subjects: list[Subject] = []
        self._referees: list[Referee] = []
        traced: dict[Any, Any] = {}
        for values in self._inputs:
            key = tuple(map(jax.typeof, values))
            traced[key] = traced.get(key) or self._trace(values)
            self.subjects.append(traced[key][0])
            self._referees.append(traced[key][1])
        self.arrays = [
            s.arrays(s.as_traced(xs)) for s, xs in zip(self.subjects, self._inputs, strict=True)
        ]
        self.truths = [
            r.settle(a, elementwise=False) for r, a in zip(self._referees, self.arrays, strict=True)
        ]
        self.words = max(truth.words for truth in self.truths)
        self.doubt = next((truth.doubt for truth in self.truths if truth.doubt), "")

    def _flat(self, sample: Sample) -> list[Any]:
        if any(
            isinstance(x, Stored) for x in jax.tree.leaves(sample, lambda x: isinstance(x, Stored))
        ):
            raise TypeError(
                "A plan is made on ordinary arrays. Round a DoubleDouble with .to_array()."
            )
        shape, values = self._splitter.split(*sample)
        if shape != self._shape:
            raise ValueError(
                "Each sample must have the structure and the static arguments of the first call."
            )
        require_concrete(values)
        return values

    def _trace(self, values: Sequence[Any]) -> tuple[Subject, Referee]:
        with _compat.tracing_literals():
            jaxpr, like = jax.make_jaxpr(self._shape.flat(self.fun), return_shape=True)(*values)
        require_concrete(jaxpr.consts)
        leaves, _ = jax.tree.flatten_with_path(like, lambda x: isinstance(x, Stored))
        if uses_refs(jaxpr) or any(isinstance(x, Stored) for _, x in leaves):
            raise TypeError(
                "A plan cannot cover an outer jax.Ref, or a result that is a DoubleDouble."
            )
        self._results = [Result(jax.tree_util.keystr(path), x.dtype, 1) for path, x in leaves]
        subject = Subject(jaxpr)
        return subject, Referee(subject, self._results)

    def full_digits(self) -> float:
        """The digits of the narrowest float result."""
        bits = [precision(r.dtype) for r in self._results if is_inexact(r.dtype)]
        return min(bits, default=math.inf) * math.log10(2)

    def asks_too_much(self) -> bool:
        return self._digits is not None and self._digits > self.full_digits()

    def _wanted(self, dtype: np.dtype) -> float:
        full = precision(dtype) * math.log10(2)
        return max(full - 1, 0.0) if self._digits is None else self._digits

    def _leaves(self, values: Sequence[Any], truth: Truth) -> dict[int, Leaf]:
        rows = zip(self._results, values, truth.references, truth.noise, strict=True)
        return {
            i: Leaf(
                r.path,
                np.dtype(r.dtype),
                widen([x]),
                reference_terms(exact),
                precision(FLOAT64) * truth.words,
                noise,
            )
            for i, (r, x, exact, noise) in enumerate(rows)
            if is_inexact(r.dtype)
        }

    def score(self, fun: Callable[..., Any]) -> Score:
        """Compile `fun`, which takes the samples, and measure it as an audit would."""
        compiled, digits, spare = jax.jit(self._shape.flat(fun)), math.inf, math.inf
        for inputs, truth in zip(self._inputs, self.truths, strict=True):
            values = jax.tree.leaves(compiled(*inputs))
            leaves = self._leaves(values, truth)
            for output in measure(list(leaves.values()), elementwise=False):
                digits = min(digits, output.digits)
                spare = min(spare, output.digits - self._wanted(output.dtype))
            exact = (
                identical(x, truth.references[i][0])
                for i, x in enumerate(values)
                if i not in leaves
            )
            spare = spare if all(exact) else -math.inf
        calls_back = any(site.name in CALLBACKS for site in sites_of(self.subjects[0].jaxpr))
        runs = 1 if calls_back else 30  # each one repeats the function's prints
        return Score(digits, spare, _seconds(compiled, jax.device_put(self._inputs[0]), runs))

    def allowances(self, truth: Truth) -> list[Any]:
        """For each result, the absolute error that just meets the goal, as `Target.units`."""
        wrong = [
            np.zeros(r[0].shape) + 1 for r in truth.references
        ]  # so that a zero borrows a scale
        leaves = self._leaves(wrong, truth)
        overall = max((largest(sizes_of(leaf.reference)) for leaf in leaves.values()), default=0.0)
        units: list[Any] = [(1.0, _CEILING)] * len(wrong)
        for (i, leaf), output in zip(
            leaves.items(), measure(list(leaves.values()), False), strict=True
        ):
            wanted = min(self._wanted(leaf.dtype), output._full_digits)
            units[i] = (scale_of(leaf, output, overall, False) * 10.0**-wanted, _CEILING)
        return units

    def variants(
        self, many: int, vary: Callable[[Any, int], Any]
    ) -> list[tuple[Subject, list[Any], Truth]]:
        """The first sample with each argument `x` as `vary(x, seed)`, unless that changes none."""
        subject, count = self.subjects[0], len(self.subjects[0].constants)
        fixed, given = self.arrays[0][:count], self.arrays[0][count:]
        varied = ([vary(x, seed) for x in given] for seed in range(1, 1 + many))
        moved = ([*fixed, *arrays] for arrays in varied if any(map(is_not, arrays, given)))
        words = self.truths[0].words
        return [
            (
                subject,
                arrays,
                Truth(words, self._referees[0].run(words, arrays), self.truths[0].noise, ""),
            )
            for arrays in moved
        ]


def _seconds(compiled: Callable[..., Any], inputs: Sequence[Any], most: int) -> float:
    times: list[float] = []
    while len(times) < most and (len(times) < 2 or sum(times) < 0.3):
        started = time.perf_counter()
        jax.block_until_ready(compiled(*inputs))
        times.append(time.perf_counter() - started)
    return min(times)
