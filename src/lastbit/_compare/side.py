"""One function of a comparison: its call, its audit, and the ways to run it again."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._audit import memory
from lastbit._audit.blame.places import Places
from lastbit._audit.calls import caller_for, title_of
from lastbit._audit.locations import locate
from lastbit._audit.program import Options, results_of
from lastbit._audit.report import Report
from lastbit._audit.state import ObjectShape, names_of, split_call
from lastbit._compare.constants import Edited, Edits
from lastbit._compare.sketches import flattened
from lastbit._compare.traces import Tensor, Trace, Tracer
from lastbit._engine.arrays import LARGE
from lastbit._engine.blocks import Node
from lastbit._engine.deadline import Deadline
from lastbit._engine.kernels import Mode
from lastbit._engine.replay import Replay
from lastbit._engine.subject import Subject
from lastbit._engine.walk import Walk
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site
from lastbit._reference.metrics import picked
from lastbit._reference.reference import Truth, grouped
from lastbit._report.comparison import Place

_MOST_FEEDS = 4


@dataclass(frozen=True)
class Request:
    """The options that both sides share."""

    options: Options
    outputs: Callable[[Any], Any] | None
    statics: tuple[Any, Any]


def _whole(result: Any) -> Any:
    return result


def _unjitted(fun: Any) -> Any:
    return inspect.unwrap(fun, stop=lambda f: not isinstance(f, jax.stages.Wrapped))


class Side:
    """Making one runs the function. `measure` fills in the `truth`, and a `report` of digits."""

    report: Report
    truth: Truth | None

    def __init__(
        self,
        fun: Callable[..., Any],
        is_jitted: bool,
        request: Request,
        args: Any,
        kwargs: Any,
        deadline: Deadline,
    ) -> None:
        self.name, self.is_jitted, self.deadline = title_of(fun), is_jitted, deadline
        self._options, self._args = request.options, args
        shape, self._inputs = split_call(fun, request.statics, args, kwargs)
        self._names = functools.partial(names_of, fun, shape, len(self._inputs))
        # The state that an nnx step changes is left out: the other side need not have it.
        part = request.outputs or (_whole if isinstance(shape, ObjectShape) else None)
        caller, limit = caller_for(fun).picking(part), request.options.max_bytes
        if is_jitted:
            self.value, self.program = caller.call(shape, self._inputs, limit)
        else:
            self.program = caller.program(shape, self._inputs)
            self.program.require_memory(limit)
            given = [jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in self._inputs]
            result = picked(part, shape.flat(_unjitted(fun))(*given))
            self.value = jax.tree.map(jax.numpy.asarray, result)
        jax.block_until_ready(self.value)  # or its scratch memory would add to that of the next run
        memory.release()
        # The search for findings may come later, and the caller may change such arrays meanwhile.
        self._inputs = [x.copy() if isinstance(x, np.ndarray) else x for x in self._inputs]
        self._settings = _compat.current_settings()

    def _audited(self, blame: bool, known: Truth | None) -> tuple[Report, Truth | None]:
        given = self.name, self._inputs, self.value, replace(self._options, blame=blame)
        report, truth = self.program.audited(*given, self.deadline, self._names, known)
        return replace(report, args=self._args), truth

    def measure(self, known: Truth | None = None) -> None:
        self.report, self.truth = self._audited(False, known)

    def unchecked_references(self, words: int) -> Any:
        return self.program.unchecked(self._inputs, words, self.deadline)

    @functools.cached_property
    def blamed(self) -> Report:
        """The report with its budget and findings, unless an argument has since been donated."""
        arrays = jax.tree.leaves((self._inputs, self.value))
        if not self.truth or any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
            return self.report
        with self._settings():
            return self._audited(True, self.truth)[0]

    @property
    def runs(self) -> int:
        """An estimate of how many sites one run takes."""
        return sum(node.runs for node in self.subject.graph.nodes)

    @property
    def values(self) -> list[Any]:
        return results_of(self.value)

    @property
    def places(self) -> Places:
        return self.program.places

    @property
    def subject(self) -> Subject:
        return self.places.subject

    @functools.cached_property
    def arrays(self) -> list[Any]:
        self.subject.graph.spread_like(arrays := self.subject.traced_arrays(self._inputs))
        return arrays

    @property
    def tables(self) -> np.ndarray:
        """The floats of the small arrays that the function closes over, sorted."""
        closed = self.arrays[: len(self.subject.constants)]
        floats = (flattened(x) for x in closed if has_float_dtype(x) and x.size < LARGE)
        return np.unique(np.concatenate([np.zeros(0), *floats]))

    def exactly(self, edits: Edits, **options: Any) -> Replay:
        """The lanes of the reference."""
        assert self.truth
        lanes = Replay.reference(self.truth.words, **options)
        return Edited(lanes.words, lanes.perturbed, edits=edits) if edits.arrays else lanes

    def as_traced(self) -> Replay:
        return Replay.fixed(1, np.full(len(self.subject.graph.nodes), Mode.TRACED, np.int8))

    def _given(self, lanes: Replay) -> list[Any]:
        return lanes.edits.inputs(self.arrays) if isinstance(lanes, Edited) else self.arrays

    def run(self, lanes: Replay) -> list[list[Any]]:
        """The words of each result."""
        outputs = Walk(lanes, self.deadline).block(self.subject.graph.block, self._given(lanes))
        return grouped(self.program.results, outputs)

    def trace(self, lanes: Replay, most: int, **options: Any) -> Trace:
        tracer = Tracer(lanes, self.deadline, most, **options)
        return tracer.trace(
            self.subject.graph.block, self._given(lanes), len(self.subject.constants)
        )

    def outputs_of(self, trace: Trace, results: Iterable[int]) -> list[Tensor | None]:
        by_result = grouped(self.program.results, trace.outputs)
        return [by_result[i][0] for i in results]

    def place(self, tensor: Tensor | None, feeds: Sequence[Tensor] = ()) -> Place:
        """`feeds` are the tensors that arrange its operands."""
        # Autodiff's own sums may have no line, and then stand at that of their last term.
        while tensor and tensor.node and tensor.name == "add_any" and not tensor.node.site.where():
            tensor = max(filter(None, tensor.parents), key=lambda t: t.index, default=None)
        if not (tensor and tensor.node):
            return Place(locate(None), name="an argument" if tensor else "a constant")
        place = self.place_of_site(tensor.node.site)
        lines = {(x.file, x.line): x for x in (locate(t.node.site) for t in feeds if t.node)}
        lines = {key: x for key, x in lines.items() if x.line and key != (place.file, place.line)}
        return replace(
            place,
            scope=self.scope_of(tensor.node),
            iteration=None if tensor.is_span else tensor.iteration,
            fed_by=tuple(lines.values())[::-1][:_MOST_FEEDS],
        )

    def scope_of(self, node: Node) -> str:
        """A move has that of the next site that computes, if that is in the same function."""
        later = (n for n in self.subject.graph.all_nodes[node.index :] if n.number >= 0)
        sites = node.site, next(later, node).site
        is_alike = len({(site.scopes, locate(site).function) for site in sites}) == 1
        return self.places.scope_of(node) if is_alike else "/".join(node.site.scopes)

    def place_of_site(self, site: Site) -> Place:
        return Place(
            locate(site),
            scope="/".join(site.scopes),
            primitive=site.label,
            backward=site.is_backward,
            stack=self.places.stack_of(site),
        )
