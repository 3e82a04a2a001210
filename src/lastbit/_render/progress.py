"""A progress bar on standard error, for audits that take long enough to need one."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from lastbit._text import printable

if TYPE_CHECKING:
    from rich.text import Text

Step = Callable[[str, float], None]

_DELAY = 1.0  # seconds before the bar appears
_REFRESH = 0.1
_CELLS = 20
_showing = threading.Lock()  # audits may nest or run in threads, and there is one line


@contextlib.contextmanager
def progress(name: str, verb: str = "auditing") -> Iterator[Step]:
    """Yields `step(description, fraction)`: what starts now, and how much is done, from 0 to 1."""
    if not _on_terminal() or not _showing.acquire(blocking=False):
        yield lambda description, fraction: None
        return
    bar = _Bar(f"{verb} {name}")
    try:
        bar.start()
        yield bar.step
    finally:
        bar.finish()
        _showing.release()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # a script may remove or close it
        return False


class _Bar(threading.Thread):
    """Draws from a thread of its own, since one compilation can hold the audit for a minute."""

    def __init__(self, name: str) -> None:
        super().__init__(name="lastbit progress", daemon=True)
        self._label = name
        self._state = "", 0.0
        self._done = threading.Event()

    def step(self, description: str, fraction: float) -> None:
        self._state = description, fraction

    def finish(self) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        started = time.monotonic()
        if self._done.wait(_DELAY):
            return
        from rich.console import Console

        console = Console(file=sys.stderr)
        if console.is_dumb_terminal or console.legacy_windows:
            return
        with contextlib.suppress(OSError, ValueError):  # a closed terminal must not end the audit
            while not self._done.is_set():
                with console.capture() as frame:
                    line = self._line(time.monotonic() - started, console.options.ascii_only)
                    console.print(line, end="", no_wrap=True, overflow="crop")
                _draw_below(console.file, frame.get())
                self._done.wait(_REFRESH)
            _draw_below(console.file, "")

    def _line(self, seconds: float, ascii_only: bool) -> "Text":
        from rich.text import Text

        description, fraction = self._state
        filled = round(_CELLS * min(max(0.0, fraction), 1.0))
        done, left = "#-" if ascii_only else "━─"
        return Text.assemble(
            (done * filled, "cyan"),
            (left * (_CELLS - filled), "dim"),
            printable(f" {seconds:.0f} s  {self._label}  {description}"),
        )


def _draw_below(terminal: IO[str], text: str) -> None:
    """Write under the cursor and go back, so that a script's unfinished line stays as it is."""
    # Down and up first: at the bottom, scrolling would move the saved position.
    terminal.write(f"\x1bD\x1bM\x1b7\x1bD\r\x1b[2K{text}\x1b8")
    terminal.flush()
