"""The constants that the user wrote with names. The user may change them, so they stay names."""

import functools
import numbers
from types import ModuleType
from typing import Any

import libcst as cst
import numpy as np

from lastbit import _compat
from lastbit._interpreter.sites import Site
from lastbit._patches.files import NoPatch
from lastbit._patches.moments import Moment
from lastbit._patches.places import evaluated, names_in, text_of
from lastbit._patches.versions import Trace
from lastbit._rewrite.formulas.expressions import Expr
from lastbit._rewrite.reading import Namer, constant_of

_OPERATORS = {cst.Add: "add", cst.Subtract: "sub", cst.Multiply: "mul", cst.Divide: "div"}


def number_at(node: cst.CSTNode, moment: Moment) -> float | None:
    """The value of an expression, if that is one real number which is not being traced."""
    value = evaluated(node, moment)
    is_scalar = isinstance(value, numbers.Real) or (
        hasattr(value, "dtype") and np.shape(value) == ()
    )
    try:
        return float(value) if is_scalar and not _compat.variable_of(value) else None
    except Exception:  # a tracer of a constant
        return None


def _has_a_variable(node: cst.CSTNode, moment: Moment) -> bool:
    variables = moment.globals | moment.locals
    return any(not isinstance(variables.get(name, np), ModuleType) for name in names_in(node))


def _expression(node: Any, moment: Moment) -> Expr | None:
    """Algebra must see that `c * c` is the square of `c`."""
    if (value := number_at(node, moment)) is None or not np.isfinite(value):
        return None
    if not _has_a_variable(node, moment):
        return constant_of(value)
    if isinstance(node, cst.BinaryOperation):
        left, right = _expression(node.left, moment), _expression(node.right, moment)
        if left and right and type(node.operator) in _OPERATORS:
            return Expr(_OPERATORS[type(node.operator)], left, right)
        if left and isinstance(node.operator, cst.Power) and isinstance(node.right, cst.Integer):
            return Expr("power", left, value=node.right.evaluated_value)
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return (plain := _expression(node.expression, moment)) and Expr("neg", plain)
    return Expr("named", value=(text_of(node), value))


def namer_of(trace: Trace) -> Namer:
    @functools.cache
    def written_at(frame: Any, value: float) -> Expr | None:
        try:
            place = trace.place(frame)
        except NoPatch:
            return None
        for node, moment in (
            ((x, y) for x in place.operands() for y in place.visits) if place else ()
        ):
            if _has_a_variable(node, moment) and number_at(node, moment) == value:
                return _expression(node, moment)
        return None

    def namer(site: Site, value: float) -> Expr | None:
        return next(filter(None, (written_at(frame, value) for frame in trace.stack(site))), None)

    return namer
