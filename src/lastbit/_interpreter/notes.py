"""How an observer's records get out of loops, branches and `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lastbit._interpreter.sites import Site

T = TypeVar("T")


class Notes:
    """Control flow carries a pytree of arrays for its observer. This one takes no notes."""

    active = False

    def blank(self, site: Site) -> Any:
        """The notes of a body of `site` that has not run."""
        return ()

    def collect(self, site: Site, notes: Any, body: Callable[[], T]) -> tuple[T, Any]:
        """The result of `body`, and `notes` with what was noted while it ran."""
        return body(), notes

    def after_step(self, notes: Any, carry: Sequence[Any], avals: Sequence[Any]) -> Any:
        return notes

    def keep(self, site: Site, notes: Any, per_device: bool = False) -> None:
        """Take over the notes that came out of `site`."""
