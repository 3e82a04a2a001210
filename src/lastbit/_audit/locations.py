"""From sites to source locations."""

import linecache
from collections.abc import Iterable
from typing import Any

from lastbit import _compat
from lastbit._interpreter.sites import Site, is_library_file
from lastbit._report.findings import Location

_UNKNOWN = Location("<unknown>", 0, "")


def _column(file: str, line: int | None, offset: int | None) -> int | None:
    """Python counts columns in UTF-8 bytes."""
    text = linecache.getline(file, line or 0)
    return (
        len(text.encode()[:offset].decode(errors="ignore")) if text and offset is not None else None
    )


def location_of(frame: Any) -> Location:
    file, line = frame.file_name, frame.start_line
    return Location(
        file,
        line,
        linecache.getline(file, line).strip(),
        frame.function_name,
        _column(file, line, frame.start_column),
        frame.end_line,
        _column(file, frame.end_line, frame.end_column),
    )


def locate(site: Site | None) -> Location:
    """A transformed function that no line of the user's calls is placed at its own first line."""
    if site is None:
        return _UNKNOWN
    frame = site.user_frame() or next(filter(None, map(Site.user_frame, site.inner_sites())), None)
    return location_of(frame) if frame else _UNKNOWN


def library_frames(site: Site) -> list[Location]:
    """The frames beneath the user's line that belong to libraries, innermost first."""
    found, user = [], site.user_frame()
    for frame in site.all_frames():
        if frame == user:
            break
        is_installed = is_library_file(frame.file_name) and "-packages" in frame.file_name
        if is_installed and not _compat.is_plumbing(frame):
            found.append(frame)
    return [location_of(frame) for frame in found]


def sources_of(locations: Iterable[Location]) -> dict[str, tuple[str, ...]]:
    files = {location.file for location in locations if location.source}
    return {
        file: tuple(line.rstrip("\n") for line in linecache.getlines(file))
        for file in sorted(files)
    }
