"""`lastbit.tune`: the most work that can run narrow."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lastbit._arithmetics.accumulating import MATRIX_PRODUCTS
from lastbit._arithmetics.treatments import can_run_narrow
from lastbit._engine.kernels import Mode
from lastbit._formats import precision
from lastbit._formats.names import compute_dtype
from lastbit._interpreter.sites import Site, sites_of, work
from lastbit._reference.metrics import metric_of
from lastbit._tuning.experiments import Experiments
from lastbit._tuning.goal import Wish
from lastbit._tuning.plan import Plan
from lastbit._tuning.search import Search, searching
from lastbit._tuning.units import parts
from lastbit._tuning.variants import neighbour, shuffled
from lastbit._tuning.ways import narrowed_to

# The share of the allowed error that products, and then all else, may use: other inputs need
# the rest. Each later pair is for when the compiled function misses the estimate.
_MARGINS = ((0.75, 0.45), (0.5, 0.25), (0.2, 0.1))
_LITTLE_WORK = 1e8  # operations and bytes, for which an experiment takes a few milliseconds


def _share(search: Search, chosen: Iterable[int], dtype: np.dtype) -> str:
    every = [site for unit in search.units for site in parts(unit)]
    narrow = [s for unit in chosen for s in parts(search.units[unit]) if can_run_narrow(s, dtype)]
    products = [
        sum(work(s) for s in sites if s.name in MATRIX_PRODUCTS) for sites in (narrow, every)
    ]
    whole = sum(map(work, narrow)) / max(sum(map(work, every)), 1)
    of_products = (
        f", and {products[0] / products[1]:.0%} of that in matrix products" if products[1] else ""
    )
    return f"narrow: {whole:.0%} of the work{of_products}"


def _site_mode(dtype: np.dtype, site: Site, mode: Mode | None) -> Mode:
    return Mode.NARROW if mode is Mode.NARROW and can_run_narrow(site, dtype) else Mode.TRACED


def _find(dtype: np.dtype, search: Search) -> Plan:
    if search.before.spare < 0:
        why = "It has too few already, and tuning only narrows. Ask for fewer, or repair it."
        if search.goal.wish.metric:
            why = "It misses the goal already, and tuning only narrows. Ask for less, or repair it."
        raise search.failure({}, why)
    narrowable = [
        [s.name for s in parts(unit) if can_run_narrow(s, dtype)] for unit in search.units
    ]
    products = [
        unit for unit, names in enumerate(narrowable) if MATRIX_PRODUCTS.intersection(names)
    ]
    others = [unit for unit, names in enumerate(narrowable) if names and unit not in products]
    if (products or others) and not search.is_late:
        search.step("running the first experiments", 0.25)
        experiments = Experiments(
            search.goal,
            len(search.units),
            (Mode.TRACED, Mode.NARROW),
            functools.partial(_site_mode, dtype),
            narrow=dtype,
        )
        products, others = experiments.heeded(products), experiments.heeded(others)
        plain = np.full(len(search.units), Mode.TRACED, np.int8)
        experiments.add_variants(
            plain, 8, functools.partial(neighbour, bits=max(precision(dtype), 8))
        )
        # On inputs in another order, a while loop might never end.
        if not any(site.name == "while" for site in sites_of(search.goal.jaxprs[0])):
            experiments.add_variants(
                plain, 32 if sum(search.weights) < _LITTLE_WORK else 8, shuffled
            )
        search.start_experiments()
        for limits in _MARGINS:
            modes, chosen = plain.copy(), []
            for group, limit in zip((products, others), limits, strict=True):
                # What adds next to nothing to the products' error can still join them.
                limit = max(limit, min(1.05 * experiments.error(modes), 1.05 * limits[0]))
                chosen += search.choose(
                    experiments, modes, group, lambda unit: {unit: Mode.NARROW}, limit
                )
            ways = dict.fromkeys(chosen, narrowed_to(dtype))
            if search.check(ways).spare >= 0:
                return search.plan(ways, _share(search, chosen, dtype))
    return search.plan({})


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
        to: "bfloat16", "float16" or a float8, which serves matrix products alone.
        digits: that every float result must keep. Give them, or a metric with its tolerance.
        metric, tolerance, outputs, elementwise, samples, seconds, static_argnums, static_argnames:
            as in `lastbit.repair`.

    Raises:
        TargetNotReachedError: the function has too few digits as it is.
    """
    wish = Wish(digits, metric_of(metric), tolerance, outputs, elementwise)
    if digits is None and metric is None:
        raise ValueError("digits must be a finite number, 0 or more, unless there is a metric.")
    find = functools.partial(_find, compute_dtype(to, "to"))
    return searching(
        fun, find, "tuning", wish, samples, seconds, True, (static_argnums, static_argnames)
    )
