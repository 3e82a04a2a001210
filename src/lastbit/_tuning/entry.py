"""From a call of `repair` or `tune` to its plan."""

import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lastbit._audit.audit import require_number
from lastbit._audit.calls import name_of
from lastbit._audit.domain.batch import Ranged
from lastbit._audit.domain.between import RangedCall, has_range
from lastbit._audit.domain.search import Search as RangeSearch
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._render.progress import progress
from lastbit._text import describe
from lastbit._tuning.counterexamples import plan_for_ranges
from lastbit._tuning.goal import Goal, Sample, Wish
from lastbit._tuning.plan import Plan, TargetNotReachedError
from lastbit._tuning.search import Search


def _with_patch(plan: Plan, search: Search) -> Plan:
    if not plan._ways:
        return plan
    # Imported late: libcst takes a moment to load.
    from lastbit._patches.files import NoPatch
    from lastbit._patches.versions import diff_of
    from lastbit._tuning.patch import patched

    try:
        files = patched(search, plan._ways).changes
    except NoPatch as why:
        return replace(plan, _why_no_patch=str(why))
    except Exception as error:  # edited code may raise anything, and the plan is good without it
        return replace(plan, _why_no_patch=f"Trying the patch raised {describe(error)}")
    return replace(plan, patch=diff_of(files), _files=files)


def searching(
    fun: Callable[..., Any],
    find: Callable[[Search], Plan],
    verb: str,
    wish: Wish,
    samples: Iterable[Any],
    seconds: float | None,
    allow_float64: bool,
    statics: tuple[Any, Any],
) -> Callable[..., Plan]:
    """A function that takes the first sample, and gives the plan that `find` finds."""
    require_number(seconds, "seconds")
    ArgumentSplitter(fun, *statics)  # checks them
    others = list(samples)
    if has_range(others):
        raise TypeError("A range goes in the call's own arguments, and not among the samples.")

    @functools.wraps(fun, updated=())
    def search(*args: Any, **kwargs: Any) -> Plan:
        started, is_ranged = time.monotonic(), has_range((args, kwargs))
        own_wish = replace(wish, elementwise=True) if is_ranged else wish

        def search_on(calls: list[Sample]) -> Search:
            step("computing the reference", 0.05)
            goal = Goal(fun, calls[0], [*calls[1:], *others], own_wish, statics)
            state = Search(goal, started, seconds, allow_float64, step)
            if why := goal.doubt:
                unknown = replace(state.plan({}, why), digits=math.nan, _digits_before=math.nan)
                raise TargetNotReachedError(f"The digits cannot be measured. {why}", unknown)
            latest[:] = [state]
            return state

        latest: list[Search] = []
        with progress(name_of(fun), verb) as step:
            if is_ranged:
                step("searching the range", 0.02)
                ranged = Ranged(fun, RangedCall(args, kwargs), statics, wish.outputs)
                plan = plan_for_ranges(RangeSearch(ranged), search_on, find)
            else:
                plan = find(search_on([Sample(args, kwargs)]))
            step("writing the patch", 0.95)
            plan = _with_patch(plan, latest[0])
        if plan._slowdown and any(x.way == "narrow to float32" for x in plan._computation.steps):
            warnings.warn(f"The plan for {plan._name} {plan._slowdown}.", stacklevel=2)
        return plan

    return search
