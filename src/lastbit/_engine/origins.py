"""Following each NaN and infinity, element by element, from the site that made it.

Such an element has a *tag*, which names two nodes. Its *root* made it from finite operands, or
made the infinity that it grew from. Its *maker* is where that became a NaN, or was first multiplied
by zero. A tag moves with its element, so it ends where the program discards that element.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._engine import kernels
from lastbit._engine.arrays import anywhere
from lastbit._engine.blocks import Block, Node
from lastbit._engine.cache import Kernel, cached
from lastbit._engine.deadline import Deadline
from lastbit._engine.replay import Replay
from lastbit._engine.shards import to_host
from lastbit._engine.walk import Lanes, Steps, Walk
from lastbit._interpreter.arithmetic import has_float_dtype

# A tag is 0, or the float64 `(2 * root + is_nan) * _BASE + maker`, where `is_nan` is of what the
# root made. Nodes count from 2 there, and then the inputs. A constant has 1, until a site uses it.
_BASE = 2.0**25
_CLAIMED = 4 * _BASE  # the least tag of a node


class Tagged(NamedTuple):
    value: Any
    tags: Any


class Origin(NamedTuple):
    """Indices of nodes. One past them stands for the first input, and -1 for a constant."""

    root: int
    maker: int
    began_as_nan: bool

    @classmethod
    def of(cls, tag: float) -> "Origin":
        high, maker = divmod(int(tag), int(_BASE))
        return cls(high // 2 - 2, maker - 2, bool(high % 2))

    @property
    def scenes(self) -> tuple[tuple[int, bool], tuple[int, bool]]:
        """The keys of the root's and of the maker's."""
        is_nan = self.began_as_nan or self.maker != self.root
        return (self.root, self.began_as_nan), (self.maker, is_nan)


def _own_tag(index: int) -> np.float64:
    """For an infinity. That of a NaN is `_BASE` more."""
    return np.float64((index + 2) * (2 * _BASE + 1))


def value_of(x: Any) -> Any:
    return x.value if type(x) is Tagged else x


@anywhere
def _all_finite(xp: Any, x: Any) -> Any:
    return xp.isfinite(x).all()


def is_finite(x: Any) -> bool:
    return not has_float_dtype(x) or bool(to_host(_all_finite(x)))


@anywhere
def _fresh_tags(xp: Any, x: Any, tag: Any) -> Any:
    return xp.where(xp.isfinite(x), 0.0, tag + _BASE * xp.isnan(x))


def _tags_of(x: Any) -> Any:
    return x.tags if type(x) is Tagged else _fresh_tags(x, _own_tag(-1))


@cached()
def _passed_on(kernel: Kernel, given: Any, own: Any) -> list[Any]:
    """The tags of a site's results. Unless it is elementwise, any operand may reach any result."""
    (values, tags, results), site = given, kernel.site
    axes = site.params.get("axes") if site.name.startswith("reduce_") and len(values) == 1 else None
    nan = infinite = jnp.zeros(())
    for x, tag in (pair for pair in zip(values, tags, strict=True) if pair[1] is not None):
        both = [jnp.where(jnp.isnan(x) == is_nan, tag, 0) for is_nan in (True, False)]
        if not _compat.is_elementwise(site.equation):
            both = [part.max(axes, initial=0) for part in both]
        if kernel.devices and not _compat.is_elementwise(site.equation) and not axes:
            both = lax.pmax(both, kernel.devices.axes)
        nan, infinite = jnp.maximum(nan, both[0]), jnp.maximum(infinite, both[1])
    nan = jnp.where((0 < nan) & (nan < _CLAIMED), own + _BASE, nan)
    infinite = jnp.where((0 < infinite) & (infinite < _CLAIMED), own, infinite)
    grown = jnp.floor(infinite / _BASE) * _BASE + own % _BASE
    if site.name in ("mul", "div"):
        is_first = (nan > 0) & (jnp.floor(nan / (2 * _BASE)) == nan % _BASE)
        is_first &= (values[0] == 0) | (values[1] == 0)
        nan = jnp.where(is_first, jnp.floor(nan / _BASE) * _BASE + own % _BASE, nan)

    def tagged(x: Any) -> Any:
        tag = jnp.where(infinite > 0, jnp.where(jnp.isnan(x), grown, infinite), _fresh_tags(x, own))
        return jnp.where(jnp.isfinite(x), 0, jnp.where(nan > 0, nan, tag))

    return list(map(tagged, results))


@anywhere
def _claimed(xp: Any, x: Any, tags: Any, own: Any) -> Any:
    """A gather fills the tags as it does the values."""
    is_known = xp.isfinite(tags) & (tags >= _CLAIMED)
    return xp.where(xp.isfinite(x), 0.0, xp.where(is_known, tags, own + _BASE * xp.isnan(x)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tagging(Lanes):
    """The values are those of a replay in one word. A float with no tags is finite."""

    inner: Replay

    def slots(self, block: Block) -> list[Any]:
        with jax.core.eval_context():
            return [x if x is None else tagged(x, -1) for x in self.inner.slots(block)]

    def carried(self, x: Any, dtype: np.dtype) -> Any:
        return Tagged(self.inner.carried(value_of(x), dtype), _tags_of(x))

    def move(self, node: Node, operands: list[Any]) -> list[Any]:
        results = self.inner.move(node, list(map(value_of, operands)))
        may_fill = node.site.name == "gather" and node.floats[0]
        if Tagged not in map(type, operands) and not may_fill:
            return results
        given = [_tags_of(x) if has_float_dtype(value_of(x)) else x for x in operands]
        tags = kernels.move(node.kernel, given, words=1)
        rows = zip(results, tags, strict=True)
        return [Tagged(x, _claimed(x, tag, _own_tag(node.index))) for x, tag in rows]

    def compute(self, node: Node, operands: list[Any]) -> list[Any]:
        results = self.inner.compute(node, list(map(value_of, operands)))
        floats = [x for x, is_float in zip(results, node.floats, strict=True) if is_float]
        if not floats or (not _compat.is_tracing() and all(map(is_finite, floats))):
            return results
        given = list(map(value_of, operands)), [getattr(x, "tags", None) for x in operands], floats
        tags = iter(_passed_on(node.kernel, given, _own_tag(node.index)))
        pairs = zip(results, node.floats, strict=True)
        return [Tagged(x, next(tags)) if is_float else x for x, is_float in pairs]


def tagged(x: Any, index: int) -> Any:
    """An input or a constant."""
    return x if is_finite(x) else Tagged(x, _fresh_tags(x, _own_tag(index)))


def origins_in(values: Sequence[Any], are_nans: bool | None = None) -> list[Origin]:
    """Those of the NaNs, of the infinities, or of both; the commonest first."""
    found = [np.zeros(0)]
    for x in (x for x in values if type(x) is Tagged):
        tags = to_host(x.tags)
        found.append(
            tags.ravel() if are_nans is None else tags[np.isnan(to_host(x.value)) == are_nans]
        )
    tags, counts = np.unique(np.concatenate([x[x > 0] for x in found]), return_counts=True)
    return list(map(Origin.of, tags[np.argsort(-counts, kind="stable")]))


class Scene(NamedTuple):
    """The first run in which a node made a NaN, or an infinity, and one such element.

    An elementwise node keeps that element of each operand, and any other keeps them whole.
    """

    operands: list[Any]
    result: float
    iteration: int | None


class Witness(Walk):
    """It keeps a `Scene` for each root and maker, by its index and whether it made a NaN.

    After compiled steps whose results have new tags, it bisects for the step that made them, and
    takes that one again site by site.
    """

    def __init__(self, lanes: Tagging, deadline: Deadline) -> None:
        super().__init__(lanes, deadline)
        self.scenes: dict[tuple[int, bool], Scene] = {}
        self._sought: set[tuple[int, bool]] = set()
        self._iterations: list[int] = []

    def run(self, node: Node, operands: list[Any]) -> list[Any]:
        results = super().run(node, operands)
        if node.blocks:  # which may hand on a constant of theirs
            own = _own_tag(node.index)
            return [Tagged(x.value, _claimed(*x, own)) if type(x) is Tagged else x for x in results]
        for is_nan in (True, False) if node.index >= 0 else ():
            for x in results:
                if type(x) is Tagged and (node.index, is_nan) not in self.scenes:
                    self._see(node, operands, x, is_nan)
        return results

    def _see(self, node: Node, operands: list[Any], result: Tagged, is_nan: bool) -> None:
        at = int(to_host(_first_made(result, np.float64(node.index + 2), is_nan=is_nan)))
        if at < 0:
            return
        values, shape = list(map(value_of, operands)), result.value.shape

        def element(x: Any) -> Any:
            x = to_host(x)
            x = np.broadcast_to(x.reshape(x.shape + (1,) * (len(shape) - x.ndim)), shape)
            return x[np.unravel_index(at, shape)].item()

        is_special = (_compat.rule_name(node.site.equation) or "").startswith("fitted")
        if _compat.is_elementwise(node.site.equation) or is_special:
            values = list(map(element, values))
        iteration = self._iterations[0] if self._iterations else None
        self.scenes[node.index, is_nan] = Scene(values, element(result.value), iteration)

    def step(self, steps: Steps) -> Steps:
        self._iterations.append(int(steps.row(steps.done)))
        try:
            return super().step(steps)
        finally:
            self._iterations.pop()

    def joined(self, parts: Sequence[Any], axis: Any) -> Any:
        if Tagged in map(type, parts):
            parts = [Tagged(value_of(x), _tags_of(x)) for x in parts]
        return super().joined(parts, axis)

    def rows(self, steps: Steps, outputs: list[Any]) -> list[Any]:
        return self.carried(outputs, steps.node.site.out_avals[steps.loop.carried :])

    def _unseen(self, steps: Steps) -> set[tuple[int, bool]]:
        inside = {node.index for node in steps.loop.body.every_node()}
        keys = {key for origin in origins_in(self.ended(steps)) for key in origin.scenes}
        return {key for key in keys if key[0] in inside} - self._sought - self.scenes.keys()

    def run_compiled(self, steps: Steps, stop: int, kept: int = 0) -> tuple[Steps, Any]:
        run = functools.partial(Walk.run_compiled, self)
        after, ring = run(steps, stop, kept)
        for key in sorted(self._unseen(after)):
            low, high = steps, after.done
            while key not in self.scenes and high - low.done > 1:
                start = low.at(low.done, low.carry, self.blank_stacks(low))
                middle, _ = run(start, (low.done + high) // 2)
                low, high = (low, middle.done) if key in self._unseen(middle) else (middle, high)
            if key not in self.scenes:
                self.step(low.at(low.done, low.carry))
            self._sought.add(key)
        return after, ring


@anywhere
def _first_made(xp: Any, x: Tagged, maker: Any, *, is_nan: bool) -> Any:
    """A flat index, or -1."""
    made = xp.append(((x.tags % _BASE == maker) & (xp.isnan(x.value) == is_nan)).ravel(), False)
    return xp.where(made.any(), made.argmax(), -1)
