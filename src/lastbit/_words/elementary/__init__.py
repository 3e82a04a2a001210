"""The real elementary functions of two or four float64 words, within 16u² or 256u⁴."""

from lastbit._words.elementary.arctangent import acos, asin, atan, atan2
from lastbit._words.elementary.exponential import (
    cosh,
    exp,
    exp2,
    exp2m1,
    expm1,
    logistic,
    sinh,
    tanh,
)
from lastbit._words.elementary.log_sums import cumlogsumexp
from lastbit._words.elementary.logarithm import acosh, asinh, atanh, log, log1p, log2, log2p1
from lastbit._words.elementary.powers import cbrt, power, rsqrt
from lastbit._words.elementary.remainder import remainder
from lastbit._words.elementary.trigonometric import cos, cospi, sin, sinpi, tan, tanpi
