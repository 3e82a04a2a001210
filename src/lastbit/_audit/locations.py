"""From sites to source locations."""

import linecache
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from lastbit._interpreter.sites import Site, is_library_file, sites_of
from lastbit._report.findings import Location

_UNKNOWN = Location("<unknown>", 0, "")
_JAX = str(Path(jax.__file__).parent)
# JAX's own frames that say nothing of what was computed.
_PLUMBING = """
    /_src/core.py /_src/pjit.py /_src/api /_src/traceback_util.py /_src/source_info_util.py
    /_src/interpreters/ /_src/linear_util.py /_src/profiler.py /_src/lax/ /_src/numpy/ufunc
    /_src/numpy/array_methods.py /_src/numpy/util.py /_src/custom_derivatives.py /_src/util.py
    /_src/numpy/reductions.py /_src/numpy/indexing.py /_src/numpy/lax_numpy.py /_src/ops/scatter.py
    /_src/numpy/tensor_contractions.py /_src/numpy/einsum.py /_src/numpy/vectorize.py
    /_src/tree /_src/ad_ /_src/shard_map.py /_src/flattree.py /_src/hijax.py /_src/stages.py
""".split()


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


def locate(site: Site) -> Location:
    """A transformed function that no line of the user's calls is placed at its own first line."""
    inside = (s for jaxpr in jaxprs_in_params(site.params) for s in sites_of(jaxpr, site))
    frame = site.user_frame() or next(filter(None, map(Site.user_frame, inside)), None)
    return location_of(frame) if frame else _UNKNOWN


def library_frames(site: Site) -> list[Location]:
    """The frames beneath the user's line that belong to libraries, innermost first."""
    found, user = [], site.user_frame()
    for frame in site.all_frames():
        if frame == user:
            break
        is_plumbing = frame.file_name.startswith(_JAX) and any(
            p in frame.file_name for p in _PLUMBING
        )
        if is_library_file(frame.file_name) and "-packages" in frame.file_name and not is_plumbing:
            found.append(frame)
    return [location_of(frame) for frame in found]


def sources_of(locations: Iterable[Location]) -> dict[str, tuple[str, ...]]:
    files = {location.file for location in locations if location.source}
    return {
        file: tuple(line.rstrip("\n") for line in linecache.getlines(file))
        for file in sorted(files)
    }
