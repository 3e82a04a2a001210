"""Lines of the user's source, cut where an expression starts and ends."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lastbit._report.findings import Location
from lastbit._text import printable

Sources = Mapping[str, Sequence[str]]

_CONTEXT = 2  # lines before the expression
_MOST_LINES = 6  # of one expression
_MOST_CHARACTERS = 160  # of each part of a line, since generated code can be very wide


class SourceLine(NamedTuple):
    number: int
    before: str
    marked: str = ""
    after: str = ""


def file_name(file: str) -> str:
    """The path within its package if it is installed, or else from the current folder."""
    name = re.split(r"[/\\](?:site|dist)-packages[/\\]", file)[-1]
    try:
        return name.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:  # a script may delete the folder that it ran in
        return name


def place(location: Location) -> str:
    return f"{file_name(location.file)}:{location.line}"


def place_and_function(location: Location) -> str:
    function = location.function.replace(".<locals>", "")
    return f"{place(location)} in {function}" if function else place(location)


def shown(code: str) -> str:
    """Source text as one line of bounded width."""
    code = printable(code.replace("\t", "    "))
    half = _MOST_CHARACTERS // 2
    return code if len(code) <= _MOST_CHARACTERS else f"{code[:half]} ... {code[-half:]}"


def cut(location: Location, number: int, code: str) -> SourceLine:
    """Line `number`, with its part of the expression marked: all of it without columns."""
    code = code.rstrip()
    last = location.end_line or location.line
    if not location.line <= number <= last:
        return SourceLine(number, shown(code))
    start, end = len(code) - len(code.lstrip()), len(code)
    if number == location.line and location.column is not None:
        start = location.column
    if number == last and location.end_column is not None:
        end = max(start, location.end_column)
    return SourceLine(number, shown(code[:start]), shown(code[start:end]), shown(code[end:]))


def excerpt(location: Location, sources: Sources) -> list[SourceLine]:
    """The expression and the lines that lead to it; nothing if Python had no source."""
    lines = sources.get(location.file, ())
    if not 1 <= location.line <= len(lines):
        # The columns are those of the unstripped line, which is not known.
        return [SourceLine(location.line, "", shown(location.source))] if location.source else []
    first = location.line
    while first > max(1, location.line - _CONTEXT) and lines[first - 2].strip():
        first -= 1
    last = max(location.line, location.end_line or 0)
    last = min(last, location.line + _MOST_LINES - 1, len(lines))
    return [cut(location, number, lines[number - 1]) for number in range(first, last + 1)]
