"""The real elementary functions."""

import functools
from collections.abc import Callable
from typing import Any

from lastbit._arithmetics.rules.table import computes, elementwise
from lastbit._words import Words, elementary
from lastbit._words.convert import from_integer
from lastbit._words.fusion import apart, kernel


def _apart(fun: Callable[..., Words]) -> Callable[..., Words]:
    """Every call of one shape then has the same fusions, and XLA compiles those only once."""
    return kernel(lambda *operands: apart(fun, *operands))


_SAME_NAME = (
    "exp exp2 expm1 exp2m1 log log2 log1p log2p1 cbrt rsqrt logistic sin cos tan sinpi cospi tanpi "
    "asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_KERNELS = {name: getattr(elementary, name) for name in _SAME_NAME.split()}
for _name in ("asin", "acos", "atan", "atan2"):
    _KERNELS[f"{_name}pi"] = functools.partial(_KERNELS[_name], in_half_turns=True)
_KERNELS["rem"] = elementary.remainder
_power = _apart(elementary.power)

elementwise({name: _apart(fun) for name, fun in _KERNELS.items()}, in_float64=True)
computes("cumlogsumexp", in_float64=True)(elementary.cumlogsumexp)


@computes("pow", in_float64=True)
def _pow(x: Words, y: Any) -> Words:
    return _power(x, y if isinstance(y, Words) else from_integer(y, x.format))
