"""Going back over a block of the shadow run, whether site by site or in compiled code."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lastbit import _compat
from lastbit._engine.backward.slopes import pull_back
from lastbit._engine.backward.tape import Recorder, Tape
from lastbit._engine.blocks import Block, Kind, Node
from lastbit._engine.tiles import Chain, joined
from lastbit._engine.values import Pair, added, blank, wide_dtype
from lastbit._engine.walk import Steps


class Cotangents(NamedTuple):
    """Those of a loop. None stands for zero."""

    constants: list[Any]
    carry: list[Any]
    inputs: list[Any]
    stacks: list[Any]


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else added(a, b)


def typed(cotangents: Sequence[Any], values: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """With the type that compiled code needs: an array for each `wanted` pair, and no other."""

    def filled(cotangent: Any, x: Any) -> Any:
        dtype = wide_dtype(x.program.dtype)
        return blank(x.program.shape, dtype) if cotangent is None else cotangent.astype(dtype)

    rows = zip(cotangents, values, wanted, strict=True)
    return [filled(c, x) if type(x) is Pair and is_wanted else None for c, x, is_wanted in rows]


class Reversal(abc.ABC):
    def __init__(self, walk: Recorder) -> None:
        self.walk = walk

    def block(
        self, block: Block, inputs: list[Any], tape: Tape | None, seeds: Sequence[Any]
    ) -> list[Any]:
        """From the cotangents of the block's outputs, those of its inputs."""
        walk, cuts = self.walk, [0] if _compat.is_tracing() else block.cuts
        if tape is None:
            tape = (
                walk.taped(block, inputs)[1] if cuts[1:] else Tape({0: walk.start(block, inputs)})
            )
        found: dict[int, Any] = {}
        for slot, seed in zip(block.outputs, seeds, strict=True):
            found[slot] = _sum(found.get(slot), seed)
        ends = [*cuts[1:], len(block.schedule)]
        for start, end in reversed(list(zip(cuts, ends, strict=True)) if block.nodes else []):
            values, runs = tape.starts.pop(start), []
            for position in range(start, end):
                node = block.schedule[position]
                operands = [values[slot] for slot in node.inputs]
                results, trail = walk.release(tape, position) or walk.record(node, operands)
                walk.assign(node, results, values)
                runs.append((node, operands, results, trail))
            del values
            while runs:
                node, operands, results, trail = runs.pop()
                cotangents = [found.pop(slot, None) for slot in node.outputs]
                for i, cotangent in self._node(node, operands, results, trail, cotangents).items():
                    found[node.inputs[i]] = _sum(found.get(node.inputs[i]), cotangent)
        return [found.get(slot) for slot in range(len(inputs))]

    def _node(
        self, node: Node, operands: Any, results: Any, trail: Any, cotangents: list[Any]
    ) -> dict[int, Any]:
        self.walk.deadline.check()
        if isinstance(node, Chain):
            return self.chain(node, operands, cotangents)
        live = tuple(i for i, x in enumerate(operands) if type(x) is Pair and node.sources[i])
        if node.blocks and not self.is_one_site(node, trail):
            reverse = self.loop if node.loop else self.branch
            found = reverse(node, operands, results, trail, cotangents)
            return {i: found[i] for i in live}
        before = {}
        is_pinned = node.number in self.walk.lanes.pinned
        if live and not is_pinned and any(cotangent is not None for cotangent in cotangents):
            found = pull_back(node.kernel, (operands, cotangents), live=live)
            before = dict(zip(live, found, strict=True))
        if node.kind is Kind.MOVE:
            self.moved(node, operands, results, before, cotangents)
            return before
        return self.site(node, operands, results, before, cotangents)

    def chain(self, chain: Chain, operands: Any, seeds: list[Any]) -> dict[int, Any]:
        parts: dict[int, list[Any]] = {i: [] for i in range(len(operands))}
        for tile in chain.tiles(operands):
            given = tile.of(operands, chain.input_axes)
            found = self.block(tile.block, given, None, tile.of(seeds, chain.output_axes))
            for i, axis in enumerate(chain.input_axes):
                parts[i].append(found[i])
                if axis is None:
                    parts[i] = [functools.reduce(_sum, parts[i])]
        rows = ((i, xs) for i, xs in parts.items() if all(x is not None for x in xs))
        return {i: joined(xs, chain.input_axes[i]) for i, xs in rows}

    def moved(self, node: Node, operands: Any, results: Any, before: Any, after: Any) -> None:  # noqa: B027
        """Take note of a move."""

    @abc.abstractmethod
    def is_one_site(self, node: Node, trail: Any) -> bool:
        """Whether a loop or a branch ran as a whole, since its devices disagreed."""

    @abc.abstractmethod
    def site(self, node: Node, operands: Any, results: Any, before: Any, after: Any) -> Any:
        """Take note of a site. It returns its operands' cotangents, which it may amend."""

    @abc.abstractmethod
    def branch(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        """From the cotangents of its results, one for each operand."""

    @abc.abstractmethod
    def loop(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        """The same for a loop."""

    def at_end(self, steps: Steps, seeds: list[Any]) -> Cotangents:
        nothing, carried = [None], steps.loop.carried
        constants, inputs = nothing * len(steps.constants), nothing * len(steps.inputs)
        return Cotangents(constants, seeds[:carried], inputs, seeds[carried:])

    def filled(self, steps: Steps, found: Cotangents) -> Cotangents:
        sources, end = steps.node.sources, steps.loop.constants + steps.loop.carried
        return Cotangents(
            typed(found.constants, steps.constants, sources[: steps.loop.constants]),
            typed(found.carry, steps.carry, [True] * len(steps.carry)),
            typed(found.inputs, steps.inputs, sources[end:]),
            found.stacks,
        )

    def step(self, steps: Steps, tape: Tape | None, later: Cotangents) -> Cotangents:
        loop, operands = steps.loop, steps.operands()
        seeds = [*later.carry, *steps.take(later.stacks, steps.done)]
        found = self.block(loop.body, operands, tape, seeds)
        if loop.test:
            self.block(loop.test, operands, None, [None])
        end = loop.constants + loop.carried
        inputs = zip(later.inputs, found[end:], strict=True)
        return Cotangents(
            list(map(_sum, later.constants, found)),
            found[loop.constants : end],
            [stack if x is None else steps.put(stack, x, steps.done) for stack, x in inputs],
            later.stacks,
        )
