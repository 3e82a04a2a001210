"""Laying out text that is safe to write to a terminal."""

from collections.abc import Sequence

from lastbit._text import printable


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns. The last cell of a short row runs on across the columns that it lacks."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [
        max((len(line[i]) for line in lines if i < len(line) - 1), default=0)
        for i in range(len(header))
    ]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
