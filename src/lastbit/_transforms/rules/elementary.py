"""The real elementary functions."""

import functools
from typing import Any

from lastbit._transforms.rules.table import computes, elementwise
from lastbit._words import Words, elementary
from lastbit._words.convert import from_integer

_SAME_NAME = (
    "exp exp2 expm1 exp2m1 log log2 log1p log2p1 cbrt rsqrt logistic sin cos tan sinpi cospi tanpi "
    "asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
elementwise({name: getattr(elementary, name) for name in _SAME_NAME.split()}, in_float64=True)
elementwise(
    {
        f"{name}pi": functools.partial(getattr(elementary, name), in_half_turns=True)
        for name in ("asin", "acos", "atan", "atan2")
    },
    in_float64=True,
)


@computes("pow", in_float64=True)
def _pow(x: Words, y: Any) -> Words:
    return elementary.power(x, y if isinstance(y, Words) else from_integer(y, x.format))


elementwise({"rem": elementary.remainder}, in_float64=True)
computes("cumlogsumexp", in_float64=True)(elementary.cumlogsumexp)
