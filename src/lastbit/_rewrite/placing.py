"""Writing a new form of a formula into the user's source, as the smallest edit that does it."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import libcst as cst
from flint import arb

from lastbit._interpreter.sites import Site
from lastbit._patches.edits import Edits
from lastbit._patches.files import NoPatch, SourceFile
from lastbit._patches.places import Place, Vocabulary
from lastbit._patches.versions import Trace
from lastbit._rewrite import safety
from lastbit._rewrite.formulas.expressions import ZERO, Expr, nodes
from lastbit._rewrite.formulas.operations import OPERATIONS
from lastbit._rewrite.formulas.truth import bits, exact_function
from lastbit._rewrite.printing import Printer, Text
from lastbit._rewrite.reading import Reading
from lastbit._rewrite.spelling import Speller

_LONGEST_IN_PLACE = 300  # characters, where no statement can go before the expression
_SAME = 1e-6  # relative: a series is only as good as its dtype
_FORMULA_OPS = OPERATIONS.keys() | {"leaf", "number", "named", "pi", "power", "series", "where"}


def _are_equal(a: Expr, b: Expr, points: Sequence[dict[Expr, float]]) -> bool:
    if a is b:
        return True
    if (
        not points
        or not b.leaves <= points[0].keys()
        or any(x.op not in _FORMULA_OPS for x in nodes(b))
    ):
        return False
    with bits(2560):
        run = exact_function([a, b], list(points[0]))
        pairs = [run(*map(arb, point.values())) for point in points]
        return all(abs(x - y) <= _SAME * abs(x) for x, y in pairs)


def with_shape_of(old: Expr, new: Expr, reading: Reading) -> Expr:
    """An input that has cancelled out may still be what gives the result its shape."""
    lost = (
        x
        for x in nodes(old)
        if x.op == "leaf" and x not in new.leaves and x not in reading.reductions
    )
    for leaf in lost if all(x.op in _FORMULA_OPS for x in nodes(new)) else ():
        zeros = Expr("zeros_like", leaf)
        new = zeros if new is ZERO else Expr("add", new, zeros)
    return new


def _used(new: Expr, spelled: dict[Expr, Text], variables: Collection[Expr]) -> list[Expr]:
    """The user's expressions that the new form repeats. One that holds another is taken out of
    `spelled`, so that what they share is computed once."""
    while True:
        used = [x for x in nodes(new, stops=spelled.__contains__) if x in spelled]
        parts = {x for x in used if x.args and x not in variables}
        wholes = [x for x in parts if parts & set(nodes(x, stops=variables.__contains__)[:-1])]
        if not (wholes := [x for x in wholes if all(y in spelled or not y.leaves for y in x.args)]):
            return used
        for x in wholes:
            del spelled[x]


class Placer:
    """It knows that two forms are the same mathematics by their values at the `points`."""

    def __init__(self, trace: Trace, reading: Reading, points: Sequence[dict[Expr, float]]) -> None:
        self._trace, self._reading, self._points = trace, reading, points
        self._vocabularies: dict[Any, Vocabulary] = {}

    def edits(self, *pairs: tuple[Expr, Expr]) -> dict[SourceFile, Edits]:
        """Each pair is an old form and a new one. It raises `NoPatch` if one has no place."""
        found: dict[SourceFile, Edits] = {}
        for place, text, lines, unused in (x for pair in pairs for x in self._changes(*pair)):
            own = found.setdefault(place.file, Edits())
            if place.node not in own.changes:
                own.changes[place.node] = functools.partial(
                    lambda code, _: cst.parse_expression(code), text
                )
                for statement, line in lines:
                    own.preludes.setdefault(statement, []).append(line)
                own.imports |= self._vocabularies[place.function].imports
                own.may_be_unused |= unused
        return found

    def _changes(self, old: Expr, new: Expr) -> list[Any]:
        if old is new:
            return []
        orders = [new.args, new.args[::-1]][: 1 + (new.op in ("add", "mul"))]
        for operands in (
            orders
            if (old.op, old.value, len(old.args)) == (new.op, new.value, len(new.args)) and old.args
            else ()
        ):
            pairs = list(zip(old.args, operands, strict=True))
            if all(_are_equal(a, b, self._points) for a, b in pairs):
                try:
                    return [change for pair in pairs for change in self._changes(*pair)]
                except NoPatch:
                    break
        sites = {
            self._trace.stack(s): s for s in self._reading.makers.get(old, ()) if not s.is_backward
        }
        failure, found = (
            NoPatch("The formula is made by autodiff or by a library, and not by a line of yours."),
            [],
        )
        for site in sites.values():
            for depth in reversed(range(len(self._trace.stack(site)))):
                try:
                    found.append(
                        self._change(old, with_shape_of(old, new, self._reading), site, depth)
                    )
                    break
                except NoPatch as why:
                    failure = why
        if not found:
            raise failure
        return found

    def _change(self, old: Expr, new: Expr, site: Site, depth: int) -> Any:
        speller = Speller(self._trace, self._reading, old, site, depth)
        place, spelled = speller.place, speller.spellings()
        spelled = {x: text for x, text in spelled.items() if x is not old or old in nodes(new)}
        if place.function not in self._vocabularies:
            self._vocabularies[place.function] = Vocabulary.at(place)
        vocabulary = self._vocabularies[place.function].copy()
        lines = list(self._saved(speller, new, spelled, vocabulary))
        used = _used(new, spelled, speller.variables(speller.moment))
        opened = self._opened(old, set(used))
        makers = [maker for x in opened for maker in self._makers(speller, x, site, depth)]
        printer = Printer(vocabulary, spelled, speller.axis, speller.picked, place.takes_statements)
        (text,) = printer.print(new)
        if len(text.code) > _LONGEST_IN_PLACE:
            raise NoPatch(
                f"The new formula needs several lines, and {place} cannot take statements."
            )
        lines += [(place.statement, line) for line in printer.lines]
        # A formula's algebra holds for any value of a named constant, and an idiom's may not.
        symbols = [x.value[0] for x in nodes(old) if x.op == "named" and self._points]
        code = " ".join([text.code, *(line for _, line in lines)])
        safety.require_settings_kept([place, *makers], code, symbols)
        self._vocabularies[place.function] = vocabulary
        return place, text.code, lines, {maker.statement for maker in makers} - {place.statement}

    def _saved(
        self, speller: Speller, new: Expr, spelled: dict[Expr, Text], vocabulary: Vocabulary
    ) -> Iterator[tuple[Any, str]]:
        """A variable that is assigned again before the place is kept under another name."""
        place, moment = speller.place, speller.moment
        earlier = [x for x in place.moments if x.call == moment.call and x.line < moment.line]
        block = place.around[place.around.index(place.statement) + 1]
        for leaf in (
            x for x in nodes(new, stops=spelled.__contains__) if x.op == "leaf" and x not in spelled
        ):
            for then in reversed(earlier):
                lines = [
                    s
                    for s in getattr(block, "body", ())
                    if isinstance(s, cst.SimpleStatementLine)
                    and place.file.positions[s].start.line == then.line
                ]
                if lines and (name := speller.variables(then).get(leaf)):
                    spelled[leaf] = Text(vocabulary.fresh(f"{name}_before"))
                    yield lines[0], f"{spelled[leaf].code} = {name}"
                    break

    def _opened(self, old: Expr, used: set[Expr]) -> list[Expr]:
        """The parts of `old` that the new form relies on the definitions of."""
        found = [x for x in nodes(old, stops=used.__contains__) if x is old or x not in used]
        inner = (
            self._reading.reductions[x].operand for x in found if x in self._reading.reductions
        )
        return [x for x in found if x.leaves and (x.args or x in self._reading.reductions)] + [
            y for operand in inner if operand not in used for y in self._opened(operand, used)
        ]

    def _makers(self, speller: Speller, x: Expr, site: Site, depth: int) -> list[Place]:
        """The expressions that compute `x`, which no other call may compute otherwise."""
        place, outer = speller.place, self._trace.stack(site)[::-1][:depth]
        stacks = [self._trace.stack(maker)[::-1] for maker in self._reading.makers.get(x, ())]
        own = [stack[depth:] for stack in stacks if stack[:depth] == outer and stack[depth:]]
        if stacks and not own:
            raise NoPatch(f"The formula at {place} relies on what this caller passes to it.")
        makers = [maker for maker in speller.places_of(x) if maker.function is place.function]
        helpers = (self._trace.place(frame) for stack in own for frame in stack[1:])
        safety.require_fixed(place, makers, list(filter(None, helpers)))
        return makers
