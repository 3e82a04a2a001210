"""The search of a range, in words and as a plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lastbit._report.findings import Profile, Survey

OUT_OF_TIME = (
    "The time ran out before the search ended, and no fault was found by then. Allow more seconds."
)
_MOST_SHOWN = 8  # elements
_DIGITS = {"bfloat16": 4, "float16": 5, "float32": 9}  # that tell a dtype's values apart
_TICKS = 6


def number(x: float, dtype: str) -> str:
    """The shortest text that reads back as this value of the dtype."""
    import jax.numpy as jnp

    texts = (f"{x:.{digits}g}" for digits in range(1, _DIGITS.get(dtype, 0) + 1))
    held = jnp.dtype(dtype).type
    return repr(next((float(text) for text in texts if held(float(text)) == held(x)), x))


def point(arguments: Sequence[Profile]) -> str:
    def value(of: Profile) -> str:
        numbers = [number(x, of.dtype) for x in of.worst[:_MOST_SHOWN]]
        rest = ", ..." * (math.prod(of.shape) > _MOST_SHOWN)
        return f"[{', '.join(numbers)}{rest}]" if of.shape else numbers[0]

    return ", ".join(f"{of.name} = {value(of)}" for of in arguments)


def _share(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"


def summary(survey: Survey | None) -> str:
    if survey is None:
        return ""
    if survey.is_complete:
        how = f"The search was complete: it tried all {survey.points:,} inputs."
        share = f" At {_share(survey.lossy)} of them, a digit or more is lost."
    else:
        how = f"The search tried {survey.points:,} inputs, and is no proof."
        share = f" At {_share(survey.lossy)} of its random inputs, a digit or more is lost."
    ending = " The time ran out before it ended." * survey.is_cut
    return (
        f"The worst input is {point(survey.arguments)}. {how}{ending}{share * bool(survey.lossy)}"
    )


def shares(before: float, after: float, arguments: Sequence[Profile]) -> str:
    worst = f" It is worst at {point(arguments)}." * bool(arguments)
    lost = f"A digit or more was lost at {_share(before)} of the random inputs"
    return f"{lost}, and now at {_share(after)}.{worst}"


def plan_note(arguments: Sequence[Profile], count: int, is_complete: bool) -> str:
    among = f"all {count:,} inputs" if is_complete else f"the {count:,} inputs that a search tried"
    return f"Of {among}, the plan is worst at {point(arguments)}."


def search_notes(outside: float, unsettled: float, skips_subnormals: bool) -> list[str]:
    notes = {
        f"At {_share(outside)} of the random inputs, a true result is too large or too small for "
        "its dtype. The search does not judge those.": outside,
        f"At {_share(unsettled)} of the random inputs, the search's reference did not settle, so "
        "it does not judge those.": unsettled,
        "The search leaves out subnormal inputs, which a CPU reads as zero.": skips_subnormals,
    }
    return [note for note, holds in notes.items() if holds]


def undefined(arguments: Sequence[Profile]) -> str:
    return f"At {point(arguments)}, the result is NaN even without rounding error."


def ill_conditioned(arguments: Sequence[Profile], digits: float) -> str:
    return (
        f"At {point(arguments)}, it has only {digits:.1f} digits. But the problem is "
        "ill-conditioned there, and rounding the input would cost as much."
    )


class Line(NamedTuple):
    points: str
    kind: str  # a class of the style sheet


class RangePlot(NamedTuple):
    """Positions are percentages."""

    name: str
    lines: list[Line]
    values: list[tuple[float, str]]
    levels: list[tuple[float, str]]


def plot(of: Profile, *curves: tuple[Sequence[float], str]) -> RangePlot:
    """Each curve is the digits in the bins of a profile, and its class."""
    top = math.ceil(max([1.0, *(d for digits, _ in curves for d in digits if math.isfinite(d))]))
    bins = max(len(of.edges) - 1, 1)

    def steps(digits: Sequence[float]) -> str:
        known = ((i, 100 - 100 * d / top) for i, d in enumerate(digits) if math.isfinite(d))
        return " ".join(f"{100 * (i + j) / bins:.1f},{y:.1f}" for i, y in known for j in (0, 1))

    marks = sorted({bins * i // _TICKS for i in range(_TICKS + 1)} if of.edges else ())
    labels = ([f"{of.edges[i]:.{digits}g}" for i in marks] for digits in range(2, 18))
    texts = next((x for x in labels if len(set(x)) == len(x)), [f"{of.low:g}"] * len(marks))
    return RangePlot(
        of.name + " (its first element)" * bool(of.shape),
        [Line(steps(digits), kind) for digits, kind in curves],
        [(round(100 * i / bins, 1), text) for i, text in zip(marks, texts, strict=True)],
        [(round(100 - 100 * n / top, 1), str(n)) for n in range(0, top + 1, 1 + top // 6)],
    )
