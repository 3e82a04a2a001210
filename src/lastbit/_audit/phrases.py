"""The words and figures that the terminal and the page share."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lastbit._audit.excerpts import place, place_and_function, shown
from lastbit._audit.findings import Element, Finding

if TYPE_CHECKING:
    from lastbit._audit.report import Output, Report, SweepRow

OUTPUT_COLUMNS = ("dtype", "digits", "elementwise", "abs error", "rel error", "ulps")
SWEEP_COLUMNS = (
    "dtype",
    "total error",
    "from inputs",
    "from computation",
    "least possible",
    "result",
)
_MOST_OUTPUTS = 40
_MOST_DEVICES = 8
TO_REPAIR = "To repair it: "

Table = tuple[Sequence[str], Sequence[Sequence[str]]]  # a header and rows
Fact = tuple[str, str, str]  # a label, which is empty to go on from the last; words; source code


def warning(report: Report) -> str:
    """What must be said before any figure, if anything."""
    if report.trusted:
        return ""
    return f"The reference is not trusted, so every figure may be wrong. {report._diagnosis.doubt}"


def verdict(report: Report) -> str:
    """What follows the function's name."""
    worst = report._worst
    if worst is None:
        return " returns no floats."
    where = f" (result{worst.path})" if len(report.outputs) > 1 else ""
    return (
        f": {worst.digits:.1f} of {worst._full_digits:.1f} digits correct in {dtype(worst)}{where}"
    )


def brief_digits(report: Report) -> str:
    worst = report._worst
    return f"{worst.digits:.1f} of {worst._full_digits:.1f} digits" if worst else "no floats"


def placement(report: Report) -> str:
    """Where the call ran, if the report says."""
    if report.platform is None:
        return ""
    devices = ", ".join(report.devices[:_MOST_DEVICES])
    if len(report.devices) > _MOST_DEVICES:
        devices += f" and {len(report.devices) - _MOST_DEVICES} more"
    return f"Ran on {report.platform} ({devices}), in process {report.process_index}."


def grade(report: Report) -> str:
    """One of "good", "fair" and "poor", which choose the verdict's colour."""
    worst = report._worst
    if not report.trusted or (worst and 2 * worst.digits < worst._full_digits):
        return "poor"
    return "fair" if report.findings or report.digits_lost >= 1 else "good"


def needs_repair(report: Report) -> bool:
    """Whether digits are lost, in a call that `repair` can take."""
    possible = report.trusted and all(output._words == 1 for output in report.outputs)
    return possible and bool(report.findings or report.digits_lost >= 1 or report._differing)


def repair_call(report: Report) -> str:
    """The Python that would repair the function, if it needs that."""
    if not needs_repair(report):
        return ""
    fun = _expression(report._name)
    return f"plan = lastbit.repair({fun})(*args); fixed = plan.apply({fun})"


def _expression(name: str) -> str:
    """Python for a function's name, which under `lastbit run` may be like `grad(main.loss)`."""
    if call := re.fullmatch(r"(\w{1,20})\((.{1,200})\)", name):
        package = "lastbit" if call[1] == "doubledouble" else "jax"
        return f"{package}.{call[1]}({_expression(call[2])})"
    own = name.rpartition(".")[2]
    is_usable = own.isidentifier() and not keyword.iskeyword(own) and own != "__call__"
    return own if is_usable else "fun"


def share(finding: Finding) -> str:
    return f"{'under 1%' if finding.share < 0.005 else format(finding.share, '.0%')} of the error"


def direction(backward: bool) -> str:
    return "backward pass" if backward else "forward pass"


def facts(finding: Finding) -> list[Fact]:
    digits = f"{finding.digits_before:.1f} before, {finding.digits_after:.1f} after"
    rows = [("digits", f"{digits} {finding.primitive} in {finding.dtype}", "")]
    rows += [
        ("" if i else "operands", _element(operand), "")
        for i, operand in enumerate(finding.operands)
    ]
    rows.append(("result", _element(finding.result), ""))
    if finding.library:
        rows.append(("inside", place_and_function(finding.library), shown(finding.library.source)))
    rows += [
        ("" if i else "fed by", place(line), shown(line.source))
        for i, line in enumerate(finding.fed_by)
    ]
    return rows


def _element(element: Element) -> str:
    """Both numbers, with enough digits to tell them apart."""
    value, accurate = element.value, element.accurate
    if value == accurate or (math.isnan(value) and math.isnan(accurate)):
        return f"{value:.9g} (exact)"
    gap = abs(value - accurate) / (max(abs(value), abs(accurate)) or 1)
    digits = min(max(6, 2 - math.floor(math.log10(gap))), 17) if 0 < gap < 1 else 6
    return f"{value:.{digits}g} (should be {accurate:.{digits}g})"


def outputs_table(report: Report) -> Table:
    """A row for each output, or for the worst of very many."""
    outputs = report.outputs
    ranked = sorted(range(len(outputs)), key=lambda i: outputs[i]._severity, reverse=True)
    rows = [
        [f"result{outputs[i].path}", *output_cells(outputs[i])]
        for i in sorted(ranked[:_MOST_OUTPUTS])
    ]
    if len(outputs) > _MOST_OUTPUTS:
        rows.append([f"and {len(outputs) - _MOST_OUTPUTS} more that lost no more than these"])
    return ("output", *OUTPUT_COLUMNS), rows


def output_cells(output: Output) -> list[str]:
    """The cells under `OUTPUT_COLUMNS`."""
    return [
        dtype(output),
        f"{output._normwise_digits:.1f} of {output._full_digits:.1f}",
        f"{output._elementwise_digits:.1f}",
        error(output.max_abs_error),
        error(output.max_rel_error),
        f"{output.max_ulps:.3g}" if output.max_ulps < 999 else error(output.max_ulps),
    ]


def sweep_table(rows: Sequence[SweepRow]) -> Table:
    return SWEEP_COLUMNS, [
        [
            row.dtype.name,
            *map(error, (row.total_error, row.input_error, row.computation_error)),
            error(row.least_error),
            "correctly rounded" if row._correctly_rounded else "not correctly rounded",
        ]
        for row in rows
    ]


def notes(report: Report) -> list[str]:
    """What the columns cannot show."""
    lines = [
        f"result{output.path} should be zero, so it is judged against the largest output."
        for output in report.outputs
        if output._borrows_scale
    ]
    lines += [
        f"result{output.path} has a NaN in the reference too, so rounding is not its cause."
        for output in report.outputs
        if output._reference_has_nan
    ]
    lines += [
        f"result{path} is not a float, and rounding changed it." for path in report._differing
    ]
    if len(lines) > _MOST_OUTPUTS:
        lines[_MOST_OUTPUTS:] = [f"{len(lines) - _MOST_OUTPUTS} more outputs have such a note."]
    diagnosis = report._diagnosis
    if diagnosis.ill_conditioned:
        left = diagnosis.input_digits
        effect = "cost as much" if left is None else f"leave {left:.1f} digits"
        lines.append(f"The problem is ill-conditioned: rounding its inputs alone would {effect}.")
    return lines


def dtype(output: Output) -> str:
    return output.dtype.name + (f" x{output._words}" if output._words > 1 else "")


def error(size: float) -> str:
    return f"{size:.1e}" if size else "0"
