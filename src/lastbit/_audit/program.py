"""A traced function with its compiled reference."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from lastbit._audit import memory
from lastbit._audit.blame.inquiry import Inquiry
from lastbit._audit.blame.target import Target, narrowest_that_shows, target_of
from lastbit._audit.experiment import Subject, wide_context
from lastbit._audit.findings import Diagnosis
from lastbit._audit.leaves import (
    Leaf,
    identical,
    largest,
    reference_terms,
    sizes_of,
    total,
    widen,
)
from lastbit._audit.limits import limits_of
from lastbit._audit.locations import sources_of
from lastbit._audit.measure import digits_of, has_lost_digits, measure
from lastbit._audit.progress import progress
from lastbit._audit.referee import WIDTH_NAMES, Referee, Result, Truth
from lastbit._audit.report import Output, Report
from lastbit._audit.shards import local_copy, placed_like, placement_of, spans_processes
from lastbit._formats import FLOAT64, is_inexact, precision
from lastbit._transforms.number import DoubleDouble
from lastbit._words.subnormals import from_float64


def _is_multiword(x: Any) -> bool:
    return isinstance(x, DoubleDouble)


def _words(result: Any) -> tuple[Any, ...]:
    return tuple(result.words) if _is_multiword(result) else (result,)


class Program:
    """Audits the calls of one jaxpr. `value` has the structure and types of their results."""

    def __init__(self, jaxpr: Any, value: Any) -> None:
        if uses_refs(jaxpr):
            raise TypeError("Cannot audit a function that uses a mutable jax.Ref: it runs twice.")
        leaves, _ = jax.tree.flatten_with_path(value, is_leaf=_is_multiword)
        self._results = [
            Result(jax.tree_util.keystr(keys), x.dtype, x._format.count if _is_multiword(x) else 1)
            for keys, x in leaves
        ]
        if any(result.words > 1 for result in self._results):
            jaxpr = _returning_words(jaxpr, jax.tree.structure([x for _, x in leaves]))
        self._subject = Subject(jaxpr)
        self._referee = Referee(self._subject, self._results)
        self._bytes_per_word = memory.bytes_per_word(self._subject.jaxpr.jaxpr)
        self._limits = limits_of(self._subject.jaxpr.jaxpr)
        self._inquiries: dict[int, Inquiry] = {}

    def require_memory(self, max_bytes: float | None) -> None:
        needed, limit = self._bytes_per_word * self._referee.least_words, memory.limit_of(max_bytes)
        if needed > limit:
            raise MemoryError(
                f"This audit would need about {needed:,} bytes, and max_bytes is {limit:,.0f}. "
                "Audit a smaller batch, or raise max_bytes."
            )

    def references(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """For each result, the reference of each of its words."""
        return self._referee.settle(self._subject.arrays(inputs), elementwise=False).references

    def as_traced(self, inputs: Sequence[Any]) -> list[Any]:
        return self._subject.as_traced(inputs)

    def report(
        self,
        name: str,
        inputs: Sequence[Any],
        value: Any,
        elementwise: bool,
        blame: bool = True,
        max_bytes: float | None = None,
    ) -> Report:
        """The audit of the call that took the flat `inputs` and returned `value`.

        The caller has asked `require_memory`. Here `max_bytes` only limits the widening.
        """
        results, tree = jax.tree.flatten(value, is_leaf=_is_multiword)
        arrays, limit = self._subject.arrays(self.as_traced(inputs)), memory.limit_of(max_bytes)
        with progress(name) as step:
            step("computing the reference", 0.05)
            truth = self._referee.settle(
                arrays, elementwise, lambda words: words * self._bytes_per_word <= limit
            )
            leaves = self._leaves(results, truth)
            outputs = dict(zip(leaves, measure(list(leaves.values()), elementwise), strict=True))
            differing = [
                i
                for i, result in enumerate(results)
                if i not in leaves and not identical(result, truth.references[i][0])
            ]
            diagnosis = Diagnosis(WIDTH_NAMES[truth.words], truth.doubt, self._limits)
            lost = {i: output for i, output in outputs.items() if has_lost_digits(output)}
            if blame and (lost or differing):
                overall = max(
                    (largest(sizes_of(x.reference)) for x in leaves.values()), default=0.0
                )
                if lost:
                    found = self._conditioning(arrays, truth, leaves, lost, overall, elementwise)
                    diagnosis = replace(diagnosis, **found)
                enough = narrowest_that_shows(truth, leaves, lost, overall, elementwise)
                target = target_of(enough, leaves, lost, overall, differing, elementwise)
                diagnosis = self._blame(diagnosis, arrays, enough.words, target, step)
        accurate = jax.tree.unflatten(tree, list(map(rounded_like, results, truth.references)))
        accurate = jax.tree.map(placed_like, accurate, value)
        # Saving must not need the other processes, which may not be saving too.
        arrays_out = jax.tree.leaves(value)
        local = local_copy((value, accurate)) if any(map(spans_processes, arrays_out)) else None
        placement = placement_of(arrays_out, inputs)
        paths = tuple(self._results[i].path for i in differing)
        return Report(
            value, accurate, tuple(outputs.values()), name, paths, diagnosis, placement, local
        )

    def _leaves(self, results: Sequence[Any], truth: Truth) -> dict[int, Leaf]:
        bits = precision(FLOAT64) * truth.words
        return {
            i: Leaf(
                self._results[i].path,
                np.dtype(x.dtype),
                terms_of(x),
                reference_terms(exact),
                bits,
                noise,
            )
            for i, (x, exact, noise) in enumerate(
                zip(results, truth.references, truth.noise, strict=True)
            )
            if is_inexact(x.dtype)
        }

    def _conditioning(
        self,
        arrays: Any,
        truth: Truth,
        leaves: dict[int, Leaf],
        lost: dict[int, Output],
        overall: float,
        elementwise: bool,
    ) -> dict[str, Any]:
        """What the worst leaf would keep if only the inputs were off, by their own rounding."""
        worst = max(lost, key=lambda i: lost[i]._severity)
        moved = self._referee.run(truth.words, arrays, move_inputs=True)[worst]
        digits = digits_of(reference_terms(moved), leaves[worst], lost[worst], overall, elementwise)
        is_finite = math.isfinite(lost[worst].max_abs_error)
        return {
            "input_digits": digits,
            "ill_conditioned": is_finite and digits < lost[worst].digits + 0.5,
        }

    def _blame(
        self, diagnosis: Diagnosis, arrays: Any, words: int, target: Target, step: Any
    ) -> Diagnosis:
        if words not in self._inquiries:
            step("listing the sites", 0.2)
            self._inquiries[words] = Inquiry(self._subject, words, arrays)
        found = self._inquiries[words].run(arrays, target, step)
        locations = [item.location for items in found.values() for item in items]
        return replace(diagnosis, sources=sources_of(locations), **found)


class Programs:
    """The programs of one function, by jaxpr: JAX's own cache decides what is a new call."""

    def __init__(self) -> None:
        self._by_jaxpr: dict[Any, Program] = {}

    def get(self, jaxpr: Any, value: Any) -> Program:
        if jaxpr not in self._by_jaxpr:
            self._by_jaxpr[jaxpr] = Program(jaxpr, value)
        return self._by_jaxpr[jaxpr]


def uses_refs(jaxpr: Any) -> bool:
    """Whether `jaxpr` takes or closes over a mutable array."""
    variables = (*jaxpr.jaxpr.constvars, *jaxpr.jaxpr.invars)
    return any(isinstance(v.aval, jax.ref.AbstractRef) for v in variables)


def results_of(value: Any) -> list[Any]:
    """The leaves of `value`, counting a `DoubleDouble` as one."""
    return jax.tree.leaves(value, is_leaf=_is_multiword)


def terms_of(result: Any) -> tuple[np.ndarray, ...]:
    return widen(_words(result))


def rounded_like(result: Any, exact: Sequence[Any]) -> Any:
    """The reference, rounded once to the type of `result`."""
    if not is_inexact(result.dtype):
        return exact[0]
    with wide_context():
        if not _is_multiword(result):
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


_round = jax.jit(from_float64, static_argnums=1)


def _returning_words(jaxpr: Any, results: Any) -> Any:
    """`jaxpr`, returning the words of each `DoubleDouble` in place of its packed leaves."""

    def unpacked(*inputs: Any) -> list[tuple[Any, ...]]:
        return [_words(result) for result in results.unflatten(jaxpr_as_fun(jaxpr)(*inputs))]

    return jax.make_jaxpr(unpacked)(*jaxpr.in_avals)
