"""Integers that wrap, where that changes a result."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._audit.faults.inquiry import Inquiry, Results, Unmeant
from lastbit._engine.blocks import Node
from lastbit._engine.integers import Unwrapping, Whole, is_integer, low_of, true_of
from lastbit._engine.shards import to_host
from lastbit._engine.walk import Steps, Walk
from lastbit._report.findings import Finding

_CHANGE = 0.3  # digits
_MOST_LINES = 3
_MOST_DISPATCHES = 20_000  # of a loop's sites, in the search for the number that wraps


class _Seen(Exception):
    """Its arguments are the node, the true value, the program's, and the iteration."""


class _Watcher(Walk):
    """It stops at the first value of `nodes` that leaves its dtype's range."""

    def __init__(self, inquiry: Inquiry, lanes: Unwrapping, nodes: Sequence[Node]) -> None:
        super().__init__(lanes, inquiry.case.deadline, _MOST_DISPATCHES)
        self._indices = {node.index for node in nodes}
        self._loops: list[Steps] = []

    def step(self, steps: Steps) -> Steps:
        self._loops.append(steps)
        after = super().step(steps)
        self._loops.pop()
        return after

    def run(self, node: Node, operands: list[Any]) -> list[Any]:
        results = super().run(node, operands)
        if node.index in self._indices and type(results[0]) is Whole:
            low, true = (to_host(x).ravel() for x in results[0])
            if (outside := np.flatnonzero(low.astype(float) != true)).size:
                iteration = int(self._loops[0].row(self._loops[0].done)) if self._loops else None
                raise _Seen(node, true[outside[0]], low[outside[0]], iteration)
        return results


def _lanes(inquiry: Inquiry, nodes: Sequence[Node], held_in: Any = None) -> Unwrapping:
    """With `held_in`, the floats run as the program has them."""
    free = np.zeros(len(inquiry.graph.all_nodes), bool)
    free[[node.index for node in nodes]] = True
    return Unwrapping(inquiry.as_traced() if held_in else inquiry.exactly(), free, held_in)


def _first_wrap(inquiry: Inquiry, free: Sequence[Node], nodes: Sequence[Node]) -> Any:
    try:
        _Watcher(inquiry, _lanes(inquiry, free), nodes).block(
            inquiry.graph.block, inquiry.case.arrays
        )
    except _Seen as seen:
        return seen.args
    return None


def notes(inquiry: Inquiry) -> tuple[str, ...]:
    """A wrap before a shift or a modulus is taken to be meant, but `(a + b) >> 1` may not be."""
    excused = [n for n in inquiry.survey.excused if not n.site.is_in_a_library]
    if not excused or not (seen := _first_wrap(inquiry, excused, excused)):
        return ()
    node, true, low, _ = seen
    return (
        f"{node.site} turns {true:.15g} into {low} in {node.site.out_avals[0].dtype}. That value "
        "next meets a shift or a modulus, so it is taken to be meant. If it is not, use a wider "
        "dtype.",
    )


def find(inquiry: Inquiry) -> Unmeant:
    case = inquiry.case
    suspects = inquiry.survey.suspects
    findings: list[Finding] = []

    def left(nodes: Sequence[Node]) -> float | None:
        return inquiry.digits_left(case.replay(_lanes(inquiry, nodes)), _CHANGE)

    while suspects and len(findings) < _MOST_LINES and (digits := left(suspects)) is not None:
        prefixes = range(len(suspects) + 1)
        count = bisect.bisect_left(prefixes, True, key=lambda n: left(suspects[:n]) is not None)
        if not count:  # the run differs from the reference even with every wrap
            break
        line = suspects[count - 1].site.where()
        own = [node for node in suspects if node.site.where() == line]
        findings.append(_finding(inquiry, suspects[count - 1], own, digits))
        suspects = [node for node in suspects if node not in own]
    findings = [replace(finding, share=1 / len(findings)) for finding in findings]
    return Unmeant(
        findings, case.replay(_lanes(inquiry, inquiry.survey.suspects)) if findings else None
    )


def _finding(inquiry: Inquiry, node: Node, own: Sequence[Node], digits: float) -> Finding:
    case, site = inquiry.case, node.site
    dtype, iteration = site.out_avals[0].dtype, None
    is_power = any(frame.function_name == "power" for frame in site.all_frames())
    name = "The power" if is_power or site.name == "integer_pow" else f"`{site.name}`"
    verb = "wraps around" if is_integer(site.in_avals[0]) else "stops at the end of the range"
    detail = f"{name} overflows {dtype}, and {verb}."
    if seen := _first_wrap(inquiry, inquiry.survey.suspects, [node]):
        _, true, low, iteration = seen
        detail += f" A true value of {true:.15g} becomes {low}."
    meant = case.replay(_lanes(inquiry, own))
    advice, fixed = "Work with logarithms: no integer or float dtype holds this value.", None
    for wider in _wider_dtypes(dtype, is_integer_result=len(case.targets) < len(case.results)):
        fixed = _digits_in(inquiry, case.replay(_lanes(inquiry, own, wider)), meant)
        if fixed is not None:
            advice = _advice(wider, name == "The power", site.name == "convert_element_type")
            break
    fields = {"dtype": dtype.name, "iteration": iteration, "digits_after": digits}
    fields["digits_if_fixed"] = None if fixed == math.inf else fixed
    return inquiry.finding(node, "integer overflow", detail, advice, **fields)


def _wider_dtypes(dtype: np.dtype, is_integer_result: bool) -> list[np.dtype]:
    names = ["int64", "float32"] if is_integer_result else ["float32", "int64"]
    wider = map(np.dtype, ["int32", *names, "float64"])
    return [d for d in wider if d.kind == "f" or (d.itemsize >= dtype.itemsize and d != dtype)]


def _digits_in(inquiry: Inquiry, values: Results | None, meant: Results | None) -> float | None:
    """None unless the integers are right, and the floats have half of their digits."""
    if values is None or meant is None:
        return None
    for (value, *_), (true, *_) in zip(values, meant, strict=True):
        if is_integer(low_of(value)):
            if not np.array_equal(to_host(true_of(value)), to_host(true_of(true))):
                return None
    digits, targets = inquiry.digits(meant, values), inquiry.case.targets
    if any(digits[i] < target.output._full_digits / 2 for i, target in targets.items()):
        return None
    return min(digits.values(), default=math.inf)


def _advice(wider: np.dtype, is_power: bool, is_cast: bool) -> str:
    x64 = " That needs jax_enable_x64." * (wider.itemsize == 8)
    if is_cast:
        return f"Keep the value in {wider}, or clip it to the range before the cast.{x64}"
    if is_power and wider.kind == "f":
        return f"Use a float base, such as 2.0 for 2, so that the power is taken in {wider}.{x64}"
    return f"Cast the operands to {wider} before this line.{x64}"
