"""The samples, their references, and how near a function comes to what was asked for."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import is_not
from typing import Any, NamedTuple

import jax
import numpy as np

from lastbit import _compat
from lastbit._audit.audit import require_number
from lastbit._audit.blame.examiner import Examiner, Measured
from lastbit._audit.calls import require_concrete
from lastbit._audit.locations import locate
from lastbit._audit.program import uses_refs
from lastbit._engine.replay import Replay
from lastbit._engine.subject import Subject, for_the_engine, wide_context
from lastbit._engine.values import cast
from lastbit._formats import is_inexact, precision
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import sites_of
from lastbit._interpreter.walk import CALLBACKS
from lastbit._reference.leaves import identical
from lastbit._reference.metrics import Metric, picked, require_picker
from lastbit._reference.movement import Result
from lastbit._reference.reference import Call, ReferenceProgram, Truth
from lastbit._reference.target import Target, as_words, targets_of
from lastbit._reference.widening import settled
from lastbit._transforms.staging import extend
from lastbit._transforms.stored import Stored

_CEILING = 1e30  # of an error over its allowance


class Sample(NamedTuple):
    args: Sequence[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Wish:
    """What `repair` or `tune` was asked for. With a `tolerance` alone, the digits are free."""

    digits: float | None
    metric: Metric | None
    tolerance: float | None
    outputs: Callable[[Any], Any] | None
    elementwise: bool

    def __post_init__(self) -> None:
        require_number(self.digits, "digits")
        require_number(self.tolerance, "tolerance")
        require_picker(self.outputs)
        if (self.metric is None) != (self.tolerance is None):
            raise ValueError(
                'A metric and a tolerance go together, as in metric="kl", tolerance=1e-3.'
            )

    def digits_for(self, dtype: np.dtype) -> float:
        if self.digits is not None:
            return self.digits
        return -math.inf if self.metric else max(precision(dtype) * math.log10(2) - 1, 0.0)

    def over_tolerance(self, figure: float) -> float:
        if self.tolerance:
            return figure / self.tolerance
        return 2 + _CEILING * figure if figure else 0.0  # of two misses, one is still nearer


@dataclass(frozen=True)
class Score:
    """What a compiled function does on all the samples."""

    digits: float  # the fewest of any leaf
    spare: float  # digits beyond those asked for, at the worst leaf; -inf for a wrong integer
    seconds: float
    metric: float | None  # the largest
    leaves: Sequence[Sequence[float]]  # the digits of each, on each sample
    worst: tuple[
        "Trial", Sequence[Sequence[Any]]
    ]  # the sample with the least to spare, and its results


@dataclass(frozen=True)
class Trial:
    """One sample with its reference. `tree` is the structure of the judged results."""

    subject: Subject
    reference: ReferenceProgram
    results: Sequence[Result]
    tree: Any
    arrays: Sequence[Any]
    truth: Truth
    elementwise: bool

    def judged(self, items: Sequence[Any]) -> list[Any]:
        return [x for x, result in zip(items, self.results, strict=True) if result.is_judged]

    def measured(self, values: Sequence[Sequence[Any]]) -> dict[int, Target]:
        with wide_context():
            return targets_of(self.truth.leaves(self.results, values), self.elementwise)

    @functools.cached_property
    def targets(self) -> dict[int, Target]:
        """For their scales, which do not depend on the values."""
        return self.measured([[as_words(x).head] for (x,) in self.truth.references])

    def has_right_integers(self, values: Sequence[Sequence[Any]]) -> bool:
        rows = self.judged(list(zip(self.results, values, self.truth.references, strict=True)))
        return all(is_inexact(r.dtype) or identical(x[0], exact[0]) for r, x, exact in rows)


class Goal:
    def __init__(
        self,
        fun: Callable[..., Any],
        first: Sample,
        samples: Iterable[Any],
        wish: Wish,
        statics: tuple[Any, Any],
    ) -> None:
        self.fun, self.statics, self.wish = fun, statics, wish
        others = list(samples)
        if not all(isinstance(sample, tuple | list) for sample in others):
            raise TypeError("Each sample must be a tuple of arguments, as in samples=[(x,), (y,)].")
        self.samples = [
            first,
            *(s if isinstance(s, Sample) else Sample(s, first.kwargs) for s in others),
        ]
        self._splitter = ArgumentSplitter(fun, *statics)
        self._shape, inputs = self._splitter.split(*first)
        self.first_call = self._shape, inputs
        self._inputs = [self._flat(sample) for sample in self.samples]
        self.jaxprs: list[Any] = []  # of `fun` itself, one for each signature
        self.constants: list[Sequence[Any]] = []  # the first inputs of each
        self.trials: list[Trial] = []
        traced: dict[Any, Any] = {}
        for values in self._inputs:
            key = tuple(map(jax.typeof, values))
            traced[key] = subject, reference, results, tree = traced.get(key) or self._trace(values)
            arrays = subject.traced_arrays(values)
            truth = settled(reference, arrays, wish.elementwise)
            self.trials.append(
                Trial(subject, reference, results, tree, arrays, truth, wish.elementwise)
            )
        self._calls_back = any(site.name in CALLBACKS for site in sites_of(self.jaxprs[0]))
        self.words = max(trial.truth.words for trial in self.trials)
        self.doubt = next((trial.truth.doubt for trial in self.trials if trial.truth.doubt), "")
        if any(trial.truth.basis_is_arbitrary for trial in self.trials):
            self.doubt = (
                "The basis of a repeated eigenvalue is arbitrary: leave it out with outputs=."
            )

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

    def _with_judged(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """A plan covers all of `fun`, so what is not judged must stay in the program."""

        def both(*values: Any) -> tuple[Any, Any]:
            result, outputs = self._shape.flat(_compat.nestable(fun))(*values), self.wish.outputs
            return None if outputs is None else result, picked(outputs, result)

        return both

    def _trace(self, values: Sequence[Any]) -> tuple[Subject, ReferenceProgram, list[Result], Any]:
        with _compat.tracing_literals():
            jaxpr, like = jax.make_jaxpr(self._with_judged(self.fun), return_shape=True)(*values)
            own = self.wish.outputs and jax.make_jaxpr(
                self._shape.flat(_compat.nestable(self.fun))
            )(*values)
        require_concrete(jaxpr.consts)
        leaves, _ = jax.tree.flatten_with_path(like, lambda x: isinstance(x, Stored))
        if uses_refs(jaxpr) or any(isinstance(x, Stored) for _, x in leaves):
            raise TypeError(
                "A plan cannot cover an outer jax.Ref, or a result that is a DoubleDouble."
            )
        if self.wish.metric:
            self.wish.metric.require_suited(jax.tree.leaves(like[1]))
        results = [
            Result(jax.tree_util.keystr(tuple(path)), x.dtype, 1, is_judged=side.idx == 1)
            for (side, *path), x in leaves
        ]
        subject = Subject(jaxpr)
        alone = Subject(own) if own else subject
        self.jaxprs.append(alone.jaxpr)
        self.constants.append(alone.constants)
        return subject, ReferenceProgram(subject, results), results, jax.tree.structure(like[1])

    def full_digits(self) -> float:
        """The digits of the narrowest float result."""
        targets = self.trials[0].targets.values()
        return min((target.output._full_digits for target in targets), default=math.inf)

    def asks_too_much(self) -> bool:
        return self.wish.digits is not None and self.wish.digits > self.full_digits()

    def _metric(self, trial: Trial, values: Sequence[Sequence[Any]]) -> float:
        assert self.wish.metric
        return self.wish.metric(trial.tree, *map(trial.judged, (values, trial.truth.references)))

    def score(self, fun: Callable[..., Any]) -> Score:
        """Compile `fun`, which takes the samples, and measure it as an audit would."""
        options = dict(_compat.compiler_options(self.fun))
        if any(_compat.needs_an_accelerator(site.equation) for site in sites_of(self.jaxprs[0])):
            fun = extend(fun, Plain(), None, *self.statics)  # which interprets the kernel
        compiled = jax.jit(self._with_judged(fun), compiler_options=options)
        leaves: list[list[float]] = []
        spares: list[float] = []
        metric = None
        for inputs, trial in zip(self._inputs, self.trials, strict=True):
            values, spare = (
                [[for_the_engine(x)] for x in jax.tree.leaves(compiled(*inputs))],
                math.inf,
            )
            leaves.append([])
            for output in (target.output for target in trial.measured(values).values()):
                leaves[-1].append(output.digits)
                spare = min(spare, output.digits - self.wish.digits_for(output.dtype))
            spare = spare if trial.has_right_integers(values) else -math.inf
            if self.wish.metric:
                figure = self._metric(trial, values)
                metric = max(figure, metric or 0.0)
                spare = (
                    min(spare, -math.log10(self.wish.over_tolerance(figure))) if figure else spare
                )
            if spare < min(spares, default=math.inf) or not spares:
                worst = trial, values
            spares.append(spare)
        runs = 1 if self._calls_back else 30  # each one repeats the function's prints
        seconds = _seconds(compiled, jax.device_put(self._inputs[0]), runs)
        digits = min(itertools.chain(*leaves), default=math.inf)
        return Score(digits, min(spares), seconds, metric, leaves, worst)

    def lines_at_fault(self, score: Score) -> set[tuple[str, int]]:
        """Those that an audit of the worst sample would advise to widen."""
        trial, values = score.worst
        targets = trial.measured(values)
        measured = Measured(trial.arrays, trial.truth, targets, (), self.wish.metric, None, set())
        sites = Examiner(trial.subject, trial.results).sites_at_fault(measured)
        return {(where.file, where.line) for where in map(locate, sites)}

    def excess(self, trial: Trial, values: Sequence[Sequence[Any]]) -> float:
        """A replay's largest error, over the error that just meets the goal."""
        if not trial.has_right_integers(values):
            return _CEILING
        worst = 0.0
        for i, target in trial.targets.items():
            wanted = min(self.wish.digits_for(target.leaf.dtype), target.output._full_digits)
            if wanted > -math.inf:
                worst = max(worst, target.gap(values[i], rounded=True).largest * 10.0**wanted)
        if self.wish.metric:
            rounded = [
                [cast(as_words(x).head, dtype=np.dtype(r.dtype)) if is_inexact(r.dtype) else x]
                for (x,), r in zip(values, trial.results, strict=True)
            ]
            worst = max(worst, self.wish.over_tolerance(self._metric(trial, rounded)))
        return min(worst, _CEILING)

    def variants(self, many: int, vary: Callable[[Any, int], Any]) -> list[Trial]:
        """The first sample with each argument `x` as `vary(x, seed)`, unless that changes none."""
        first = self.trials[0]
        count, lanes = len(first.subject.constants), Replay.reference(first.truth.words)
        fixed, given = first.arrays[:count], first.arrays[count:]
        varied = ([vary(x, seed) for x in given] for seed in range(1, 1 + many))
        moved = ([*fixed, *arrays] for arrays in varied if any(map(is_not, arrays, given)))
        return [
            replace(
                first,
                arrays=xs,
                truth=replace(first.truth, references=first.reference.run(lanes, Call(xs))),
            )
            for xs in moved
        ]


def _seconds(compiled: Callable[..., Any], inputs: Sequence[Any], most: int) -> float:
    times: list[float] = []
    while len(times) < most and (len(times) < 2 or sum(times) < 0.3):
        started = time.perf_counter()
        jax.block_until_ready(compiled(*inputs))
        times.append(time.perf_counter() - started)
    return min(times)
