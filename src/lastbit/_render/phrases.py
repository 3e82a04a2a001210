"""The words and figures that the terminal and the page share."""

from __future__ import annotations

import bisect
import keyword
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lastbit._render.excerpts import file_name, place, place_and_function, shown
from lastbit._render.layers import layers_of
from lastbit._report.findings import Element, Finding
from lastbit._text import listed

if TYPE_CHECKING:
    from lastbit._report.report import Output, ReportData, SweepRow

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
_EMULATION = r'emulate\((.{1,200}), ("\w+")\)'
_MOST_DEVICES = 8
_MOST_LINES, _MOST_LAYERS, _FEWEST_LAYERS, _MOST_MOMENTS = 5, 8, 3, 5
_METRICS = {
    "kl": "Mean KL divergence from the reference",
    "top1": "Share of rows whose largest element differs",
    "rms": "Relative root-mean-square error",
}
TO_REPAIR = "To repair it: "

Table = tuple[Sequence[str], Sequence[Sequence[str]]]  # a header and rows
Fact = tuple[str, str, str]  # a label, which is empty to go on from the last; words; source code


def warning(report: ReportData) -> str:
    """What must be said before any figure, if anything."""
    if report.trusted:
        return ""
    doubt = report._diagnosis.doubt
    if not report._diagnosis.reference:
        return "The time ran out before the reference was computed. Allow more seconds."
    if report.verdict != "unknown":  # chaos, or a range that no dtype has
        return f"The reference is not trusted, so `accurate` may be wrong. {doubt}"
    unknown = "so the verdict is unknown and every figure may be wrong"
    return f"The reference is not trusted, {unknown}. {doubt}"


def headline(report: ReportData) -> str:
    """What follows the function's name."""
    worst, verdict = report._worst, f"Verdict: {report.verdict}."
    if worst is None:
        what = " returns no floats" if report._diagnosis.reference else ": the digits are not known"
        return f"{what}. {verdict}"
    where = f" (result{worst.path})" if len(report.outputs) > 1 else ""
    digits = f"{worst.digits:.1f} of {worst._full_digits:.1f} digits"
    if report.verdict == "faulty" and any(x._reference_has_nan for x in report.outputs):
        return f": the result has a NaN. {verdict}"
    if (meant := report._diagnosis.meant_digits) is not None:
        return f": {meant:.1f} digits correct, for what the function was given. {verdict}"
    return f": {digits} correct in {dtype(worst)}{where}. {verdict}"


def reason(report: ReportData) -> str:
    """Why the verdict is what it is."""
    diagnosis = report._diagnosis
    if diagnosis.reason:
        return diagnosis.reason
    if report.verdict == "accurate":
        return "No result has lost a digit of its dtype."
    if not report.trusted:
        return "No verdict can rest on a reference that is not trusted."
    return "Digits are lost, and no verdict was sought. Audit the function with blame=True."


def metric(report: ReportData) -> str:
    name = report._diagnosis.metric_name
    return "" if report.metric is None else f"{_METRICS.get(name, name)}: {report.metric:.3g}"


def brief_digits(report: ReportData) -> str:
    worst = report._worst
    return f"{worst.digits:.1f} of {worst._full_digits:.1f} digits" if worst else "no floats"


def placement(report: ReportData) -> str:
    """Where the call ran, if the report says."""
    if report.platform is None:
        return ""
    devices = listed(report.devices, _MOST_DEVICES)
    return f"Ran on {report.platform} ({devices}), in process {report.process_index}."


def grade(report: ReportData) -> str:
    """One of "good", "fair" and "poor", which choose the verdict's colour."""
    if report.verdict == "unknown":
        return "fair" if report.trusted else "poor"
    return "poor" if report.verdict == "faulty" else "good"


def needs_repair(report: ReportData, is_wanted: bool = False) -> bool:
    """Whether a call that `repair` can take loses digits needlessly, or some that are wanted."""
    possible = report.trusted and all(output._words == 1 for output in report.outputs)
    is_lost = report._differing or any(x._digits_lost >= 0.5 for x in report.outputs)
    if any(math.isnan(finding.digits_before) for finding in report.findings[:1]):
        is_lost = any(math.isinf(output.max_abs_error) for output in report.outputs)
    is_rounding = report._diagnosis.meant_digits is None and (
        is_lost or not report._diagnosis.reason or report.verdict == "expected"
    )
    is_needless = report.verdict != "accurate" and (is_wanted or report.verdict != "expected")
    return bool(possible and is_rounding and is_needless)


def repair_call(report: ReportData) -> str:
    """The Python that would repair the function, if it needs that."""
    if not needs_repair(report):
        return ""
    # A plan is made under an emulation, and then applied without it.
    device = re.search(_EMULATION, report._name)
    fun = _expression(re.sub(_EMULATION, r"\1", report._name))
    if report._diagnosis.survey and not device:
        return f"better = lastbit.rewrite({fun})(*args), or plan = lastbit.repair({fun})(*args)"
    judged = f"lastbit.emulate({fun}, {device[2]})" if device else fun
    return f"plan = lastbit.repair({judged})(*args); fixed = plan.apply({fun})"


def _expression(name: str) -> str:
    """Python for a function's name, which under `lastbit run` may be like `grad(main.loss)`."""
    if call := re.fullmatch(r"(\w{1,20})\((.{1,200})\)", name):
        package = "lastbit" if call[1] == "doubledouble" else "jax"
        return f"{package}.{call[1]}({_expression(call[2])})"
    own = name.rpartition(".")[2]
    is_usable = own.isidentifier() and not keyword.iskeyword(own) and own != "__call__"
    return own if is_usable else "fun"


def subject(finding: Finding) -> str:
    """What follows a finding's kind."""
    place = place_and_function(finding.location)
    return f"{finding.argument}, first read at {place}" if finding.argument else f"at {place}"


def share(finding: Finding) -> str:
    whole = "update" if finding.kind == "absorbed update" else "error"
    return f"{'under 1%' if finding.share < 0.005 else percent(finding.share)} of the {whole}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def lines_table(report: ReportData) -> Table:
    """The lines whose own roundings make most of the error."""
    lines = [line for line in report.lines[:_MOST_LINES] if line.share >= 0.005]
    rows = [[f"{file_name(x.file)}:{x.line}", percent(x.share), shown(x.source)] for x in lines]
    return ("line", "share", "source"), rows


def layers_table(report: ReportData) -> Table:
    """The layers with the largest shares, in the order in which they ran."""
    layers = layers_of(report._diagnosis.scopes)
    ranked = sorted(range(len(layers)), key=lambda i: -layers[i].share)
    kept = [layers[i] for i in sorted(ranked[:_MOST_LAYERS])]
    rows = [[shown(x.path), percent(x.share), f"{x.digits:.1f}"] for x in kept]
    if rest := ranked[_MOST_LAYERS:]:
        rows.append([f"{len(rest)} others", percent(sum(layers[i].share for i in rest)), ""])
    return ("layer", "share", "digits handed on"), rows * (len(layers) >= _FEWEST_LAYERS)


def loop_table(report: ReportData) -> Table:
    """A few steps of the loop that lost the most. A scan over layers has a step for each."""
    loops = [loop for loop in report._diagnosis.loops if len(loop.steps) > 1]
    if not loops:
        return (), []
    loop = max(loops, key=lambda loop: max(loop.digits_lost))
    wanted = (loop.steps[-1] * i / (_MOST_MOMENTS - 1) for i in range(_MOST_MOMENTS))
    places = sorted({min(bisect.bisect_left(loop.steps, n), len(loop.steps) - 1) for n in wanted})
    header = [
        f"steps of the loop at {place(loop.location)}",
        *(f"{loop.steps[i]:,}" for i in places),
    ]
    return header, [["digits lost by then", *(f"{loop.digits_lost[i]:.1f}" for i in places)]]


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
    if math.isnan(finding.digits_before):  # the fault is no loss of digits
        rows = []
    if finding.library:
        rows.append(("inside", place_and_function(finding.library), shown(finding.library.source)))
    rows += [
        ("" if i else "fed by", place(line), shown(line.source))
        for i, line in enumerate(finding.fed_by)
    ]
    where = [f"in {finding.scope}"] * bool(finding.scope)
    where += [f"at iteration {finding.iteration} of the loop"] * (finding.iteration is not None)
    rows += [("worst", ", ".join(where), "")] * bool(where)
    callers = finding.stack[-2::-1][:_MOST_LINES]
    rows += [("" if i else "called at", place_and_function(f), "") for i, f in enumerate(callers)]
    if finding.digits_if_fixed is not None:
        rows.append(("if fixed", f"the result has {finding.digits_if_fixed:.1f} digits", ""))
    return rows


def _element(element: Element) -> str:
    """Both numbers, with enough digits to tell them apart."""
    value, accurate = element.value, element.accurate
    if value == accurate or (math.isnan(value) and math.isnan(accurate)):
        return f"{value:.9g} (exact)"
    if math.isnan(accurate) and not math.isnan(value):
        return f"{value:.6g} (the true value is no number that float64 holds)"
    gap = abs(value - accurate) / (max(abs(value), abs(accurate)) or 1)
    digits = min(max(6, 2 - math.floor(math.log10(gap))), 17) if 0 < gap < 1 else 6
    return f"{value:.{digits}g} (should be {accurate:.{digits}g})"


def outputs_table(report: ReportData) -> Table:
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
        f"{output._normwise_digits:.1f} of {output._full_digits:.1f}"
        + ", NaN" * output._reference_has_nan,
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


def notes(report: ReportData) -> list[str]:
    """What the columns cannot show."""
    lines = [
        f"result{output.path} should be zero, so it is judged against the largest output."
        for output in report.outputs
        if output._borrows_scale
    ]
    lines += [
        f"result{output.path} has a NaN in the reference too, which its digits do not count."
        for output in report.outputs
        if output._reference_has_nan
    ]
    lines += [
        f"result{path} is not a float, and rounding changed it." for path in report._differing
    ]
    if len(lines) > _MOST_OUTPUTS:
        lines[_MOST_OUTPUTS:] = [f"{len(lines) - _MOST_OUTPUTS} more outputs have such a note."]
    diagnosis = report._diagnosis
    if diagnosis.ill_conditioned and "ill-conditioned" not in diagnosis.reason:
        left = diagnosis.input_digits
        effect = "cost as much" if left is None else f"leave {left:.1f} digits"
        lines.append(f"The problem is ill-conditioned: rounding its inputs alone would {effect}.")
    return [*lines, *diagnosis.notes]


def dtype(output: Output) -> str:
    return output.dtype.name + (f" x{output._words}" if output._words > 1 else "")


def error(size: float) -> str:
    return f"{size:.1e}" if size else "0"
