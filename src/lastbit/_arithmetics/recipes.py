"""JAX's approximations that are fitted to one dtype, and are no more accurate in a wider one."""

import warnings
from collections.abc import Iterator
from typing import Any

from lastbit import _compat
from lastbit._arithmetics.rules.table import REPLACED
from lastbit._interpreter.arithmetic import Call, has_float_dtype
from lastbit._interpreter.sites import Site, sites_of
from lastbit._interpreter.walk import is_sampler

_WAYS_ROUND = {
    "betaln": "Write it, or the density that calls it, with gammaln.",
    "qdwh": 'Pass method="svd" to polar.',
}


def way_round(function: str) -> str:
    return _WAYS_ROUND.get(function, "Compute it outside, and pass its result in.")


def _is_replaced(site: Site) -> bool:
    applies = REPLACED.get(_compat.rule_name(site.equation) or "")
    return bool(applies and applies(site))


def recipe_of(site: Site) -> str | None:
    """The function, if `site` is an elementwise step of a recipe that has no replacement."""
    if not _compat.is_elementwise(site.equation) or not any(map(has_float_dtype, site.out_avals)):
        return None
    found = [_compat.recipe_of(each.equation) for each in (site, *site.callers())]
    return next(filter(None, reversed(found)), None)


def unreplaced_recipes(jaxpr: Any) -> Iterator[tuple[Site, str]]:
    def opens(site: Site) -> bool:
        return not (_is_replaced(site) or is_sampler(site))

    for site in sites_of(jaxpr, opens=opens):
        if function := recipe_of(site):
            yield site, function


def warn_of_recipe(call: Call) -> None:
    site = call.site
    function = recipe_of(site)
    if function and function not in call.run.warned:
        call.run.warned.add(function)
        warnings.warn(
            f"`{function}` ({site.where()}) gains no digits in extended precision, because JAX "
            f"fitted it to one dtype. {way_round(function)}",
            stacklevel=1,
        )
