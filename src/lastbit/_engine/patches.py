"""Small edits of a program, which let a replay follow a piece of advice."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lastbit._engine.arrays import anywhere
from lastbit._engine.blocks import Node
from lastbit._engine.values import in_float64, terms_of
from lastbit._words import Words


class Edit(enum.Enum):
    """The first four change a site's first operand, and the others its results."""

    AT_LEAST = enum.auto()
    WITHIN = enum.auto()  # plus or minus the amount
    JITTER = enum.auto()  # add the amount to a matrix's diagonal
    SPLIT = enum.auto()  # add a symmetric matrix of that relative size, whose sign picks one of two
    FILL = enum.auto()  # in place of each NaN or infinity
    FILL_NANS = enum.auto()
    SYMMETRISE = enum.auto()


class Patch(NamedTuple):
    node: int  # its index
    edit: Edit
    amount: float = 0.0


@anywhere
def _edited(xp: Any, terms: Sequence[Any], amount: Any, *, edit: Edit) -> list[Any]:
    head, *tail = (in_float64(xp, term) for term in terms)
    if edit is Edit.SYMMETRISE:
        return [(x + xp.swapaxes(x, -1, -2).conj()) / 2 for x in (head, *tail)]
    if edit is Edit.JITTER:
        return [head + np.eye(*head.shape[-2:]) * amount, *tail]
    if edit is Edit.SPLIT:
        size = xp.abs(head).max((-1, -2), keepdims=True)
        rows, columns = (xp.arange(1.0, n + 1) for n in head.shape[-2:])
        pattern = xp.sin(xp.outer(rows, columns) * xp.where(amount > 0, 1.7, 2.9))
        return [head + amount * xp.where(size > 0, size, 1) * pattern, *tail]
    if edit in (Edit.FILL, Edit.FILL_NANS):
        changes, new = ~xp.isfinite(head) if edit is Edit.FILL else xp.isnan(head), amount
    elif edit is Edit.WITHIN:
        changes, new = xp.abs(head) > amount, xp.sign(head) * amount
    else:
        changes, new = head < amount, amount
    return [xp.where(changes, new, head), *(xp.where(changes, 0, x) for x in tail)]


def edited(x: Any, edit: Edit, amount: float) -> Any:
    terms = _edited(terms_of(x), np.float64(amount), edit=edit)
    return Words(terms, x.count) if isinstance(x, Words) else terms[0]


def patched(
    patches: Sequence[Patch], node: Node, run: Callable[..., list[Any]], operands: list[Any]
) -> list[Any]:
    """The results of `run(node, operands)`, with those of the `patches` that are for `node`."""
    if not patches:
        return run(node, operands)
    own = [(edit, amount) for index, edit, amount in patches if index == node.index]
    for edit, amount in own:
        if edit.value <= Edit.SPLIT.value:
            operands = [edited(operands[0], edit, amount), *operands[1:]]
    results = run(node, operands)
    for edit, amount in own:
        if edit.value > Edit.SPLIT.value:
            pairs = zip(results, node.floats, strict=True)
            results = [edited(x, edit, amount) if is_float else x for x, is_float in pairs]
    return results
