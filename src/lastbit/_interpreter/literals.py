"""The numbers that a program's literals stand for.

JAX's own functions round their constants to the dtype. A literal that one of them wrote is
recognized by its value, and then counts at full width. The user's literals stay as they are.
"""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._formats import FLOAT64, is_complex, is_inexact, real_dtype
from lastbit._interpreter.sites import Site
from lastbit._words import Format, Words
from lastbit._words.exact import mp, split_number, to_fraction

_PI, _LN2, _ROOT = mp.pi, mp.ln2, mp.sqrt
_OF_INLINED_FUNCTIONS = [*map(to_fraction, (1 / mp.ln10, _PI / 180, 180 / _PI)), Fraction(1, 3)]
ONE_OVER_LN10 = _OF_INLINED_FUNCTIONS[0]
_IRRATIONALS = (
    _PI, 2 * _PI, 4 * _PI, _PI / 2, 1 / _PI, _PI**2, 2 * _PI * mp.e, _PI / _LN2, _LN2, 1 / _LN2,
    _ROOT(2), _ROOT(0.5), _ROOT(2 / _PI), 2 / _ROOT(_PI), _ROOT(_PI) / 2, _ROOT(_PI),
    1 / _ROOT(_PI), _ROOT(2 * _PI), 1 / _ROOT(2 * _PI), _ROOT(_PI / 2), mp.log(2 * _PI),
    mp.log(2 * _PI) / 2, mp.log(_PI), mp.euler,
)  # fmt: skip
_DECIMALS = (
    "0.044715",  # gelu
    "1.6732632423543772848170429916717",  # selu
    "1.0507009873554804934193349852946",
    *("0.42", "0.08", "0.54", "0.46"),  # the windows
    "1/6",
)
_CONSTANTS = [*_OF_INLINED_FUNCTIONS, *map(to_fraction, _IRRATIONALS), *map(Fraction, _DECIMALS)]
_IN_16_BITS = [
    *_OF_INLINED_FUNCTIONS,
    *map(to_fraction, (_PI, 2 * _PI, _PI / 2, 1 / _PI, _LN2, 1 / _LN2, 2 / _ROOT(_PI))),
]
_READ_PARAMETERS = frozenset({"sub", "square", "lgamma", "pow"})


class Number(NamedTuple):
    real: Fraction
    imag: Fraction = Fraction()

    def words(self, format: Format) -> list[Any]:
        real, imag = (split_number(part, format.real) for part in self)
        values = map(complex, real, imag) if is_complex(format.dtype) else real
        return [np.asarray(value, format.dtype) for value in values]

    def held(self, format: Format) -> Words:
        return Words(list(map(jnp.asarray, self.words(format))), format.count)


def is_float_literal(atom: Any) -> bool:
    aval = atom.aval
    return isinstance(atom, Literal) and is_inexact(getattr(aval, "dtype", int)) and not aval.shape


def exact_number(site: Site, atom: Any) -> Number | None:
    """What an operand of `site` stands for, if float64 cannot hold that."""
    if not is_float_literal(atom):
        return None
    written, dtype = _compat.as_written(atom.val), atom.aval.dtype
    if isinstance(written, int):
        return Number(Fraction(written))
    with np.errstate(all="ignore"):
        value = complex(np.asarray(atom.val).astype(dtype))
    if written is not None and written != value:
        value, dtype = complex(written), FLOAT64
    if all(not math.isfinite(x) or _is_short(x) for x in (value.real, value.imag)):
        return None
    author = _compat.author_of_literals(site.equation, site.caller and site.caller.equation)
    if author is None:
        return None
    # A formula's literal may be the user's parameter, and 16 bits cannot tell 3.14 from pi.
    if dtype.itemsize <= 2 and site.name in _READ_PARAMETERS:
        return None
    parts = [_recognized(x, real_dtype(dtype), author) for x in (value.real, value.imag)]
    return None if parts[0] is None or parts[1] is None else Number(parts[0], parts[1])


def _is_short(x: float) -> bool:
    return (math.frexp(x)[0] * 16).is_integer()


@functools.lru_cache(maxsize=1024)
def _recognized(x: float, dtype: np.dtype, author: _compat.Author) -> Fraction | None:
    if not math.isfinite(x) or _is_short(x):
        return Fraction(x) if math.isfinite(x) else None
    known = _OF_INLINED_FUNCTIONS if author is _compat.Author.INLINED else _CONSTANTS
    if author is _compat.Author.FORMULA and dtype.itemsize <= 2:
        known = _IN_16_BITS
    if author is _compat.Author.SCALES and dtype.itemsize >= 4 and 2.0**-12 < abs(x) < 2.0**12:
        count = round(x ** math.copysign(2, abs(x) - 1))  # as in attention's 1 / sqrt(count)
        root = to_fraction(_ROOT(count))
        known = known if root.denominator == 1 else [*known, root, 1 / root]
    # JAX computes its constants in float64, which may miss the nearest by a little.
    slack = 2 * math.ulp(x) if dtype == FLOAT64 else 0
    for number in known:
        with np.errstate(all="ignore"):
            if abs(float(np.asarray(float(number)).astype(dtype)) - abs(x)) <= slack:
                return number if x > 0 else -number
    return None
