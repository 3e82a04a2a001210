"""Keeping a NaN in the arm that is not taken out of the gradient.

`jnp.where` sends a zero back into that arm, and zero times an infinite slope is NaN. So an arm gets
its inputs through a `where` of its own, which also gives it a harmless value to compute on.
"""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from lastbit._rewrite.formulas.expressions import CHOICES, Expr, nodes, number, replaced
from lastbit._rewrite.formulas.floats import LENGTH, Floats
from lastbit._rewrite.formulas.operations import TESTS

_MOST_PARTS = 40
_HARMLESS = [Fraction(x) for x in ("0", "1", "-1", "1/2", "-1/2", "2", "10", "-10", "100")]


def _mask(test: Expr, x: Expr, value: Fraction, is_first: bool) -> Expr:
    return Expr("where", test, *((x, number(value)) if is_first else (number(value), x)))


def _harmless(arm: Expr, inputs: Sequence[Expr], dtype: np.dtype) -> Sequence[Fraction]:
    """Values of these parts at which the arm and its gradient are most often finite."""
    stand_ins = [Expr("leaf", value=("input", i)) for i in range(len(inputs))]
    alone = replaced(arm, dict(zip(inputs, stand_ins, strict=True)), is_tidy=False)
    others = [x for x in nodes(alone) if x.op == "leaf" and x not in stand_ins]
    rows = itertools.product(_HARMLESS, repeat=min(len(inputs), 3))
    choices = [(*row, *row[-1:] * (len(inputs) - 3)) for row in rows]
    usual = np.random.default_rng(0).uniform(-1, 3, (LENGTH // len(choices), len(others)))
    table = np.array([[*row, *rest] for row in choices for rest in usual], float)
    floats = Floats([*stand_ins, *others], list(table.T.astype(dtype)))
    is_sound = np.isfinite(floats.value(alone)) & np.isfinite(floats.gradient(alone)).all(0)
    for x in nodes(alone, stops=lambda x: not x.leaves):
        is_sound &= np.isfinite(floats.value(x))
    return choices[int(is_sound.reshape(len(choices), -1).sum(1).argmax())]


def _guardings(arm: Expr, test: Expr, is_first: bool, dtype: np.dtype) -> Iterator[Expr]:
    """The arm as it is, then with a guard on one of its parts, and last with one on each leaf."""
    yield arm
    parts = [
        x for x in nodes(arm, stops=lambda x: x.op in TESTS)[:-1] if x.leaves and x.op not in TESTS
    ]
    leaves = [x for x in nodes(arm) if x.op == "leaf"]
    for inputs in [*([x] for x in parts[::-1][:_MOST_PARTS]), leaves][
        : None if arm.args and leaves else 0
    ]:
        values = zip(inputs, _harmless(arm, inputs, dtype), strict=True)
        yield replaced(
            arm, {x: _mask(test, x, value, is_first) for x, value in values}, is_tidy=False
        )


def _probes(known: np.ndarray) -> np.ndarray:
    """The search's points, and the ends of the dtype's range, which lie beyond them."""
    rng, info = np.random.default_rng(0), jnp.finfo(known.dtype)
    shape = len(known), LENGTH // 2
    sizes = 2.0 ** (
        rng.uniform(info.minexp, info.maxexp - 1, shape) * rng.choice([1, 0.1, 0.01], shape)
    )
    sizes = np.where(rng.random(shape) < 0.2, rng.choice([0, 1, 2], shape), sizes)
    drawn = (sizes * rng.choice([-1, 1], shape)).astype(known.dtype)
    return np.hstack([drawn, known[:, rng.permutation(known.shape[1])[: LENGTH // 2]]])


def guarded(root: Expr, leaves: Sequence[Expr], points: np.ndarray) -> Expr:
    """Each branch as a `where`, with the fewest guards that keep the gradient finite."""
    floats = Floats(leaves, list(_probes(points)))

    def finite(x: Expr) -> np.ndarray:
        floats.value(x)
        return np.isfinite(floats.gradient(x))  # type: ignore[no-any-return]

    while branch := next((x for x in reversed(nodes(root)) if x.op == "branch"), None):
        test, arms, wanted = branch.args[0], [], finite(branch)
        yes, no = (nodes(arm, stops=lambda x: x.op in CHOICES) for arm in branch.args[1:])
        for x in (x for x in set(yes) & set(no) if x.leaves):  # where that fails, both arms do
            wanted &= np.isfinite(floats.value(x)) & finite(x).all(0)
        for is_first, arm in zip((True, False), branch.args[1:], strict=True):
            forms = list(_guardings(arm, test, is_first, floats.dtype))
            # Where the other arm is taken, this one must send back a zero.
            alone = (_mask(test, form, Fraction(0), is_first) for form in forms)
            is_left_out = wanted & (floats.value(test) != is_first)
            leaks = [int((is_left_out & ~finite(form)).sum()) for form in alone]
            arms.append(min(zip(leaks, forms, strict=True), key=lambda x: (x[0], x[1].size))[1])
        root = replaced(root, {branch: Expr("where", test, *arms)}, is_tidy=False)
    return root
