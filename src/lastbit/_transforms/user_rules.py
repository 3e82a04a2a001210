"""`register_rule`: rules that users write, on `DoubleDouble` values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from lastbit._arithmetics.rules.table import USER_RULES, stored
from lastbit._formats import FLOAT64, real_dtype
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._transforms.number import DoubleDouble
from lastbit._words import Words
from lastbit._words.container import from_leaves, to_leaves


def _as_number(x: Value) -> Any:
    if not isinstance(x, Words):
        return x
    x = Words(x.parts, max(x.count, 2))
    return DoubleDouble._unflatten(x.format, to_leaves(x))


def register_rule(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Say what `primitive` does in extended precision, in place of any rule that it has.

    `rule(*operands, **params)` gets each float operand as a `DoubleDouble`, and returns
    the float results as `DoubleDouble`s: one, or a sequence if the primitive has
    `multiple_results`. The audit's reference uses the rule too, on float64 words.
    """
    if not isinstance(primitive, Primitive):
        raise TypeError(f"Expected a JAX primitive, such as jax.lax.exp_p, not {primitive!r}.")
    if not callable(rule):
        raise TypeError(f"The rule for `{primitive}` must be a function, not {rule!r}.")

    def run(call: Call) -> Sequence[Value]:
        wide = any(isinstance(x, Words) and real_dtype(x.dtype) == FLOAT64 for x in call.operands)
        with jax.enable_x64(call.run.x64 or wide):
            results = rule(*map(_as_number, call.operands), **call.params)
        results = list(results) if primitive.multiple_results else [results]
        if [isinstance(x, DoubleDouble) for x in results] != list(map(bool, call.out_formats)):
            raise TypeError(
                f"The rule for {call.site} must return a DoubleDouble for each float result. "
                "To accept one word's accuracy, wrap an array in lastbit.DoubleDouble."
            )
        return stored(
            call,
            [
                from_leaves(x._leaves, x._format) if isinstance(x, DoubleDouble) else x
                for x in results
            ],
        )

    USER_RULES[primitive] = run
    jax.clear_caches()  # what is already compiled did without the rule
