"""`lastbit.tune`: the most work that can run narrow."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lastbit._arithmetics.treatments import can_run_narrow
from lastbit._engine.kernels import Mode
from lastbit._formats import precision
from lastbit._formats.names import compute_format
from lastbit._formats.simulated import Narrow, bits_of
from lastbit._hardware.methods import MATRIX_PRODUCTS
from lastbit._interpreter.sites import Site, sites_of, work
from lastbit._reference.metrics import metric_of
from lastbit._tuning.entry import searching
from lastbit._tuning.experiments import MUCH_WORK, Experiments
from lastbit._tuning.goal import Wish
from lastbit._tuning.layers import formats_by_layer
from lastbit._tuning.plan import Plan
from lastbit._tuning.search import Search
from lastbit._tuning.units import parts
from lastbit._tuning.variants import neighbour, shuffled
from lastbit._tuning.ways import narrowed_to

# The share of the allowed error that products, and then all else, may use: other inputs need
# the rest. Each later pair is for when the compiled function misses the estimate.
_MARGINS = ((0.75, 0.45), (0.5, 0.25), (0.2, 0.1))
_LITTLE_WORK = 1e8  # operations and bytes, for which an experiment takes a few milliseconds

Steps = list[tuple[int, Narrow]]  # units with their formats, in the order that they were narrowed


def _share(search: Search, formats: Mapping[int, Narrow]) -> str:
    every = [site for unit in search.units for site in parts(unit)]
    rows = ((site, format) for n, format in formats.items() for site in parts(search.units[n]))
    narrow = {site: format for site, format in rows if can_run_narrow(site, format)}
    whole = sum(map(work, narrow)) / max(sum(map(work, every)), 1)
    products = sum(work(site) for site in every if site.name in MATRIX_PRODUCTS)
    shares: dict[Narrow, float] = defaultdict(float)
    for site in (site for site in narrow if site.name in MATRIX_PRODUCTS):
        shares[narrow[site]] += work(site) / products
    text = f"narrow: {whole:.0%} of the work"
    text += f", and {sum(shares.values()):.0%} of that in matrix products" * bool(products)
    each = ", ".join(f"{share:.0%} in {format}" for format, share in shares.items())
    return text + f" ({each})" * (len(shares) > 1)


def _site_mode(formats: Sequence[Narrow], site: Site, mode: Mode | None) -> Mode:
    if (
        mode is not None
        and mode >= Mode.NARROW
        and can_run_narrow(site, formats[mode - Mode.NARROW])
    ):
        return mode
    return Mode.TRACED


def _narrowable(search: Search, format: Narrow) -> tuple[list[int], list[int]]:
    """The units that have a product for the format, and those that have other work for it."""
    names = [{s.name for s in parts(unit) if can_run_narrow(s, format)} for unit in search.units]
    products = [unit for unit, own in enumerate(names) if own & MATRIX_PRODUCTS]
    return products, [unit for unit, own in enumerate(names) if own and not own & MATRIX_PRODUCTS]


def _experiments(formats: Sequence[Narrow], search: Search) -> Experiments:
    ways = [Mode.TRACED, *(Mode(Mode.NARROW + i) for i in range(len(formats)))]
    site_mode = functools.partial(_site_mode, formats)
    experiments = Experiments(search.goal, len(search.units), ways, site_mode, narrow=formats)
    plain, whole = np.full(len(search.units), Mode.TRACED, np.int8), sum(search.weights)
    if whole < MUCH_WORK:
        bits = max(precision(formats[0]), 8)
        experiments.add_variants(plain, 8, functools.partial(neighbour, bits=bits))
        # On inputs in another order, a while loop might never end.
        if not any(site.name == "while" for site in sites_of(search.goal.jaxprs[0])):
            experiments.add_variants(plain, 32 if whole < _LITTLE_WORK else 8, shuffled)
    return experiments


def _chosen(
    formats: Sequence[Narrow], search: Search, experiments: Experiments, limits: Sequence[float]
) -> Steps:
    """The products go down the formats as far as each can. Other work takes the widest."""
    modes = np.full(len(search.units), Mode.TRACED, np.int8)
    steps: Steps = []
    stages = [(i, _narrowable(search, f)[0], limits[0]) for i, f in enumerate(formats)]
    for i, units, limit in [*stages, (0, _narrowable(search, formats[0])[1], limits[1])]:
        chosen = dict(steps)
        wider = [u for u in units if u not in chosen or bits_of(chosen[u]) > bits_of(formats[i])]
        # What adds next to nothing to the products' error can still join them.
        limit = max(limit, min(1.05 * experiments.error(modes), 1.05 * limits[0]))
        change = functools.partial(_to_mode, Mode.NARROW + i)
        found = search.choose(experiments, modes, experiments.heeded(wider), change, limit, i > 0)
        steps += [(unit, formats[i]) for unit in found]
    return steps


def _retreated(steps: Steps) -> Steps:
    """Without the later half of those to the last format, which add more error for their work."""
    count = sum(format == steps[-1][1] for _, format in steps)
    return steps[: len(steps) - (count + 1) // 2]


def _to_mode(mode: int, unit: int) -> dict[int, int]:
    return {unit: mode}


def _find(formats: Sequence[Narrow], search: Search) -> Plan:
    if search.before.spare < 0:
        why = "It has too few already, and tuning only narrows. Ask for fewer, or repair it."
        if search.goal.wish.metric:
            why = "It misses the goal already, and tuning only narrows. Ask for less, or repair it."
        raise search.failure({}, why)
    if any(any(_narrowable(search, format)) for format in formats) and not search.is_late:
        search.step("running the first experiments", 0.25)
        experiments = _experiments(formats, search)
        search.start_experiments()
        steps: Steps = []
        for limits in _MARGINS:
            is_late = steps and search.is_late
            steps = _retreated(steps) if is_late else _chosen(formats, search, experiments, limits)
            chosen = dict(steps)
            ways = {unit: narrowed_to(format) for unit, format in chosen.items()}
            if search.check(ways).spare >= 0:
                layers = formats_by_layer(search.goal.trials[0].subject, chosen)
                return search.plan(ways, _share(search, chosen), *layers)
    return search.plan({})


def _formats_of(to: Any) -> tuple[Narrow, ...]:
    """From the widest down. Of two that are as wide, the one that is named first comes first."""
    names = to if isinstance(to, list | tuple) else [to]
    if not names:
        raise ValueError('to must name a format, as in to=["mxfp8", "mxfp4"].')
    formats = dict.fromkeys(compute_format(name, "to") for name in names)
    return tuple(sorted(formats, key=lambda format: -bits_of(format)))


def tune(
    fun: Callable[..., Any],
    *,
    to: Any = "bfloat16",
    digits: float | None = None,
    metric: str | Callable[[Any, Any], Any] | None = None,
    tolerance: float | None = None,
    outputs: Callable[[Any], Any] | None = None,
    elementwise: bool = False,
    samples: Iterable[Any] = (),
    seconds: float | None = None,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Plan]:
    """Make `fun` return a `Plan` that runs the most work in `to`, and keeps `digits` digits.

    The plan is checked on the compiled function. It holds for the samples, and is no proof.

    Args:
        to: "bfloat16", "float16", or a format for matrix products alone: a float8, "tf32",
            "mxfp8", "mxfp4", "nvfp4" or "int8". From a list, each product gets the narrowest
            that it can bear.
        digits: that every float result must keep. Give them, or a metric with its tolerance.
        metric, tolerance, outputs, elementwise, samples, seconds, static_argnums, static_argnames:
            as in `lastbit.repair`.

    Raises:
        TargetNotReachedError: the function has too few digits as it is.
    """
    wish = Wish(digits, metric_of(metric), tolerance, outputs, elementwise)
    if digits is None and metric is None:
        raise ValueError("digits must be a finite number, 0 or more, unless there is a metric.")
    find = functools.partial(_find, _formats_of(to))
    return searching(
        fun, find, "tuning", wish, samples, seconds, True, (static_argnums, static_argnames)
    )
