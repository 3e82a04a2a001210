"""Loops that lose digits by their nature: those whose error grows exponentially, and solvers."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lastbit._audit.blame.places import CASTS, Places
from lastbit._audit.blame.suspects import ADDITIONS, SUMS
from lastbit._audit.locations import locate
from lastbit._engine.backward.summaries import ratio
from lastbit._engine.backward.tape import Moment
from lastbit._engine.blocks import Node
from lastbit._engine.dataflow import spread

_SATURATED = 0.1  # the relative error from which a loop's error no longer grows by its causes
_BLOWN_UP = 30.0
_INEQUALITIES = frozenset({"lt", "le", "gt", "ge"})
_NORMS = frozenset({"abs", "dot_general", "reduce_max", "reduce_sum", "sqrt", "square"})


@dataclass(frozen=True)
class Growth:
    """An error that grows exponentially. Its digits are `gone` at a step, perhaps past the last."""

    node: Node
    steps_per_digit: float
    gone: int
    steps: int
    horizon: int  # the last step before it saturates
    is_steady: bool  # rather than in bursts
    blows_up: bool  # whether the program's values outgrow the true ones
    error: float  # relative, at the end


def growth_of(node: Node, history: Sequence[Moment], unit: float) -> Growth | None:
    """That of the carried value whose digits go first, if any grows so."""
    steps = [moment.step for moment in history]
    errors, sizes = (
        zip(*(getattr(m, name) for m in history), strict=True) for name in ("errors", "sizes")
    )
    found = (_growth(node, steps, *pair, unit) for pair in zip(errors, sizes, strict=True))
    return min(filter(None, found), key=lambda growth: growth.gone, default=None)


def _growth(
    node: Node, steps: list[int], gaps: Sequence[float], sizes: Sequence[float], unit: float
) -> Growth | None:
    """Over the last three quarters of its way, rounding's error grows at most 16 times, as the
    square of the steps. A steady growth is far more, and shows in both halves of that."""
    # Relative to the largest size so far, as a residual that shrinks is no loss.
    relative = list(map(ratio, gaps, itertools.accumulate(sizes, max)))
    errors = list(itertools.accumulate(relative, max))
    if max(relative[-max(len(steps) // 8, 1) :]) < min(errors[-1], 1.0) / 30:
        return None  # it went away again, as in a Krylov method
    end = min(bisect.bisect_left(errors, _SATURATED), len(steps) - 1)
    points = [max(bisect.bisect_right(steps, steps[end] * part) - 1, 0) for part in (1 / 4, 5 / 8)]
    early, middle, late = (min(max(errors[i], unit / 4), 1.0) for i in (*points, end))
    is_steady = late >= early * min(100, unit**-0.5) and min(middle / early, late / middle) >= 2.5
    if not is_steady:  # chaos may come in bursts, so then the whole way counts
        floored = [min(max(error, unit), 1.0) for error in errors[: end + 1]]
        jump = max((b / a for a, b in itertools.pairwise(floored)), default=1.0)
        points[0], early = 0, floored[0]
        if late < early * max(jump, 10.0) * unit**-0.5 or late < _SATURATED / 10:
            return None
    steps_per_digit = (steps[end] - steps[points[0]]) / math.log10(late / early)
    gone = round(steps[end] - steps_per_digit * math.log10(late))
    if (last := bisect.bisect_left(errors, 1 / 3)) < len(steps):
        gone = steps[last]
    horizon = steps[max(end - 1, 0)] if late >= _SATURATED else steps[-1]
    blows_up = any(_BLOWN_UP < error < math.inf for error in errors)
    return Growth(
        node, steps_per_digit, gone, steps[-1], horizon, is_steady, blows_up, min(errors[-1], 1.0)
    )


def is_linear(places: Places, node: Node) -> bool:
    """Whether a loop is linear in the values that it carries."""
    flow, inside = places.flow, set(node.inner_sites)

    @functools.cache
    def is_carried(site: int) -> bool:
        return site in inside and site in flow.downstream([site])

    def bends(site: int) -> bool:
        name = places.nodes[site].site.name
        carried = (any(map(is_carried, sources)) for sources in flow.operands[site])
        if name in ("mul", "dot_general", "conv_general_dilated"):
            return all(carried)
        if name == "div":
            return list(carried)[1]
        return name not in ADDITIONS | SUMS | CASTS | {"neg"} and any(carried)

    return not any(map(bends, inside)) and any(map(is_carried, inside))


@dataclass(frozen=True)
class Solver:
    """A while loop that compares `norms` with a tolerance.

    Its `own` sites are meant to cancel: its residuals, and all that a library's solver does itself.
    """

    node: Node
    sites: set[int]
    norms: set[int]
    own: set[int]


def solvers_of(places: Places) -> list[Solver]:
    """A backward pass takes a solver's steps again, in loops that only count."""
    found = [s for s in (_solver(places, node) for node in places.flow.tests) if s.norms]
    return found if any(places.flow.tests[solver.node] for solver in found) else []


def _solver(places: Places, node: Node) -> Solver:
    flow, inside = places.flow, set(node.inner_sites)
    names = {site: places.nodes[site].site.name for site in inside}

    def is_norm(site: int, depth: int = 5) -> bool:
        """Or a multiple of one, or a sum of several."""
        if names[site] in _NORMS or not depth:
            return names[site] in _NORMS
        operands = filter(None, (sources & inside for sources in flow.operands[site]))
        each = [any(is_norm(source, depth - 1) for source in sources) for sources in operands]
        return any(each) and (names[site] not in ADDITIONS or all(each))

    def before(site: int) -> frozenset[int]:
        is_residual = names[site] in ADDITIONS and not is_norm(site)
        combines = names[site] == "dot_general" and len(set(flow.operands[site])) > 1
        return frozenset() if is_residual or combines else flow.sources(site) & inside

    tests = (site for site in inside if names[site] in _INEQUALITIES)
    norms = {source for test in tests for source in before(test) if is_norm(source)}
    residuals = {site for site in spread(norms, before) if names[site] in ADDITIONS}
    call = locate(node.site)
    return Solver(
        node, inside, norms, residuals | {n for n in inside if places.locations[n] == call}
    )
