"""A traced function with its compiled reference."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from lastbit._audit.leaves import Leaf, total, widen
from lastbit._audit.measure import measure
from lastbit._audit.report import Report
from lastbit._formats import FLOAT64, is_inexact, precision
from lastbit._transforms.number import DoubleDouble
from lastbit._transforms.reference import reference
from lastbit._words import Words
from lastbit._words.subnormals import from_float64


def _is_multiword(x: Any) -> bool:
    return isinstance(x, DoubleDouble)


def _words(result: Any) -> tuple[Any, ...]:
    return tuple(result.words) if _is_multiword(result) else (result,)


class Program:
    """Computes references for the calls of one jaxpr. `value` is the result of any such call."""

    def __init__(self, jaxpr: Any, value: Any) -> None:
        if uses_refs(jaxpr):
            raise TypeError("Cannot audit a function that uses a mutable jax.Ref: it runs twice.")
        self._dtypes = [aval.dtype for aval in jaxpr.in_avals]
        results = jax.tree.leaves(value, is_leaf=_is_multiword)
        self._widths = [len(_words(result)) for result in results]
        if any(map(_is_multiword, results)):
            jaxpr = _returning_words(jaxpr, jax.tree.structure(results))
        self._run = reference(jaxpr)

    def references(self, inputs: Sequence[Any]) -> list[list[Any]]:
        """For each result, the reference of each of its words."""
        flat = iter(self._run(*inputs))
        return [[next(flat) for _ in range(width)] for width in self._widths]

    def as_traced(self, inputs: Sequence[Any]) -> list[Any]:
        """The inputs that the function really saw: `jax.jit` narrows them when x64 is off."""
        return [
            x if getattr(x, "dtype", None) == dtype else np.asarray(x).astype(dtype)
            for x, dtype in zip(inputs, self._dtypes, strict=True)
        ]

    def report(self, name: str, inputs: Sequence[Any], value: Any, elementwise: bool) -> Report:
        """The audit of the call that took the flat `inputs` and returned `value`."""
        results, tree = jax.tree.flatten_with_path(value, is_leaf=_is_multiword)
        references = self.references(self.as_traced(inputs))
        leaves, differing, accurate = [], [], []
        for (keys, result), exact in zip(results, references, strict=True):
            path = jax.tree_util.keystr(keys)
            accurate.append(rounded_like(result, exact))
            if is_inexact(result.dtype):
                leaves.append(make_leaf(path, result, exact))
            elif not _identical(result, exact[0]):
                differing.append(path)
        outputs = measure(leaves, elementwise)
        return Report(value, jax.tree.unflatten(tree, accurate), outputs, name, tuple(differing))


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


def make_leaf(path: str, result: Any, exact: Sequence[Words]) -> Leaf:
    bits = precision(FLOAT64) * exact[0].count
    return Leaf(path, np.dtype(result.dtype), terms_of(result), reference_terms(exact), bits)


def terms_of(result: Any) -> tuple[np.ndarray, ...]:
    return widen(_words(result))


def reference_terms(exact: Sequence[Words]) -> tuple[np.ndarray, ...]:
    """The terms of a reference, the first of which is within rounding of their sum."""
    terms = widen([part for word in exact for part in word.parts])
    if len(exact) == 1:
        return terms
    with np.errstate(all="ignore"):
        head = total(terms)
        negated = np.where(np.isfinite(head), -head, 0)
    return (head, negated, *terms)


def rounded_like(result: Any, exact: Sequence[Any]) -> Any:
    """The reference, rounded once to the type of `result`."""
    if not is_inexact(result.dtype):
        return exact[0]
    with jax.enable_x64(True):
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


def _identical(a: Any, b: Any) -> bool:
    if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return a.dtype == jax.dtypes.float0 or np.array_equal(a, b)
