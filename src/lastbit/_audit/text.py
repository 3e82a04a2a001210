"""Reports as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lastbit._audit.tables import printable, table

if TYPE_CHECKING:
    from lastbit._audit.report import Output, Report, SweepRow

OUTPUT_COLUMNS = ("dtype", "digits", "elementwise", "abs error", "rel error", "ulps")


def output_cells(output: Output) -> list[str]:
    """The cells under `OUTPUT_COLUMNS`."""
    return [
        _dtype(output),
        f"{output._normwise_digits:.1f} of {output._full_digits:.1f}",
        f"{output._elementwise_digits:.1f}",
        _error(output.max_abs_error),
        _error(output.max_rel_error),
        f"{output.max_ulps:.3g}" if output.max_ulps < 999 else _error(output.max_ulps),
    ]


def notes(report: Report, prefix: str = "result") -> list[str]:
    """What the columns cannot show."""
    lines = [
        f"{prefix}{output.path} should be zero, so it is judged against the largest output."
        for output in report.outputs
        if output._borrows_scale
    ]
    lines += [
        f"{prefix}{path} is not a float, and rounding changed it." for path in report._differing
    ]
    return [printable(line) for line in lines]


def report(report: Report) -> str:
    worst = report._worst
    if worst is None:
        return "\n".join([printable(f"{report._name} returns no floats."), *notes(report)])
    where = f" (result{worst.path})" if len(report.outputs) > 1 else ""
    verdict = (
        f"{report._name}: {worst.digits:.1f} of {worst._full_digits:.1f} digits "
        f"correct in {_dtype(worst)}{where}"
    )
    rows = [[f"result{output.path}", *output_cells(output)] for output in report.outputs]
    body = table(("output", *OUTPUT_COLUMNS), rows)
    return "\n".join([printable(verdict), "", body, *notes(report)])


def sweep(rows: Sequence[SweepRow]) -> str:
    header = ("dtype", "total error", "from inputs", "from computation", "least possible", "result")
    cells = [
        [
            row.dtype.name,
            *map(_error, (row.total_error, row.input_error, row.computation_error)),
            _error(row.least_error),
            "correctly rounded" if row._correctly_rounded else "not correctly rounded",
        ]
        for row in rows
    ]
    return table(header, cells)


def _dtype(output: Output) -> str:
    return output.dtype.name + (f" x{output._words}" if output._words > 1 else "")


def _error(error: float) -> str:
    return f"{error:.1e}" if error else "0"
