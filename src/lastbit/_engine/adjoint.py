"""Going back over the shadow run, to follow the result's error to the sites that made it.

Compiled code only adds up each site's flow and share. An observer gets the rest from steps that
run site by site: the first of each span, and any that holds much of the error.
"""

import functools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._engine.blocks import Block, Kind, Node
from lastbit._engine.cache import anywhere
from lastbit._engine.observation import Observer, Summary, can_flip, summary_of
from lastbit._engine.shadow import Shadow
from lastbit._engine.shards import to_host
from lastbit._engine.slopes import SATURATED, flow_of, pull_back, saturated
from lastbit._engine.tape import Mark, Recorder, Tape, capacity
from lastbit._engine.values import Pair, added, blank, error_of, put, taken, wide_dtype
from lastbit._engine.walk import UNBOUNDED, Steps, compiled

_PEAK = 0.05  # the share of the error from which a compiled step gets a closer look
_MOST_PEAKS = 6
_FEW_TERMS = 64
_NESTED_BUFFER = 64  # steps


class Cotangents(NamedTuple):
    """Those of a loop. None stands for zero."""

    constants: list[Any]
    carry: list[Any]
    inputs: list[Any]
    stacks: list[Any]


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else added(a, b)


def _filled(cotangents: Sequence[Any], values: Sequence[Any], wanted: Sequence[Any]) -> list[Any]:
    """With the type that compiled code needs: an array for each `wanted` pair, and no other."""

    def filled(cotangent: Any, x: Any) -> Any:
        dtype = wide_dtype(x.program.dtype)
        return blank(x.program.shape, dtype) if cotangent is None else cotangent.astype(dtype)

    rows = zip(cotangents, values, wanted, strict=True)
    return [filled(c, x) if type(x) is Pair and is_wanted else None for c, x, is_wanted in rows]


def _numbers(node: Node) -> list[int]:
    inside = (inner.number for block in node.blocks for inner in block.every_node())
    return sorted(set(inside) - {-1})


@anywhere
def _seed(xp: Any, x: Pair, flow: Any) -> Any:
    error, _ = error_of(xp, x)
    return flow * xp.conj(error) / xp.maximum((xp.abs(error) ** 2).sum(), np.finfo(float).tiny)


class _Reversal:
    """What going back is, both site by site and in compiled code."""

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
        ends = [*cuts[1:], len(block.nodes)]
        for start, end in reversed(list(zip(cuts, ends, strict=True)) if block.nodes else []):
            values, runs = tape.starts.pop(start), []
            for position in range(start, end):
                node = block.nodes[position]
                operands = [values[slot] for slot in node.inputs]
                results, trail = walk.release(tape, position) or walk.record(node, operands)
                walk.assign(node, results, values)
                runs.append((node, operands, results, trail))
            del values
            while runs:
                node, *run = runs.pop()
                cotangents = [found.pop(slot, None) for slot in node.outputs]
                for i, cotangent in self._node(node, *run, cotangents).items():
                    found[node.inputs[i]] = _sum(found.get(node.inputs[i]), cotangent)
        return [found.get(slot) for slot in range(len(inputs))]

    def _node(
        self, node: Node, operands: Any, results: Any, trail: Any, cotangents: list[Any]
    ) -> dict[int, Any]:
        self.walk.deadline.check()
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
            return before
        return self.site(node, operands, results, before, cotangents)

    def is_one_site(self, node: Node, trail: Any) -> bool:
        raise NotImplementedError

    def site(self, node: Node, operands: Any, results: Any, before: Any, after: Any) -> Any:
        """Take note of a site. It returns its operands' cotangents, which it may amend."""
        raise NotImplementedError

    def branch(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        raise NotImplementedError

    def loop(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        raise NotImplementedError

    def at_end(self, steps: Steps, seeds: list[Any]) -> Cotangents:
        nothing, carried = [None], steps.loop.carried
        constants, inputs = nothing * len(steps.constants), nothing * len(steps.inputs)
        return Cotangents(constants, seeds[:carried], inputs, seeds[carried:])

    def filled(self, steps: Steps, found: Cotangents) -> Cotangents:
        sources, end = steps.node.sources, steps.loop.constants + steps.loop.carried
        return Cotangents(
            _filled(found.constants, steps.constants, sources[: steps.loop.constants]),
            _filled(found.carry, steps.carry, [True] * len(steps.carry)),
            _filled(found.inputs, steps.inputs, sources[end:]),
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


class _Compiled(_Reversal):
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
        places = {number: 3 * place for place, number in enumerate(_numbers(node))}
        table = jnp.zeros(3 * len(places))
        if terms:
            cells = [np.broadcast_to([places[n] + c for n, c in where], x.shape) for where, x in terms]
            table = table.at[np.concatenate(cells)].add(jnp.concatenate([x for _, x in terms]))
        return result, table.reshape(-1, 3)

    def _note(self, number: int, column: int, terms: Any) -> None:
        terms = terms if terms.size <= _FEW_TERMS else terms.sum()
        self._terms.append(([(number, column)], terms.ravel()))

    def _note_table(self, node: Node, table: Any) -> None:
        self._terms.append(([(n, c) for n in _numbers(node) for c in range(3)], table.ravel()))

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
                    self._note(node.number, column, (cotangent * error_of(jnp, x)[0]).real)
        for x, is_float in zip(results, node.floats, strict=True):
            if not is_float and can_flip(x):
                self._note(node.number, 2, (x.program != x.exact) / max(x.exact.size, 1))
        return before

    def branch(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        def reverse(block: Block) -> Any:
            found, table = self._noting(node, lambda: self.block(block, operands[1:], None, seeds))
            return _filled(found, operands[1:], node.sources[1:]), table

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
        stop = self.walk.traced_steps(steps, UNBOUNDED).done if stop is None else stop

        def earlier(state: Any) -> Any:
            stop, later, table = state
            first = jnp.maximum(stop - size, 0)
            found, more, _ = self.span(steps, first, stop, later, 0.0, size)
            return first, found, table + more

        later = self.filled(steps, self.at_end(steps, seeds))
        state = jnp.int64(stop), later, jnp.zeros((len(_numbers(node)), 3))
        _, found, table = lax.while_loop(lambda state: state[0] > 0, earlier, state)
        self._note_table(node, table)
        return [*found.constants, *found.carry, *found.inputs]

    def span(
        self, steps: Steps, first: Any, stop: Any, later: Cotangents, per_flip: Any, size: int
    ) -> Any:
        """Go back from step `stop` to `first`, which are at most `size` apart.

        It also gives the sites' rows, and the step that held the most error, with that share.
        """

        def forward(done: Any, state: Any) -> Any:
            carry, stored = state
            stored = jax.tree.map(lambda s, x: put(s, x, done % size, size, 0), stored, carry)
            return self.walk.step(steps.at(done, carry)).carry, stored

        def backward(count: Any, state: Any) -> Any:
            (later, table, peak), done = state, stop - 1 - count
            at = steps.at(done, jax.tree.map(lambda s: taken(s, done % size, axis=0), stored))
            found, rows = self._noting(steps.node, lambda: self.step(at, None, later))
            held = jnp.abs(rows[:, 1] - rows[:, 0]).sum() + per_flip * rows[:, 2].any()
            peak = jnp.where(held >= peak[0], jnp.stack([held, done]), peak)
            return self.filled(steps, found), table + rows, peak

        empty = jax.tree.map(lambda x: blank((size, *x.shape), x.dtype), steps.carry)
        _, stored = lax.fori_loop(jnp.int64(steps.done), stop, forward, (steps.carry, empty))
        state = later, jnp.zeros((len(_numbers(steps.node)), 3)), jnp.zeros(2)
        return lax.fori_loop(jnp.int64(0), stop - first, backward, state)


def _reverse_span(saturates: bool, lanes: Shadow, steps: Steps, *rest: Any) -> Any:
    return _Compiled(lanes, saturates).span(steps, steps.done + 1, *rest, capacity(steps))


_REVERSE_SPAN = {
    saturates: functools.partial(_reverse_span, saturates) for saturates in (False, True)
}


class Adjoint(_Reversal):
    """
    Args:
        saturates: whether the result has no digits left.
        seeks_flips: whether a flipped decision is worth a closer look.
        horizons: for a loop whose error saturates, the step from which to go back. The later steps
            only pass on an error that no longer depends on its causes.
    """

    def __init__(
        self,
        walk: Recorder,
        observer: Observer,
        saturates: bool,
        seeks_flips: bool,
        horizons: Mapping[Node, int],
    ) -> None:
        super().__init__(walk)
        self._observer, self._saturates, self._horizons = observer, saturates, horizons
        self._per_flip, self._peaks = np.float64(seeks_flips), 0
        self._iterations: list[int] = []
        self._recent: deque[tuple[Any, Pair, Summary]] = deque(maxlen=3)

    def is_one_site(self, node: Node, trail: Any) -> bool:
        return bool(trail.is_one_site)

    def _summary(self, cotangent: Any, x: Pair) -> Summary:
        """An operand is often the result of the site before, with the very same cotangent."""
        for known_cotangent, known, summary in self._recent:
            if known is x and known_cotangent is cotangent:
                return summary
        self._recent.append((cotangent, x, summary := summary_of(cotangent, x)))
        return summary

    def site(self, node: Node, operands: Any, results: Any, before: Any, after: Any) -> Any:
        rows = enumerate(zip(after, results, node.floats, strict=True))
        made = {i: self._summary(c, x) for i, (c, x, is_float) in rows if is_float}
        read = {i: self._summary(c, operands[i]) for i, c in before.items()}
        if any(x.wrong or x.relative_error > SATURATED for x in read.values()):
            flow = np.float64(sum(summary.flow for summary in made.values()))
            found = saturated(flow, list(before.values()), [operands[i] for i in before])
            before = dict(zip(before, found, strict=True))
            read = {i: summary_of(c, operands[i]) for i, c in before.items()}
        iteration = self._iterations[0] if self._iterations else None
        self._observer.see(node, (operands, results), (before, after), (read, made), iteration)
        return before

    def branch(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        block, tape = trail.taken
        return [None, *self.block(block, operands[1:], tape, seeds)]

    def loop(self, node: Node, operands: Any, results: Any, trail: Any, seeds: Any) -> list[Any]:
        steps = self.walk.steps(node, operands)
        later, marks, stop = self.at_end(steps, seeds), trail.marks, trail.stop
        if test := steps.loop.test:
            self._iterations.append(stop)
            self.block(test, steps.at(stop, results).operands(), None, [None])
            self._iterations.pop()
        if past := [mark for mark in marks if mark.done > self._horizons.get(node, stop)]:
            pairs = zip(seeds, results, strict=True)
            flow = sum(summary_of(c, x).flow for c, x in pairs if c is not None and type(x) is Pair)
            each = np.float64(flow / max(sum(type(x) is Pair for x in past[0].carry), 1))
            carry = [_seed(x, each) if type(x) is Pair else None for x in past[0].carry]
            later = later._replace(carry=carry, stacks=[None] * len(later.stacks))
            marks, stop = marks[: -len(past)], past[0].done
        found = self._back(steps, marks, stop, later)
        return [*found.constants, *found.carry, *found.inputs]

    def _back(self, steps: Steps, marks: list[Mark], stop: int, later: Cotangents) -> Cotangents:
        while marks:
            mark = marks.pop()
            later = self._between(steps.at(mark.done, mark.carry), stop, mark.tape, later)
            stop = mark.done
        return later

    def _between(self, steps: Steps, stop: int, tape: Tape | None, later: Cotangents) -> Cotangents:
        count, table = stop - steps.done - 1, None
        if count >= max(self.walk.span(steps), 1):
            return self._back(steps, self.walk.retrace(steps, stop).marks, stop, later)
        if count:
            self.walk.affords_compiling(steps.node)
            reverse = compiled(steps.node, _REVERSE_SPAN[self._saturates])
            start, given = steps.at(np.int64(steps.done), steps.carry), self.filled(steps, later)
            found, table, peak = reverse(
                self.walk.lanes, start, np.int64(stop), given, self._per_flip
            )
            held, step = to_host(peak).tolist()
            if held > _PEAK and self._peaks < _MOST_PEAKS:
                self._peaks += 1
                later = self._between(self.walk.advance(steps, int(step)), stop, None, later)
                return self._between(steps, int(step), None, later)
            later = found
        self._iterations.append(int(steps.row(steps.done)))
        later = self.step(steps, tape, later)
        self._iterations.pop()
        if table is not None:
            self._observer.add(_numbers(steps.node), to_host(table), count)
        return later
