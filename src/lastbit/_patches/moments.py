"""Tracing a function while noting its variables, so that values can be called by their names."""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lastbit._interpreter.sites import is_library_file

_MOST_VISITS = 32  # of one line


class Moment(NamedTuple):
    """The variables just before a line ran. The lines of one call share their `call`."""

    code: CodeType
    line: int
    call: int
    locals: dict[str, Any]
    globals: dict[str, Any]


@contextlib.contextmanager
def noting_moments() -> Iterator[list[Moment]]:
    """Those of the user's own functions that this thread calls meanwhile."""
    moments: list[Moment] = []
    visits: Counter[Any] = Counter()
    calls = itertools.count()

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        def on_line(frame: FrameType, event: str, _: Any) -> Any:
            visits[key := (frame.f_code, frame.f_lineno, event)] += 1
            if event == "line" and visits[key] <= _MOST_VISITS:
                variables = dict(frame.f_locals), frame.f_globals
                moments.append(Moment(frame.f_code, frame.f_lineno, call, *variables))
            return on_line

        if is_library_file(frame.f_code.co_filename):
            return None
        call = next(calls)
        return on_line

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield moments
    finally:
        sys.settrace(earlier)
