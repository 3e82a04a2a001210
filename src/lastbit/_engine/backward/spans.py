"""Going back over many steps of a loop in compiled code, which only adds up each site's flows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit._engine.backward.observation import can_flip
from lastbit._engine.backward.reversal import Cotangents, Reversal, typed
from lastbit._engine.backward.slopes import flow_of, saturated
from lastbit._engine.backward.tape import Recorder, capacity
from lastbit._engine.blocks import Block, Node
from lastbit._engine.shadow import Shadow
from lastbit._engine.values import (
    Pair,
    error_of,
    finite_or_zero,
    taken,
    terms_of,
)
from lastbit._engine.walk import UNBOUNDED, Steps

_FEW_TERMS = 64
_NESTED_BUFFER = 64  # steps


class _Compiled(Reversal):
    """It notes a row for each site: the flow in, the flow out, and the flipped decisions."""

    def __init__(self, lanes: Shadow, saturates: bool) -> None:
        super().__init__(Recorder(lanes))
        self._saturates = saturates
        self._terms: list[tuple[list[tuple[int, int]], Any]] = []  # with their cells

    def _noting(self, node: Node, run: Any) -> tuple[Any, Any]:
        """The result of `run`, and a row for each site inside `node`.

        One scatter adds up all the terms: a sum for each would be as many kernels to compile.
        """
        outer, self._terms = self._terms, []
        result, terms, self._terms = run(), self._terms, outer
        places = {number: 3 * place for place, number in enumerate(node.inner_sites)}
        table = jnp.zeros(3 * len(places))
        if terms:
            cells = [
                np.broadcast_to([places[n] + c for n, c in where], x.shape) for where, x in terms
            ]
            table = table.at[np.concatenate(cells)].add(
                finite_or_zero(jnp, jnp.concatenate([x for _, x in terms]))
            )
        return result, table.reshape(-1, 3)

    def _error(self, x: Pair) -> Any:
        """Without its care for NaNs, unless that is needed: it takes long to compile."""
        if self._saturates:
            return error_of(jnp, x)[0]
        terms = terms_of(x.exact)[:2]
        return functools.reduce(jnp.subtract, terms, x.program.astype(terms[0].dtype))

    def _note(self, number: int, column: int, terms: Any) -> None:
        terms = terms if terms.size <= _FEW_TERMS else finite_or_zero(jnp, terms).sum()
        self._terms.append(([(number, column)], terms.ravel()))

    def _note_table(self, node: Node, table: Any) -> None:
        if node.inner_sites:
            cells = [(n, column) for n in node.inner_sites for column in range(3)]
            self._terms.append((cells, table.ravel()))

    def is_one_site(self, node: Node, trail: Any) -> bool:
        return bool(node.kernel.devices and (node.branches or (node.loop and node.loop.test)))

    def site(self, node: Node, operands: Any, results: Any, before: Any, after: Any) -> Any:
        if self._saturates and before:
            given = flow_of(jnp, after, results), [*before.values()], [operands[i] for i in before]
            before = dict(zip(before, saturated(*given), strict=True))
        read = [(c, operands[i]) for i, c in before.items()]
        for column, pairs in enumerate((read, zip(after, results, strict=True))):
            for cotangent, x in pairs:
                if cotangent is not None:
                    self._note(node.number, column, (cotangent * self._error(x)).real)
        for x, is_float in zip(results, node.floats, strict=True):
            if not is_float and can_flip(x):
                self._note(node.number, 2, (x.program != x.exact) / max(x.exact.size, 1))
        return before

    def branch(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        def reverse(block: Block) -> Any:
            found, table = self._noting(node, lambda: self.block(block, operands[1:], None, seeds))
            return typed(found, operands[1:], node.sources[1:]), table

        found, table = lax.switch(
            operands[0], [functools.partial(reverse, b) for b in node.branches]
        )
        self._note_table(node, table)
        return [None, *found]

    def loop(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        """It goes back a buffer's worth of steps at a time, each time from the first step."""
        steps = self.walk.steps(node, operands)
        size, stop = min(capacity(steps), _NESTED_BUFFER), steps.loop.length
        if stop == 0:
            return [
                *[None] * len(steps.constants),
                *seeds[: len(steps.carry)],
                *[None] * len(steps.inputs),
            ]

        def earlier(state: Any) -> Any:
            stop, later, table = state
            end, ring = self.walk.traced_steps(steps, stop, size)
            first = jnp.maximum(end.done - size, 0)
            found, more, _ = self.span(steps, ring, first, end.done, later, 0.0)
            return first, found, table + more

        later = self.filled(steps, self.at_end(steps, seeds))
        state = jnp.int64(stop or UNBOUNDED), later, jnp.zeros((len(node.inner_sites), 3))
        _, found, table = lax.while_loop(lambda state: state[0] > 0, earlier, state)
        self._note_table(node, table)
        return [*found.constants, *found.carry, *found.inputs]

    def span(
        self, steps: Steps, ring: Any, first: Any, stop: Any, later: Cotangents, per_flip: Any
    ) -> Any:
        """Go back from step `stop` to `first`, whose carries are in the `ring` buffer.

        It also gives the sites' rows, and the step that held the most error, with that share.
        """

        def backward(count: Any, state: Any) -> Any:
            (later, table, peak), done = state, stop - 1 - count
            at = steps.at(done, jax.tree.map(lambda s: taken(s, done % len(s), axis=0), ring))
            found, rows = self._noting(steps.node, lambda: self.step(at, None, later))
            held = jnp.abs(rows[:, 1] - rows[:, 0]).sum() + per_flip * rows[:, 2].any()
            peak = jnp.where(held >= peak[0], jnp.stack([held, done]), peak)
            return self.filled(steps, found), table + rows, peak

        state = later, jnp.zeros((len(steps.node.inner_sites), 3)), jnp.zeros(2)
        return lax.fori_loop(jnp.int64(0), stop - first, backward, state)


@functools.cache
def span_reverser(saturates: bool) -> Any:
    """It goes back to the second of `steps`, and uses up the cotangents of a scan's `inputs`."""

    def reverse_span(
        inputs: Any, lanes: Shadow, steps: Steps, ring: Any, stop: Any, later: Any, per_flip: Any
    ) -> Any:
        later = later._replace(inputs=inputs)
        return _Compiled(lanes, saturates).span(steps, ring, steps.done + 1, stop, later, per_flip)

    return reverse_span
