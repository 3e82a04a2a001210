"""`lastbit run`."""

import functools
import os
import sys
from collections.abc import Sequence
from typing import IO, Any

from lastbit._cli.errors import InputError
from lastbit._cli.options import Limits, Schedule
from lastbit._cli.run.interception import intercept
from lastbit._cli.run.signals import Signals
from lastbit._cli.run.tally import Tally
from lastbit._cli.saving import Destinations
from lastbit._cli.script import Script, execute
from lastbit._cli.threshold import shortfall
from lastbit._text import printable


def run_script(
    script: Script,
    args: Sequence[str],
    schedule: Schedule,
    min_digits: float | None,
    limits: Limits,
    files: Destinations,
) -> int:
    """Run the script, print the report on standard error, and return the exit status."""
    tally = Tally("json" in files.paths, keeps_timelines=bool(schedule.every))
    signals, process, listeners = Signals(), os.getpid(), []

    @functools.cache
    def listener() -> Any:
        from lastbit._cli.run.listener import Listener  # it needs JAX, which the script imports

        listeners.append(Listener(script.own_code, tally, schedule, limits, signals))
        return listeners[0]

    def settle(audits: bool, is_together: bool) -> None:
        with signals.held():
            for each in listeners:
                each.settle(audits and not signals.is_terminating, is_together)

    @functools.cache
    def report() -> int:
        with signals.held():
            return _report(tally, script.name, min_digits, files, stderr)

    def before_exit() -> None:
        if os.getpid() == process and not stderr.closed:
            if not signals.is_in_lastbit:
                settle(audits=False, is_together=False)
            report()

    def before_exit_handlers(status: int) -> None:
        """One of them ends JAX's link to the other processes."""
        if os.getpid() == process:
            settle(audits=True, is_together=status == 0)

    intercept(script.own_code, listener)
    # A descriptor of our own, since the script may replace or close `sys.stderr`.
    with open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="backslashreplace") as stderr:
        signals.install(before_exit)
        status = execute(script, args, signals.release, before_exit_handlers)
        if os.getpid() != process:  # a child that the script forked
            return status
        signals.hold()
        settle(audits=True, is_together=False)
        own_status = report()
    signals.finish()
    return status or own_status


def _report(
    tally: Tally, title: str, min_digits: float | None, files: Destinations, stderr: IO[str]
) -> int:
    for stream in (sys.__stdout__, sys.__stderr__):
        _flush(stream)
    misses = [] if min_digits is None else _misses(tally, min_digits)
    collected = tally.collected(title)
    try:
        files.save(json=collected.to_json, html=collected.to_html)
        status = int(bool(misses))
    except InputError as error:
        misses, status = [*misses, error.line()], 2
    print(file=stderr)
    collected.text().show(stderr)
    for miss in misses:
        print(miss, file=stderr)
    stderr.flush()
    return status


def _misses(tally: Tally, min_digits: float) -> list[str]:
    rows = tally.rows
    misses = [
        shortfall(str(row.origin), row.fewest_digits, min_digits, row.hidden_fault) for row in rows
    ]
    misses += [
        printable(f"lastbit: {row.origin} returned a NaN at {calls}, which was not audited.")
        for row in rows
        if (calls := row.unaudited_nan)
    ]
    if not any(row.audits for row in rows):
        misses.append("lastbit: nothing was audited, so --min-digits is not met.")
    return list(filter(None, misses))


def _flush(stream: Any) -> None:
    """Put the script's output before the table."""
    try:
        stream.flush()
    except (AttributeError, OSError, RuntimeError, ValueError):  # Python reports these as it exits
        pass
