"""Running a program as if its integers could not wrap.

Each integer is held as the program has it, and as its true value in float64. Sums and products are
right modulo a power of two, so a true value that is back in range is the program's own again.
Operations on bits and remainders read the program's value, and so forgive a wrap.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit._engine import kernels
from lastbit._engine.arrays import anywhere
from lastbit._engine.blocks import Block, Node
from lastbit._engine.cache import Kernel, cached
from lastbit._engine.replay import Replay
from lastbit._engine.values import terms_of
from lastbit._engine.walk import Lanes
from lastbit._formats import FLOAT64, is_complex
from lastbit._interpreter import movement
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._words import Words

MODULAR = frozenset(
    """
    add conv_general_dilated cumprod cumsum dot_general integer_pow mul neg psum psum_invariant
    reduce_prod reduce_sum reduce_window_sum scatter-add square sub
    """.split()
)
_ORDERED = frozenset(
    """
    abs argmax argmin clamp convert_element_type cummax cummin div eq ge gt le lt max min ne
    reduce_max reduce_min sign sort top_k
    """.split()
)
# The operands that are no indices.
_DATA = {
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "gather": slice(1),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}


class Whole(NamedTuple):
    low: Any
    true: Any


def is_integer(x: Any) -> bool:
    return isinstance(getattr(x, "dtype", None), np.dtype) and jnp.issubdtype(x.dtype, np.integer)


def low_of(x: Any) -> Any:
    return x.low if type(x) is Whole else x


def true_of(x: Any) -> Any:
    return x.true if type(x) is Whole else x


@anywhere
def _as_float(xp: Any, x: Any) -> Any:
    return x.astype(FLOAT64)


def data_positions(site: Site) -> range:
    return range(len(site.in_avals))[_DATA.get(site.name, slice(None))]


def _in_floats(kernel: Kernel, operands: list[Any]) -> list[Any]:
    site, params = kernel.site, kernel.site.params
    if site.name == "convert_element_type":
        return [jnp.trunc(terms_of(operands[0])[0].real)]
    if site.name == "scatter-add":
        x, indices, terms = operands
        return [
            lax.scatter_add(x, indices, terms, params["dimension_numbers"], mode=params["mode"])
        ]
    untyped = dict.fromkeys(params.keys() & {"out_dtype", "preferred_element_type"})
    results = kernels.call_of(kernel, operands, Plain()).bind(*operands, **untyped)
    return [jnp.trunc(results[0])] if site.name == "div" else results


@cached()
def _unwrapped(kernel: Kernel, given: Any, is_free: Any, *, held_in: Any) -> list[Any]:
    """A site that is not free wraps as the program does, unless an operand is already outside."""
    (operands, lows), site = given, kernel.site
    data = [i for i in data_positions(site) if is_integer(site.in_avals[i])]
    trues = list(map(low_of, operands))
    is_outside: Any = False
    for i in data:
        trues[i] = true_of(operands[i]).astype(FLOAT64)
        is_outside |= (trues[i] != low_of(operands[i]).astype(FLOAT64)).any()
    results: list[Any] = []
    for low, true in zip(lows, _in_floats(kernel, trues), strict=True):
        if not is_integer(low):
            results.append(jnp.where(is_outside, true, low))
            continue
        if site.name not in MODULAR and not movement.moves(site):
            low = jnp.where(is_outside, true.astype(np.int64).astype(low.dtype), low)
        info, true = jnp.iinfo(low.dtype), true.astype(FLOAT64)
        leaves = (is_free | is_outside) & ((true < float(info.min)) | (true > float(info.max)))
        if held_in is not None and is_integer(np.empty(0, held_in)):
            true = jnp.where(abs(true) <= float(np.iinfo(held_in).max), true, np.nan)
        true = jnp.where(leaves, true, low.astype(FLOAT64))
        if held_in is not None and not is_integer(np.empty(0, held_in)) and site.name in MODULAR:
            true = jnp.where(is_free | leaves, true.astype(held_in).astype(FLOAT64), true)
        results.append(Whole(low, true))
    return results


@anywhere
def _as_cast(xp: Any, terms: Any, x: Whole) -> list[Any]:
    is_outside = x.true != x.low.astype(FLOAT64)
    return [xp.where(is_outside, 0 if i else x.true, term) for i, term in enumerate(terms)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unwrapping(Lanes):
    """
    Attributes:
        inner: it runs the floats.
        free: for each node, by its index, whether its results may leave their dtype's range.
        held_in: the dtype that holds such results, if not float64.
    """

    inner: Replay
    free: Any
    held_in: np.dtype | None = jax.tree.static(default=None)

    def slots(self, block: Block) -> list[Any]:
        return self.inner.slots(block)

    def carried(self, x: Any, dtype: np.dtype) -> Any:
        return self.inner.carried(x, dtype)

    def decision(self, x: Any) -> Any:
        return Whole(x, _as_float(x)) if is_integer(x) else x

    def choice(self, x: Any) -> Any:
        return low_of(x)

    def move(self, node: Node, operands: list[Any]) -> list[Any]:
        if node.kernel.move:
            return self.inner.move(node, operands)
        results, name = self.inner.move(node, list(map(low_of, operands))), node.site.name
        is_known = name in MODULAR | _ORDERED or movement.moves(node.site)
        data = [node.site.in_avals[i] for i in data_positions(node.site)]
        if not is_known or not data or not all(map(is_integer, data)):
            return results
        if name == "convert_element_type" and not is_integer(results[0]):
            return results
        return self._with_true_values(node, operands, results)

    def compute(self, node: Node, operands: list[Any]) -> list[Any]:
        results = self.inner.compute(node, list(map(low_of, operands)))
        if node.site.name != "convert_element_type":
            return results
        if is_integer(results[0]) and not is_complex(operands[0].dtype):
            return self._with_true_values(node, operands, results)
        if type(operands[0]) is not Whole:
            return results
        terms = _as_cast(terms_of(results[0]), operands[0])
        return [Words(terms, results[0].count)] if isinstance(results[0], Words) else terms

    def _with_true_values(self, node: Node, operands: list[Any], lows: list[Any]) -> list[Any]:
        given, is_free = (operands, lows), self.free[node.index]
        results: list[Any] = _unwrapped(node.kernel, given, is_free, held_in=self.held_in)
        return results
