"""A step that adds an update to its state, and returns the state as it was."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lastbit._audit.blame.places import CASTS
from lastbit._audit.blame.suspects import ADDITIONS
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._engine.arrays import by_blocks
from lastbit._engine.backward.summaries import ratio
from lastbit._engine.dataflow import spread
from lastbit._engine.kernels import Mode
from lastbit._engine.replay import Replay
from lastbit._engine.values import in_float64, terms_of
from lastbit._formats import FLOAT32, FLOAT64, precision
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._reference.measure import digits_of
from lastbit._report.findings import Finding

_NEARLY_ALL = 0.9
_FAR_BELOW = 1e-3  # the size of a converged step, beside the others'
_NOTHING = 2.0**-20  # roundoffs: a million such steps would not move the state
_MOST_NAMES = 3


@dataclass(frozen=True)
class _Update:
    """The addition at `site` makes a result from the input at `position`. Sizes are summed."""

    result: int
    position: int
    site: int
    is_scaled: bool  # whether the state is multiplied first, as in a moving average
    size: float = 0.0
    absorbed: float = 0.0  # the size of the elements' updates that change nothing
    state: float = 0.0  # the size of those elements
    count: float = 0.0  # of the elements that have an update
    unchanged: float = 0.0  # of those

    @property
    def typical(self) -> float:
        """The mean step of the elements that move, or else of all."""
        moved = self.count - self.unchanged
        return (self.size - self.absorbed) / moved if moved else self.size / self.count


@by_blocks
def _figures(xp: Any, old: Any, new: Any, exact: Sequence[Any]) -> Any:
    old, new, *terms = (in_float64(xp, x) for x in (old, new, *exact))
    steps = xp.abs(sum(terms[1:], terms[0] - old))
    steps = xp.where(xp.isfinite(steps), steps, 0)
    stays = (new == old) & (steps > 0)
    sums = steps, steps * stays, xp.where(stays, xp.abs(old), 0), steps > 0, stays
    return xp.array([x.sum() for x in sums], float)


def _candidates(inquiry: Inquiry) -> Iterable[tuple[int, int, int, bool]]:
    """The first fields of an `_Update`, from the dataflow."""
    case, flow, nodes = inquiry.case, inquiry.case.places.flow, inquiry.graph.nodes
    avals = case.places.subject.jaxpr.in_avals

    def past_casts(sites: Iterable[int]) -> set[int]:
        start = set(sites)
        before = lambda n: flow.sources(n) if nodes[n].site.name in CASTS else ()  # noqa: E731
        return start | set(spread(start, before))

    def inputs(site: int, operand: int) -> set[int]:
        """Those that an operand is, but for casts."""
        casts = (n for n in past_casts(flow.operands[site][operand]) if nodes[n].site.name in CASTS)
        return set(flow.given[site][operand]).union(*(flow.arguments[n] for n in casts))

    def is_array(site: int, operand: int, state: Any) -> bool:
        """Whether an operand is neither a literal nor one number that is added to many."""
        made = past_casts(flow.operands[site][operand])
        shapes = [nodes[n].site.out_avals[0] for n in made if nodes[n].site.name not in CASTS]
        shapes += [avals[i] for i in inputs(site, operand)]
        if not any(a.size > 1 or (state.size == 1 and not state.weak_type) for a in shapes):
            return False
        read = (flow.arguments[n] for n in (*made, *flow.upstream(made)))
        return bool(flow.given[site][operand]) or any(read)

    first = np.cumsum([0, *(result.words for result in case.results)])
    for i, target in case.targets.items():
        aval = case.places.subject.jaxpr.out_avals[first[i]]
        sums = (n for n in past_casts(flow.outputs[first[i]]) if nodes[n].site.name in ADDITIONS)
        for site in sums if len(target.leaf.value) == 1 else ():
            for own in (0,) if nodes[site].site.name == "sub" else (0, 1):
                products = [n for n in flow.operands[site][own] if nodes[n].site.name == "mul"]
                scaled = {j for n in products for k in (0, 1) for j in inputs(n, k)}
                for j in inputs(site, own) | scaled:
                    is_state = (avals[j].shape, avals[j].dtype) == (aval.shape, aval.dtype)
                    if (
                        is_state
                        and j >= inquiry.first_argument
                        and is_array(site, 1 - own, avals[j])
                    ):
                        yield i, j, site, j in scaled


def _may_have_updates(inquiry: Inquiry) -> bool:
    jaxpr = inquiry.case.places.subject.jaxpr
    given = {(aval.shape, aval.dtype) for aval in jaxpr.in_avals if has_float_dtype(aval)}
    return any((aval.shape, aval.dtype) in given for aval in jaxpr.out_avals)


def _updates(inquiry: Inquiry) -> list[_Update]:
    """For each result, that of the input which it is nearest to."""
    case = inquiry.case
    found: dict[int, _Update] = {}
    for fields in _candidates(inquiry):
        leaf, old = case.targets[fields[0]].leaf, case.arrays[fields[1]]
        figures = _figures(old, leaf.value[0], leaf.reference[0].parts).sum(0).tolist()
        update = _Update(*fields, *figures)
        if update.result not in found or update.size < found[update.result].size:
            found[update.result] = update
    return [update for update in found.values() if update.count]


def _goes_on(inquiry: Inquiry, updates: Sequence[_Update]) -> list[_Update]:
    """Those that further steps would add up to a change that matters.

    A second true step, from the true new state, shows how fast the steps shrink.
    """
    case, arrays = inquiry.case, list(inquiry.case.arrays)
    for update in updates:
        arrays[update.position] = _reference(inquiry, update)
    if (later := case.replay(inquiry.exactly(), arrays)) is None:
        return list(updates)

    def matters(update: _Update) -> bool:
        leaf = case.targets[update.result].leaf
        second = _distance(terms_of(arrays[update.position]), terms_of(later[update.result][0]))
        shrinks = 1 - float(second.sum()) / update.size
        unit = 2.0 ** -precision(leaf.dtype)
        return update.absorbed > shrinks * update.state * unit * (2 if unit > 1e-4 else 1024)

    return list(filter(matters, updates))


@by_blocks
def _distance(xp: Any, first: Sequence[Any], second: Sequence[Any]) -> Any:
    gaps = in_float64(xp, second[0]) - in_float64(xp, first[0]) + sum(second[1:]) - sum(first[1:])
    return xp.array([xp.where(xp.isfinite(gaps), xp.abs(gaps), 0).sum()])


def _reference(inquiry: Inquiry, update: _Update) -> Any:
    (words,) = inquiry.case.targets[update.result].leaf.reference
    return words if len(words.parts) > 1 else words.head


def _is_compensated(inquiry: Inquiry, update: _Update) -> bool:
    """Whether another result takes the difference of the two states, as in Kahan's sum."""
    case, flow, nodes = inquiry.case, inquiry.case.places.flow, inquiry.graph.nodes

    def past_casts(n: int) -> Iterable[int]:
        return flow.readers[n] if nodes[n].site.name in CASTS or n == update.site else ()

    differences = [n for n in spread([update.site], past_casts) if nodes[n].site.name == "sub"]
    later = {*differences, *flow.downstream(differences)}
    shape = case.arrays[update.position].shape
    returned = zip(flow.outputs, case.places.subject.jaxpr.out_avals, strict=True)
    reads_old = any(
        update.position in flow.arguments[m]
        for n in differences
        for m in (n, *(s for s in flow.sources(n) if nodes[s].site.name in CASTS))
    )
    return reads_old and any(sites & later and aval.shape == shape for sites, aval in returned)


def find(inquiry: Inquiry, sums: Collection[tuple[str, int]]) -> list[Finding]:
    """`sums` are the lines of long sums, where many small steps have added up to a large one."""
    updates = _updates(inquiry) if _may_have_updates(inquiry) else []
    typical = max((u.typical for u in updates if not u.is_scaled), default=0.0)

    def line_of(update: _Update) -> tuple[str, int]:
        where = inquiry.case.places.locations[update.site]
        return where.file, where.line

    def is_absorbed(update: _Update) -> bool:
        unit = 2.0 ** -precision(inquiry.case.targets[update.result].leaf.dtype)
        if update.unchanged < _NEARLY_ALL * update.count:
            return False
        is_converged = update.absorbed / update.unchanged < _FAR_BELOW * typical
        is_nothing = update.absorbed < _NOTHING * unit * update.state
        if is_converged or is_nothing or _is_compensated(inquiry, update):
            return False
        return update.absorbed <= unit * update.state or line_of(update) in sums

    absorbed = list(filter(is_absorbed, updates))
    by_line: dict[Any, list[_Update]] = {}
    for update in _goes_on(inquiry, absorbed) if absorbed else ():
        by_line.setdefault(line_of(update), []).append(update)
    return [_finding(inquiry, group) for group in by_line.values()]


def _finding(inquiry: Inquiry, updates: Sequence[_Update]) -> Finding:
    case, worst = inquiry.case, max(updates, key=lambda update: update.unchanged)
    dtype = case.targets[worst.result].leaf.dtype
    share = sum(u.unchanged for u in updates) / sum(u.count for u in updates)
    names = [f"`{inquiry.name(update.position)}`" for update in updates]
    listed = ", ".join(names[:_MOST_NAMES])
    listed += f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    node = inquiry.graph.nodes[worst.site]
    relative = ratio(worst.absorbed, worst.state) / node.runs
    detail = (
        f"{share:.0%} of the update to {listed} is absorbed: those elements come back as they "
        f"were. A step is about {relative:.0e} of the state, which is under half an ulp of "
        f"{dtype}."
    )
    wider = (d for d in (FLOAT32, FLOAT64) if relative > 8 * 2.0 ** -precision(d))
    held = next((d for d in wider if precision(d) > precision(dtype)), None)
    advice = f"Keep the state in {held or 'pairs (lastbit.DoubleDouble)'}"
    if dtype.itemsize < 4:
        advice += ", as master weights are, or use stochastic rounding (lastbit.cast)."
    else:
        advice += ", or keep only its change from a fixed origin."
    kept, fixed = _with_a_wider_state(inquiry, worst, held) if held else (0.0, None)
    advice += f" The update then keeps {kept:.1f} digits." * (fixed is not None)
    fields = {"share": share, "dtype": dtype.name, "digits_if_fixed": fixed}
    return inquiry.finding(node, "absorbed update", detail, advice, **fields)


def _with_a_wider_state(
    inquiry: Inquiry, update: _Update, held: np.dtype
) -> tuple[float, float | None]:
    """The digits of the update and of the new state, with the update's line in that dtype."""
    case, where = inquiry.case, inquiry.case.places.locations
    own = where[update.site]
    wide = Mode.SINGLE if held == FLOAT32 else Mode.DOUBLE if case.words > 1 else Mode.WIDE
    modes = [wide if (x.file, x.line) == (own.file, own.line) else Mode.TRACED for x in where]
    for n in case.places.flow.sources(update.site):  # which may scale the state first
        modes[n] = wide if update.position in case.places.flow.arguments[n] else modes[n]
    results = case.replay(Replay.fixed(case.words, np.array(modes, np.int8)))
    if results is None:
        return 0.0, None
    error = _distance(terms_of(_reference(inquiry, update)), terms_of(results[update.result][0]))
    full = precision(held) * math.log10(2)
    kept, fixed = (digits_of(error.sum(), size, full) for size in (update.size, update.state))
    return kept, fixed
