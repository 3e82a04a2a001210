"""A function on many points at once: its results, their references, and its condition numbers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._audit.calls import caller_for, require_concrete
from lastbit._audit.domain.between import RangedCall
from lastbit._audit.domain.climb import shrinkage
from lastbit._audit.domain.space import Points, Space
from lastbit._audit.program import Program, results_of, words_of
from lastbit._audit.state import names_of, split_call
from lastbit._engine.blocks import Node
from lastbit._engine.deadline import Deadline
from lastbit._engine.replay import PERTURBED, UNPERTURBED, Replay
from lastbit._engine.shards import to_host
from lastbit._engine.subject import wide_context
from lastbit._engine.walk import Walk
from lastbit._formats import is_inexact
from lastbit._reference.leaves import Terms, reference_terms, widen
from lastbit._reference.metrics import picked
from lastbit._reference.reference import Call
from lastbit._reference.target import as_words

# Primes, so that the axis of the points can be told from the function's own by its length.
_SIZES = (2039, 509, 127, 31, 7)
_MOST_WORK, _MOST_ELEMENTS = 1e8, 1 << 17  # of a batch
_COMPARISONS = frozenset({"eq", "ge", "gt", "le", "lt", "ne"})
_LEAVE_THE_RANGE = frozenset(
    "atanh cosh div dot_general exp exp2 integer_pow mul pow reduce_prod sinh square tan".split()
)
_MAY_CANCEL = _COMPARISONS | frozenset(
    """
    acos acosh add add_any cos cumsum digamma dot_general lgamma log log2 one_minus_square
    polynomial reduce_sum rem sin sub tan
    """.split()
)


class Ranged(NamedTuple):
    """A function, the call with ranges, and the options of `audit` that shape its program."""

    fun: Callable[..., Any]
    call: RangedCall
    statics: tuple[Any, Any] = (None, None)
    outputs: Callable[[Any], Any] | None = None


class Batch:
    """Each method takes any number of points. A result is float64 terms, with a row for each."""

    def __init__(self, ranged: Ranged, space: Space, deadline: Deadline) -> None:
        self.ranged, self.space, self.deadline = ranged, space, deadline
        fun, call, statics, outputs = ranged
        first = [x[0, ...] for x in space.values(space.last[None] // 2)]
        self.shape, self._inputs = split_call(fun, statics, *call.at(first))
        require_concrete(self._inputs)
        places = {id(x): i for i, x in enumerate(self._inputs)}
        if any(id(x) not in places for x in first):
            raise TypeError("A static argument cannot be a range.")
        self.places = [places[id(x)] for x in first]
        every = names_of(fun, self.shape, len(self._inputs))
        self.names = [every[i] for i in self.places]
        self.single = caller_for(fun).picking(outputs).program(self.shape, self._inputs)
        most = min(
            _MOST_WORK / (self.single.subject.graph.work + 1), _MOST_ELEMENTS / len(space.last)
        )
        self.size = next((size for size in _SIZES if size <= most), _SIZES[-1])
        self._own = self.compiled(fun)
        with _compat.tracing_literals():
            traced = self._own.trace(
                self._inputs, space.values(space.last[None].repeat(self.size, 0))
            )
        self.program = Program(traced.jaxpr, traced.out_info)
        self.results = self.program.results

    def _at(self, fun: Callable[..., Any], inputs: Sequence[Any], values: Sequence[Any]) -> Any:
        given = dict(zip(self.places, values, strict=True))
        flat = self.shape.flat(_compat.nestable(fun))
        result = picked(self.ranged.outputs, flat(*(given.get(i, x) for i, x in enumerate(inputs))))
        return [x for x in results_of(result) if not callable(x) and not isinstance(x, str)]

    def compiled(self, fun: Callable[..., Any], is_jitted: bool = True) -> Any:
        """`fun` over a batch. It takes the same arguments as the searched function."""

        def over_points(inputs: Any, values: Any) -> Any:
            at = functools.partial(self._at, fun, inputs)
            try:
                return jax.vmap(at)(values)
            except (NotImplementedError, ValueError):  # as for a callback
                return jax.lax.map(at, values)

        options = dict(_compat.compiler_options(fun))
        return jax.jit(over_points, compiler_options=options) if is_jitted else over_points

    def _in_batches(self, points: Points, run: Callable[[list[Any]], Any]) -> Any:
        parts = []
        for start in range(0, len(points), self.size):
            self.deadline.check()
            rows = np.resize(np.arange(start, min(start + self.size, len(points))), self.size)
            parts.append(run(self.space.values(points[rows])))
        return jax.tree.map(
            lambda *xs: np.concatenate([to_host(x).reshape(self.size, -1) for x in xs])[
                : len(points)
            ],
            *parts,
        )

    def values(self, points: Points, compiled: Any = None) -> list[Terms]:
        def run(values: list[Any]) -> Any:
            with _compat.tracing_literals(), jax.debug_nans(False), jax.debug_infs(False):
                return list(
                    map(_terms, (compiled or self._own)(self._inputs, jax.device_put(values)))
                )

        return self._in_batches(points, run)  # type: ignore[no-any-return]

    def one_by_one(self, points: Points, fun: Callable[..., Any]) -> list[Terms]:
        """As `values`, from the calls that a user makes. XLA may round a batch otherwise."""
        options = dict(_compat.compiler_options(fun))
        call = jax.jit(functools.partial(self._at, fun), compiler_options=options)
        inputs = jax.device_put(
            [None if i in self.places else x for i, x in enumerate(self._inputs)]
        )
        rows = []
        with _compat.tracing_literals(), jax.debug_nans(False), jax.debug_infs(False):
            for values in zip(*self.space.values(points), strict=True):
                self.deadline.check()
                rows.append([list(map(np.asarray, _words(x))) for x in call(inputs, values)])
        return [
            widen([np.stack(word).reshape(len(points), -1) for word in zip(*result, strict=True)])
            for result in zip(*rows, strict=True)
        ]

    def _arrays(self, values: Sequence[Any]) -> list[Any]:
        return self.program.subject.traced_arrays([*self._inputs, *values])

    def references(self, points: Points, words: int, is_perturbed: bool = False) -> list[Terms]:
        lanes = Replay.reference(words, PERTURBED if is_perturbed else UNPERTURBED)

        def run(values: list[Any]) -> Any:
            call = Call(self._arrays(values), deadline=self.deadline)
            found = self.program.reference.run(lanes, call)
            pairs = zip(self.results, found, strict=True)
            return [reference_terms(x) if is_inexact(r.dtype) else _terms(x[0]) for r, x in pairs]

        return self._in_batches(points, run)  # type: ignore[no-any-return]

    def conditions(self, points: Points) -> np.ndarray:
        """Heights to climb: for each site, how far it cancels, and how large and small it gets."""

        def run(values: list[Any]) -> np.ndarray:
            walk, arrays = _Observer(self.size, self.deadline), self._arrays(values)
            with wide_context():
                walk.block(self.program.subject.graph.block, arrays)
            heights = walk.heights
            return np.stack([heights.get(goal, np.zeros(self.size)) for goal in self._goals], 1)

        return self._in_batches(points, run).T if self._goals else np.zeros((0, len(points)))

    @functools.cached_property
    def _goals(self) -> list[tuple[int, str]]:
        return [
            (node.number, goal)
            for node in self.program.subject.graph.nodes
            for goal in ["cancels"] * (node.site.name in _MAY_CANCEL)
            + ["large", "small"] * (node.site.name in _LEAVE_THE_RANGE)
        ]


def _words(result: Any) -> tuple[Any, ...]:
    if jax.dtypes.issubdtype(result.dtype, jax.dtypes.prng_key):
        return (jax.random.key_data(result),)
    return (jnp.zeros(result.shape),) if result.dtype == jax.dtypes.float0 else words_of(result)


def _terms(result: Any) -> Terms:
    return widen(_words(result))


class _Observer(Walk):
    """Runs the program in float64. It sees nothing inside a loop that is long enough to compile."""

    def __init__(self, size: int, deadline: Deadline) -> None:
        super().__init__(Replay.reference(1), deadline)
        self._size = size
        self.heights: dict[tuple[int, str], np.ndarray] = {}

    def run(self, node: Node, operands: list[Any]) -> list[Any]:
        results, name = super().run(node, operands), node.site.name
        is_seen = node.number >= 0 and (name in _MAY_CANCEL or name in _LEAVE_THE_RANGE)
        if is_seen and self._size in results[0].shape and not _compat.is_tracing():
            given = widen([as_words(x).head for x in operands])
            with np.errstate(all="ignore"):
                made = (
                    given[0] - given[1]
                    if name in _COMPARISONS
                    else widen([as_words(results[0]).head])[0]
                )
                if not _compat.is_elementwise(node.site.equation):
                    given, made = [self._most(np.abs(x)) for x in given], -self._most(-np.abs(made))  # type: ignore[assignment]
                sizes = np.log2(np.abs(made))
            found = {"cancels": shrinkage(given, made), "large": sizes, "small": -sizes}
            for goal, heights in found.items():
                key, most = (node.number, goal), self._most(heights)
                self.heights[key] = np.fmax(self.heights.get(key, most), most)
        return results

    def _most(self, x: np.ndarray) -> np.ndarray:
        """For each point."""
        kept = x.shape.index(self._size) if self._size in x.shape else None
        others = tuple(axis for axis in range(x.ndim) if axis != kept)
        return np.asarray(np.fmax.reduce(x, others, initial=-np.inf))
