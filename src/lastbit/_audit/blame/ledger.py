"""The records of the shadow run, a row for each site, and their way out of control flow."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._audit.blame.observation import COLUMNS, Sighting, merge, observe, observe_together
from lastbit._interpreter.notes import Notes
from lastbit._interpreter.sites import Site
from lastbit._words.fusion import fence

T = TypeVar("T")
Key = tuple[int, ...]

_MOMENTS = 96  # at which a loop's error is kept: four for each doubling of its steps


class _Page:
    """The rows of one body. They stay in blocks: XLA would copy a whole table's
    computation into each slice of it, at each level of control flow."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Sequence[int], Array]] = []
        self._small: dict[int, list[tuple[int, Sighting]]] = {}

    def write(self, number: int, sighting: Sighting) -> None:
        if sighting.is_small:
            self._small.setdefault(sighting.result[0].size, []).append((number, sighting))
        else:
            self.add([number], observe(sighting)[None])

    def add(self, numbers: Sequence[int], rows: Array) -> None:
        self._blocks.append((numbers, rows))

    def table(self, wanted: Sequence[int]) -> Array:
        """A row for each wanted site: all its runs merged, or zeros."""
        if not wanted:
            return jnp.zeros((0, COLUMNS))
        blocks = self._blocks + [
            ([number for number, _ in group], observe_together([s for _, s in group]))
            for group in self._small.values()
        ]
        places: dict[int, list[int]] = {number: [] for number in wanted}
        for place, number in enumerate((n for numbers, _ in blocks for n in numbers), 1):
            places.get(number, []).append(place)
        layers = list(itertools.zip_longest(*places.values(), fillvalue=0))
        if not layers:
            return jnp.zeros((len(wanted), COLUMNS))
        stored = fence(jnp.concatenate([jnp.zeros((1, COLUMNS)), *(rows for _, rows in blocks)]))
        return functools.reduce(merge, (stored[np.array(layer, np.int32)] for layer in layers))


class Ledger(Notes):
    """Numbers the sites as it meets them, so a first, abstract walk must come before a real one."""

    active = True

    def __init__(self, lost_in: Callable[[Any, Any], Array | None]) -> None:
        self._lost_in = lost_in
        self.sites: list[Site] = []
        self.numbers: dict[Key, int] = {}
        self.loops: dict[Key, Site] = {}
        self._inside: dict[Key, list[int]] = {}
        self.start()

    def start(self) -> None:
        self._inside = {}
        for key, number in self.numbers.items():
            for length in range(len(key)):
                self._inside.setdefault(key[:length], []).append(number)
        self._pages = [_Page()]
        self._histories: dict[Key, Array] = {}

    def finish(self) -> tuple[Array, list[Array]]:
        """A row for each site; and for each outermost loop, pairs of a step and its error."""
        table, histories = self._table((), self._pages.pop()), list(self._histories.values())
        self._histories = {}
        return table, histories

    def write(self, sighting: Sighting) -> None:
        site = sighting.site
        if site.key not in self.numbers:
            self.numbers[site.key] = len(self.sites)
            self.sites.append(site)
        self._pages[-1].write(self.numbers[site.key], sighting)

    def _table(self, key: Key, page: _Page) -> Array:
        return page.table(self._inside.get(key, ()))

    def blank(self, site: Site) -> Any:
        notes = {"table": jnp.zeros((len(self._inside.get(site.key, ())), COLUMNS))}
        if site.name in ("scan", "while") and len(self._pages) == 1:
            notes |= {"steps": jnp.zeros(()), "history": jnp.zeros((_MOMENTS, 2))}
        return notes

    def collect(self, site: Site, notes: Any, body: Callable[[], T]) -> tuple[T, Any]:
        self._pages.append(_Page())
        result = body()
        return result, notes | {
            "table": merge(notes["table"], self._table(site.key, self._pages.pop()))
        }

    def after_step(self, notes: Any, carry: Sequence[Any], avals: Sequence[Any]) -> Any:
        if "history" not in notes:
            return notes
        errors = [e for e in map(self._lost_in, carry, avals) if e is not None]
        steps = notes["steps"] + 1
        moment = jnp.minimum(4 * jnp.log2(steps), _MOMENTS - 1).astype(np.int32)
        entry = jnp.stack([steps, jnp.stack(errors).max() if errors else jnp.nan])
        return notes | {"steps": steps, "history": notes["history"].at[moment].set(entry)}

    def keep(self, site: Site, notes: Any, per_device: bool = False) -> None:
        for table in notes["table"] if per_device else [notes["table"]]:
            self._pages[-1].add(self._inside.get(site.key, ()), table)
        if "history" in notes:
            self.loops[site.key], self._histories[site.key] = site, notes["history"]
