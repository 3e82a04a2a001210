"""Arguments of 64 bits that JAX narrows on the way in, while x64 is off."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from lastbit._audit.faults.inquiry import Inquiry, Results, Unmeant
from lastbit._engine.integers import Unwrapping, Whole, is_integer
from lastbit._engine.shards import to_host
from lastbit._report.findings import Finding

_COST = 2.0  # digits
_FEW_FLIPS = 0.1  # of an integer result's elements, which a rounding may change


def _originals(inquiry: Inquiry) -> dict[int, np.ndarray]:
    """By their positions, the inputs whose values narrowing changed."""
    found = {}
    for i, given in enumerate(inquiry.arguments.given, inquiry.first_argument):
        seen = inquiry.case.arrays[i]
        if isinstance(given, bool) or getattr(given, "dtype", None) == seen.dtype:
            continue
        original = to_host(given)
        if not np.array_equal(original, to_host(seen), equal_nan=not is_integer(original)):
            found[i] = original
    return found


def _run(inquiry: Inquiry, originals: dict[int, np.ndarray]) -> Results | None:
    """The true results, had these inputs come in whole."""
    arrays, lanes = list(inquiry.case.arrays), inquiry.exactly()
    for i, x in originals.items():
        arrays[i] = Whole(arrays[i], x.astype(float)) if is_integer(x) else x
    if not any(map(is_integer, originals.values())):
        return inquiry.case.replay(lanes, arrays)
    free = np.zeros(len(inquiry.graph.all_nodes), bool)
    return inquiry.case.replay(Unwrapping(lanes, free), arrays)


def find(inquiry: Inquiry) -> Unmeant:
    case = inquiry.case
    can_lose = any(target.output._normwise_digits >= _COST for target in case.targets.values())
    if not (can_lose or len(case.targets) < len(case.results)):
        return Unmeant([])
    if not (originals := _originals(inquiry)):
        return Unmeant([])

    def left(positions: Sequence[int]) -> float | None:
        flips = 0 if any(is_integer(originals[i]) for i in positions) else _FEW_FLIPS
        results = _run(inquiry, {i: originals[i] for i in positions})
        return inquiry.digits_left(results, _COST, flips)

    guilty = list(originals)
    if (digits := left(guilty)) is None:
        return Unmeant([])
    while half := len(guilty) // 2:
        halves = [(left(part), part) for part in (guilty[:half], guilty[half:])]
        guilty = min(halves, key=lambda pair: np.inf if pair[0] is None else pair[0])[1]
    meant = _run(inquiry, originals)
    return Unmeant([_finding(inquiry, guilty[0], originals, meant, digits)], meant)


def _finding(
    inquiry: Inquiry,
    position: int,
    originals: dict[int, np.ndarray],
    meant: Results | None,
    digits: float,
) -> Finding:
    name, original = inquiry.name(position), originals[position]
    seen = to_host(inquiry.case.arrays[position])
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(original - seen), nan=0)
        is_ruined = gaps > np.abs(original) / 1e3  # by the range, which costs more than a rounding
        at = np.argmax(is_ruined if is_ruined.any() else gaps)
    detail = (
        f"The argument `{name}` is {original.dtype}, and JAX narrows it to {seen.dtype}: "
        f"{original.flat[at].item()} becomes {seen.flat[at].item()}. That leaves the result "
        f"{digits:.1f} digits. No line is at fault, and the other figures of this report start "
        "from the narrowed value."
    )
    advice = 'Turn on 64 bits, with jax.config.update("jax_enable_x64", True).'
    fixed = min(inquiry.digits(meant, meant).values(), default=None)
    for axis, least in ((None, "its minimum"), (0, "its minimum in each column"))[
        : original.ndim or 1
    ]:
        origin = np.nanmin(original.real, axis)
        shifted = _digits_from_an_origin(inquiry, origin, originals, meant)
        if shifted is not None and shifted >= digits + _COST:
            advice = f"Subtract an origin in NumPy first, such as {least}. Or t{advice[1:]}"
            fixed = shifted
            break
    fields = {"argument": name, "digits_after": digits, "digits_if_fixed": fixed}
    return inquiry.finding(inquiry.reader(position), "input", detail, advice, **fields)


def _digits_from_an_origin(
    inquiry: Inquiry, origin: Any, originals: dict[int, np.ndarray], meant: Results | None
) -> float | None:
    """The results must stay the same, once each input of that size has lost the same origin."""
    arrays: list[Any] = list(inquiry.case.arrays)
    for i, given in enumerate(inquiry.arguments.given, inquiry.first_argument):
        if isinstance(given, jax.Array) and i not in originals:
            continue
        x = to_host(given)
        with np.errstate(all="ignore"):
            fits = x.dtype.kind in "iuf" and x.shape[x.ndim - origin.ndim :] == origin.shape
            if fits and not (abs(x - origin) >= abs(origin) / 2).any():
                arrays[i] = (x - origin).astype(arrays[i].dtype)
    values = inquiry.case.replay(inquiry.as_traced(), arrays)
    return min(inquiry.digits(meant, values).values(), default=None) if values else None
