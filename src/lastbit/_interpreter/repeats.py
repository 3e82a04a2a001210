"""Finding the Python loops that tracing unrolled, so that their bodies are compiled once.

A run of equations is a loop if it consists of equal blocks, each of which reads only its own
values, those of the block before, and values from before the run. Its literals may differ,
and so may the places of its slices.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._interpreter.literals import exact_number
from lastbit._interpreter.sites import Site

_LEAST_BODY = 6  # equations, so that a step has enough work for its pass over memory
_LEAST_RUN, _LEAST_STEPS = 96, 4
_PERIODS_TRIED = 3


@dataclass(frozen=True)
class Loop:
    """Each step gives `body` the `carried` variables and an entry of each of the `columns`.

    The first step takes the `initial` values. Each hands its `updated` values to the next, and
    those of the last step are the program's `final` variables.
    """

    body: list[_compat.Equation]
    steps: int
    columns: dict[Any, np.ndarray]
    carried: list[Any]
    initial: list[Any]
    updated: list[Any]
    final: list[Any]


def _are_equal(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, Hashable) and a == b)


def _is_window(equation: _compat.Equation) -> bool:
    """Whether it is a slice that `dynamic_slice` can take."""
    return equation.primitive is lax.slice_p and set(equation.params["strides"] or ()) <= {1}


def _are_alike(own: _compat.Equation, other: _compat.Equation) -> bool:
    """Whether two equations differ at most in their operands, or in the place of a slice."""
    if own.primitive is not other.primitive or own.ctx != other.ctx or own.effects:
        return False
    if _compat.scope_names(own) != _compat.scope_names(other):  # a policy may keep to one
        return False
    if [v.aval for v in own.invars + own.outvars] != [v.aval for v in other.invars + other.outvars]:
        return False
    if _is_window(own) and _is_window(other):
        return all(isinstance(n, int) for n in own.invars[0].aval.shape)
    same = (_are_equal(value, other.params[name]) for name, value in own.params.items())
    return own.params.keys() == other.params.keys() and all(same)


def _value(literal: Any) -> np.ndarray:
    return np.asarray(literal.val).astype(literal.aval.dtype)


class _Program:
    def __init__(self, jaxpr: _compat.Jaxpr, caller: Site | None) -> None:
        self.caller = caller
        self.equations = equations = jaxpr.jaxpr.eqns
        self.origin = {
            v: (i, k) for i, eq in enumerate(equations) for k, v in enumerate(eq.outvars)
        }
        readers = enumerate([*(eq.invars for eq in equations), jaxpr.jaxpr.outvars])
        self.last_use = {v: i for i, atoms in readers for v in atoms if not isinstance(v, Literal)}
        self.periods: list[list[int]] = []  # the distances to the next visits of each one's line
        later = defaultdict[Any, list[int]](list)
        for i, equation in reversed(list(enumerate(equations))):
            visits = later[equation.primitive, equation.source_info.traceback]
            self.periods.append([j - i for j in visits[: -1 - _PERIODS_TRIED : -1]])
            visits.append(i)
        self.periods.reverse()

    def _is_plain(self, equation: _compat.Equation, literal: Any) -> bool:
        """Whether a literal has no more digits than it shows, as one of JAX's own may have."""
        is_integer = isinstance(_compat.as_written(literal.val), int)
        return is_integer or not exact_number(Site(equation, self.caller), literal)

    def _repeats(self, i: int, start: int, period: int) -> bool:
        """Whether the next block does what equation `i` does in its own."""
        own, other = self.equations[i], self.equations[i + period]
        block = i - (i - start) % period

        def is_in_step(a: Any, b: Any) -> bool:
            if isinstance(a, Literal) != isinstance(b, Literal):
                return False
            if isinstance(a, Literal):
                is_same = _value(a).tobytes() == _value(b).tobytes()
                return is_same or (self._is_plain(own, a) and self._is_plain(other, b))
            made, place = self.origin.get(a, (-period - 1, 0))
            if a is b:
                return made < start
            return made >= block - period and self.origin.get(b) == (made + period, place)

        return (
            _are_alike(own, other)
            and all(map(is_in_step, own.invars, other.invars))
            and all(self.last_use.get(v, 0) < block + 2 * period for v in own.outvars)
        )

    def _later(self, variable: Any, distance: int) -> Any:
        made, place = self.origin[variable]
        return self.equations[made + distance].outvars[place]

    def loop_at(self, start: int, period: int) -> Loop | None:
        equations, end = self.equations, start
        while end + period < len(equations) and self._repeats(end, start, period):
            end += 1
        steps = (end - start) // period + 1
        if steps <= _LEAST_STEPS or steps * period < _LEAST_RUN:
            return None
        block = list(
            zip(equations[start : start + period], equations[start + period :], strict=False)
        )
        reads = (
            pair for own, other in block for pair in zip(own.invars, other.invars, strict=True)
        )
        moving = (a for a, b in reads if a is not b and not isinstance(a, Literal))
        carried = {a: _compat.new_variable(a.aval) for a in moving if self.origin[a][0] < start}
        end = start + steps * period
        made_last = (v for equation in equations[end - period : end] for v in equation.outvars)
        handed_on = {self._later(v, steps * period) for v in carried}
        steps -= any(self.last_use.get(v, 0) >= end and v not in handed_on for v in made_last)

        body, columns = [], {}
        for i, (own, other) in enumerate(block, start):
            operands = list(own.invars)
            visits = equations[i : i + steps * period : period]
            for k, atom in enumerate(own.invars):
                if not isinstance(atom, Literal):
                    operands[k] = atom if atom is other.invars[k] else carried.get(atom, atom)
                    continue
                column = np.stack([_value(equation.invars[k]) for equation in visits])
                if len({entry.tobytes() for entry in column}) > 1:
                    operands[k] = _compat.new_variable(atom.aval)
                    columns[operands[k]] = column
            if _is_window(own) and any(visit.params != own.params for visit in visits):
                starts = np.array([visit.params["start_indices"] for visit in visits]).T
                places = [_compat.new_variable(jax.core.ShapedArray((), np.int32)) for _ in starts]
                columns.update(zip(places, starts.astype(np.int32), strict=True))
                sizes = {"slice_sizes": own.outvars[0].aval.shape}
                own = own.replace(primitive=lax.dynamic_slice_p, params=sizes)
                operands += places
            body.append(own.replace(invars=operands))
        updated, final = ([self._later(v, n * period) for v in carried] for n in (1, steps))
        return Loop(body, steps, columns, list(carried.values()), list(carried), updated, final)


def with_loops(jaxpr: _compat.Jaxpr, caller: Site | None) -> list[_compat.Equation | Loop]:
    """The equations, with a `Loop` in the place of each long run that repeats."""
    if len(jaxpr.jaxpr.eqns) < _LEAST_RUN:
        return list(jaxpr.jaxpr.eqns)
    program, found, start = _Program(jaxpr, caller), [], 0
    while start < len(program.equations):
        periods = (period * -(_LEAST_BODY // -period) for period in program.periods[start])
        loop = next(filter(None, (program.loop_at(start, period) for period in periods)), None)
        found.append(loop or program.equations[start])
        start += len(loop.body) * loop.steps if loop else 1
    return found
