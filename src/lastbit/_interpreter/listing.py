"""Remarks on sites, as text grouped by source line."""

import linecache
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lastbit._interpreter.sites import Site
from lastbit._text import printable


def by_line(remarks: Iterable[tuple[Site, str]]) -> str:
    lines: dict[tuple[str, int], Counter[str]] = {}
    for site, remark in remarks:
        frame = site.user_frame()
        where = (frame.file_name, frame.start_line) if frame else ("<unknown>", 0)
        lines.setdefault(where, Counter())[remark + " (backward)" * site.is_backward] += 1
    text = []
    for (file, line), counts in sorted(lines.items()):
        text.append(f"{Path(file).name}:{line}  {linecache.getline(file, line).strip()}")
        text += [f"    {remark}" + f", {n} times" * (n > 1) for remark, n in counts.items()]
    return "\n".join(printable(line.rstrip()) for line in text)
