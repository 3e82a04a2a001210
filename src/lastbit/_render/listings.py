"""The user's files, with the digits that each line's results lack."""

from typing import NamedTuple

from lastbit._formats import precision
from lastbit._render.excerpts import SourceLine, cut, file_name, shown
from lastbit._report.findings import Diagnosis, Location

_CONTEXT = 2
_MOST_LINES = 80  # that computed something; their context comes on top


class Line(NamedTuple):
    code: SourceLine
    digits_lost: float | None
    rank: int | None  # of the worst finding there
    after_gap: bool


class Listing(NamedTuple):
    file: str
    lines: list[Line]


def listings(diagnosis: Diagnosis) -> tuple[list[Listing], int]:
    """The lines that matter most, by file, and how many are left out."""
    lost: dict[tuple[str, int], float] = {}
    where: dict[tuple[str, int], Location] = {}
    ranks: dict[tuple[str, int], int] = {}
    for rank, finding in enumerate(diagnosis.findings, 1):
        where.setdefault((finding.file, finding.line), finding.location)
        ranks.setdefault((finding.file, finding.line), rank)
    bits: dict[tuple[str, int], int] = {}
    for tensor in diagnosis.tensors:
        key = tensor.location.file, tensor.location.line
        where.setdefault(key, tensor.location)
        # The narrowest dtype speaks for a line: the float32 inside a bfloat16 mean lacks
        # five digits that nobody expected of it.
        own = precision(tensor.dtype)
        if own < bits.get(key, own + 1):
            bits[key], lost[key] = own, tensor.digits_lost
        elif own == bits[key]:
            lost[key] = max(lost[key], tensor.digits_lost)
    keys = [key for key in where if where[key].source]
    keys.sort(key=lambda key: (key not in ranks, -lost.get(key, 0.0)))
    kept = keys[:_MOST_LINES]

    def code(file: str, number: int) -> SourceLine:
        source = diagnosis.sources.get(file, ())
        if not 1 <= number <= len(source):
            return SourceLine(number, shown(where[file, number].source))
        if (file, number) in ranks:
            return cut(where[file, number], number, source[number - 1])
        return SourceLine(number, shown(source[number - 1]))

    files = []
    for file in dict.fromkeys(file for file, _ in kept):
        numbers = {line for f, line in kept if f == file}
        near = {n + offset for n in numbers for offset in range(-_CONTEXT, _CONTEXT + 1)}
        numbers |= {n for n in near if 1 <= n <= len(diagnosis.sources.get(file, ()))}
        lines = [
            Line(code(file, n), lost.get((file, n)), ranks.get((file, n)), n - 1 not in numbers)
            for n in sorted(numbers)
        ]
        files.append(Listing(file_name(file), lines))
    return files, len(keys) - len(kept)
