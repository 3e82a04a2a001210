"""`lastbit run`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from lastbit._cli.interception import intercept_jit
from lastbit._cli.script import execute, read_source
from lastbit._cli.tally import Tally
from lastbit._cli.threshold import shortfall


def run_script(path: str, args: Sequence[str], every: int | None, min_digits: float | None) -> int:
    """Run the script, print the table on standard error, and return the exit status."""
    source = read_source(path)
    tally = Tally()

    def make_watcher(*function: Any) -> Any:
        from lastbit._cli.watcher import Watcher  # imports JAX, which the script must do first

        return Watcher(tally, every, *function)

    intercept_jit(os.path.realpath(path), make_watcher)
    process = os.getpid()
    # A descriptor of our own, since the script may replace or close `sys.stderr`.
    with open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stderr:
        status = execute(source, path, args)
        if os.getpid() != process:  # a child that the script forked
            return status
        for stream in (sys.__stdout__, sys.__stderr__):
            _flush(stream)
        misses = [shortfall(str(row.origin), row.fewest_digits, min_digits) for row in tally.rows]
        print("", tally, *filter(None, misses), sep="\n", file=stderr)
    return status or int(any(misses))


def _flush(stream: Any) -> None:
    """Put the script's output before the table."""
    try:
        stream.flush()
    except (AttributeError, OSError, ValueError):  # Python reports a broken pipe as it exits
        pass
