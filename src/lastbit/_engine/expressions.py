"""Reading the shape of an expression, within one block."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from jax.extend.core import Literal

from lastbit._arithmetics.native import is_float_cast
from lastbit._engine.blocks import Kind, Node


def maker(node: Node, position: int = 0) -> Node | None:
    """The node that computed an operand, past any reshaping and casting."""
    found = node.makers[position]
    while (
        found and len(found.inputs) == 1 and (found.kind is Kind.MOVE or is_float_cast(found.site))
    ):
        found = found.makers[0]
    return found


def maker_name(node: Node, position: int = 0) -> str:
    return found.site.name if (found := maker(node, position)) else ""


def literal(node: Node, position: int) -> Any:
    """An operand's value, if it is a literal."""
    atom = node.site.equation.invars[position]
    return atom.val if isinstance(atom, Literal) and not np.ndim(atom.val) else None


def is_square(node: Node | None) -> bool:
    if node is None:
        return False
    name = node.site.name
    if name == "mul":
        return node.inputs[0] == node.inputs[1]
    return name == "square" or (name == "integer_pow" and node.site.params["y"] == 2)


def ancestors(
    start: Collection[Node | None], depth: int, passes: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """`start` and what feeds it, nearest first. The search goes on only where it `passes`."""
    seen: set[Node] = set()
    front = list(filter(None, start))
    for _ in range(depth + 1):
        front = [node for node in dict.fromkeys(front) if node not in seen]
        seen.update(front)
        yield from front
        front = [other for node in filter(passes, front) for other in node.makers if other]
