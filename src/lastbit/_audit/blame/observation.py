"""What the shadow run keeps of a site: one row of numbers, and what the host makes of it.

A program has hundreds of sites, so each gets one elementwise pass and one reduction.
All arithmetic on the few numbers that are left waits for the host.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._audit.findings import Element
from lastbit._formats import FLOAT64, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site
from lastbit._words.error_free import from_bits, to_bits
from lastbit._words.fusion import fence

Compared = tuple[Array, ...]  # the program's value, the reference's head, and perhaps its tail

# A row: the worst element's rank, then three numbers each for it and its two operands;
# three extents each for the result and the operands; and the number of runs.
_ELEMENTS, _EXTENTS, COLUMNS = slice(1, 10), slice(10, 19), 20
_LOSES = 8  # the growth of an element's error that ranks it above those with larger errors
SMALL = 64  # elements
_GAP_BITS = (1 << 61) - 1


def merge(a: Array, b: Array) -> Array:
    """The row of a site that ran twice."""
    column = np.arange(COLUMNS)
    worse = jnp.where((b[..., :1] > a[..., :1]) | (a[..., -1:] == 0), b, a)
    others = jnp.where(column < _EXTENTS.stop, jnp.maximum(a, b), a + b)
    return jnp.where(column < _ELEMENTS.stop, worse, others)


def _gap(x: Compared) -> Array:
    """The absolute error: infinite for a NaN or an infinity that the other side lacks."""
    value, head, *rest = x
    gap = jnp.abs(value - head - rest[0] if rest else value - head)
    same = (value == head) | ((value != value) & (head != head))
    return jnp.where(gap < np.inf, gap, jnp.where(same, 0, np.inf))


def _finite_size(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < np.inf, jnp.abs(x), 0)


def normwise_error(x: Compared) -> Array:
    gap, size = _gap(x).max(), _finite_size(x[1]).max()
    return jnp.where(gap < size, gap / size, jnp.sign(gap))


def _real(x: Compared) -> Compared:
    if not jnp.iscomplexobj(x[1]):
        return x
    return jnp.abs(x[1]) + _gap(x), jnp.abs(x[1])


def _scan(rank: Array, gap: Array, shown: Sequence[Compared]) -> tuple[list[Any], list[Any]]:
    """The elements of `shown` with the highest rank and error; and the first one's extents."""
    key = from_bits(rank.astype(np.int64) << 61 | to_bits(gap) >> 2, FLOAT64)
    shown = [_real(x) for x in shown]
    carried = [key, *(jnp.broadcast_to(word, key.shape) for x in shown for word in x)]

    def better(a: Any, b: Any) -> Any:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (jnp.abs(a[2]) >= jnp.abs(b[2])))
        gaps = [from_bits(to_bits(x[-3]) & _GAP_BITS, FLOAT64) for x in (a, b)]
        small = [jnp.where(jnp.abs(x[-1]) > 0, jnp.abs(x[-1]), np.inf) for x in (a, b)]
        return [
            *(lax.select(first, x, y) for x, y in zip(a[:-3], b[:-3], strict=True)),
            jnp.maximum(*gaps),
            jnp.maximum(_finite_size(a[-2]), _finite_size(b[-2])),
            jnp.minimum(*small),
        ]

    operands = [*carried, key, carried[2], carried[2]]
    start = [np.float64(-1)] + [np.float64(0)] * (len(operands) - 1)
    key, *found, largest_gap, largest, smallest = lax.reduce(
        operands, start, better, range(key.ndim)
    )
    words, elements = iter(found), [key]
    for x in shown:
        elements += [next(words) if i < len(x) else 0.0 for i in range(3)]
    # A reduction of one element hands it back untouched.
    inverse = jnp.where(smallest == 0, 0, 1 / jnp.abs(smallest))
    return elements, [
        from_bits(to_bits(largest_gap) & _GAP_BITS, FLOAT64),
        _finite_size(largest),
        inverse,
    ]


def _joined(elements: Sequence[Any], extents: Sequence[Any]) -> Array:
    padded = [*elements, *[0.0] * (10 - len(elements)), *extents, *[0.0] * (9 - len(extents)), 1.0]
    return jnp.stack([jnp.asarray(x, float) for x in padded])


def _elementwise_row(
    operands: Sequence[Compared], result: Compared, inherited: Any, unit: Any
) -> Array:
    gap, size = _gap(result), jnp.abs(result[1])
    loses, is_new = gap > _LOSES * unit * size, gap == np.inf
    for x, counts in zip(operands, inherited, strict=True):
        if counts is not False:
            before = jnp.where(counts, _gap(x), 0)
            loses &= (before == 0) | (jnp.minimum(gap / size, 1) * jnp.abs(x[1]) > _LOSES * before)
            is_new &= before < np.inf
    return _joined(*_scan(jnp.where(is_new, 2, loses), gap, [result, *operands]))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _row(
    operands: list[Compared], result: Compared, inherited: Any, unit: float, elementwise: bool
) -> Array:
    if elementwise:
        return _elementwise_row(operands, result, inherited, unit)
    elements, extents = _scan(jnp.zeros(()), _gap(result), [result])
    for x in operands:
        of_operand, extent = _scan(jnp.zeros(()), _gap(x), [x])
        elements, extents = elements + of_operand[1:], extents + extent
    return _joined(elements, extents)


def shown_operands(site: Site) -> list[int]:
    """The positions of the operands that a row holds."""
    avals = site.in_avals
    return [i for i, aval in enumerate(avals) if has_float_dtype(aval) and math.prod(aval.shape)][
        :2
    ]


def _inherited(site: Site) -> tuple[bool, ...]:
    """Whose error was there before the site: what a constant loses is the site's doing."""
    atoms = [site.equation.invars[i] for i in shown_operands(site)]
    casts = site.name == "convert_element_type"
    return tuple(
        not isinstance(atom, Literal)
        and not (casts and atom.aval.weak_type and not atom.aval.shape)
        for atom in atoms
    )


def _unit(site: Site) -> float:
    floats = [aval.dtype for aval in site.out_avals if has_float_dtype(aval)]
    return 2.0 ** -precision(floats[0]) if floats else 0.0


@dataclass(frozen=True, eq=False)
class Sighting:
    """One run of a site."""

    site: Site
    operands: list[Compared]
    result: Compared

    @property
    def is_small(self) -> bool:
        """Whether to observe it along with others of its size."""
        words = [word for x in (self.result, *self.operands) for word in x]
        return (
            self.result[0].size <= SMALL
            and _compat.is_elementwise(self.site.equation)
            and not any(map(jnp.iscomplexobj, words))
        )


def observe(sighting: Sighting) -> Array:
    site, elementwise = sighting.site, _compat.is_elementwise(sighting.site.equation)
    row: Array = _row(
        sighting.operands, sighting.result, _inherited(site), _unit(site), elementwise
    )
    return row


def observe_together(sightings: Sequence[Sighting]) -> Array:
    """The rows of small sites of one size, for the compile time of one.

    XLA stores nothing of a small site, and computes all that leads to it anew for each
    column of its row. So the values are stored first.
    """
    size = sightings[0].result[0].size
    count = max(len(x) for s in sightings for x in (s.result, *s.operands))
    nothing = jnp.zeros(size)
    flat: dict[int, Array] = {}  # a result is the next site's operand, and is stored once
    places = np.zeros((len(sightings), 3, count), np.int32)
    inherited = np.zeros((len(sightings), 2), bool)
    numbers: dict[Any, int] = {}
    for i, s in enumerate(sightings):
        shape = s.result[0].shape
        inherited[i, : len(s.operands)] = _inherited(s.site)
        for j, x in enumerate((s.result, *s.operands)):
            for k, word in enumerate(x):
                places[i, j, k] = number = numbers.setdefault((id(word), shape), len(numbers) + 1)
                if number not in flat:
                    flat[number] = jnp.broadcast_to(word, shape).ravel()
    stored = fence(jnp.concatenate([nothing, *flat.values()])).reshape(-1, size)
    units = np.array([_unit(s.site) for s in sightings])
    rows: Array = _rows(stored[places], inherited, units)
    return rows


@jax.jit
@jax.vmap
def _rows(words: Array, inherited: Array, unit: Array) -> Array:
    result, *operands = map(tuple, words)
    return _elementwise_row(operands, result, inherited, unit)


@dataclass(frozen=True)
class Record:
    """A site's worst run. Errors are relative, and at most 1."""

    runs: int
    operands: tuple[Element, ...]
    operand_errors: tuple[float, ...]
    operand_sizes: tuple[float, ...]  # the largest magnitudes, unless the site is elementwise
    result: Element
    error_before: float  # at the worst element, or else normwise
    error_after: float
    error: float  # normwise
    gain: float  # by which the error grew: normwise, and at the worst element
    element_gain: float
    largest: float
    smallest: float


def _ratio(gap: float, size: float) -> float:
    return gap / size if gap < size else float(gap != 0)


def _element_error(value: float, head: float, rest: float) -> float:
    same = (value == head and not rest) or (math.isnan(value) and math.isnan(head))
    return 0.0 if same else _ratio(abs(value - head - rest), abs(head))


def _normwise(key: float, largest: float, _: float) -> float:
    return _ratio(float((np.float64(key).view(np.int64) << 2).view(np.float64)), largest)


def read(site: Site, row: np.ndarray) -> Record:
    count, elementwise = len(shown_operands(site)), _compat.is_elementwise(site.equation)
    result, *operands = row[_ELEMENTS].reshape(3, 3).tolist()[: count + 1]
    extent, *extents = row[_EXTENTS].reshape(3, 3).tolist()[: count + 1]
    errors = [_element_error(*x) for x in operands]
    counted = errors if elementwise else [_normwise(*x) for x in extents]
    before = max(
        (e for e, counts in zip(counted, _inherited(site), strict=True) if counts), default=0
    )
    error, here = _normwise(*extent), _element_error(*result)
    floor = max(before, _unit(site) or 1)
    shown = _ratio(abs(result[0] - result[1] - result[2]), extent[1]) if here else 0.0
    return Record(
        runs=int(row[-1]),
        operands=tuple(Element(*x[:2]) for x in operands),
        operand_errors=tuple(errors),
        operand_sizes=tuple(x[1] for x in extents),
        result=Element(*result[:2]),
        error_before=before,
        error_after=here if elementwise else error,
        error=error,
        gain=(shown if elementwise else error) / floor,
        element_gain=here / floor if elementwise else 0.0,
        largest=extent[1],
        smallest=1 / extent[2] if extent[2] else math.inf,
    )
