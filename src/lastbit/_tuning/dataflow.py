"""Which units feed which, as a stored plan records it. A set of units is an integer's bits."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jax.extend.core import jaxprs_in_params

from lastbit import _compat
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.sites import Site, propagate
from lastbit._interpreter.walk import observable_body
from lastbit._tuning.units import Key


def union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def members(sites: int) -> Iterator[int]:
    while sites:
        lowest = sites & -sites
        yield lowest.bit_length() - 1
        sites ^= lowest


class Dataflow:
    """Through a while loop or a branch, each result is taken to depend on everything."""

    def __init__(self, jaxpr: Any, numbers: Mapping[Key, int], arguments: int) -> None:
        """So many last inputs as there are `arguments` count as sites, numbered after the rest."""
        self._numbers = numbers
        self.operands: list[list[int]] = [[] for _ in numbers]  # the sites that made each operand
        inputs = [0] * (len(jaxpr.invars) - arguments)
        inputs += [1 << len(numbers) + i for i in range(arguments)]
        self.results = self._follow(jaxpr, inputs, None)

    def _follow(self, jaxpr: Any, inputs: list[int], caller: Site | None) -> list[int]:
        return propagate(jaxpr, inputs, self._through, 0, caller)

    def _through(self, site: Site, sources: list[int]) -> list[int]:
        name, count, key, equation = site.name, len(site.out_avals), site.key, site.equation
        if key in self._numbers:
            self.operands[self._numbers[key]] = sources
            return [1 << self._numbers[key]] * count
        body: Any = inlined_body(equation) or observable_body(equation)
        if name in ("shard_map", "scan"):
            body = _compat.closed(equation.params["jaxpr"])
        if name == "scan":
            constants, carried = _compat.scan_counts(equation.params)
            for i, result in enumerate(self._follow(body.jaxpr, sources, site)[:carried]):
                sources[constants + i] |= result
        if body:
            return self._follow(body.jaxpr, sources, site)
        everything = union(sources)
        for inner in 2 * list(jaxprs_in_params(equation.params)):
            everything |= union(self._follow(inner, [everything] * len(inner.invars), site))
        return [everything] * count
