"""A traced function, and the audit of one of its calls."""

import contextlib
import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from lastbit import _compat
from lastbit._audit import memory
from lastbit._audit.blame import hardware
from lastbit._audit.blame.attribution import ShadowRun
from lastbit._audit.blame.examiner import Examiner, Measured
from lastbit._audit.blame.places import Places
from lastbit._audit.faults.inquiry import Arguments, Inquiry
from lastbit._audit.faults.search import Search
from lastbit._audit.limits import limits_of
from lastbit._audit.locations import sources_of
from lastbit._audit.paths import leaf_paths
from lastbit._audit.report import Report
from lastbit._engine.arrays import is_for_host
from lastbit._engine.deadline import Deadline, OutOfTime
from lastbit._engine.replay import Replay
from lastbit._engine.shards import local_copy, placed_like, spans_processes
from lastbit._engine.subject import Subject, for_the_engine, wide_context
from lastbit._engine.values import exact_of
from lastbit._formats import is_inexact
from lastbit._interpreter.sites import sites_of
from lastbit._reference.doubts import WIDTH_NAMES, not_looked_into
from lastbit._reference.leaves import identical, reference_terms, total, widen
from lastbit._reference.metrics import Metric
from lastbit._reference.movement import Result
from lastbit._reference.reference import Call, ReferenceProgram, Truth
from lastbit._reference.target import targets_of
from lastbit._reference.widening import Widening, settled
from lastbit._render import phrases
from lastbit._render.progress import progress
from lastbit._report.findings import Diagnosis, Placement
from lastbit._report.report import Output
from lastbit._transforms.number import DoubleDouble
from lastbit._words import Words
from lastbit._words.subnormals import from_float64, to_float64

_MOST_PROGRAMS = 16  # of one function
_DEAR_TO_WIDEN = 2e8  # operations and bytes, from which pairs take seconds
_CHAOS = " The chaos outruns it too, and only an audit with blame=False widens it."
_BASIS = ("A repeated eigenvalue has many bases, and `accurate` holds one of them.",)
_NO_REFERENCE = Diagnosis("", "The time ran out before it was computed.")


@dataclass(frozen=True)
class Options:
    """Those of `audit`. Here `max_bytes` only limits the widening."""

    elementwise: bool = False
    blame: bool = True
    max_bytes: float | None = None
    metric: Metric | None = None
    is_at_a_root: bool = False  # whether a search found that conditioning explains the error


def is_multiword(x: Any) -> bool:
    return isinstance(x, DoubleDouble)


def words_of(result: Any) -> tuple[Any, ...]:
    return tuple(result.words) if is_multiword(result) else (result,)


class Program:
    """Audits the calls of one jaxpr. `value` has the structure and types of their results."""

    def __init__(self, jaxpr: Any, value: Any) -> None:
        if uses_refs(jaxpr):
            raise TypeError("Cannot audit a function that uses a mutable jax.Ref: it runs twice.")
        leaves = results_of(value)
        self.results = [
            Result(path, x.dtype, x._format.count if is_multiword(x) else 1)
            for path, x in zip(leaf_paths(value, is_multiword), leaves, strict=True)
        ]
        if any(result.words > 1 for result in self.results):
            jaxpr = _returning_words(jaxpr, jax.tree.structure(leaves))
        memory.prepare()
        self.subject = Subject(jaxpr)
        self.reference = ReferenceProgram(self.subject, self.results)
        self._bytes_per_word = memory.bytes_per_word(self.subject.jaxpr.jaxpr)
        self._limits = limits_of(self.subject.jaxpr.jaxpr)
        sites = sites_of(jaxpr.jaxpr)
        self.needs_an_accelerator = any(_compat.needs_an_accelerator(s.equation) for s in sites)
        self._examiner = Examiner(self.subject, self.results)
        self._lock = threading.RLock()  # an audit fills in the graph's shardings and compiled loops

    def require_memory(self, max_bytes: float | None) -> None:
        needed, limit = (
            self._bytes_per_word * self.reference.least_words,
            memory.limit_of(max_bytes),
        )
        if needed > limit:
            raise MemoryError(
                f"This audit would need about {needed:,} bytes, and max_bytes is {limit:,.0f}. "
                "Audit a smaller batch, or raise max_bytes."
            )

    def references(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """For each result, the reference of each of its words."""
        with self._lock:
            return settled(self.reference, self.subject.arrays(inputs), False).references

    def unchecked(self, inputs: Sequence[Any], words: int, deadline: Deadline) -> Any:
        """The references in so many words, with no check. None if the program needs other words."""
        if words != self.reference.least_words or self.reference.lasting_doubt:
            return None
        with self._lock, wide_context():
            self.subject.graph.spread_like(arrays := self.subject.traced_arrays(inputs))
            return self.reference.run(Replay.reference(words), Call(arrays, deadline=deadline))

    def _measure(
        self, call: Call, words: list[list[Any]], options: Options, truth: Truth | None
    ) -> Measured:
        """`words` are those of each result."""
        reference, graph, shadow, known = self.reference, self.subject.graph, None, None
        graph.spread_like(call.arrays)
        # Where no float decides anything, the shadow run's true half is the reference.
        is_in_parts = reference.is_huge and len(words) > 1
        is_one_pass = options.blame and not (is_in_parts or call.deadline.is_set or graph.decides)
        if is_one_pass and not truth and reference.least_words == 1:
            shadow = ShadowRun(self.subject, call.arrays, 1, call.deadline, call.long_loops)
            known = list(map(exact_of, shadow.outputs))

        def measured(truth: Truth) -> Measured:
            targets = targets_of(truth.leaves(self.results, words), options.elementwise)
            others = (i for i in range(len(words)) if i not in targets)
            differing = [i for i in others if not identical(words[i][0], truth.references[i][0])]
            return Measured(
                call.arrays,
                truth,
                targets,
                differing,
                options.metric,
                shadow,
                call.long_loops,
                options.is_at_a_root,
            )

        if truth:
            return measured(truth)
        truth = reference.narrowest(call, known)
        if options.blame and truth.doubt and graph.work > _DEAR_TO_WIDEN and graph.has_loops:
            unsettled = measured(replace(truth, doubt=truth.doubt + _CHAOS))
            with contextlib.suppress(OutOfTime):
                if self._examiner.is_chaotic(unsettled, call.deadline):
                    return unsettled
            shadow = unsettled.shadow
        most_words = memory.limit_of(options.max_bytes) / max(self._bytes_per_word, 1)
        return measured(Widening(reference, call).run(truth, most_words))

    def _diagnose(
        self,
        measured: Measured,
        arguments: Arguments,
        blame: bool,
        deadline: Deadline,
        step: Callable[[str, float], None],
    ) -> dict[str, Any]:
        with wide_context():
            step("looking for NaNs, wraps and narrowed arguments", 0.25)
            case = self._examiner.whole_case(measured, deadline)
            search = Search(Inquiry(case, measured.truth, arguments), blame)
            fields = self._examiner.examine(measured, deadline, step) if blame else {}
            fields = search.fields(fields)
            remarks = hardware.remarks(self.places.nodes, self.places.rounded_factors)
            fields["notes"] = (*fields.get("notes", ()), *remarks)
        items = (item for name in ("findings", "tensors", "loops") for item in fields.get(name, ()))
        return fields | {"sources": sources_of(item.location for item in items)}

    @property
    def places(self) -> Places:
        return self._examiner.whole

    def report(self, *call: Any, **options: Any) -> Report:
        """That of `audited`."""
        return self.audited(*call, **options)[0]

    def audited(
        self,
        name: str,
        inputs: Sequence[Any],
        value: Any,
        options: Options,
        deadline: Deadline | None = None,
        names: Callable[[], Sequence[str]] | None = None,
        known: Truth | None = None,
    ) -> tuple[Report, Truth | None]:
        """The audit of the call that took the flat `inputs` and returned `value`, and its truth.

        The inputs are as the user gave them, before JAX narrowed any, and `names` gives theirs.
        The caller has asked `require_memory`. The truth may be `known` already.
        """
        results, tree = jax.tree.flatten(value, is_leaf=is_multiword)
        if options.metric:
            options.metric.require_suited(results)
        arrays = self.subject.traced_arrays(inputs)
        call = Call(arrays, options.elementwise, deadline or Deadline())
        words = [list(map(for_the_engine, words_of(result))) for result in results]
        placement = _placement(jax.tree.leaves(value), inputs)
        report = Report(value, None, (), name, (), _NO_REFERENCE, placement)
        with self._lock, progress(name) as step:
            step("computing the reference", 0.05)
            try:
                with wide_context():
                    measured = self._measure(call, words, options, known)
            except OutOfTime:
                return _with_local_copy(report), None
            truth = measured.truth
            opaque = dict.fromkeys(not_looked_into(node.site) for node in self.reference.opaque)
            limits = (*filter(None, [truth.loose]), *opaque, *self._limits)
            fields: dict[str, Any] = {"limits": limits + _BASIS * truth.basis_is_arbitrary}
            if metric := options.metric:
                fields |= {
                    "metric_name": metric.name,
                    "metric": metric(tree, words, truth.references),
                }
            report = replace(
                report,
                outputs=tuple(
                    _unknown(target.output)
                    if truth.outside and i in truth.unsettled
                    else target.output
                    for i, target in measured.targets.items()
                ),
                _differing=tuple(self.results[i].path for i in measured.differing),
            )
            digits = phrases.brief_digits(report)
            fields |= self._diagnose(
                measured,
                Arguments(inputs, names),
                options.blame,
                call.deadline,
                lambda doing, done: step(f"{digits}; {doing}", done),
            )
        if self.reference.is_huge:
            memory.release()
        accurate = jax.tree.unflatten(tree, list(map(rounded_like, results, truth.references)))
        accurate = jax.tree.map(placed_like, accurate, value)
        diagnosis = Diagnosis(WIDTH_NAMES[truth.words], truth.doubt, **fields)
        return _with_local_copy(replace(report, accurate=accurate, _diagnosis=diagnosis)), truth


def _unknown(output: Output) -> Output:
    """A result that leaves the range just as its reference does is not right for that."""
    digits = dict.fromkeys(("digits", "_normwise_digits", "_elementwise_digits"), 0.0)
    errors = dict.fromkeys(("max_abs_error", "max_rel_error", "max_ulps"), math.inf)
    fields: dict[str, Any] = digits | errors | {"_ulp_counts": (), "_reference_has_nan": False}
    return replace(output, **fields)


def _with_local_copy(report: Report) -> Report:
    """Saving must not need the other processes, which may not be saving too."""
    if not any(map(spans_processes, jax.tree.leaves(report.value))):
        return report
    return replace(report, _local=local_copy((report.value, report.accurate)))


def _placement(results: Sequence[Any], inputs: Sequence[Any]) -> Placement:
    """Where a call ran: `jax.jit` leaves each result on all the devices of its program."""
    arrays = [x for x in results if isinstance(x, jax.Array)]
    arrays = arrays or [x for x in inputs if isinstance(x, jax.Array) and x.committed]
    used: set[Any] = {device for x in arrays or [jnp.zeros(())] for device in x.sharding.device_set}
    devices = sorted(used, key=lambda device: device.id)
    return Placement(devices[0].platform, tuple(map(str, devices)), jax.process_index())


class Programs:
    """The latest programs of one function, by jaxpr: JAX's own cache decides what is a new call."""

    def __init__(self) -> None:
        self._by_jaxpr: OrderedDict[Any, Program] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, jaxpr: Any, value: Any) -> Program:
        with self._lock:
            if jaxpr not in self._by_jaxpr:
                self._by_jaxpr[jaxpr] = Program(jaxpr, value)
            self._by_jaxpr.move_to_end(jaxpr)
            if len(self._by_jaxpr) > _MOST_PROGRAMS:
                self._by_jaxpr.popitem(last=False)
            return self._by_jaxpr[jaxpr]


def uses_refs(jaxpr: Any) -> bool:
    """Whether `jaxpr` takes or closes over a mutable array."""
    variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars)
    return any(isinstance(v.aval, jax.ref.AbstractRef) for v in variables)


def results_of(value: Any) -> list[Any]:
    """The leaves of `value`, counting a `DoubleDouble` as one."""
    return jax.tree.leaves(value, is_leaf=is_multiword)


def float64_words(result: Any) -> tuple[np.ndarray, ...]:
    return widen(words_of(result))


def rounded_like(result: Any, exact: Sequence[Any]) -> Any:
    """The reference, rounded once to the type of `result`."""
    with wide_context():
        if not is_inexact(result.dtype):
            is_placed = isinstance(exact[0], jax.Array) or result.dtype == jax.dtypes.float0
            return exact[0] if is_placed else jax.device_put(exact[0])
        if not is_multiword(result):
            return _round(exact[0], np.dtype(result.dtype))
    terms = list(reference_terms(exact))
    words: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for _ in exact:
            rest = total(terms)
            words.append(
                (np.where(np.isfinite(rest), rest, 0) if words else rest).astype(result.dtype)
            )
            terms.append(-widen(words[-1:])[0])
    return DoubleDouble.from_words(*words)


def _round(x: Words, dtype: np.dtype) -> jax.Array:
    # NumPy rounds once to its own dtypes, and needs no compiling.
    if len(x.parts) == 1 and is_for_host(x.head) and issubclass(dtype.type, np.inexact):
        with np.errstate(all="ignore"):
            return jax.device_put(np.asarray(x.head).astype(dtype))
    return _round_on_device(x, dtype)


@functools.partial(jax.jit, static_argnums=1)
def _round_on_device(x: Words, dtype: np.dtype) -> jax.Array:
    return from_float64(x.map(to_float64), dtype)


def _returning_words(jaxpr: Any, results: Any) -> Any:
    """`jaxpr`, returning the words of each `DoubleDouble` in place of its packed leaves."""

    def unpacked(*inputs: Any) -> list[tuple[Any, ...]]:
        return [words_of(result) for result in results.unflatten(jaxpr_as_fun(jaxpr)(*inputs))]

    return jax.make_jaxpr(unpacked)(*jaxpr.in_avals)
