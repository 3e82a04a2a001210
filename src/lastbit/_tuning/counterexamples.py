"""A plan for ranges. Each input at which a plan fails joins the samples for the next one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._audit.domain.search import Search as RangeSearch
from lastbit._audit.domain.space import Points
from lastbit._audit.domain.survey import arguments_at
from lastbit._render import ranges as words
from lastbit._tuning.goal import Sample
from lastbit._tuning.plan import Plan, TargetNotReachedError, applied
from lastbit._tuning.search import Search

_MOST_ROUNDS = 12
_WORST, _RANDOM = 3, 3  # points that each round adds; a metric may be worst anywhere


def plan_for_ranges(
    ranges: RangeSearch, search_on: Callable[[list[Sample]], Search], find: Callable[[Search], Plan]
) -> Plan:
    """Raises: TargetNotReachedError, with a plan whose digits are those of its worst input."""
    points: list[Points] = []
    notes: list[str] = []

    def challenged(fun: Callable[..., Any] | None) -> Search:
        """The search for a plan, with the worst inputs of `fun` among its samples."""
        errors = ranges.run(fun)
        worst = ranges.worst(errors, count=_WORST).points
        # The samples must show a fault, even where a root is worse.
        faults: Any = ranges.worst(errors, "needless").points if errors.needless.any() else []
        points.extend([*worst, *faults, *errors.points[errors.is_judged][:_RANDOM]])
        notes[:] = [
            words.plan_note(arguments_at(ranges, worst[0]), errors.distinct, ranges.is_complete),
            *ranges.notes(errors),
        ]
        distinct = {np.asarray(point).tobytes(): point for point in points}.values()
        return search_on([Sample(*ranges.call_at(point)) for point in distinct])

    search = challenged(None)
    why = f"The search still found counterexamples after {_MOST_ROUNDS} plans."
    for _ in range(_MOST_ROUNDS):
        try:
            plan, failure = find(search), ""
        except TargetNotReachedError as error:
            plan, failure = error.plan, error.plan._notes[-1]
        ways = plan._ways
        own = [note for note in search.own_notes if not failure]
        search = challenged(applied(plan._arithmetic, ranges.ranged.fun, *ranges.ranged.statics))
        if search.check(ways).spare >= 0:
            return search.plan(ways, *own, *notes)
        if failure or search.is_late:
            why = failure or "The time ran out while the search still found counterexamples."
            break
    missed = search.failure(ways, why)
    raise TargetNotReachedError(
        f"{missed} {notes[0]}", replace(missed.plan, _notes=(*notes, *missed.plan._notes))
    )
