"""A walk that hands over each result as it is made, so that they are never all alive at once."""

from collections.abc import Callable, Sequence
from typing import Any

from lastbit._engine.blocks import Block, Node
from lastbit._engine.walk import LONG, Lanes, Steps, Walk, is_light


class StreamingWalk(Walk):
    """`finish(i, x, row)` gives what to keep of output `i` of the `block`.

    `row` is None, unless `x` is one row of a scan's output; what is kept of the rows is stacked.
    An output that is an input, or that the program reads again, is kept as it is.
    """

    def __init__(
        self, lanes: Lanes, block: Block, finish: Callable[[int, Any, Any], Any], **options: Any
    ) -> None:
        super().__init__(lanes, **options)
        read = {slot for node in block.nodes for slot in node.inputs}
        once = (slot for slot in set(block.outputs) - read if block.outputs.count(slot) == 1)
        self._numbers = {slot: block.outputs.index(slot) for slot in once}
        self._nodes, self._finish = set(block.schedule), finish

    def _finished(self, slots: Sequence[int], values: Sequence[Any], row: Any) -> list[Any]:
        return [
            self._finish(self._numbers[slot], x, row) if slot in self._numbers else x
            for slot, x in zip(slots, values, strict=True)
        ]

    def _is_by_rows(self, node: Node) -> bool:
        length = node.loop.length if node.loop and node in self._nodes else None
        return bool(length and (length < LONG or not is_light(node)) and not node.kernel.devices)

    def span(self, steps: Steps) -> int:
        return 0 if self._is_by_rows(steps.node) else super().span(steps)

    def run(self, node: Node, operands: list[Any]) -> list[Any]:
        results = super().run(node, operands)
        if node not in self._nodes:
            return results
        whole = node.loop.carried if node.loop and self._is_by_rows(node) else len(results)
        return self._finished(node.outputs[:whole], results[:whole], None) + results[whole:]

    def rows(self, steps: Steps, outputs: list[Any]) -> list[Any]:
        if not self._is_by_rows(steps.node):
            return outputs
        slots = steps.node.outputs[steps.loop.carried :]
        return self._finished(slots, outputs, steps.row(steps.done))
