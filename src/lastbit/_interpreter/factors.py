"""Finding the values that only narrow products read, so that a loop can store them narrow.

Autodiff saves a product's operands for the backward pass in the dtype that they were traced in.
Outside a loop, the compiler keeps the narrow factor instead; across one, it cannot.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from lastbit import _compat
from lastbit._interpreter.arithmetic import Arithmetic
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.sites import Site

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
    is_factor: dict[Var, bool] = {}

    def read(atoms: Sequence[Any], flags: Sequence[bool]) -> None:
        for atom, flag in zip(atoms, flags, strict=True):
            if isinstance(atom, Var):
                is_factor[atom] = flag and is_factor.get(atom, True)

    read(jaxpr.outvars, outputs)
    for equation in reversed(jaxpr.eqns):
        site, results = Site(equation, caller), [is_factor.get(v, False) for v in equation.outvars]
        if (body := inlined_body(equation)) is not None:
            flags = _factors(body.jaxpr, results, arithmetic, site, found)
        elif site.name == "scan":
            fixed, carried = _compat.scan_counts(site.params)
            found[site.key] = results[carried:]
            outputs = [False] * carried + results[carried:]
            flags = _factors(site.params["jaxpr"].jaxpr, outputs, arithmetic, site, found)
            flags[fixed : fixed + carried] = [False] * carried
        else:
            passes = site.name in _REARRANGES and results[0]
            narrows = passes or marker(site) == SAVED or arithmetic.narrow_dtype(site) is not None
            flags = [narrows] * len(equation.invars)
        read(equation.invars, flags)
    return [is_factor.get(variable, False) for variable in jaxpr.invars]


def stacked_factors(jaxpr: _compat.Jaxpr, arithmetic: Arithmetic) -> Stacks:
    found: Stacks = {}
    if arithmetic.factor_format():
        _factors(jaxpr.jaxpr, [False] * len(jaxpr.out_avals), arithmetic, None, found)
    return found


def factor_inputs(jaxpr: _compat.Jaxpr, arithmetic: Arithmetic) -> list[bool]:
    """Which inputs of a backward pass with a loop are read only as factors."""
    if not stacked_factors(jaxpr, arithmetic):
        return [False] * len(jaxpr.in_avals)
    return _factors(jaxpr.jaxpr, [False] * len(jaxpr.out_avals), arithmetic, None, {})
