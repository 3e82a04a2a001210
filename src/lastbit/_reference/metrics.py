"""The user's own measure: `metric=` and `outputs=`."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._engine.arrays import anywhere
from lastbit._engine.shards import to_host
from lastbit._engine.subject import wide_context
from lastbit._formats import is_complex, is_inexact
from lastbit._reference.leaves import distance, reference_terms, sizes_of
from lastbit._reference.target import as_words
from lastbit._text import listed

_MOST_PATHS = 12


def log_softmax(xp: Any, logits: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


# Each gives a leaf's part of a numerator and of a denominator.
@anywhere
def _kl(xp: Any, value: Any, exact: Any) -> Any:
    log_q, log_p = (log_softmax(xp, reference_terms(x, xp)[0]) for x in (value, exact))
    terms = xp.where(log_p == -np.inf, 0, xp.exp(log_p) * (log_p - log_q))
    return xp.array([xp.maximum(terms.sum(), 0), math.prod(terms.shape[:-1])])


@anywhere
def _top1(xp: Any, value: Any, exact: Any) -> Any:
    found, true = (reference_terms(x, xp)[0] for x in (value, exact))
    differs = (found.argmax(-1) != true.argmax(-1)) | xp.isnan(found).any(-1)
    return xp.array([differs.sum(), differs.size], float)


@anywhere
def _squares(xp: Any, value: Any, exact: Any) -> Any:
    reference = reference_terms(exact, xp)
    parts = distance(reference_terms(value, xp), reference, xp), sizes_of(reference, xp)
    tops = [xp.maximum(x.max(initial=0), np.finfo(float).tiny) for x in parts]
    return xp.array(
        [top * xp.sqrt(((x / top) ** 2).sum()) for x, top in zip(parts, tops, strict=True)]
    )


_BUILT_IN = {"kl": _kl, "top1": _top1, "rms": _squares}
_ALLOWED = '"kl", "top1", "rms", or a function of (value, reference) that returns one real number'


@dataclass(frozen=True)
class Metric:
    given: str | Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.given) and not (
            isinstance(self.given, str) and self.given in _BUILT_IN
        ):
            raise ValueError(f"There is no metric {self.given!r}. Use {_ALLOWED}.")
        if inspect.isfunction(self.given):
            try:
                inspect.signature(self.given).bind(None, None)
            except TypeError as error:
                raise TypeError(f"The metric must take (value, reference): {error}.") from None

    @property
    def name(self) -> str:
        name = self.given if isinstance(self.given, str) else getattr(self.given, "__name__", "")
        return name if name.isidentifier() else "metric"

    def require_suited(self, results: Sequence[Any]) -> None:
        """`results` have the shapes and dtypes of the judged leaves."""
        floats = [x for x in results if is_inexact(x.dtype)]
        if isinstance(self.given, str) and not floats:
            raise ValueError(f'The metric "{self.given}" needs a float result, and there is none.')
        odd = [x for x in floats if not x.shape or not x.shape[-1] or is_complex(x.dtype)]
        if odd and self.given in ("kl", "top1"):
            raise ValueError(
                f'The metric "{self.given}" needs logits along the last axis, and a result is '
                f'{odd[0].dtype}{list(odd[0].shape)}. Pick the logits with outputs=, or use "rms".'
            )

    def __call__(self, tree: Any, values: Sequence[Any], references: Sequence[Any]) -> float:
        """Each of `values` and `references` is the words of a leaf of `tree`. NaN counts as inf."""
        with wide_context():
            if isinstance(self.given, str):
                found = self._built_in(self.given, values, references)
            else:
                found = self._of_user(self.given, tree, values, references)
        return math.inf if math.isnan(found) else found

    def _built_in(self, name: str, values: Sequence[Any], references: Sequence[Any]) -> float:
        parts = [
            to_host(_BUILT_IN[name](list(map(as_words, value)), exact)).tolist()
            for value, exact in zip(values, references, strict=True)
            if is_inexact(value[0].dtype)
        ]
        above, below = (
            math.hypot(*x) if name == "rms" else sum(x) for x in zip(*parts, strict=True)
        )
        return float(above / below if below else math.inf if above else 0.0)

    def _of_user(self, fun: Any, tree: Any, values: Any, references: Any) -> float:
        def leaf(words: Sequence[Any]) -> Any:
            if not is_inexact(words[0].dtype):
                return words[0]
            return reference_terms(list(map(as_words, words)), jnp)[0]

        found = fun(*(tree.unflatten(map(leaf, side)) for side in (values, references)))
        is_array = isinstance(found, jax.Array | np.ndarray | np.generic)
        if isinstance(found, int | float) or (is_array and not found.shape and np.isrealobj(found)):
            return float(found)
        what = f"{found.dtype}{list(found.shape)}" if is_array else type(found).__name__
        raise ValueError(f"The metric must return a scalar, and returned {what}. Use {_ALLOWED}.")


def metric_of(given: Any) -> Metric | None:
    return None if given is None else Metric(given)


def require_picker(outputs: Any) -> None:
    if outputs is not None and not callable(outputs):
        raise TypeError(
            "outputs must be a function that picks a part of the result, such as "
            f'lambda result: result["logits"], not {outputs!r}.'
        )


def picked(outputs: Callable[[Any], Any] | None, result: Any) -> Any:
    """The part of `result` to judge."""
    if outputs is None:
        return result
    paths = [f"result{jax.tree_util.keystr(path)}" for path, _ in jax.tree.leaves_with_path(result)]
    returned = "one array" if paths == ["result"] else listed(paths, _MOST_PATHS)
    choices = f"The function returns {returned}."
    try:
        part = outputs(result)
    except (LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"outputs raised {type(error).__name__}: {error}. {choices}") from error
    if not jax.tree.leaves(part):
        raise ValueError(f"outputs picked no array. {choices}")
    return part
