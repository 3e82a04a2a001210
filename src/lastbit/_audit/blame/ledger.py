"""The records of the shadow run, a row for each site, and their way out of control flow."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._audit.blame.observation import COLUMNS, merge
from lastbit._interpreter.notes import Notes
from lastbit._interpreter.sites import Site

T = TypeVar("T")
Key = tuple[int, ...]

_MOMENTS = 96  # at which a loop's error is kept: four for each doubling of its steps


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
        self._pages: list[dict[int, Array]] = [{}]
        self._histories: dict[Key, Array] = {}

    def finish(self) -> tuple[Array, list[Array]]:
        """A row for each site; and for each outermost loop, pairs of a step and its error."""
        table, histories = self._table((), self._pages.pop()), list(self._histories.values())
        self._histories = {}
        return table, histories

    def write(self, site: Site, row: Array) -> None:
        if site.key not in self.numbers:
            self.numbers[site.key] = len(self.sites)
            self.sites.append(site)
        self._write(self.numbers[site.key], row)

    def _write(self, number: int, row: Array) -> None:
        page = self._pages[-1]
        page[number] = merge(page[number], row) if number in page else row

    def _table(self, key: Key, page: dict[int, Array]) -> Array:
        nothing = jnp.zeros(COLUMNS)
        rows = [page.get(number, nothing) for number in self._inside.get(key, ())]
        return jnp.stack(rows) if rows else jnp.zeros((0, COLUMNS))

    def blank(self, site: Site) -> Any:
        notes = {"table": jnp.zeros((len(self._inside.get(site.key, ())), COLUMNS))}
        if site.name in ("scan", "while") and len(self._pages) == 1:
            notes |= {"steps": jnp.zeros(()), "history": jnp.zeros((_MOMENTS, 2))}
        return notes

    def collect(self, site: Site, notes: Any, body: Callable[[], T]) -> tuple[T, Any]:
        self._pages.append({})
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
            for row, number in enumerate(self._inside.get(site.key, ())):
                self._write(number, table[row])
        if "history" in notes:
            self.loops[site.key], self._histories[site.key] = site, notes["history"]
