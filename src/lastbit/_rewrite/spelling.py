"""The user's own words for a value at one place: a variable, a lookup, or an expression."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import libcst as cst
import libcst.matchers as m

from lastbit import _compat
from lastbit._interpreter.sites import Site
from lastbit._patches.edits import ATOM, binding
from lastbit._patches.files import NoPatch
from lastbit._patches.moments import Moment
from lastbit._patches.places import UNKNOWN, Place, evaluated, names_in, text_of
from lastbit._patches.versions import Trace
from lastbit._rewrite.constants import number_at
from lastbit._rewrite.formulas.expressions import Expr, nodes
from lastbit._rewrite.printing import Text
from lastbit._rewrite.reading import Reading, Reduction

_LOOKUP = m.Name() | m.Attribute() | m.Subscript()
_AXIS_POSITIONS = dict.fromkeys("sum mean prod max amax softmax".split(), 1) | {"norm": 2}


def as_text(node: cst.CSTNode) -> Text:
    return Text(text_of(node), binding(node))


class Speller:
    """For the expression `old`, which `site` makes at this `depth` of its stack, from outside."""

    def __init__(self, trace: Trace, reading: Reading, old: Expr, site: Site, depth: int) -> None:
        self._trace, self._reading, self._site = trace, reading, site
        stack = trace.stack(site)[::-1]
        self._outer, self._depth = stack[:depth], depth
        place = trace.place(stack[depth]) if is_value_at(trace, reading, old, site, depth) else None
        if place is None:
            raise NoPatch(
                f"The formula at {site.where()} is inside a library's function, or is not "
                "an expression that can be replaced."
            )
        self.place = place
        self.parts = self._with_reductions(old)
        self.moment = max(place.visits, key=lambda x: len(set(self.variables(x)) & set(self.parts)))

    def _with_reductions(self, old: Expr) -> list[Expr]:
        found = dict.fromkeys(nodes(old))
        for leaf in old.leaves & self._reading.reductions.keys():
            found |= dict.fromkeys(self._with_reductions(self._reading.reductions[leaf].operand))
        return list(found)

    def _expression(self, value: Any) -> Expr | None:
        variable = _compat.variable_of(value)
        if variable is None:
            return self._reading.closed_over.get(id(value))
        return self._reading.value_of(variable, self._site)

    def variables(self, moment: Moment) -> dict[Expr, str]:
        pairs = ((self._expression(x), name) for name, x in reversed(moment.locals.items()))
        return {x: name for x, name in pairs if x and x.leaves and name.isidentifier()}

    def places_of(self, x: Expr) -> Iterator[Place]:
        """The expressions of this call that compute it."""
        for site in self._reading.makers.get(x, ()):
            stack = self._trace.stack(site)[::-1]
            is_here = stack[: self._depth] == self._outer and len(stack) > self._depth
            if (
                is_here
                and not site.is_backward
                and (place := self._trace.place(stack[self._depth]))
            ):
                yield place

    def _written(self, x: Expr) -> Iterator[Place]:
        for site in self._reading.makers.get(x, ()):
            if is_value_at(self._trace, self._reading, x, site, self._depth):
                stack = self._trace.stack(site)[::-1]
                place = (
                    self._trace.place(stack[self._depth])
                    if stack[: self._depth] == self._outer
                    else None
                )
                if (
                    place
                    and place.function is self.place.function
                    and not isinstance(place.node, cst.AugAssign)
                ):
                    yield place

    def _still_holds(self, place: Place) -> bool:
        """Whether an earlier statement's text would give the same value here."""
        then = next((x.locals for x in place.visits if x.call == self.moment.call), None)
        names = names_in(place.node)
        return then is not None and all(
            then.get(n, UNKNOWN) is self.moment.locals.get(n, UNKNOWN) for n in names
        )

    def spellings(self) -> dict[Expr, Text]:
        found: dict[Expr, Text] = {}
        for x in self.parts:
            for place in self._written(x) if x.leaves else ():
                if place.statement is self.place.statement or (
                    not x.args and self._still_holds(place)
                ):
                    found[x] = as_text(place.node)
            if x.op == "named":
                node = cst.parse_expression(x.value[0])
                found |= {x: as_text(node)} if number_at(node, self.moment) == x.value[1] else {}
        for lookup in m.findall(self.place.function, _LOOKUP):
            if (value := self._expression(evaluated(lookup, self.moment))) and value.leaves:
                found.setdefault(value, as_text(lookup))
        return found | {x: Text(name) for x, name in self.variables(self.moment).items()}

    def axis(self, over: Reduction) -> str | None:
        """As the user gave it, since it may be a variable, or may count from the end."""
        sums = self._reading.reductions
        operands = {sums[x].operand for x in self.parts if x in sums}
        alike = (
            x
            for x, own in sums.items()
            if own.operand in operands and (own.axes, own.shape) == (over.axes, over.shape)
        )
        for place in (place for x in alike for place in self.places_of(x)):
            callee = getattr(place.node, "func", None)
            name = callee and getattr(getattr(callee, "attr", callee), "value", None)
            if name in _AXIS_POSITIONS:
                is_method = isinstance(callee, cst.Attribute) and not isinstance(
                    evaluated(callee.value, self.moment), ModuleType
                )
                given = {
                    x.keyword.value if x.keyword else i + is_method: x.value
                    for i, x in enumerate(place.node.args)
                }
                node = given.get("axis", given.get(_AXIS_POSITIONS[name]))
                return text_of(node) if node else "-1" if name == "softmax" else "None"
        return None

    def picked(self, leaf: Expr, array: Text) -> Text:
        for place in self._written(leaf):
            if isinstance(place.node, cst.Subscript) and self._still_holds(place):
                return as_text(place.node.with_changes(value=cst.parse_expression(array.at(ATOM))))
            if m.matches(place.node, m.Call(m.Attribute(m.Name()))) and self._still_holds(place):
                first, *others = place.node.args
                first = first.with_changes(value=cst.parse_expression(array.code))
                return as_text(place.node.with_changes(args=[first, *others]))
        raise NoPatch(f"The indexing before {self.place} cannot be repeated there.")


def is_value_at(trace: Trace, reading: Reading, x: Expr, site: Site, depth: int) -> bool:
    """Whether `x` is the value of the user's expression, and not a step within it."""
    own = trace.stack(site)[::-1][: depth + 1]
    if len(own) <= depth or site.is_backward:
        return False
    readers = [trace.stack(reader)[::-1][: depth + 1] for reader in reading.readers.get(x, ())]
    return (
        x in reading.outputs
        or any(other != own for other in readers)
        or (x in reading.roots and not readers)
    )
