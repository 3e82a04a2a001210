"""A chain of sites that runs one tile of rows after another."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._engine.arrays import is_local
from lastbit._engine.axes import Axes, cut, operand_axes
from lastbit._engine.blocks import Block, Kind, Node

_rows = jax.jit(lax.dynamic_slice_in_dim, static_argnums=(2, 3))
_joined = jax.jit(jnp.concatenate, static_argnums=1)
_MUCH_SMALLER = 16


class Tile(NamedTuple):
    block: Block
    start: int
    width: int | None  # or None, for all the rows

    def of(self, values: Sequence[Any], axes: Axes) -> list[Any]:
        def rows(x: Any, axis: int) -> Any:
            return jax.tree.map(lambda y: _rows(y, np.int64(self.start), self.width, axis), x)

        pairs = zip(values, axes, strict=True)
        return [x if axis is None or self.width is None else rows(x, axis) for x, axis in pairs]


def joined(parts: Sequence[Any], axis: Any) -> Any:
    return jax.tree.map(lambda *xs: _joined(xs, axis), *parts) if parts[1:] else parts[0]


@dataclass(eq=False, kw_only=True)
class Chain(Node):
    """`members` has the axis at which each one's result is cut. A slot may be two of the inputs."""

    members: Mapping[Node, int]
    input_axes: Axes
    output_axes: Axes
    width: int
    _blocks: dict[int | None, Block] = field(default_factory=dict)

    @classmethod
    def of(cls, members: Mapping[Node, int], results: Sequence[Node], width: int) -> "Chain":
        made = {node.outputs[0] for node in members}
        read = (pair for node, axis in members.items() for pair in _reads(node, axis))
        given = list(dict.fromkeys(pair for pair in read if pair[0] not in made))
        first = next(iter(members))
        chain = cls(
            Kind.COMPUTE,
            first.kernel,
            [slot for slot, _ in given],
            [node.outputs[0] for node in results],
            first.runs,
            members=members,
            input_axes=[axis for _, axis in given],
            output_axes=[members[node] for node in results],
            width=width,
        )
        chain.floats, chain.sizes = [n.floats[0] for n in results], [n.sizes[0] for n in results]
        chain.is_dear = True
        return chain

    @functools.cached_property
    def is_narrowing(self) -> bool:
        """Whether its results are so much smaller than its arrays that storing them is cheap."""
        return sum(self.sizes) * _MUCH_SMALLER <= sum(node.sizes[0] for node in self.members)

    def tiles(self, operands: Sequence[Any], is_whole: bool = False) -> list[Tile]:
        """Just one in compiled code, or on several devices."""
        is_whole = is_whole or _compat.is_tracing() or any(n.kernel.sharding for n in self.members)
        if is_whole or not all(map(is_local, jax.tree.leaves(operands))):
            return [Tile(self._block(None), 0, None)]
        node, axis = next(iter(self.members.items()))
        length = node.site.out_avals[0].shape[axis]
        spans = ((start, min(self.width, length - start)) for start in range(0, length, self.width))
        return [Tile(self._block(width), start, width) for start, width in spans]

    def _block(self, width: int | None) -> Block:
        if width not in self._blocks:
            made = [(node.outputs[0], axis) for node, axis in self.members.items()]
            given = zip(self.inputs, self.input_axes, strict=True)
            slots = {pair: i for i, pair in enumerate([*given, *made])}
            block = Block([None] * len(slots))
            for node, axis in self.members.items():
                kernel = cut(node.kernel, axis, width) if width else node.kernel
                inputs = [slots[pair] for pair in _reads(node, axis)]
                outputs = [slots[node.outputs[0], axis]]
                block.nodes.append(replace(node, kernel=kernel, inputs=inputs, outputs=outputs))
            returned = zip(self.outputs, self.output_axes, strict=True)
            self._blocks[width] = block.close([slots[pair] for pair in returned])
        return self._blocks[width]


def _reads(node: Node, axis: int) -> list[tuple[int, int | None]]:
    return list(zip(node.inputs, operand_axes(node.site, axis) or (), strict=True))
