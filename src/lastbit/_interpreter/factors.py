"""Finding the values that only narrow products read, so that a loop can store them narrow.

Autodiff saves a product's operands for the backward pass in the dtype that they were traced in.
Outside a loop, the compiler keeps the narrow factor instead; across one, it cannot.
"""

import operator
from collections.abc import Sequence
from typing import Any

from lastbit import _compat
from lastbit._interpreter.arithmetic import Arithmetic
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.mixing import factor_format, narrow_dtype
from lastbit._interpreter.sites import Site, propagate

# Names of `checkpoint_name`, for a residual as it leaves one pass and enters the next.
SAVED, RESTORED = "lastbit_saved_factor", "lastbit_restored_factor"

_REARRANGES = frozenset({"transpose", "reshape", "squeeze", "copy"})

Stacks = dict[tuple[int, ...], list[bool]]  # for each scan, which of its stacked outputs


def marker(site: Site) -> str | None:
    name = site.params["name"] if site.name == "name" else None
    return name if name in (SAVED, RESTORED) else None


def _factors(
    jaxpr: Any, outputs: Sequence[bool], arithmetic: Arithmetic, caller: Site | None, found: Stacks
) -> list[bool]:
    """Which inputs are read only as factors, given which outputs are. It fills in `found`."""

    def through(site: Site, results: list[bool]) -> list[bool]:
        if (body := inlined_body(site.equation)) is not None:
            return _factors(body.jaxpr, results, arithmetic, site, found)
        if site.name == "scan":
            fixed, carried = _compat.scan_counts(site.params)
            found[site.key] = results[carried:]
            outputs = [False] * carried + results[carried:]
            flags = _factors(site.params["jaxpr"].jaxpr, outputs, arithmetic, site, found)
            flags[fixed : fixed + carried] = [False] * carried
            return flags
        passes = site.name in _REARRANGES and results[0]
        narrows = passes or marker(site) == SAVED or narrow_dtype(arithmetic, site) is not None
        return [narrows] * len(site.in_avals)

    return propagate(jaxpr, outputs, through, False, caller, meet=operator.and_)


def stacked_factors(jaxpr: _compat.Jaxpr, arithmetic: Arithmetic) -> Stacks:
    found: Stacks = {}
    if factor_format(arithmetic):
        _factors(jaxpr.jaxpr, [False] * len(jaxpr.out_avals), arithmetic, None, found)
    return found


def factor_inputs(jaxpr: _compat.Jaxpr, arithmetic: Arithmetic) -> list[bool]:
    """Which inputs of a backward pass with a loop are read only as factors."""
    found: Stacks = {}
    if factor_format(arithmetic):
        flags = _factors(jaxpr.jaxpr, [False] * len(jaxpr.out_avals), arithmetic, None, found)
    return flags if found else [False] * len(jaxpr.in_avals)
