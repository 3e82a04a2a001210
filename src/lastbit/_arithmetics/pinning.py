"""Elementwise operations whose bits do not depend on the shapes around them.

With exact sums, that makes a row's result the same in any batch. XLA chooses by shape whether
to fuse a product into a sum, whether to divide by a reciprocal, and which approximation of a
function such as `tanh` to use.
"""

import functools

from jax import Array, lax

from lastbit._arithmetics.native import is_float_cast
from lastbit._formats import FLOAT64, is_complex
from lastbit._interpreter.arithmetic import Arithmetic, Call, has_float_dtype, leave
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site
from lastbit._words import Words
from lastbit._words.error_free import product, quotient

_MAY_FUSE = frozenset("add sub mul square integer_pow".split())
_APPROXIMATED = frozenset(
    """
    exp exp2 expm1 log log2 log1p logistic pow rsqrt cbrt erf erfc erf_inv lgamma digamma
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    """.split()
)
_IN_THEIR_OWN_ORDER = frozenset(
    """
    reduce reduce_prod cumprod cumlogsumexp scatter-mul fft triangular_solve tridiagonal_solve
    cholesky lu qr svd eig eigh schur pallas_call ffi_call
    """.split()
)
_MOST_FACTORS = 16  # of a complex power that is multiplied out


def needs_pinning(site: Site) -> bool:
    """A 16-bit result is rounded from float32 at once, and so nothing fuses with it."""
    dtype = site.out_avals[0].dtype
    if is_float_cast(site):  # XLA may skip the rounding before it
        return site.in_avals[0].dtype.itemsize == 2 < dtype.itemsize
    may_fuse = site.name in _MAY_FUSE and dtype.itemsize >= 4
    return may_fuse or site.name in _APPROXIMATED or site.name == "div"


def is_out_of_reach(site: Site) -> bool:
    """Whether it combines many elements, in an order that no policy fixes."""
    return site.name in _IN_THEIR_OWN_ORDER


def _kept(x: Array) -> Array:
    """With its rounding, and the sign of a NaN."""
    head: Array = Arithmetic.enter(Plain(), x).head
    return head


def _complex_product(a: Array, b: Array) -> Array:
    real = product(a.real, b.real) - product(a.imag, b.imag)
    return lax.complex(real, product(a.real, b.imag) + product(a.imag, b.real))


def _complex(call: Call, arrays: list[Array]) -> Array:
    name, power = call.site.name, call.params.get("y", 2)
    if name == "mul" and arrays[0].dtype == arrays[1].dtype:
        return _complex_product(*arrays)
    if name in ("square", "integer_pow") and 1 < power <= _MOST_FACTORS:
        return functools.reduce(_complex_product, arrays * power)
    return call.bind(*arrays)[0]  # type: ignore[no-any-return]


def pinned(call: Call) -> Words:
    """A function runs in float64, where its versions differ by far less than a narrower ulp."""
    dtype, given = call.site.out_avals[0].dtype, map(leave, call.operands, call.site.in_avals)
    arrays = [_kept(x) if has_float_dtype(x) and x.dtype.itemsize == 2 else x for x in given]
    if is_complex(dtype):
        result = _complex(call, arrays)
    elif call.site.name == "div":
        result = quotient(*arrays)
    elif call.site.name in _APPROXIMATED and call.run.has_float64:
        wide = (x.astype(FLOAT64) if has_float_dtype(x) else x for x in arrays)
        result = call.bind(*wide)[0].astype(dtype)
    else:
        (result,) = call.bind(*arrays)
    return Words([_kept(result)], 1)
