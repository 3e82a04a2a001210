"""The multi-word number, and its packed form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._formats import FLOAT32, FLOAT64, complex_dtype, is_complex, real_dtype


@dataclass(frozen=True)
class Format:
    """`count` words of `dtype`."""

    dtype: np.dtype
    count: int

    @property
    def packs(self) -> bool:
        """Whether two words are stored as one complex number.

        XLA on CPU computes a chain once for each array that it must store, so a
        pair in one array takes half the time of a pair in two.
        """
        return self.count > 1 and self.dtype in (FLOAT32, FLOAT64)

    @property
    def leaf_dtype(self) -> np.dtype:
        return complex_dtype(self.dtype) if self.packs else self.dtype

    @property
    def leaf_count(self) -> int:
        return self.count // 2 if self.packs else self.count

    @property
    def real(self) -> "Format":
        return Format(real_dtype(self.dtype), self.count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Link:
    """A pair in a chain of sums and products.

    Such a chain waits on each result, and the care for infinities and signed zeros would double
    that wait. So it runs on the `unchecked` words, which are right wherever the number is finite,
    and NaN or infinite elsewhere. The special values follow beside it, from the true `head`.
    `near` is within a few ulps of the head, and is ready before it.
    """

    head: Array
    unchecked: tuple[Array, ...]
    near: Array | None = None


# `arithmetic` is written on `Words`, and so it is that module which supplies the operators.
OPERATORS: dict[str, Callable[[Any, Any], "Words"]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[["Words", Any], "Words"]:
    return lambda x, other: OPERATORS[name](other, x) if reflected else OPERATORS[name](x, other)


@jax.tree_util.register_pytree_node_class
class Words:
    """An array of unevaluated sums of `count` floats, largest first.

    Each word is the sum of itself and the next, rounded; an infinite or NaN head
    has a zero tail. `parts` may hold fewer than `count` words: the rest are known
    to be zero, and kernels skip them. A complex number has complex words.

    The operators are those of `arithmetic`; Python numbers enter at full width.
    `link` is the same number, for the next sum or product. It is no part of the pytree.
    """

    __slots__ = ("count", "link", "parts")
    __array_ufunc__ = None

    def __init__(self, parts: Sequence[Array], count: int, link: Link | None = None) -> None:
        self.parts, self.count, self.link = tuple(parts), count, link

    def tree_flatten(self) -> tuple[tuple[Array, ...], int]:
        return self.parts, self.count

    @classmethod
    def tree_unflatten(cls, count: int, parts: Sequence[Array]) -> "Words":
        return cls(parts, count)

    @property
    def head(self) -> Array:
        return self.parts[0]

    @property
    def dtype(self) -> np.dtype:
        return self.head.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.head.shape

    @property
    def format(self) -> Format:
        return Format(self.dtype, self.count)

    @property
    def is_complex(self) -> bool:
        return is_complex(self.dtype)

    @property
    def real(self) -> "Words":
        return self.map(jnp.real)

    @property
    def imag(self) -> "Words":
        return self.map(jnp.imag)

    def padded(self, length: int | None = None) -> tuple[Array, ...]:
        """The first `length` words (by default all), with the zero ones written out."""
        missing = (length or self.count) - len(self.parts)
        return self.parts + tuple(jnp.zeros_like(self.head) for _ in range(missing))

    def map(self, fun: Callable[[Array], Array]) -> "Words":
        """Apply `fun` to each word. It must be exact and keep zeros: a move, or a sign."""
        return Words([fun(part) for part in self.parts], self.count)

    def __getitem__(self, index: Any) -> "Words":
        return self.map(lambda part: part[index])

    def __neg__(self) -> "Words":
        return Words([*map(lax.neg, self.parts)], self.count, jax.tree.map(lax.neg, self.link))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)


def make_complex(real: Words, imag: Words) -> Words:
    length = max(len(real.parts), len(imag.parts))
    pairs = zip(real.padded(length), imag.padded(length), strict=True)
    return Words([lax.complex(*jnp.broadcast_arrays(*pair)) for pair in pairs], real.count)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Packed:
    leaves: list[Array]
    format: Format = jax.tree.static()


def to_leaves(x: Words) -> list[Array]:
    """The arrays that store `x`."""
    words = x.padded()
    if x.format.packs:
        return [lax.complex(words[i], words[i + 1]) for i in range(0, x.count, 2)]
    return list(words)


def from_leaves(leaves: Sequence[Array], format: Format) -> Words:
    if format.packs:
        leaves = [word for leaf in leaves for word in (lax.real(leaf), lax.imag(leaf))]
    return Words(leaves, format.count)


def tree_map(fun: Callable[..., Any], *trees: Any) -> Any:
    """`jax.tree.map`, with each `Words` as one leaf."""
    return jax.tree.map(fun, *trees, is_leaf=lambda x: isinstance(x, Words | Link | _Packed))


def pack(tree: Any) -> Any:
    """`tree` with each `Words` in its stored form, whose structure depends on its format alone."""
    return tree_map(lambda x: _Packed(to_leaves(x), x.format) if isinstance(x, Words) else x, tree)


def unpack(tree: Any) -> Any:
    return tree_map(
        lambda x: from_leaves(x.leaves, x.format) if isinstance(x, _Packed) else x, tree
    )


def move(fun: Callable[..., Any], *operands: Words) -> Any:
    """Apply a function that only moves elements (a slice, a stack, an update) to numbers.

    It runs on the stored form, so that XLA can update a loop's buffer in place.
    `fun` may return a pytree; any element that it makes up must be zero.
    """
    count, dtype = operands[0].count, operands[0].dtype
    if all(len(x.parts) == 1 for x in operands):
        return jax.tree.map(lambda head: Words([head], count), fun(*(x.head for x in operands)))
    moved = [fun(*leaves) for leaves in zip(*map(to_leaves, operands), strict=True)]
    return jax.tree.map(lambda *leaves: from_leaves(leaves, Format(dtype, count)), *moved)
