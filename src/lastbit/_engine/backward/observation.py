"""What the adjoint learns of each site.

A value's *flow* is its error times its cotangent: the share of the result's error that passes
through it. A site's own share is the flow that leaves it, less the flow that enters. A value's
*level* is its relative error in unit roundoffs, with each element weighted by its cotangent.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lastbit import _compat
from lastbit._engine.arrays import BLOCK, LARGE, anywhere, by_blocks, is_readable
from lastbit._engine.backward.summaries import Summary, merged, ratio
from lastbit._engine.blocks import Node
from lastbit._engine.cache import SMALL
from lastbit._engine.shards import to_host
from lastbit._engine.values import (
    Pair,
    error_of,
    exact_of,
    in_float64,
    program_of,
    terms_of,
)
from lastbit._interpreter.arithmetic import has_float_dtype

# A site loses digits if it raises the level so many times, and the result's level stays so high.
GAIN, _LASTING_GAIN = 8.0, 3.0
_ROUNDING = 0.5  # the level of one rounding
_NEGLIGIBLE, _NOTABLE = 1e-4, 0.02  # shares, from which a small and a large site are worth a look


@anywhere
def flips_of(xp: Any, x: Pair) -> Any:
    return (x.program != x.exact).sum()


def can_flip(x: Any) -> bool:
    return type(x) is Pair and isinstance(x.program.dtype, np.dtype)


@by_blocks
def _worst_element(xp: Any, cotangent: Any, x: Pair) -> Any:
    """A rank, a weight and an index. A wrong NaN ranks first, and then an error that matters."""
    if has_float_dtype(x.program):
        error, wrong = error_of(xp, x)
        weights = xp.abs(error if cotangent is None else error * cotangent)
        matters = weights.max() > 0
        weights = xp.where(matters, weights, xp.abs(error))
        is_wrong = False if wrong is None else (wrong & (weights > 0)).any()
        weights = weights if wrong is None else xp.where(is_wrong, weights * wrong, weights)
        rank = 2 * matters + is_wrong
    else:
        rank, weights = 0, x.program != x.exact
    return xp.array([rank, weights.max(), weights.argmax()], float)


@functools.partial(anywhere, suits_numpy=is_readable)
def _elements_at(xp: Any, index: Any, values: Sequence[Any]) -> Any:
    """The program's and the true number of each value, at a flat index into the first."""
    shape = program_of(values[0]).shape

    def element(x: Any) -> Any:
        x = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
        if xp is np:
            return in_float64(xp, np.broadcast_to(x, shape)[np.unravel_index(index, shape)])
        # Indexing would gather a sharded array.
        is_there = xp.arange(math.prod(shape)).reshape(shape) == index
        return xp.where(is_there, in_float64(xp, x), 0).sum()

    rows = []
    for x in values:
        value, (head, *tail) = element(program_of(x)), map(element, terms_of(exact_of(x))[:2])
        gap = xp.abs(value - head - sum(tail))
        rows.append(
            [xp.abs(head) + gap, xp.abs(head), gap] if xp.iscomplexobj(head) else [value, head, gap]
        )
    return xp.array(rows, float)


class Sample(NamedTuple):
    """One element."""

    value: float
    accurate: float
    gap: float

    @property
    def error(self) -> float:
        """Relative, and at most 1."""
        if self.value == self.accurate and not self.gap > 0:
            return 0.0
        if math.isnan(self.gap):
            return float(not (math.isnan(self.value) and math.isnan(self.accurate)))
        return min(ratio(self.gap, abs(self.accurate)), 1.0)


@dataclass(frozen=True)
class Run:
    """The run of a site that cost the most. It shows the first two float operands."""

    iteration: int | None
    positions: tuple[int, ...]
    operands: tuple[Sample, ...]
    result: Sample
    error_before: float  # relative, as weighted by the cotangents
    error_after: float
    gain: float
    largest: float


@dataclass
class Observation:
    """One site, over all its runs."""

    runs: int = 0
    share: float = 0.0
    flow: float = 0.0  # the most of any run
    magnified: float = 0.0  # the flow of the runs that lost digits
    flipped: float = 0.0  # the largest share of its decisions that differ from the true ones
    level: float = 0.0  # of the run with the most flow
    addend: float = 0.0  # in that run, the least weighted size of an operand, over the result's
    sensitivity: float = 0.0  # the most of the error that rounding its result would make, over u
    errors: tuple[float, ...] = ()  # normwise, of each result
    smallest: float = math.inf
    largest: float = 0.0
    worst: Run | None = None
    _cost: float = -1.0
    _loses: bool = False  # in the run that was seen last

    @property
    def error(self) -> float:
        return max(self.errors, default=0.0)


class Sighting(NamedTuple):
    """One run of a site. The next three fields are pairs: of the operands, and of the results."""

    node: Node
    values: tuple[list[Any], list[Any]]
    cotangents: tuple[dict[int, Any], list[Any]]
    summaries: tuple[dict[int, Summary], dict[int, Summary]]
    flips: dict[int, np.ndarray]  # of a result that is no float: how many differ, of how many
    rank: tuple[float, ...]

    @classmethod
    def of(cls, node: Node, values: Any, cotangents: Any, summaries: Any) -> "Sighting":
        decided = ((i, x) for i, x in enumerate(values[1]) if not node.floats[i] and can_flip(x))
        flips = {i: np.array([int(to_host(flips_of(x))), x.program.size]) for i, x in decided}
        made = summaries[1].values()
        rank = [bool(summary.wrong) for summary in made] + [count for count, _ in flips.values()]
        rank += [figure for s in made for figure in (s.weighted_error, s.largest_error)]
        return cls(node, values, cotangents, summaries, flips, tuple(rank))

    def beside(self, other: "Sighting | None") -> "Sighting":
        """Two tiles as one. It keeps the elements of the worse."""
        if other is None:
            return self
        read, made = (
            {i: merged([own[i], theirs[i]]) for i in own}
            for own, theirs in zip(self.summaries, other.summaries, strict=True)
        )
        flips = {i: counts + other.flips[i] for i, counts in self.flips.items()}
        worse = max(other, self, key=lambda tile: tile.rank)
        return worse._replace(summaries=(read, made), flips=flips)


class Observer:
    """`unit` is the working dtype's unit roundoff, and `level` that of the result.

    Unless it `is_thorough`, it keeps no elements of a site that costs next to nothing.
    """

    def __init__(self, sites: int, unit: float, level: float, is_thorough: bool) -> None:
        self.sites = [Observation() for _ in range(sites)]
        self.unit, self.level, self._is_thorough = unit, level, is_thorough

    def add(self, numbers: Sequence[int], rows: np.ndarray, steps: int) -> None:
        """Steps that ran compiled. They count as like the one that was seen last."""
        for number, (inflow, flow, flipped) in zip(numbers, rows.tolist(), strict=True):
            seen = self.sites[number]
            seen.runs += steps * bool(seen.runs or flow)
            seen.share += flow - inflow
            seen.magnified += flow * seen._loses
            seen.flipped = max(seen.flipped, flipped / steps)

    def see(self, sighting: Sighting, iteration: int | None) -> None:
        node, values, cotangents, (before, after), flips, _ = sighting
        seen, results = self.sites[node.number], values[1]
        seen.runs += 1
        errors = [after[i].normwise_error if i in after else 0.0 for i in range(len(results))]
        seen.errors = tuple(map(max, errors, seen.errors or errors))
        for summary in after.values():
            seen.smallest = min(seen.smallest, summary.smallest)
            seen.largest = max(seen.largest, summary.largest)
            seen.sensitivity = max(seen.sensitivity, summary.weighted_size)
        flow = sum(summary.flow for summary in after.values())
        share = flow - sum(summary.flow for summary in before.values())
        seen.share += share

        shown = max(after, key=lambda i: after[i].weighted_error, default=0)
        result, nothing = after.get(shown), Summary(0, 0, 0, 0)
        lead = max(before.values(), key=lambda summary: summary.weighted_error, default=nothing)
        level, inherited = (min(s.relative_error, 1) / self.unit for s in (result or nothing, lead))
        gain = level / max(inherited, _ROUNDING)
        seen._loses = gain >= GAIN and self.level >= _LASTING_GAIN * max(inherited, _ROUNDING)
        seen.magnified += flow * seen._loses
        if result and abs(flow) > seen.flow:
            seen.flow, seen.level = abs(flow), level
            sizes = [summary.weighted_size for summary in before.values()]
            seen.addend = ratio(min(sizes), result.weighted_size) if len(sizes) > 1 else 0.0

        cost = 1e3 * abs(flow) if seen._loses else abs(share) + 1e-3 * abs(flow)
        for i, (count, size) in flips.items():
            if count:
                seen.flipped = max(seen.flipped, float(count / size))
                shown, cost = (shown, cost) if after else (i, math.inf)
        is_cheap = program_of(results[shown]).size <= SMALL
        is_first = iteration is not None and not seen.worst
        matters = self._is_thorough or (
            cost > _NEGLIGIBLE or is_first if is_cheap else cost > _NOTABLE
        )
        if cost >= seen._cost and matters and program_of(results[shown]).size:
            seen._cost = cost
            seen.worst = Run(
                iteration,
                *_elements(node, values, cotangents, shown),
                error_before=inherited * self.unit,
                error_after=level * self.unit,
                gain=gain,
                largest=(result or nothing).largest,
            )


def _elements(node: Node, values: Any, cotangents: Any, shown: int) -> tuple[Any, Any, Sample]:
    """A site that is not elementwise shows the worst element of each operand by itself."""
    (operands, results), (before, after) = values, cotangents
    avals = node.site.in_avals
    positions = [i for i, a in enumerate(avals) if has_float_dtype(a) and a.size][:2]
    if node.is_dear:  # a weight matrix has no error, and takes long to search
        positions = [i for i in positions if type(operands[i]) is Pair or avals[i].size < LARGE]

    def samples(cotangent: Any, *values: Any) -> list[Sample]:
        first = values[0] if type(values[0]) is Pair else Pair(values[0], values[0])
        keys = _worst_element(cotangent, first).tolist()
        block = max(range(len(keys)), key=lambda i: keys[i][:-1])
        found = _elements_at(np.int64(block * BLOCK + keys[block][-1]), values)
        return [Sample(*row) for row in to_host(found).tolist()]

    if _compat.is_elementwise(node.site.equation):
        result, *found = samples(after[shown], results[shown], *(operands[i] for i in positions))
    else:
        (result,) = samples(after[shown], results[shown])
        found = [samples(before.get(i), operands[i])[0] for i in positions]
    return tuple(positions), tuple(found), result
