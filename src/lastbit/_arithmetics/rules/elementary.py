"""The real elementary functions."""

import functools
from collections.abc import Callable, Sequence

from lastbit._arithmetics.rules.table import computes, rule, stored, widened
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._words import Words, elementary
from lastbit._words.convert import from_integer
from lastbit._words.fusion import apart, kernel


@kernel
def _apart(*operands: Words, fun: Callable[..., Words], is_local: bool) -> Words:
    """Every call of one shape then has the same fusions, and XLA compiles those only once."""
    result: Words = apart(fun, *operands, is_local=is_local)
    return result


def _applied(fun: Callable[..., Words], call: Call) -> Sequence[Value]:
    x, *others = widened(call, in_float64=True)
    others = [y if isinstance(y, Words) else from_integer(y, x.format) for y in others]
    return stored(call, _apart(x, *others, fun=fun, is_local=call.run.devices == 1))


_SAME_NAME = (
    "exp exp2 expm1 exp2m1 log log2 log1p log2p1 cbrt rsqrt logistic sin cos tan sinpi cospi tanpi "
    "asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_KERNELS = {name: getattr(elementary, name) for name in _SAME_NAME.split()}
for _name in ("asin", "acos", "atan", "atan2"):
    _KERNELS[f"{_name}pi"] = functools.partial(_KERNELS[_name], in_half_turns=True)
_KERNELS |= {"rem": elementary.remainder, "pow": elementary.power}

for _name, _fun in _KERNELS.items():
    rule(_name)(functools.partial(_applied, _fun))
computes("cumlogsumexp", in_float64=True)(elementary.cumlogsumexp)
