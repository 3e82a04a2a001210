"""The reference of a call: checked at its own width, and widened until it settles."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._arithmetics.perturbed import AMPLITUDE
from lastbit._engine.arrays import LARGE, by_blocks, is_local
from lastbit._engine.blocks import Node
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._engine.kernels import Mode
from lastbit._engine.replay import Replay
from lastbit._engine.shards import to_host
from lastbit._engine.streaming import StreamingWalk
from lastbit._engine.subject import Subject, wide_context
from lastbit._engine.values import taken
from lastbit._engine.walk import Walk
from lastbit._engine.whole import compiled_whole
from lastbit._formats import FLOAT32, FLOAT64, is_inexact, precision, real_dtype
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.sites import sites_of
from lastbit._interpreter.walk import TRANSFORMED
from lastbit._reference.leaves import Leaf, distance, identical, reference_terms, sizes_of
from lastbit._reference.target import as_words
from lastbit._words import Words
from lastbit._words.convert import round_to_odd

WIDTH_NAMES = {1: "float64", 2: "float64 pairs", 4: "four float64 words"}
FIND_A_BASIS = frozenset({"eig", "eigh", "svd"})
HUGE = 1 << 24  # elements of all the results, from which memory is worth some trouble

# The perturbed run moves some 300 times as far as rounding does; this leaves a margin of 5.
_EXAGGERATION = AMPLITUDE / 8
_SPARE_BITS = 4  # by which the reference must outdo the result's dtype
_UNCHECKED = "The time ran out before it was checked."
_GROSS = 1e-4  # of a result's size: only eigenvalues that are as good as equal move it so far


@dataclass(frozen=True)
class Result:
    """One leaf of the function's result. A `DoubleDouble` is several outputs of the jaxpr."""

    path: str
    dtype: Any
    words: int
    is_judged: bool = True

    @property
    def is_measured(self) -> bool:
        return self.is_judged and is_inexact(self.dtype)


class _Movement(NamedTuple):
    """Rows of the largest estimated error, size, and excess over a tolerance."""

    figures: np.ndarray


@dataclass(frozen=True)
class Truth:
    """For each result, the reference of each of its words, and an estimate of its largest error."""

    words: int
    references: list[list[Any]]
    noise: list[float]
    doubt: str
    narrower: "Truth | None" = None  # the attempt before
    is_gross: bool = False  # whether each unsettled result is far from settled
    basis_is_arbitrary: bool = False

    def leaves(self, results: Sequence[Result], values: Sequence[Any]) -> dict[int, Leaf]:
        """The judged floats. Each of `values` is a sequence of words."""
        bits = precision(FLOAT64) * self.words
        return {
            i: Leaf(r.path, np.dtype(r.dtype), values[i], self.references[i], bits, self.noise[i])
            for i, r in enumerate(results)
            if r.is_measured
        }


@dataclass(frozen=True)
class Call:
    arrays: Sequence[Any]
    elementwise: bool = False
    deadline: Deadline = field(default_factory=Deadline)
    long_loops: set[Node] = field(default_factory=set)


def grouped(results: Sequence[Result], outputs: Sequence[Any]) -> list[list[Any]]:
    """The outputs of the jaxpr, by result."""
    flat = iter(outputs)
    return [[next(flat) for _ in range(result.words)] for result in results]


@jax.jit
def _in_float32(x: Any) -> tuple[Any, Any]:
    """Rounded to odd, so that it still rounds correctly to 16 bits; and whether all of it fits."""
    head, size, info = x.astype(FLOAT32), jnp.abs(x), np.finfo(FLOAT32)
    fits = (
        (size == 0) | ((size > 2.0**30 * float(info.tiny)) & (size < info.max)) | ~(size < np.inf)
    )
    return round_to_odd(head, x - head.astype(FLOAT64)), fits.all()


def _is_float64(aval: Any) -> bool:
    return is_inexact(getattr(aval, "dtype", int)) and real_dtype(aval.dtype) == FLOAT64


def words_needed(jaxpr: Any) -> int:
    """The float64 words that have twice the digits of each float that a program makes."""
    most = 2 if any(map(_is_float64, jaxpr.out_avals)) else 1
    for site in filter(lambda site: site.out_avals, sites_of(jaxpr)):
        outer = (s.params["arithmetic"] for s in site.callers() if s.name == TRANSFORMED)
        words = math.prod(arithmetic.format(FLOAT64).count for arithmetic in outer)
        # A Python number is a weak float64 on its way into a narrower program.
        passes = site.name in ("broadcast_in_dim", "convert_element_type", "jit")
        is_wide = any(_is_float64(a) and not (a.weak_type and passes) for a in site.out_avals)
        most = max(most, 2 * words if is_wide else words)
    return min(most, 4)


class ReferenceProgram:
    def __init__(self, subject: Subject, results: Sequence[Result]) -> None:
        self._subject, self._results = subject, results
        self.least_words = words_needed(subject.jaxpr)
        self.is_huge = sum(getattr(a, "size", 0) for a in subject.jaxpr.out_avals) > HUGE

    def run(self, lanes: Replay, call: Call) -> list[list[Any]]:
        return self._held(self._outputs(lanes, call, self._compact))

    @functools.cached_property
    def _whole(self) -> Callable[..., list[Any]] | None:
        return compiled_whole(self._subject.graph.block)

    @wide_context()
    def _outputs(self, lanes: Replay, call: Call, finish: Any) -> list[Any]:
        is_simple = lanes.words == 1 and lanes.modes is None and not call.deadline.is_set
        if is_simple and not self.is_huge and self._whole and all(map(is_local, call.arrays)):
            return self._whole(lanes, call.arrays)
        block = self._subject.graph.block
        options: dict[str, Any] = {"deadline": call.deadline, "long_loops": call.long_loops}
        walk = (
            StreamingWalk(lanes, block, finish, **options)
            if self.is_huge
            else Walk(lanes, **options)
        )
        return walk.block(block, call.arrays)

    @wide_context()
    def _moved(self, lanes: Replay, call: Call, references: Sequence[Any]) -> list[Any]:
        """For each judged float, its `_Movement` in a perturbed run; for the others, its value."""
        results = self._results
        owners = [i for i, result in enumerate(results) for _ in range(result.words)]
        is_wider = lanes.words > self.least_words

        def movement(i: int, moved: Sequence[Any], row: Any = None) -> _Movement:
            exact, moved = references[i], list(map(as_words, moved))
            if row is not None:
                exact = jax.tree.map(lambda x: taken(x, row, axis=0), exact)
            return _movement(exact, moved, results[i], lanes.words, call.elementwise, is_wider)

        def finish(output: int, x: Any, row: Any) -> Any:
            i = owners[output]
            return movement(i, [x], row) if results[i].is_measured and results[i].words == 1 else x

        outputs = grouped(results, self._outputs(lanes, call, finish))
        return [
            movement(i, xs) if result.is_measured and type(xs[0]) is not _Movement else xs[0]
            for i, (result, xs) in enumerate(zip(results, outputs, strict=True))
        ]

    def _held(self, outputs: Any) -> list[list[Any]]:
        return [
            list(map(as_words, words)) if is_inexact(result.dtype) else words
            for result, words in zip(self._results, grouped(self._results, outputs), strict=True)
        ]

    def _compact(self, i: int, x: Any, row: Any) -> Any:
        """A model's whole gradient would otherwise be alive in float64."""
        dtype = self._subject.jaxpr.out_avals[i].dtype
        is_narrow = is_inexact(dtype) and dtype.itemsize <= 2
        if not is_narrow or isinstance(x, Words) or x.dtype != FLOAT64 or x.size < LARGE:
            return x
        compact, fits = _in_float32(x)
        return compact if to_host(fits) else x

    def settle(self, arrays: Sequence[Any], elementwise: bool) -> Truth:
        call = Call(arrays, elementwise)
        return self.widened(call, self.narrowest(call))

    def narrowest(self, call: Call, outputs: Sequence[Any] | None = None) -> Truth:
        """Another run may have computed its `outputs` already.

        Raises:
            OutOfTime: there is no reference yet.
        """
        words = self.least_words
        if outputs is None:
            references = self.run(Replay.reference(words), call)
        else:
            references = self._held(outputs)
        try:
            moved = self._moved(Replay.reference(words, np.True_), call, references)
        except OutOfTime:
            return Truth(words, references, [0.0] * len(references), _UNCHECKED)
        return self._checked(words, references, moved, call.elementwise)

    def widened(self, call: Call, truth: Truth, most_words: float = np.inf) -> Truth:
        """Until it settles. There is the memory for `most_words`."""

        def attempt(lanes: Callable[[np.bool_], Replay], words: int) -> Truth:
            references = self.run(lanes(np.False_), call)
            moved = self._moved(lanes(np.True_), call, references)
            return self._checked(words, references, moved, call.elementwise)

        try:
            if truth.is_gross and (modes := self._with_own_basis()) is not None:
                words = truth.words
                pinned = lambda flag: Replay.fixed(words, modes, flag)  # noqa: E731
                if not attempt(pinned, words).doubt:
                    return replace(truth, doubt="", basis_is_arbitrary=True)
            while truth.doubt and (words := 2 * truth.words) in WIDTH_NAMES:
                if words > most_words:
                    return replace(truth, doubt=f"{truth.doubt} A wider one would pass max_bytes.")
                wider = attempt(functools.partial(Replay.reference, words), words)
                truth = replace(wider, narrower=truth)
        except UnsupportedPrimitiveError as error:
            reason = str(error).splitlines()[0]
            return replace(truth, doubt=f"{truth.doubt} It cannot be widened: {reason}")
        except OutOfTime:
            late = " The time ran out for a wider one." * (truth.doubt != _UNCHECKED)
            return replace(truth, doubt=truth.doubt + late)
        return truth

    def _with_own_basis(self) -> np.ndarray | None:
        """No width settles the vectors of a repeated eigenvalue, and any basis of them is right.

        That does not hold for a derivative, which divides by the gaps between the eigenvalues.
        """
        nodes, flow = self._subject.graph.nodes, self._subject.flow
        found = [n for n, node in enumerate(nodes) if node.site.name in FIND_A_BASIS]
        readers = (reader for n in found for reader in flow.readers[n])
        if not found or any(nodes[n].site.name == "sub" and all(flow.operands[n]) for n in readers):
            return None
        modes = np.zeros(len(nodes), np.int8)
        modes[found] = Mode.OWN_BASIS
        return modes

    @wide_context()
    def _checked(self, words: int, references: Any, moved: Any, elementwise: bool) -> Truth:
        found = {
            i: x.figures.reshape(-1, 3).max(0).tolist()
            for i, x in enumerate(moved)
            if type(x) is _Movement
        }
        overall = max((size for _, size, _ in found.values()), default=0.0)
        noise, unsettled, is_gross = [0.0] * len(references), [], True
        for i, result in enumerate(self._results):
            if i in found:
                error, size, excess = found[i]
                noise[i], (unit, invisible) = error, _tolerances(result, words)
                if 2 * size <= error:  # zero, as far as this width can tell
                    settled = error <= max(unit * overall * (size < overall), invisible)
                else:
                    settled = (excess if elementwise else error - unit * size) <= invisible
                is_gross &= settled or error * _EXAGGERATION > _GROSS * size
            else:
                settled = not result.is_judged or identical(references[i][0], moved[i])
            if not settled:
                unsettled.append(f"result{result.path}")
        if not unsettled:
            return Truth(words, references, noise, "")
        doubt = (
            f"The reference for {', '.join(unsettled[:3])} still depends on its own rounding or "
            f"range in {WIDTH_NAMES[words]}."
        )
        return Truth(words, references, noise, doubt, is_gross=is_gross)


def _tolerances(result: Result, words: int) -> tuple[float, float]:
    """The relative error that a reference may have, and the absolute one that cannot show."""
    bits = result.words * precision(result.dtype) + _SPARE_BITS
    if words == max(WIDTH_NAMES):  # which is all that a result of four float64 words can get
        bits = min(bits, 53 * words - 16)
    info, is_float64 = jnp.finfo(result.dtype), real_dtype(result.dtype) == FLOAT64
    return 2.0**-bits, float(info.tiny) if is_float64 else float(info.smallest_subnormal) / 4


def _movement(
    exact: Any, moved: Any, result: Result, words: int, by_element: bool, is_wider: bool
) -> _Movement:
    unit = _tolerances(result, words)[0] if by_element else None
    figures = functools.partial(_block_movement, exact, moved, dtype=result.dtype, unit=unit)
    found = figures(None).max(0)
    if by_element and is_wider:  # an element that stays zero in a wider reference is zero
        found = figures(found[1]).max(0)
    return _Movement(found)


@by_blocks
def _block_movement(
    xp: Any, exact: Any, moved: Any, zero_scale: Any, *, dtype: Any, unit: float | None
) -> Any:
    exact, moved = reference_terms(exact, xp), reference_terms(moved, xp)
    errors, sizes = distance(exact, moved, xp) / _EXAGGERATION, sizes_of(exact, xp)
    if xp is not np or not np.isfinite(errors).all():
        top = float(jnp.finfo(dtype).max)
        both_overflow = (xp.abs(moved[0]) >= top) & (xp.abs(exact[0]) >= top)
        errors = xp.where(both_overflow & ((moved[0].real > 0) == (exact[0].real > 0)), 0, errors)
    largest, excess = sizes.max(initial=0), 0.0
    if unit is not None:
        scales = sizes if zero_scale is None else xp.where(sizes <= errors, zero_scale, sizes)
        excess = (errors - unit * scales).max(initial=0)
    return xp.array([errors.max(initial=0), largest, excess], float)
