"""How a program's inputs and outputs are laid out among the arrays of `transformed_p`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TypeVar

from lastbit._words import Format

T = TypeVar("T")

# For each value, the format that it is stored in with its tail, or None for a plain array.
Layout = tuple[Format | None, ...]


def group(flat: Iterable[T], layout: Layout) -> list[list[T]]:
    """The items of `flat` that belong to each value."""
    remaining = iter(flat)
    return [list(itertools.islice(remaining, f.leaf_count if f else 1)) for f in layout]


def spread(per_value: Iterable[T], layout: Layout) -> list[T]:
    """Each value's item, once for each of its arrays."""
    pairs = zip(per_value, layout, strict=True)
    return [item for item, format in pairs for _ in range(format.leaf_count if format else 1)]


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    return list(itertools.chain.from_iterable(groups))


def where(mask: Iterable[bool], items: Sequence[T], wanted: bool = True) -> tuple[T, ...]:
    return tuple(item for flag, item in zip(mask, items, strict=True) if bool(flag) == wanted)
