"""The progress of `lastbit conform` on standard error: a bar on a terminal, lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from lastbit._text import printable

_LOG_SECONDS = 15


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with the group of each new result."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(file=sys.stderr)
    if console.is_interactive:
        columns = (
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.description}", markup=False),
        )
        with bars.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("starting workers", total=total, completed=done)
            yield lambda group: bar.update(task, advance=1, description=printable(group))
        return
    started, logged = time.monotonic(), -float("inf")

    def advance(group: str) -> None:
        nonlocal done, logged
        done, now = done + 1, time.monotonic()
        if done == total or now - logged >= _LOG_SECONDS:
            logged = now
            line = f"{done}/{total} results, {now - started:.0f} s: {group}"
            print(printable(line), file=sys.stderr, flush=True)

    yield advance
