"""Compiling a short program on large arrays whole, so that XLA can fuse its sites."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit._engine.arrays import LARGE
from lastbit._engine.blocks import Block, Node
from lastbit._engine.walk import Lanes, Walk

_MOST_SITES = 160
_SITES_PER_KERNEL = 12  # that compile together in about the time that one kernel takes alone
_LARGEST = 8 * LARGE  # elements, from which a site's dispatch costs nothing


def _elements(node: Node) -> int:
    return max(getattr(aval, "size", 0) for aval in (*node.site.in_avals, *node.site.out_avals))


def compiled_whole(block: Block) -> Callable[[Lanes, Sequence[Any]], list[Any]] | None:
    """The walk of `block` as one program, if that compiles as soon as its kernels would."""
    if block.size > _MOST_SITES or any(n.blocks or n.kernel.devices for n in block.nodes):
        return None
    large = [node for node in block.nodes if _elements(node) >= LARGE]
    kernels = {node.kernel.token for node in large}
    if block.size >= _SITES_PER_KERNEL * len(kernels) or max(map(_elements, large)) > _LARGEST:
        return None

    def walk(lanes: Lanes, inputs: Sequence[Any]) -> list[Any]:
        return Walk(lanes).block(block, inputs)

    return jax.jit(walk)
