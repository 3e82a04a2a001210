"""What `repair` and `tune` share: choosing units within an error, and trying a plan for real."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lastbit import _compat
from lastbit._arithmetics.treatments import KEEP, Treatment
from lastbit._audit.calls import name_of
from lastbit._interpreter.sites import work
from lastbit._render.progress import Step
from lastbit._tuning.computation import computation_of, difference
from lastbit._tuning.experiments import Experiments
from lastbit._tuning.goal import Goal, Score
from lastbit._tuning.plan import Plan, TargetNotReachedError, applied, arithmetic_of
from lastbit._tuning.units import parts, units_of

_EXPERIMENT_SECONDS = 40  # without a budget
_OUT_OF_TIME = "The time ran out, so this is the best plan that was found by then."
_AS_JAX_CODE = (
    "The plan runs the kernel at {} as ordinary JAX code, which is slow on an accelerator. "
    "To keep its speed, make the change in the kernel itself."
)


class Search:
    def __init__(
        self, goal: Goal, started: float, seconds: float | None, allow_float64: bool, step: Step
    ) -> None:
        self.goal, self.allow_float64, self.step = goal, allow_float64, step
        self._deadline = math.inf if seconds is None else started + seconds
        self._was_cut = False
        self.own_notes: Sequence[str] = ()  # those that the latest plan was given
        self.units = units_of(goal.jaxprs[0])
        self.weights = [sum(map(work, parts(site))) for site in self.units]
        self.computation, *others = map(computation_of, goal.jaxprs, goal.constants)
        for other in others:
            if fault := difference(self.computation, other):
                raise ValueError(f"The samples do not all run the same computation: {fault}.")
        step("measuring the function as it is", 0.15)
        self.before = goal.score(goal.fun)
        self._scores: dict[tuple[Treatment, ...], Score] = {(KEEP,) * len(self.units): self.before}

    @property
    def is_late(self) -> bool:
        self._was_cut = self._was_cut or time.monotonic() > self._deadline
        return self._was_cut

    def start_experiments(self) -> None:
        """Their kernels are compiled, so what remains can be bounded."""
        if math.isinf(self._deadline):
            self._deadline = time.monotonic() + _EXPERIMENT_SECONDS

    def choose(
        self,
        experiments: Experiments,
        modes: np.ndarray,
        candidates: Sequence[int],
        change: Callable[[int], Mapping[int, int]],
        limit: float,
        is_scarce: bool = False,
    ) -> list[int]:
        """Make `change(unit)` in `modes` for as much of the work as keeps the error within `limit`.

        Bisection first sets the harmful units apart, each group tried alone. The groups then
        join, those first that add the least error for their work, and split where they must.
        If the room `is_scarce`, half of the time goes to splitting the dearest groups further.
        """

        def changed(base: np.ndarray, group: Iterable[int]) -> np.ndarray:
            result = base.copy()
            for unit in group:
                result[list(change(unit))] = list(change(unit).values())
            return result

        def halves(group: Sequence[int]) -> list[Sequence[int]]:
            return [group[len(group) // 2 :], group[: len(group) // 2]] if len(group) > 1 else []

        def weigh(groups: list[Sequence[int]]) -> None:
            while groups and not self.is_late:
                group = groups.pop()
                error = experiments.error(changed(start, group), limit)
                if error <= limit:
                    harmless[tuple(group)] = max(error**2 - floor**2, 0)
                else:
                    groups += halves(group)

        start, midway = modes.copy(), (time.monotonic() + self._deadline) / 2
        harmless: dict[Sequence[int], float] = {}
        chosen: list[int] = []
        floor = experiments.error(start) if candidates else 0.0
        weigh([sorted(candidates, key=lambda unit: -self.weights[unit])] if candidates else [])
        while is_scarce and len(harmless) > 1 and time.monotonic() < midway:
            dearest = max(harmless, key=lambda group: harmless[group] * (len(group) > 1))
            if len(dearest) == 1:
                break
            del harmless[dearest]
            weigh(halves(dearest))
        pending = sorted(
            harmless, key=lambda g: -harmless[g] / (1 + sum(self.weights[u] for u in g))
        )
        while pending and not (self.is_late and chosen):
            group = pending.pop()
            self.step("choosing the sites", 0.45 + 0.35 * len(chosen) / len(candidates))
            if experiments.error(changed(modes, group), limit) <= limit:
                modes[:] = changed(modes, group)
                chosen += group
            elif not self.is_late:
                pending += halves(group)
        return chosen

    def check(self, ways: Mapping[int, Treatment]) -> Score:
        """Compile the function with these ways, and measure it."""
        key = tuple(ways.get(unit, KEEP) for unit in range(len(self.units)))
        if key not in self._scores:
            self.step("checking the plan", 0.85)
            arithmetic = arithmetic_of(self.computation.with_ways(key), self.allow_float64)
            self._scores[key] = self.goal.score(
                applied(arithmetic, self.goal.fun, *self.goal.statics)
            )
        return self._scores[key]

    def plan(self, ways: Mapping[int, Treatment], *notes: str) -> Plan:
        after, wish, self.own_notes = self.check(ways), self.goal.wish, notes
        if wish.metric:
            change = f"{self.before.metric:.3g} -> {after.metric:.3g}"
            notes = (f"{wish.metric.name}: {change}, for a tolerance of {wish.tolerance:g}", *notes)
        kernels = (self.units[n] for n in ways if self.units[n].name == _compat.PALLAS_CALL)
        notes += tuple(dict.fromkeys(_AS_JAX_CODE.format(site.where()) for site in kernels))
        return Plan(
            after.digits,
            self.before.digits,
            self.before.seconds,
            after.seconds,
            name_of(self.goal.fun),
            len(self.goal.samples),
            self.allow_float64,
            self.computation.with_ways([ways.get(unit, KEEP) for unit in range(len(self.units))]),
            (*notes, *[_OUT_OF_TIME] * self._was_cut),
        )

    def failure(self, ways: Mapping[int, Treatment], why: str) -> TargetNotReachedError:
        plan = self.plan(ways)
        shown = math.floor(100 * min(plan.digits, 99)) / 100  # rounding up could reach the target
        metric = self.goal.wish.metric
        figure = f", and its {metric.name} is {self.check(ways).metric:.3g}" if metric else ""
        message = f"The best plan for {plan._name} has {shown:.2f} correct digits{figure}. {why}"
        return TargetNotReachedError(message, replace(plan, _notes=(*plan._notes, why)))
