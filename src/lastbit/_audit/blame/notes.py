"""Remarks on a function that is not at fault, but that may surprise its user."""

from collections.abc import Iterator
from typing import Any

from lastbit import _compat
from lastbit._audit.blame.suspects import ADDITIONS
from lastbit._engine.blocks import Node
from lastbit._engine.expressions import literal, maker
from lastbit._engine.integers import is_integer
from lastbit._engine.subject import Subject
from lastbit._formats import precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site

_MOST = 3
_STEPS = frozenset({"floor", "ceil", "round"})


def is_magic_rounding(node: Node) -> bool:
    """Whether it is `(x + m) - m`, with the literal `m` at which a dtype's ulp is 1."""
    if node.site.name not in ADDITIONS or not (first := maker(node)):
        return False
    if first.site.name not in ADDITIONS or (number := literal(node, 1)) is None:
        return False
    dtype = node.site.out_avals[0].dtype
    power = 2.0 ** (precision(dtype) - 1)
    is_magic = abs(number) == 1.5 * power or (abs(number) == power and dtype.itemsize >= 4)
    added = (x for i in (0, 1) if (x := literal(first, i)) is not None)
    return bool(is_magic) and any(abs(x) == abs(number) for x in added)


def _rounds(node: Node) -> bool:
    site = node.site
    is_cast = site.name == "convert_element_type" and is_integer(site.out_avals[0])
    rounds = site.name in _STEPS or (is_cast and has_float_dtype(site.in_avals[0]))
    return rounds and not _compat.is_in_a_formula(s.equation for s in (site, *site.callers()))


def integer_roundings(subject: Subject) -> Iterator[str]:
    """Of the lines that round on purpose, those whose results are more than indices."""
    rounding = [node for node in subject.graph.nodes if _rounds(node)]
    places: dict[Any, Site] = {}
    for node in rounding:
        reached = {node.number, *subject.flow.downstream([node.number])}
        if any(reached & sites for sites in subject.flow.outputs):
            places.setdefault(node.site.where(), node.site)
    magic = {node.site.where() for node in subject.graph.nodes if is_magic_rounding(node)}
    for where in sorted(magic)[:_MOST]:
        yield (
            f"The line at {where} rounds to integers on purpose, by adding and subtracting a large "
            "constant. A compiler may cancel the two, so jnp.round is safer."
        )
    for site in list(places.values())[:_MOST]:
        name = str(site) if site.name in _STEPS else f"The cast at {site.where()}"
        yield (
            f"{name} rounds to integers on purpose. The reference does the same, so what that "
            "drops is not counted as error."
        )


def eager(digits: float, site: Site) -> str:
    return (
        f"The result is right under jit, but run eagerly it has only {digits:.1f} digits, mostly "
        f"because of {site}. The compiler happens to skip a rounding here, and on another backend "
        "it may not."
    )
