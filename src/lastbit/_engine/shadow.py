"""The shadow run: each float as the program computes it, beside its value without rounding.

Both follow the program's own decisions, so values from different steps or branches are never
compared. What a flipped decision costs is the gap between this run and the reference.
"""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._engine import kernels
from lastbit._engine.blocks import Block, Node
from lastbit._engine.replay import kept, stored
from lastbit._engine.values import Pair, cast, exact_of, program_of, shortened, wide_dtype, widened
from lastbit._engine.walk import Lanes


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Shadow(Lanes):
    """An argument, and whatever only moves one, is a single array. Other floats are `Pair`s.

    It `mixes` if a policy or a plan may hold a value wider than its dtype. The results of
    the `pinned` sites count as decisions: a solver's error estimate, for one, sets its next step.
    """

    words: int = jax.tree.static()
    mixes: bool = jax.tree.static()
    pinned: frozenset[int] = jax.tree.static()

    def slots(self, block: Block) -> list[Any]:
        slots = block.slots.copy()
        for slot, x in block.long_constants.items():
            slots[slot] = Pair(slots[slot].program, shortened(x, self.words))
        return slots

    def move(self, node: Node, operands: list[Any]) -> list[Any]:
        if Pair not in map(type, operands):
            return kernels.move(node.kernel, operands, words=1)
        program = kernels.move(node.kernel, list(map(program_of, operands)), words=1)
        exact = kernels.move(node.kernel, list(map(exact_of, operands)), words=self.words)
        return list(map(Pair, program, exact))

    def compute(self, node: Node, operands: list[Any]) -> list[Any]:
        program = kernels.traced(node.kernel, list(map(program_of, operands)))
        if node.number in self.pinned:
            program = kept(node, program) if _compat.is_tracing() else program
            return [Pair(x, widened(x, self.words)) for x in program]
        exact = kernels.wide(node.kernel, list(map(exact_of, operands)), None, words=self.words)
        if _compat.is_tracing():
            program, exact = stored(node, kept(node, program)), stored(node, exact)
        return list(map(Pair, program, exact))

    def carried(self, x: Any, dtype: np.dtype) -> Any:
        program, held = program_of(x), wide_dtype(dtype) if self.mixes else dtype
        if program.dtype != held:
            program = cast(program, dtype=held)
        return Pair(program, widened(exact_of(x), self.words))

    def decision(self, x: Any) -> Any:
        return program_of(x)
