"""Derivative rules against central differences, an element at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lastbit._reference.leaves import Terms, distance, largest, sizes_of, total
from lastbit.testing._values import rng_for
from lastbit.testing._wide import WideFunction

_STEPS = {1: 2.0**-20, 2: 2.0**-40, 4: 2.0**-90}  # by words, relative to the element
_GROUPS = 64
_NEGLIGIBLE = 1e-4  # of the largest slope: no reason to widen


@dataclass(frozen=True)
class Problem:
    """The outputs of `primal` are added up with `weights`, which makes the derivative a gradient.

    `derivative` takes the point, then the weights; or if `is_forward`, then the tangents.
    """

    primal: WideFunction
    derivative: WideFunction
    is_forward: bool
    weights: list[np.ndarray]
    tolerances: list[float]


@dataclass(frozen=True)
class Slope:
    """The slope along some elements of one leaf, by the rules and by differences."""

    leaf: int
    elements: np.ndarray
    unit: complex  # 1j moves the imaginary parts
    claimed: float
    measured: float
    noise: float  # from rounding in the differences
    bend: float  # between the two one-sided differences
    allowed: float

    @property
    def is_rough(self) -> bool:
        """Whether there is a kink, a jump or the edge of the domain within a step."""
        return not self.bend <= self.allowed / 2 + 2 * self.noise

    @property
    def excess(self) -> float:
        error = abs(self.claimed - self.measured) - self.noise
        return np.inf if np.isnan(error) else error - self.allowed


class Survey:
    """The slopes at one point, in so many float64 words."""

    ONE_BY_ONE = 256  # a larger leaf is searched in groups

    def __init__(self, problem: Problem, words: int, point: Sequence[np.ndarray]) -> None:
        self._problem, self._words, self._point = problem, words, point
        self._rng = rng_for("check_grads")
        self._steps = [self._step_for(x) for x in point]
        self._gradients: dict[int | None, list[Terms]] = {}
        self._centre = problem.primal(words, [self._moved(x, 0) for x in point])
        self._noise = self._rounding_noise()
        self.slopes = [
            slope
            for leaf, x in enumerate(point)
            for unit in ((1, 1j) if np.iscomplexobj(x) else (1,))
            for slope in self._search(leaf, np.arange(x.size), unit)
        ]

    def wrong(self) -> list[Slope]:
        """A rule's constants were rounded apart from the function's, which excuses a little."""
        suspects = [s for s in self.slopes if not s.is_rough and s.excess > 0]
        return [s for s in suspects if not s.excess <= 2 * self._due_to_constants(s)]

    def rough(self) -> list[Slope]:
        return [s for s in self.slopes if s.is_rough]

    def is_sharp(self) -> bool:
        """Whether rounding in the differences is too small to hide a wrong rule."""
        smooth = [s for s in self.slopes if not s.is_rough]
        floor = _NEGLIGIBLE * max((abs(s.measured) for s in smooth), default=0.0)
        return all(
            s.claimed == s.measured == 0
            or s.noise <= max(s.allowed, self._problem.tolerances[s.leaf] * floor) / 2
            for s in smooth
        )

    def _step_for(self, x: np.ndarray) -> np.ndarray:
        size = sizes_of((x,))
        typical = np.median(size[size > 0]) if size.any() else 1.0
        size = np.maximum(size, typical) if self._words == 1 else np.where(size, size, typical)
        factor = self._rng.uniform(0.5, 1, x.shape) * self._rng.choice([-1, 1], x.shape)
        return np.asarray(_STEPS[self._words] * size * factor)

    def _moved(self, x: np.ndarray, step: Any) -> Terms:
        head = np.asarray(x + step)
        if self._words == 1:
            return (head,)
        return (head, np.where(np.isfinite(head), total([x, step, -head]), 0))

    def _rounding_noise(self) -> list[np.ndarray]:
        """For each output. The perturbed run moves some 2,400 times as far as rounding does."""
        noise = [sizes_of(y) * 2.0 ** (3 - 53 * self._words) for y in self._centre]
        margin = 1 / 128 if self._words == 1 else 2.0**7
        for sign in (1, -1):
            near = [self._moved(x, sign * h) for x, h in zip(self._point, self._steps, strict=True)]
            runs = [
                self._problem.primal(self._words, near, perturbed) for perturbed in (False, True)
            ]
            for i, (plain, perturbed) in enumerate(zip(*runs, strict=True)):
                noise[i] = np.maximum(noise[i], margin * sizes_of((distance(plain, perturbed),)))
        return noise

    def _search(self, leaf: int, elements: np.ndarray, unit: complex) -> Iterator[Slope]:
        """Rounding is so slight that one wrong element shows in the slope of a large group."""
        if elements.size <= self.ONE_BY_ONE:
            yield from (self._slope(leaf, one, unit) for one in elements.reshape(-1, 1))
            return
        groups = [self._slope(leaf, part, unit) for part in np.array_split(elements, _GROUPS)]
        smooth = [s for s in groups if not s.is_rough]
        followed = [s for s in groups if s.is_rough][:1]
        if smooth:
            followed.append(max(smooth, key=lambda s: s.excess + s.allowed))
        for group in followed:
            yield from self._search(leaf, group.elements, unit)

    def _direction(self, leaf: int, elements: np.ndarray, unit: complex) -> np.ndarray:
        step = np.zeros(self._point[leaf].shape, self._point[leaf].dtype)
        step.flat[elements] = self._steps[leaf].flat[elements] * unit
        return step

    def _length(self, leaf: int, elements: np.ndarray) -> float:
        """What a change is divided by. One element's sign cancels, which leaves its derivative."""
        steps = self._steps[leaf].flat[elements]
        return float(steps[0]) if elements.size == 1 else largest(np.abs(steps))

    def _weighed(self, changes: Sequence[np.ndarray]) -> float:
        pairs = zip(self._problem.weights, changes, strict=True)
        return float(sum(np.sum(w * change, where=w != 0).real for w, change in pairs))

    def _changes(self, leaf: int, step: np.ndarray) -> list[np.ndarray]:
        inputs = [self._moved(x, step if i == leaf else 0) for i, x in enumerate(self._point)]
        pairs = zip(self._problem.primal(self._words, inputs), self._centre, strict=True)
        return [total([*moved, *(-term for term in centre)]) for moved, centre in pairs]

    def _claim(self, leaf: int, elements: np.ndarray, unit: complex, seed: int | None) -> float:
        problem, point = self._problem, [(x,) for x in self._point]
        step = self._direction(leaf, elements, unit) / self._length(leaf, elements)
        if problem.is_forward:
            tangents = [(step if i == leaf else np.zeros_like(x),) for i, (x,) in enumerate(point)]
            results = problem.derivative(self._words, point + tangents, seed=seed)
            return self._weighed([terms[0] for terms in results])
        if seed not in self._gradients:
            inputs = point + [(w,) for w in problem.weights]
            self._gradients[seed] = problem.derivative(self._words, inputs, seed=seed)
        gradient = self._gradients[seed][leaf][0]
        return float(np.sum(gradient.flat[elements] * step.flat[elements]).real)

    def _due_to_constants(self, s: Slope) -> float:
        return max(abs(self._claim(s.leaf, s.elements, s.unit, n) - s.claimed) for n in range(4))

    def _slope(self, leaf: int, elements: np.ndarray, unit: complex) -> Slope:
        slope = self._measure(leaf, elements, unit, 1)
        if slope.is_rough or slope.excess <= 0:
            return slope
        # Both sides of x**3 or sign(x) at 0 agree, and only another step shows that they mislead.
        other = self._measure(leaf, elements, unit, 1 / 2)
        return replace(slope, bend=max(abs(other.measured - slope.measured), slope.bend))

    def _measure(self, leaf: int, elements: np.ndarray, unit: complex, scale: float) -> Slope:
        step = scale * self._direction(leaf, elements, unit)
        length = scale * self._length(leaf, elements)
        ahead, behind = self._changes(leaf, step), self._changes(leaf, -step)
        up, down = self._weighed(ahead) / length, -self._weighed(behind) / length
        moved = [(a != 0) | (b != 0) for a, b in zip(ahead, behind, strict=True)]
        if not any(m.any() for m in moved):  # any of them may have absorbed the step
            moved = [~m for m in moved]
        outputs = zip(self._problem.weights, self._noise, moved, strict=True)
        noise = sum(float(np.sum(np.abs(w) * n, where=m)) for w, n, m in outputs) / abs(length)
        measured, claimed = (up + down) / 2, self._claim(leaf, elements, unit, None)
        allowed = self._problem.tolerances[leaf] * abs(measured) if np.isfinite(measured) else 0
        return Slope(leaf, elements, unit, claimed, measured, noise, abs(up - down), allowed)
