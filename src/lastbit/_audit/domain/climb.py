"""Climbing toward the inputs at which an operation cancels or leaves the range.

A narrow bad region lies around a point where one operation's condition number is large, and that
number rises smoothly toward it, as the error does not. The idea is that of Atomu (Zou, Zeng, Xiong,
Fu, Zhang and Su, 2020). Each climber follows one such number, by steps of all sizes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lastbit._audit.domain.space import Points, Space

# For some points, the heights: a row for each goal, with a column for each point.
Heights = Callable[[Points], np.ndarray]

CHILDREN = 31  # of a climber, in each generation
_PATIENCE = 6  # generations
_MOST_STARTS = 16  # for one goal
_BELOW, _ABOVE = 7, 2  # the powers of two around its last good step that a climber tries


def shrinkage(operands: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
    """The bits by which a result is smaller than its operands. They are the logarithm of the
    condition number of a sum, and of `sin`, `cos` and `log` near their roots."""
    with np.errstate(all="ignore"):
        return np.log2(sum(map(np.abs, operands))) - np.log2(np.abs(result))


def starts_for(
    rng: np.random.Generator, points: Points, heights: np.ndarray, most: int
) -> tuple[Points, np.ndarray]:
    """Up to `most` climbers, and the goal of each. A goal may have several summits, so its
    climbers start from the highest points of slices of the sample."""
    heights = np.nan_to_num(heights, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    varies = np.flatnonzero(heights.max(1) > np.median(heights, axis=1))
    goals = rng.permutation(varies)[:most]
    slices = min(most // max(len(goals), 1), _MOST_STARTS, len(points))
    chosen = [
        part[heights[goal, part].argmax()]
        for goal in goals
        for part in np.array_split(points[:, rng.integers(points.shape[1])].argsort(), slices)
    ]
    return points[np.array(chosen, int)], np.repeat(goals, slices)


def climb(
    space: Space,
    rng: np.random.Generator,
    heights_of: Heights,
    starts: Points,
    goals: np.ndarray,
    generations: int,
    children: int = CHILDREN,
) -> Points:
    """Every point at which a climber stood. The error may be largest on the way to a summit."""
    here, every = starts.copy(), np.arange(len(starts))
    widest = np.log2(float(space.last.max()) + 2)
    height, reach = np.full(len(here), -np.inf), np.full(len(here), min(widest, space.bits))
    trail, idle = [starts], 0
    for _ in range(generations if len(here) else 0):
        shape = len(here), children
        local = reach[:, None] + rng.uniform(-_BELOW, _ABOVE, shape)
        powers = np.where(rng.random(shape) < 0.8, local, rng.uniform(0, widest, shape)).clip(0)
        powers[:, 0] = -np.inf  # it stays
        tried = space.near(rng, np.repeat(here, children, axis=0), 2 ** powers.ravel())
        found = heights_of(tried)[np.repeat(goals, children), np.arange(len(tried))].reshape(shape)
        found = np.where(np.isnan(found), -np.inf, found)
        best = found.argmax(1)
        rises = (best > 0) & (found[every, best] > height)
        here[rises] = tried.reshape(*shape, -1)[every, best][rises]
        height = np.maximum(height, found[every, best])
        reach = np.where(rises, powers[every, best], (reach - 2) % widest)
        trail.append(here[rises])
        if (idle := 0 if rises.any() else idle + 1) == _PATIENCE:
            break
    return np.vstack(trail)
