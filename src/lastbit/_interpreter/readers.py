"""Finding the products whose results are rounded by all that read them.

A policy hands a 16-bit product on in float32, for a cast that follows. An exact one is several
times as quick if it need only be right to 16 bits.
"""

import operator
from collections.abc import Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.movement import IDENTITIES
from lastbit._interpreter.sites import Site, propagate

_READS_WIDE = frozenset({"add_any", "convert_element_type"})
_HANDS_ON = IDENTITIES | {"optimization_barrier", "scatter", "select_n"}


def rounded_products(jaxpr: Any, outputs: Sequence[bool]) -> frozenset[tuple[int, ...]]:
    """The keys of their sites. `outputs` says which of the program's results stay wide."""
    found = set()

    def through(site: Site, results: list[bool]) -> list[bool]:
        if (body := inlined_body(site.equation)) is not None:
            return propagate(body.jaxpr, results, through, False, site, operator.or_)
        if site.name == "dot_general" and not results[0]:
            found.add(site.key)
        bodies = list(jaxprs_in_params(site.params))
        for inner in bodies:
            propagate(inner, [True] * len(inner.outvars), through, False, site, operator.or_)
        is_wide = site.name in _READS_WIDE or (site.name in _HANDS_ON and any(results))
        return [is_wide or bool(bodies)] * len(site.in_avals)

    propagate(jaxpr.jaxpr, outputs, through, False, None, operator.or_)
    return frozenset(found)
