"""One function on its arguments: flat enough for any backend, and with its reference."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.widened import Widened
from lastbit._audit.calls import require_concrete
from lastbit._engine.subject import Subject, compiled
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.control import CONTROL
from lastbit._interpreter.movement import IDENTITIES, MOVES
from lastbit._interpreter.sites import sites_of
from lastbit._reference.leaves import reference_terms
from lastbit._reference.movement import Result
from lastbit._reference.reference import ReferenceProgram, words_needed
from lastbit._reference.widening import settled
from lastbit._words import Words

_DOES_NOT_COMPUTE = (
    frozenset(CONTROL) - {"scan", "while"} | IDENTITIES | MOVES | {"convert_element_type"}
)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


def _as_data(x: Any) -> Any:
    return jax.random.key_data(x) if _is_key(x) else x


class Trial:
    def __init__(self, fun: Callable[..., Any], args: Sequence[Any]) -> None:
        shape, values = ArgumentSplitter(fun).split(args, {})
        require_concrete(values)
        self.inputs = list(map(_as_data, values))
        kinds = [jax.random.key_impl(x) if _is_key(x) else None for x in values]

        def whole(*inputs: Any) -> Any:
            pairs = zip(inputs, kinds, strict=True)
            values = [jax.random.wrap_key_data(x, impl=k) if k else x for x, k in pairs]
            return jax.tree.map(_as_data, shape.flat(fun)(*values))

        with _compat.tracing_literals():
            self._jaxpr, like = jax.make_jaxpr(whole, return_shape=True)(*self.inputs)
        self.flat = lambda *inputs: jax.tree.leaves(whole(*inputs))
        leaves, self.structure = jax.tree.flatten_with_path(like)
        self.paths = [jax.tree_util.keystr(path) for path, _ in leaves]
        self.types = [leaf for _, leaf in leaves]

    @cached_property
    def _computing(self) -> list[Any]:
        sites = (site for site in sites_of(self._jaxpr) if site.name not in _DOES_NOT_COMPUTE)
        return [site for site in sites if any(map(has_float_dtype, site.in_avals + site.out_avals))]

    @property
    def is_pointwise(self) -> bool:
        """Whether it is one elementwise operation, each of whose results should be accurate."""
        return len(self._computing) < 2 and all(
            _compat.is_elementwise(s.equation) for s in self._computing
        )

    @property
    def has_floats(self) -> bool:
        return any(map(has_float_dtype, [*self._jaxpr.in_avals, *self.types])) or bool(
            self._computing
        )

    def reference(self, checked: bool) -> tuple[list[Any], str]:
        """Each float result as float64 terms, or an integer one; and why it is not trusted.

        Unless `checked`, it is one run at twice the width: enough for a single primitive.
        """
        subject = Subject(self._jaxpr)
        arrays = subject.traced_arrays(list(map(np.asarray, self.inputs)))
        if checked:
            results = [Result(p, t.dtype, 1) for p, t in zip(self.paths, self.types, strict=True)]
            truth = settled(ReferenceProgram(subject, results), arrays, elementwise=None)
            values, doubt = [words[0] for words in truth.references], truth.doubt
        else:
            wide = Widened.reference(words_needed(subject.jaxpr))
            run = compiled(lambda *xs: subject.interpret(wide, list(map(wide.enter, xs))))
            values, doubt = run(*arrays), ""
        return [
            reference_terms([x]) if isinstance(x, Words) else np.asarray(x) for x in values
        ], doubt
