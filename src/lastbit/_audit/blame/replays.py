"""Questions that a replay answers: what a fix would give, and what the compiler or a solver did."""

import math
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from lastbit._audit.blame import wording
from lastbit._audit.blame.attribution import Attribution, Case
from lastbit._audit.blame.culprits import Culprit, Lineup
from lastbit._audit.blame.suspects import ADDITIONS, MULTIPLICATIONS
from lastbit._engine.dataflow import spread
from lastbit._engine.kernels import Mode
from lastbit._engine.replay import Replay
from lastbit._reference.target import Gap

_SENSITIVE = 2.0  # times the result's own rounding
_CONVERGED = 0.1  # the relative change in a result, below which a solver has all but stopped


def sites_to_widen(case: Case, found: Attribution, culprit: Culprit) -> frozenset[int]:
    """The culprit's lines, and those of the values around it that a rounding would spoil again."""
    places, flow, info = case.places, case.places.flow, jnp.finfo(culprit.worst.dtype)

    # Halfway, in digits, from the result's sensitivity to that of the culprit or its operands.
    around = culprit.sites.union(*map(flow.sources, culprit.sites))
    most = max(found.sites[n].sensitivity for n in around)
    threshold = max(_SENSITIVE * found.sensitivity, math.sqrt(most * found.sensitivity))
    if culprit.kind in ("overflow", "underflow"):
        threshold = math.inf

    def is_fragile(n: int) -> bool:
        seen = found.sites[n]
        is_outside = seen.largest > float(info.max) or 0 < seen.largest < float(info.tiny)
        return is_outside or seen.sensitivity > threshold

    def neighbours(n: int) -> Iterable[int]:
        readers = flow.readers[n] if is_fragile(n) or n in culprit.sites else ()
        return [*filter(is_fragile, flow.sources(n)), *readers]

    sites = {*culprit.sites, *spread(culprit.sites, neighbours)}
    if culprit.kind in ("comparison", "instability"):
        sites |= set(flow.upstream(culprit.sites))
    sites |= {*culprit.decides, *flow.upstream(culprit.decides)}
    lines = [(where.file, where.line) for where in places.locations]
    chosen = {lines[n] for n in sites}
    return frozenset(n for n, line in enumerate(lines) if line in chosen)


def gap_with(case: Case, sites: Iterable[int], mode: Mode, others: Mode) -> Gap:
    modes = np.full(len(case.places.nodes), others, np.int8)
    modes[list(sites)] = mode
    return case.gap(case.replay(Replay.fixed(case.words, modes)), rounded=True)


def contraction(case: Case, found: Attribution, lineup: Lineup) -> Culprit:
    """The sum into which XLA fuses a product, or else the likeliest place."""
    names, flow = [s.site.name for s in lineup.suspects], case.places.flow
    sums = [n for n, name in enumerate(names) if name in ADDITIONS]
    observed, ways = min(found.compiled.largest, 1.0), (Mode.FUSED_PRODUCT, Mode.FUSED_SUM)
    fused_modes = dict.fromkeys(MULTIPLICATIONS, ways[0]) | dict.fromkeys(ADDITIONS, ways[1])
    choices = tuple(frozenset({Mode.TRACED, fused_modes.get(name, Mode.TRACED)}) for name in names)

    def error(groups: Sequence[Sequence[int]], side: int) -> float:
        modes = np.full(len(names), Mode.TRACED, np.int8)
        for n in (n for group in groups for n in group):
            modes[[p for p in flow.operands[n][side] if names[p] in MULTIPLICATIONS]], modes[n] = (
                ways
            )
        return case.gap(case.replay(Replay(case.words, modes=modes, choices=choices))).largest

    for side in (0, 1):
        fused = (
            n for n in sums if any(names[p] in MULTIPLICATIONS for p in flow.operands[n][side])
        )
        groups = [[s.number for s in group] for group in lineup.groups(fused)]
        if groups and error(groups, side) >= observed / 30:
            while half := len(groups) // 2:
                groups = max(groups[:half], groups[half:], key=lambda part: error(part, side))  # noqa: B023
            return Culprit(frozenset(groups[0]), lineup.suspects[groups[0][0]], "compiler", 1.0)
    worst = max(lineup.suspects, key=lambda s: (s.seen.sensitivity * s.unit, s.number))
    return Culprit(frozenset([worst.number]), worst, "compiler", 1.0, False, wording.UNCONFIRMED)


def distance_to_go(case: Case) -> float:
    """How far the true result moves if the solvers overrun their tests; 0 unless they converge."""
    solvers = case.solvers
    inner = [s for s in solvers if not any(s.sites > other.sites for other in solvers)]
    results = case.replay(Replay.reference(case.words), overrun=[s.node for s in inner])
    if results is None:
        return 0.0
    converges = any(t.gap(results[i]).largest < _CONVERGED for i, t in case.targets.items())
    gap = case.gap(results)
    return gap.norm if converges and gap.largest < 1e3 else 0.0
