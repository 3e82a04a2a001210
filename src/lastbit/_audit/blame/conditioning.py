"""How far the true result moves when the inputs are off by their own rounding."""

from typing import Any

import numpy as np

from lastbit._audit.blame.attribution import Attribution, Case
from lastbit._audit.blame.loops import Growth, is_linear
from lastbit._audit.blame.replays import distance_to_go
from lastbit._engine.arrays import anywhere
from lastbit._engine.replay import Replay
from lastbit._formats import FLOAT32, FLOAT64, bits_dtype, is_complex, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._reference.target import Gap

_DRAWS = 3
_ENOUGH_ELEMENTS = 10_000  # of the inputs, for one draw to be as good as several


@anywhere
def _neighbour(xp: Any, x: Any, seed: Any, *, whole: bool) -> Any:
    """The float above or below, by a hash of each value, so that equal values stay equal.

    It must be a value of the dtype: more bits would spoil a sum that is exact for any real input.
    """
    if is_complex(x.dtype):
        real, imag = (_neighbour(part, seed, whole=whole) for part in (x.real, x.imag))
        return (real + 1j * imag).astype(x.dtype)
    bits, size = (
        x.view(bits_dtype(x.dtype)),
        xp.abs(x.astype(FLOAT64 if x.dtype == FLOAT64 else FLOAT32)),
    )
    marks = (bits.astype(np.uint32) + seed) * np.uint32(0x9E3779B1)
    is_up = (marks ^ (marks >> 15)) * np.uint32(0x85EBCA6B) >> 31 == 1
    moved = xp.where(is_up, bits + 1, bits - 1).view(x.dtype)
    moves = (size > 0) & xp.isfinite(size) & xp.isfinite(moved.astype(size.dtype))
    if not whole:  # a count was never rounded, and the program may need it whole
        moves &= (size != xp.round(size)) | (size >= 2.0 ** (precision(x.dtype) - 2))
    return xp.where(moves, moved, x)


def input_gap(case: Case, enough: float, everything: bool = False) -> Gap:
    """The worst leaf's gap for the worst of a few draws, or for the first whose norm is `enough`.

    With `everything`, whole numbers move too. So do the function's constants, if it has no others.
    """
    fixed = len(case.places.subject.constants)
    if everything and not any(map(has_float_dtype, case.arrays[fixed:])):
        fixed = 0
    moving = {i for i, x in enumerate(case.arrays) if i >= fixed and has_float_dtype(x)}
    count, worst = sum(case.arrays[i].size for i in moving), Gap(0.0, 0.0)
    for draw in range(0 if not count else 1 if count >= _ENOUGH_ELEMENTS else _DRAWS):
        arrays = [
            _neighbour(x, np.uint32(7919 * draw), whole=everything) if i in moving else x
            for i, x in enumerate(case.arrays)
        ]
        if (results := case.replay(Replay.reference(case.words), arrays)) is None:
            continue
        # A rounding is half that step. An error of all the digits no longer follows its cause.
        gap = case.gap(results)
        worst = max(
            worst, Gap(*(x if gap.largest > 0.5 else x / 2 for x in gap)), key=lambda g: g.norm
        )
        if worst.norm >= enough:
            break
    return worst


def chaos_of(case: Case, found: Attribution) -> Growth | None:
    """Chaos is nonlinear and stays in bounds. An input's error grows in it as a rounding does."""
    if case.is_broken or found.compiled.largest < 10 * case.unit:
        return None
    error, enough = min(found.traced.largest, 1.0), found.compiled.norm / 100
    growth = next((g for g in found.growths if not g.blows_up and g.error >= error / 100), None)
    if growth is None or is_linear(case.places, growth.node):
        return None
    # A solver's search directions go astray, and yet it converges.
    if any(solver.node is growth.node for solver in case.solvers):
        if error < growth.error / 100 or distance_to_go(case) >= enough:
            return None
    moved = input_gap(case, enough, everything=True).norm
    return growth if moved >= enough or (not moved and growth.gone <= growth.steps) else None
