"""Finding sites on huge arrays that can run together, one tile of rows after another.

XLA fuses such sites, as in attention. Run one by one, each would write a huge array in two
precisions, on fresh pages of memory, and the adjoint would hold them all.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lastbit._engine.axes import operand_axes
from lastbit._engine.blocks import Node
from lastbit._engine.tiles import Chain

TILE = 1 << 19  # elements, of the largest array of a chain
_MOST_NODES = 64

Readers = dict[int, list[Node | None]]  # by slot; None stands for the block's caller


def _is_huge(node: Node) -> bool:
    return len(node.sizes) == 1 and node.sizes[0] > 2 * TILE


def with_chains(nodes: Sequence[Node], outputs: Sequence[int]) -> list[Node]:
    """The order in which to run `nodes`, with a `Chain` for those that are better run in tiles."""
    readers: Readers = defaultdict(list, {slot: [None] for slot in outputs})
    for node in nodes:
        for slot in node.inputs:
            readers[slot].append(node)
    schedule: list[Node] = []
    position = 0
    while position < len(nodes):
        ahead = nodes[position : position + _MOST_NODES]
        shape = ahead[0].site.out_avals[0].shape if _is_huge(ahead[0]) else ()
        drafts = [_Draft(readers, n).grown(ahead, axis) for axis, n in enumerate(shape) if n > 1]
        best = max(drafts, key=_Draft.merit, default=None)
        if best and best.merit()[0] > 0:
            members = {node: best.axes[node] for node in ahead if node in best.axes}
            schedule += [*best.before, Chain.of(members, best.results(), best.width())]
            position += len(best.before) + len(members)
        else:
            schedule.append(ahead[0])
            position += 1
    return schedule


@dataclass
class _Draft:
    """`axes` has the axis at which each member's result is cut. It is `length` long."""

    readers: Readers
    length: int
    axes: dict[Node, int] = field(default_factory=dict)
    before: list[Node] = field(default_factory=list)  # those between that read no member
    largest: int = 0  # elements
    narrowest: float = 1.0  # rows, below which reading the whole operands again costs too much

    def grown(self, nodes: Sequence[Node], axis: int) -> "_Draft":
        if not self._takes(nodes[0], axis):
            return self
        between = []
        for node in nodes[1:]:
            made = {member.outputs[0]: axis for member, axis in self.axes.items()}
            if node.blocks or not any(_is_huge(m) and self._is_read_later(m) for m in self.axes):
                break
            if made.keys().isdisjoint(node.inputs):
                between.append(node)
            elif any(self._takes(node, axis) for axis in _agreeing_axes(node, made)):
                self.before, between = self.before + between, []
            else:
                break
        for node in self.before[::-1]:
            if _is_huge(node) and len(wanted := self._wanted_axes(node.outputs[0])) == 1:
                axis_wanted = wanted.pop()
                if axis_wanted is not None and self._takes(node, axis_wanted):
                    self.before.remove(node)
        return self

    def _is_read_later(self, member: Node) -> bool:
        return any(reader not in self.axes for reader in self.readers[member.outputs[0]])

    def _wanted_axes(self, slot: int) -> set[int | None]:
        """How the readers of a slot would cut it."""
        wanted: set[int | None] = set()
        for reader in self.readers[slot]:
            if reader is None or reader not in self.axes:
                return {None}
            rows = zip(
                reader.inputs, operand_axes(reader.site, self.axes[reader]) or (), strict=True
            )
            wanted |= {axis for read, axis in rows if read == slot}
        return wanted

    def _takes(self, node: Node, axis: int) -> bool:
        if node.kernel.devices or node.kernel.move or not (axes := operand_axes(node.site, axis)):
            return False
        sizes = [(aval.size, at) for aval, at in zip(node.site.in_avals, axes, strict=True)]
        largest = max(1, *node.sizes, *(size for size, at in sizes if at is not None))
        whole = sum(size for size, at in sizes if at is None)
        narrowest = max(self.narrowest, self.length * whole / (2 * largest))
        largest = max(largest, self.largest)
        if narrowest > max(1, self.length * 2 * TILE / largest):
            return False
        self.axes[node], self.largest, self.narrowest = axis, largest, narrowest
        return True

    def results(self) -> list[Node]:
        return list(filter(self._is_read_later, self.axes))

    def merit(self) -> tuple[int, int]:
        """The huge arrays that it never stores, less those that it joins. Then its finest cut."""
        results = self.results()
        sizes = (n.sizes[0] * (-1 if n in results else 1) for n in self.axes if _is_huge(n))
        return sum(sizes), self.length

    def width(self) -> int:
        """One that divides the length, if any is near: a ragged tile needs kernels of its own."""
        least = math.ceil(max(self.narrowest, self.length * TILE / self.largest))
        near = sorted(range(least * 2 // 3 + 1, least * 3 // 2 + 1), key=lambda n: abs(n - least))
        return next((width for width in near if self.length % width == 0), least)


def _agreeing_axes(node: Node, made: dict[int, int]) -> list[int]:
    """The axes of its result at which `node` reads each slot of `made` as that is cut."""

    def agrees(axis: int) -> bool:
        axes = operand_axes(node.site, axis)
        pairs = zip(node.inputs, axes or (), strict=False)
        return bool(axes) and all(made.get(slot, at) == at for slot, at in pairs)

    ndim = getattr(node.site.out_avals[0], "ndim", 0) if len(node.outputs) == 1 else 0
    return list(filter(agrees, range(ndim)))
