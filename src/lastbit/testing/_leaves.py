"""The leaves of two pytrees, side by side on the host, with nothing rounded."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._engine.shards import to_host
from lastbit._formats import is_inexact
from lastbit._reference.leaves import Terms, total, widen
from lastbit._transforms.number import DoubleDouble

__tracebackhide__ = __unittest = True


@dataclass(frozen=True)
class Leaf:
    """`dtype` is None for what is no number, such as None or a string."""

    source: Any
    dtype: Any
    shape: tuple[int, ...]
    words: tuple[np.ndarray, ...]

    @property
    def is_key(self) -> bool:
        return self.dtype is not None and jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and is_inexact(self.dtype)

    def terms(self) -> Terms:
        """Float64 or complex128 arrays that add up to the value, which the first is near."""
        head = self.words[0]
        if self.dtype == jax.dtypes.float0:
            return (np.zeros(self.shape),)
        if head.dtype == object:
            return _integer_terms(head.item())
        if head.dtype.kind in "iu" and head.itemsize == 8:
            low = head & head.dtype.type(0xFFFFFFFF)
            return _normalized(widen([head - low, low]))
        if head.dtype.type in (np.longdouble, np.clongdouble):
            (first,) = widen([head])
            return widen([first, np.where(np.isfinite(first), head - first, 0)])
        return _normalized(widen(self.words))

    def show(self, index: tuple[int, ...]) -> str:
        if isinstance(self.source, DoubleDouble):
            return str(self.source[index])
        element = self.words[0][index]
        return repr(float(element)) if self.is_float and self.dtype.itemsize < 4 else str(element)


def _integer_terms(value: int) -> Terms:
    rest = value - int(float(value))
    return (np.asarray(float(value)), *(_integer_terms(rest) if rest else ()))


def _normalized(terms: Terms) -> Terms:
    if len(terms) == 1:
        return terms
    head = total(terms)
    return (head, *(np.where(np.isfinite(head), term, 0) for term in (-head, *terms)))


def is_whole(x: Any) -> bool:
    return x is None or isinstance(x, DoubleDouble)


def leaf_of(x: Any) -> Leaf:
    if isinstance(x, DoubleDouble):
        return Leaf(x, np.dtype(x.dtype), x.shape, tuple(map(to_host, x.words)))
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return Leaf(x, x.dtype, x.shape, (to_host(jax.random.key_data(x)),))
    if isinstance(x, int) and not isinstance(x, bool):
        return Leaf(x, np.dtype("int64"), (), (np.asarray(x),))
    if isinstance(x, bool | float | complex) or hasattr(x, "__array__"):
        array = to_host(x)
        if array.dtype in (bool, jax.dtypes.float0) or jnp.issubdtype(array.dtype, jnp.number):
            return Leaf(x, array.dtype, array.shape, (array,))
    return Leaf(x, None, (), ())


def paired(actual: Any, expected: Any, err_msg: str = "") -> list[tuple[str, Leaf, Leaf]]:
    """Each leaf's path and its two values. It fails if the structures differ."""
    ours, our_tree = jax.tree.flatten_with_path(actual, is_leaf=is_whole)
    theirs, their_tree = jax.tree.flatten_with_path(expected, is_leaf=is_whole)
    if our_tree != their_tree:  # type: ignore[operator]
        lines = ["The structures differ.", f"  actual    {our_tree}", f"  expected  {their_tree}"]
        paths = [{jax.tree_util.keystr(keys) for keys, _ in side} for side in (ours, theirs)]
        for name, only in (("actual", paths[0] - paths[1]), ("expected", paths[1] - paths[0])):
            if only - {""}:
                lines.append(f"  only in {name}: {', '.join(sorted(only)[:5])}")
        fail(lines, err_msg)
    return [
        (f"actual{jax.tree_util.keystr(keys)}", leaf_of(a), leaf_of(e))
        for (keys, a), (_, e) in zip(ours, theirs, strict=True)
    ]


def fail(problems: list[str], err_msg: str = "") -> None:
    """Raise, if there are any `problems`."""
    if problems:
        raise AssertionError("\n".join([*problems, str(err_msg)] if err_msg else problems))
