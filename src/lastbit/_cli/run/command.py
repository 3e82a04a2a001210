"""`lastbit run`."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

from lastbit._cli.errors import InputError
from lastbit._cli.options import Limits
from lastbit._cli.run.interception import intercept_jit
from lastbit._cli.run.tally import Tally
from lastbit._cli.saving import Destinations
from lastbit._cli.script import execute, read_source
from lastbit._cli.threshold import shortfall


def run_script(
    path: str,
    args: Sequence[str],
    every: int | None,
    min_digits: float | None,
    limits: Limits,
    files: Destinations,
) -> int:
    """Run the script, print the report on standard error, and return the exit status."""
    source = read_source(path)
    tally = Tally(keeps_values="json" in files.paths)

    def make_handler(*function: Any) -> Any:
        return _load_auditor()(tally, every, limits, *function)

    intercept_jit(os.path.realpath(path), make_handler)
    process = os.getpid()
    # A descriptor of our own, since the script may replace or close `sys.stderr`.
    with open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stderr:
        status = execute(source, path, args)
        if os.getpid() != process:  # a child that the script forked
            return status
        for stream in (sys.__stdout__, sys.__stderr__):
            _flush(stream)
        misses = [shortfall(str(row.origin), row.fewest_digits, min_digits) for row in tally.rows]
        collected = tally.collected(os.path.basename(path))
        print(file=stderr)
        collected.text().show(stderr)
        for miss in filter(None, misses):
            print(miss, file=stderr)
        try:
            files.save(json=collected.to_json, html=collected.to_html)
        except InputError as error:
            print(error.line(), file=stderr)
            return status or 2
    return status or int(any(misses))


@functools.cache
def _load_auditor() -> Any:
    """It imports JAX, so it waits for the script's first `jax.jit`."""
    from lastbit._cli.run.audited_calls import CallAuditor
    from lastbit._compat import record_literals

    record_literals()
    return CallAuditor


def _flush(stream: Any) -> None:
    """Put the script's output before the table."""
    try:
        stream.flush()
    except (AttributeError, OSError, ValueError):  # Python reports a broken pipe as it exits
        pass
