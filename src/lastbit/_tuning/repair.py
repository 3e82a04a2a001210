"""`lastbit.repair`: the fewest units to widen, and the cheapest way for each."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lastbit._arithmetics.accumulating import EXACT, PAIRS
from lastbit._arithmetics.treatments import KEEP, Treatment, adding_in, adds
from lastbit._audit.blame.suspects import ADDITIONS, MULTIPLICATIONS
from lastbit._engine.hardware import rounded_factors
from lastbit._engine.kernels import Mode
from lastbit._formats import FLOAT64, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.sites import Site
from lastbit._reference.metrics import metric_of
from lastbit._tuning.depth import place_of
from lastbit._tuning.entry import searching
from lastbit._tuning.experiments import MUCH_WORK, Experiments
from lastbit._tuning.goal import Wish
from lastbit._tuning.plan import Plan
from lastbit._tuning.search import Search
from lastbit._tuning.units import parts
from lastbit._tuning.variants import neighbour
from lastbit._tuning.ways import AT_HIGHEST, SINGLE, SINGLE_PAIRS, UNFUSED, in_float64

Ways = dict[int, Treatment]

_MARGIN = 0.5  # of the allowed error: the compiler rounds otherwise, and so do other inputs
_FEW_UNITS = 64
_CHEAP = 0.05  # of the work
_RANGE = (
    "Pairs of float32 have float32's range, and this computation leaves it. "
    "Rescale it, or pass allow_float64=True."
)


def _bits(site: Site, widest: bool = True) -> int:
    avals = filter(has_float_dtype, site.in_avals + site.out_avals)
    return (max if widest else min)((precision(aval.dtype) for aval in avals), default=53)


def _is_below_float32(unit: Site) -> bool:
    return _bits(unit, widest=False) < 24 and _bits(unit) <= 24


def _has_rounded_factors(unit: Site) -> bool:
    return any(rounded_factors(site) is not None for site in parts(unit))


def _products_of_sums(units: list[Site]) -> list[dict[int, int]]:
    """For each operand of a sum, the products there that a compiler may fuse, and their sums."""
    numbers = {
        (site.key[:-1], id(site.equation.outvars[0])): number
        for number, site in enumerate(units)
        if site.name in MULTIPLICATIONS
    }
    sums = [(n, site) for n, site in enumerate(units) if site.name in ADDITIONS]
    keys = [[(site.key[:-1], id(site.equation.invars[i])) for _, site in sums] for i in (0, 1)]
    return [
        {numbers[k]: n for k, (n, _) in zip(side, sums, strict=True) if k in numbers}
        for side in keys
    ]


class _Repair:
    def __init__(self, search: Search) -> None:
        self.search, self.units = search, search.units
        self.top = in_float64(search.goal.words) if search.allow_float64 else SINGLE_PAIRS
        self.fusable = _products_of_sums(self.units)
        self.leaves_the_range = False
        self.rounded = [n for n, unit in enumerate(self.units) if _has_rounded_factors(unit)]

    def _widest(self, unit: int) -> Treatment:
        """Without float64, what is in float64 already stays as it is."""
        return self.top if self.search.allow_float64 or _bits(self.units[unit]) <= 24 else KEEP

    def _accumulator(self, unit: int) -> Treatment:
        bits = max(_bits(site) for site in parts(self.units[unit]) if adds(site))
        if bits < 24 or not self.search.allow_float64:
            return adding_in("float32") if bits < 24 else self._widest(unit)
        return adding_in("float64" if bits == 24 else PAIRS)

    def candidates(self) -> Iterator[Ways]:
        """Plans from the cheapest up; each is dearer, and leaves less to the estimates."""
        everything = {unit: self._widest(unit) for unit in range(len(self.units))}
        if not self.search.is_late:
            yield from self._from_experiments()
        yield everything

    def _from_experiments(self) -> Iterator[Ways]:
        search, every = self.search, range(len(self.units))
        search.step("running the first experiments", 0.25)
        possible = [mode for mode in Mode if mode <= Mode.FUSED_SUM]
        possible += [Mode.HIGHEST] * bool(self.rounded)
        site_mode = functools.partial(_site_mode, search.goal.words)
        experiments = Experiments(
            search.goal, len(every), possible, site_mode, in_float32_range=not search.allow_float64
        )
        modes = self._start(experiments)
        if experiments.error(modes) > 1:
            self.leaves_the_range = not search.allow_float64
            return
        if sum(search.weights) < MUCH_WORK:
            experiments.add_variants(
                modes, 2, functools.partial(neighbour, bits=precision(FLOAT64))
            )
        limit = max(_MARGIN, experiments.error(modes))
        search.start_experiments()
        if asked := self._at_highest(experiments):
            yield asked

        def lower(mode: int, allowed: Callable[[Site], bool]) -> None:
            is_wide = np.isin(
                modes, [Mode.WIDE] + [Mode.SINGLE] * (mode in (Mode.TRACED, Mode.SUM))
            )
            groups = self._groups([u for u in every if is_wide[u] and allowed(self.units[u])])
            search.choose(
                experiments, modes, list(groups), lambda u: dict.fromkeys(groups[u], mode), limit
            )

        lower(Mode.TRACED, lambda site: True)
        lower(Mode.HIGHEST, _has_rounded_factors)
        lower(Mode.SUM, lambda site: any(map(adds, parts(site))))
        lower(Mode.SINGLE, _is_below_float32)
        if search.goal.words > 1 and search.allow_float64:
            lower(Mode.DOUBLE, lambda site: _bits(site, widest=False) <= 24)
        if search.goal.words > 2 and search.allow_float64:
            lower(Mode.PAIR, lambda site: True)
        lowered = {Mode.SINGLE: SINGLE, Mode.DOUBLE: in_float64(1), Mode.PAIR: in_float64(2)}
        lowered[Mode.HIGHEST] = AT_HIGHEST
        changed = [unit for unit in every if modes[unit] != Mode.TRACED]
        sums = [unit for unit in changed if modes[unit] == Mode.SUM]
        ways = {unit: lowered.get(Mode(modes[unit]), self._widest(unit)) for unit in changed}
        yield (cheapest := ways | {unit: self._accumulator(unit) for unit in sums})
        unfused = self._unfused(experiments, modes, limit)
        yield unfused | cheapest
        widest = {unit: self._widest(unit) for unit in changed}
        yield (
            unfused
            | widest
            | (dict.fromkeys(sums, adding_in(EXACT)) if search.allow_float64 else {})
        )
        yield dict.fromkeys([*self.fusable[0], *self.fusable[1]], UNFUSED) | widest

    def _start(self, experiments: Experiments) -> np.ndarray:
        """Modes that are enough, to be lowered. A large program has too many units to start with
        all of them wide, so it starts from the audit's findings, and in the narrowest dtype."""
        search, count = self.search, len(self.units)
        if count > _FEW_UNITS:
            lines = search.goal.lines_at_fault(search.before)
            found = np.array([(step.file, step.line) in lines for step in search.computation.steps])
            single = np.where(list(map(_is_below_float32, self.units)), Mode.SINGLE, Mode.TRACED)
            for chosen in [found] * bool(lines) + [np.ones(count, bool)]:
                for wide in [single] * (Mode.SINGLE in single) + [Mode.WIDE]:
                    modes = np.where(chosen, wide, Mode.TRACED).astype(np.int8)
                    if experiments.error(modes) <= _MARGIN:
                        return modes
        return np.full(count, Mode.WIDE, np.int8)

    def _groups(self, units: list[int]) -> dict[int, list[int]]:
        """By their first, the units to treat alike. Where that is cheap, they are all the calls of
        an expression, so that the plan applies to a deeper model and can be a patch."""
        weights, steps = self.search.weights, self.search.computation.steps
        if len(self.units) <= _FEW_UNITS or sum(weights[u] for u in units) > _CHEAP * sum(weights):
            return {unit: [unit] for unit in units}
        groups: dict[Any, list[int]] = {}
        for unit in units:
            groups.setdefault((steps[unit].file, place_of(steps[unit])), []).append(unit)
        return {group[0]: group for group in groups.values()}

    def evened(self, ways: Ways) -> Ways:
        """With each expression changed every time that it runs, if that adds little work."""
        weights, steps = self.search.weights, self.search.computation.steps
        places = [(step.file, place_of(step)) for step in steps]
        kinds = {(places[unit], way) for unit, way in ways.items()}
        if len(by_place := dict(kinds)) < len(kinds):
            return ways
        even = {n: by_place[place] for n, place in enumerate(places) if place in by_place}
        own, whole = (sum(weights[unit] for unit in units) for units in (ways, even))
        return even if whole - own <= max(own / 2, _CHEAP * sum(weights)) else ways

    def _at_highest(self, experiments: Experiments) -> Ways:
        """The fewest products to ask for their highest precision, if that alone is enough."""
        modes = np.full(len(self.units), Mode.TRACED, np.int8)
        modes[self.rounded] = Mode.HIGHEST
        if not self.rounded or (error := experiments.error(modes)) > 1:
            return {}
        limit = max(_MARGIN, error)
        self.search.choose(experiments, modes, self.rounded, lambda u: {u: Mode.TRACED}, limit)
        return {unit: AT_HIGHEST for unit in self.rounded if modes[unit] == Mode.HIGHEST}

    def _unfused(self, experiments: Experiments, modes: np.ndarray, limit: float) -> Ways:
        """The products whose contraction costs digits. A sum takes one of its two unrounded."""
        harmful: set[int] = set()
        for sums in self.fusable:
            both = [p for p, s in sums.items() if modes[p] == modes[s] == Mode.TRACED]

            def fuse(product: int, sums: dict[int, int] = sums) -> dict[int, int]:
                return {product: Mode.FUSED_PRODUCT, sums[product]: Mode.FUSED_SUM}

            harmful |= set(both) - set(
                self.search.choose(experiments, modes.copy(), both, fuse, limit)
            )
        return dict.fromkeys(harmful, UNFUSED)

    def why_not(self, refusal: str) -> str:
        goal = self.search.goal
        if goal.asks_too_much():
            return (
                f"Its narrowest result holds only {goal.full_digits():.2f}, fewer than you asked "
                "for: return a wider dtype."
            )
        if refusal or self.leaves_the_range:
            return refusal or _RANGE
        if self.search.allow_float64:
            return (
                "What is left is the rounding of the result, or of what the reference cannot widen."
            )
        return "Pairs of float32 have too few digits or too little range: pass allow_float64=True."


def _site_mode(words: int, site: Site, mode: Mode | None) -> Mode:
    """A mode that would change nothing at this site is left out, and so is not compiled."""
    as_traced = {
        Mode.SUM: not adds(site),
        Mode.HIGHEST: rounded_factors(site) is None,
        Mode.FUSED_PRODUCT: site.name not in MULTIPLICATIONS,
        Mode.FUSED_SUM: site.name not in ADDITIONS,
        Mode.SINGLE: _bits(site, widest=False) >= 24,
    }
    if mode is None or (mode, words) in ((Mode.DOUBLE, 1), (Mode.PAIR, 1), (Mode.PAIR, 2)):
        return Mode.WIDE
    return Mode.TRACED if as_traced.get(mode) else mode


def _find(search: Search) -> Plan:
    if search.before.spare >= 0:
        return search.plan({})
    repair, refusal = _Repair(search), ""
    best: Ways = {}
    for ways in repair.candidates():
        try:
            score = search.check(ways)
        except UnsupportedPrimitiveError as error:
            refusal = str(error).replace("\n", " ")
            continue
        if score.spare >= 0:
            even = repair.evened(ways)
            return search.plan(even if search.check(even).spare >= 0 else ways)
        old = search.check(best)
        best = ways if (score.spare, score.digits) > (old.spare + 0.01, old.digits) else best
        if score.digits >= search.goal.full_digits() - 0.01 and search.goal.asks_too_much():
            break
    raise search.failure(best, repair.why_not(refusal))


def repair(
    fun: Callable[..., Any],
    *,
    digits: float | None = None,
    allow_float64: bool = True,
    metric: str | Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
    outputs: Callable[[Any], Any] | None = None,
    elementwise: bool = False,
    samples: Iterable[Any] = (),
    seconds: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Plan]:
    """Make `fun` return a `Plan` that gives it `digits` correct digits, by widening the least.

    The plan is checked on the compiled function. It holds for the samples, and is no proof.

    Args:
        digits: that every float result must have. By default, all but one of its dtype's,
            unless there is a metric.
        allow_float64: if False, the repaired function uses pairs of float32 instead.
        metric, tolerance: a metric as in `lastbit.audit`, and the most that it may be.
        outputs, elementwise: as in `lastbit.audit`.
        samples: further tuples of arguments.
        seconds: after which the search stops, and checks the best plan so far.
        static_argnums, static_argnames: as in `jax.jit`. Give them to `plan.apply` too.

    Raises:
        TargetNotReachedError: it says why, and carries the best plan.
    """
    statics = (static_argnums, static_argnames)
    wish = Wish(digits, metric_of(metric), tolerance, outputs, elementwise)
    return searching(fun, _find, "repairing", wish, samples, seconds, bool(allow_float64), statics)
