"""Carrying a plan over to a model that runs the same lines more often, or less."""

import itertools
from collections.abc import Hashable, Sequence

from lastbit._text import printable
from lastbit._tuning.computation import Computation, Step, are_same


def place_of(step: Step) -> Hashable:
    return step.source, step.column, step.operation


def _order(steps: Sequence[Step]) -> set[Hashable]:
    return set(itertools.pairwise([None, *map(place_of, steps), None]))


def is_other_depth(old: Computation, new: Computation) -> bool:
    """Whether both have just the same lines and constants, in the same order, but not as often.

    With one layer, there is no seam between two layers, so one order need only contain the other.
    """
    few, many = sorted((old, new), key=lambda computation: len(computation.steps))
    if len(few.steps) == len(many.steps) or not all(step.source for step in many.steps):
        return False
    # A stack or a sum over the layers may be missing from one of them.
    moves = ({(d.source, d.operation) for d in side.details} for side in (few, many))
    constants = ({(place_of(s), s.constants) for s in side.steps} for side in (old, new))
    was, now = next(constants), next(constants)
    return (
        set(map(place_of, few.steps)) == set(map(place_of, many.steps))
        and _order(few.steps) <= _order(many.steps)
        and next(moves) <= next(moves)
        and all(
            any(place == other and are_same(before, after, old, new) for other, before in was)
            for place, after in now - was
        )
    )


def ways_by_line(old: Computation, new: Computation) -> list[str]:
    """The way of each of the `new` steps."""
    ways: dict[Hashable, str] = {}
    for step in old.steps:
        if ways.setdefault(place_of(step), step.way) != step.way:
            raise ValueError(
                printable(
                    f"This plan was made for another computation: its lines ran {len(old.steps):,} "
                    f"operations, and now run {len(new.steps):,}. It does not treat {step} alike "
                    "each time, so it does not apply at another depth."
                )
                + "\nMake a new plan, with lastbit.repair or lastbit.tune."
            )
    return [ways[place_of(step)] for step in new.steps]
