"""Running a jaxpr to see the values that enter its formulas."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun

from lastbit import _compat
from lastbit._interpreter.sites import Site
from lastbit._interpreter.walk import CALLBACKS
from lastbit._rewrite.formulas.expressions import Expr
from lastbit._rewrite.reading import Reading, bodies_of, invariants_of

Values = dict[Expr, Any]

_MOST_STEPS = 48  # that are watched of one loop


def watched(
    reading: Reading, inputs: Sequence[Any], wanted: dict[Expr, Collection[Expr]]
) -> dict[Expr, list[Values]]:
    """Each time that an expression is computed, its value and those that are `wanted` with it."""
    latest: Values = {}
    seen: dict[Expr, list[Values]] = {x: [] for x in wanted}
    kept = set(wanted).union(*wanted.values())

    def run(jaxpr: Any, given: Sequence[Any], caller: Site | None) -> list[Any]:
        key, bare, values = caller.key if caller else (), jaxpr.jaxpr, {}

        def write(variables: Sequence[Any], results: Sequence[Any], is_made: bool) -> None:
            for variable, value in zip(variables, results, strict=True):
                values[variable] = value
                if (x := reading.values[key, variable]) in kept and (
                    x not in latest
                    or not is_made
                    or site.key in {s.key for s in reading.makers.get(x, ())}
                ):
                    latest[x] = value
                    if x in wanted and is_made and all(y in latest for y in wanted[x]):
                        seen[x].append({y: latest[y] for y in (x, *wanted[x])})

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal) and (x := reading.closed_over.get(id(atom.val))):
                latest[x] = atom.val
            return atom.val if isinstance(atom, Literal) else values[atom]

        write([*bare.constvars, *bare.invars], [*jaxpr.consts, *given], False)
        for equation in bare.eqns:
            site, operands = Site(equation, caller), list(map(read, equation.invars))
            if site.name not in CALLBACKS or site.out_avals:
                write(equation.outvars, results_of(site, operands), True)
        return list(map(read, bare.outvars))

    def results_of(site: Site, operands: list[Any]) -> list[Any]:
        bodies, primitive = bodies_of(site), site.equation.primitive
        if site.name == "cond":
            return run(bodies[int(np.clip(operands[0], 0, len(bodies) - 1))], operands[1:], site)
        if site.name in ("scan", "while"):
            for given in (_steps_of_a_scan if site.name == "scan" else _steps_of_a_while)(
                site, operands
            ):
                run(bodies[0], given, site)
        elif bodies:
            return run(bodies[0], operands, site)
        with _compat.random_settings(site.equation):
            results = primitive.bind(*operands, **primitive.get_bind_params(site.params))
        return list(results) if primitive.multiple_results else [results]

    with jax.debug_nans(False), jax.debug_infs(False):
        run(reading.jaxpr, jax.device_put(list(inputs)), None)
    return seen


def _is_watched(step: int) -> bool:
    """The first steps, and then ever fewer."""
    return step % max(1, 2 ** (step.bit_length() - 2)) == 0


def _steps_of_a_scan(site: Site, operands: list[Any]) -> Iterator[list[Any]]:
    constants, carried = _compat.scan_counts(site.params)
    fixed, carry, stacks = (
        operands[:constants],
        operands[constants : constants + carried],
        operands[constants + carried :],
    )
    step, length = jax.jit(jaxpr_as_fun(bodies_of(site)[0])), site.params["length"]
    rows = (
        list(map(np.asarray, stacks))
        if all(isinstance(x.dtype, np.dtype) for x in stacks)
        else stacks
    )
    for i in range(min(length, 2**15)):
        given = [
            *fixed,
            *carry,
            *(x[length - 1 - i if site.params["reverse"] else i] for x in rows),
        ]
        if _is_watched(i) or i == length - 1 or length <= _MOST_STEPS:
            yield given
        carry = step(*given)[:carried]


def _steps_of_a_while(site: Site, operands: list[Any]) -> Iterator[list[Any]]:
    own = invariants_of(site)
    test, step = (jax.jit(jaxpr_as_fun(site.params[name])) for name in ("cond_jaxpr", "body_jaxpr"))
    carry = operands[own.stop :]
    for i in range(2**15):
        if not np.all(test(*operands[: own.start], *carry)[0]):
            return
        if _is_watched(i):
            yield [*operands[own], *carry]
        carry = step(*operands[own], *carry)
