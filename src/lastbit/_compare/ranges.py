"""Searching ranges for the inputs at which two functions are farthest apart."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from lastbit._audit.domain.batch import Batch
from lastbit._audit.domain.climb import CHILDREN, climb
from lastbit._audit.domain.search import Search
from lastbit._audit.domain.space import Points
from lastbit._audit.domain.survey import arguments_at
from lastbit._compare.comparison import Comparison
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._formats import is_inexact
from lastbit._reference.leaves import distance, sizes_of
from lastbit._reference.movement import EXAGGERATION
from lastbit._render import ranges as words

_RANKS = {"identical": 0, "rounding": 1, "unknown": 2, "different": 3}
_GENERATIONS = 8


def _gaps(batches: Sequence[Batch], compiled: Sequence[Any], points: Points) -> np.ndarray:
    """For each point, how far apart the references are: beside the sides' own errors, and beside
    their size. Then how far apart the values are."""
    width = max(batch.program.reference.least_words for batch in batches)
    exact = [batch.references(points, width) for batch in batches]
    shaken = [batch.references(points, width, is_perturbed=True) for batch in batches]
    values = [batch.values(points, own) for batch, own in zip(batches, compiled, strict=True)]
    gaps = np.zeros((3, len(points)))
    for i, result in enumerate(batches[0].results):
        info = jnp.finfo(result.dtype if is_inexact(result.dtype) else float)
        size = np.maximum(sizes_of(exact[0][i]), sizes_of(exact[1][i])) + float(info.tiny)
        noise = sum(distance(x[i], y[i]) for x, y in zip(exact, shaken, strict=True))
        own = sum(distance(x[i], y[i]) for x, y in zip(exact, values, strict=True))
        with np.errstate(all="ignore"):
            is_known = noise < EXAGGERATION * float(info.eps) * size / 64
            apart = np.minimum(distance(exact[0][i], exact[1][i]) / size, 2)
            computed = np.minimum(distance(values[0][i], values[1][i]) / size, 2)
            found = np.stack([apart / (own / size + float(info.eps)), apart, computed])
        gaps = np.fmax(gaps, np.where(is_known, found, 0).max(2, initial=0))
    return gaps


def compared_over(
    searches: Sequence[Search],
    jits: Sequence[bool],
    deadline: Deadline,
    compare_at: Callable[[tuple[Any, ...], dict[str, Any]], Comparison],
) -> Comparison:
    """The comparison with the gravest verdict, among those at the farthest points."""
    first, batches = searches[0], [search.batch for search in searches]
    shapes = [[aval.shape for aval in b.single.subject.jaxpr.out_avals] for b in batches]
    if shapes[0] != shapes[1]:  # which has its own message
        return compare_at(*first.call_at(first.space.last))
    compiled = [b.compiled(b.ranged.fun, jit) for b, jit in zip(batches, jits, strict=True)]
    tried, found = [], []

    def measure(points: Points) -> np.ndarray:
        found.append(_gaps(batches, compiled, points))
        tried.append(points)
        batches[0].deadline = deadline
        return found[-1]

    def farthest() -> Points:
        return np.vstack(tried)[np.hstack(found).argmax(1)]

    is_cut = True
    with contextlib.suppress(OutOfTime):
        for points in itertools.chain(*(search.stages() for search in searches)):
            measure(points)
        children = max(batches[0].size // 3, min(CHILDREN, batches[0].size))
        rng = np.random.default_rng(0)
        climb(first.space, rng, measure, farthest(), np.arange(3), _GENERATIONS, children)
        is_cut = False
    results = []
    for point in {point.tobytes(): point for point in farthest()}.values():
        results.append((compare_at(*first.call_at(point)), point))
        if results[-1][0].verdict == "different":
            break
    result, point = max(results, key=lambda item: (_RANKS[item[0].verdict], -item[0].digits))
    count = len(set(map(bytes, np.vstack(tried))))
    note = f"This is at {words.point(arguments_at(first, point))}, the worst of {count:,} inputs."
    outcome = replace(result._outcome, notes=(note, *result._outcome.notes))
    if is_cut and outcome.verdict != "different":
        outcome = replace(outcome, verdict="unknown", reason=words.OUT_OF_TIME)
    return replace(result, _outcome=outcome)
