"""Branching between two forms, each of which is better on its own side of a threshold."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from lastbit._formats import FLOAT64
from lastbit._rewrite.formulas.expressions import Expr, built, nodes, number
from lastbit._rewrite.formulas.floats import Floats
from lastbit._rewrite.formulas.operations import TESTS

_MOST_FEATURES, _QUANTILES, _TRIED = 14, 48, 6
_LARGEST_FEATURE = 6  # operations


def _features(forms: Sequence[Expr]) -> list[Expr]:
    """The inputs, and the short parts that the forms have."""
    parts = (
        x for x in nodes(*forms) if x.leaves and x.op not in TESTS | {"abs", "neg", "stop_gradient"}
    )
    return sorted((x for x in parts if x.size <= _LARGEST_FEATURE), key=lambda x: x.size)[
        :_MOST_FEATURES
    ]


def _thresholds(values: np.ndarray) -> list[Fraction]:
    """Numbers of one digit."""
    finite = np.sort(values[np.isfinite(values)])
    picked = finite[:: max(len(finite) // _QUANTILES, 1)].tolist()
    usual = [sign * m * 10.0**e for sign in (1, -1) for m in (1, 2, 5) for e in range(-2, 3)]
    texts = {
        f"{x:.0e}"
        for x in (0.0, *usual, *picked)
        if len(finite) and finite[0] <= x <= finite[-1] and abs(x) < 1e308
    }
    return sorted(map(Fraction, texts))


def _tests(forms: Sequence[Expr], floats: Floats) -> Iterator[tuple[Expr, np.ndarray]]:
    for x in _features(forms):
        if np.isnan(values := floats.value(x).astype(FLOAT64)).any():
            continue
        for feature in [x, built("abs", x)][: 1 + bool((values < 0).any())]:
            own = values if feature is x else np.abs(values)
            for threshold in _thresholds(own):
                yield Expr("lt", feature, number(threshold)), own < float(threshold)
    for x in nodes(forms[0]):
        if x.op in ("add", "sub") and all(y.leaves and y.size <= _LARGEST_FEATURE for y in x.args):
            for test in (built("lt", *x.args), built("lt", *(built("abs", y) for y in x.args))):
                yield test, floats.value(test)


def _oddness(test: Expr) -> float:
    """A price in bits. Few points fix a threshold far from 1, so it may fit them by luck."""
    threshold = test.args[1].value if test.args[1].op == "number" else 1
    decades = abs(np.log10(abs(float(threshold)))) if threshold else -0.5
    return float(0.02 * test.size + 0.005 * test.cost + 0.02 * np.log2(2 + decades))


def joined(test: Expr, yes: Expr, no: Expr) -> Expr:
    """The branch goes round the one part in which the forms differ."""
    if (yes.op, yes.value) == (no.op, no.value) and yes.args:
        differing = [i for i, x in enumerate(yes.args) if x is not no.args[i]]
        if len(differing) == 1 and yes.args[differing[0]].op not in TESTS:
            pairs = zip(yes.args, no.args, strict=True)
            return yes.with_args(a if a is b else joined(test, a, b) for a, b in pairs)
    return built("branch", test, yes, no)


def regimes(
    losses: Mapping[Expr, np.ndarray], prices: np.ndarray, floats: Floats
) -> Iterator[Expr]:
    """The best few. Each form has a weighted loss at each point, and a price for its length."""
    forms, table = list(losses), np.stack(list(losses.values()), axis=1)
    tests = dict(_tests(forms, floats))
    if not tests:
        return
    below = np.stack(list(tests.values())).astype(table.dtype) @ table
    sides = below + prices, table.sum(0) - below + prices
    firsts, seconds = (side.argmin(1) for side in sides)
    scores = sides[0].min(1) + sides[1].min(1) + list(map(_oddness, tests))
    seen: dict[tuple[int, int], int] = {}
    for i, test in sorted(enumerate(tests), key=lambda item: scores[item[0]]):
        pair = firsts[i], seconds[i]
        if pair[0] != pair[1] and seen.get(pair, 0) < 3 and (pair in seen or len(seen) < _TRIED):
            seen[pair] = seen.get(pair, 0) + 1
            yield joined(test, forms[pair[0]], forms[pair[1]])
            yield built("branch", test, forms[pair[0]], forms[pair[1]])
