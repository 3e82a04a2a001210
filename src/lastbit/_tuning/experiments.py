"""Estimating the error of any plan, by a replay with a mode for each unit."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from lastbit._engine.kernels import Mode
from lastbit._engine.replay import Replay
from lastbit._engine.subject import Subject, wide_context
from lastbit._engine.walk import Walk
from lastbit._interpreter.sites import Site
from lastbit._reference.reference import grouped
from lastbit._tuning.goal import Goal, Trial
from lastbit._tuning.units import units_of

# The operations and bytes from which a replay takes seconds, so that only the samples are tried.
MUCH_WORK = 5e9
_LONG = 8  # steps: a search replays each loop hundreds of times
# The mode that a site runs in when its unit has a mode. It is None for a site in no unit.
SiteMode = Callable[[Site, Mode | None], Mode]


class _Replayer:
    def __init__(
        self, subject: Subject, units: int, ways: Collection[Mode], site_mode: SiteMode
    ) -> None:
        """The first `units` are the plan's. Any others belong to the user's `outputs`."""
        self._block, nodes = subject.graph.block, subject.graph.nodes
        numbers = {site.key: n for n, site in enumerate(units_of(subject.jaxpr)[:units])}
        modes = list(map(Mode, range(max(ways) + 1)))
        self._units = np.zeros(len(nodes), int)
        self._table = np.zeros((len(nodes), len(modes)), np.int8)
        for i, node in enumerate(nodes):
            key = node.site.key
            found = [numbers[key[:n]] for n in range(len(key) + 1) if key[:n] in numbers]
            self._units[i] = found[0] if found else units
            self._table[i] = [site_mode(node.site, mode if found else None) for mode in modes]
        self.choices = tuple(frozenset(map(Mode, row[list(ways)])) for row in self._table)

    def units_of(self, sites: Collection[int]) -> set[int]:
        return set(self._units[list(sites)].tolist())

    def modes(self, by_unit: np.ndarray) -> np.ndarray:
        return self._table[np.arange(len(self._units)), np.pad(by_unit, (0, 1))[self._units]]

    def run(self, lanes: Replay, arrays: Any) -> list[Any]:
        return Walk(lanes, long=_LONG).block(self._block, arrays)


class Experiments:
    """`error(modes)` is the largest error on any sample, over the error that the goal allows."""

    def __init__(
        self, goal: Goal, units: int, ways: Collection[Mode], site_mode: SiteMode, **options: Any
    ) -> None:
        self._goal, self._options, self._trials = goal, options, list(goal.trials)
        subjects = {trial.subject for trial in goal.trials}
        self._replayers = {s: _Replayer(s, units, ways, site_mode) for s in subjects}

    def heeded(self, units: list[int]) -> list[int]:
        """Those that feed a judged result: no experiment would show the harm to any other."""
        if self._goal.wish.outputs is None:
            return units
        trial = self._goal.trials[0]
        last = frozenset().union(*trial.judged(trial.subject.flow.outputs))
        sites = {*last, *trial.subject.flow.upstream(last)}
        feeding = self._replayers[trial.subject].units_of(sites)
        return [unit for unit in units if unit in feeding]

    def _error(self, trial: Trial, modes: np.ndarray) -> float:
        replayer, words = self._replayers[trial.subject], trial.truth.words
        lanes = Replay(words, None, replayer.modes(modes), replayer.choices, **self._options)
        with wide_context():
            try:
                outputs = replayer.run(lanes, trial.arrays)
            except jax.errors.JaxRuntimeError:  # the program's own checks failed
                return math.inf
            return self._goal.excess(trial, grouped(trial.results, outputs))

    def add_variants(self, modes: np.ndarray, many: int, vary: Callable[[Any, int], Any]) -> None:
        """Judge by variants of the first sample too, where `modes` meets the goal on them."""
        self._trials += [t for t in self._goal.variants(many, vary) if self._error(t, modes) <= 1]

    def error(self, modes: np.ndarray, enough: float = np.inf) -> float:
        """It stops at the first sample whose error is more than `enough`, and tries that first
        the next time."""
        worst = 0.0
        for position, trial in enumerate(self._trials):
            worst = max(worst, self._error(trial, modes))
            if worst > enough:
                self._trials.insert(0, self._trials.pop(position))
                break
        return worst
