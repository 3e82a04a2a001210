"""`lastbit.cast`, as a primitive of its own, so that other transforms know it for a cast."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from lastbit import _compat
from lastbit._arithmetics.extended import Extended
from lastbit._arithmetics.rules.casts import CAST_NAME
from lastbit._formats import is_complex, is_inexact
from lastbit._formats.casts import rounded_to
from lastbit._formats.names import canonical, float_dtype
from lastbit._transforms.staging import extend
from lastbit._transforms.stored import Stored

ROUNDINGS = ("nearest", "toward_zero", "stochastic")

cast_p = core.Primitive(CAST_NAME)  # takes x, and for a stochastic rounding its random bits


def _kernel(
    x: Array, *bits: Array, new_dtype: np.dtype, rounding: str, saturate: bool
) -> list[Array]:
    return [rounded_to(x, new_dtype, rounding, saturate, *bits)]


@cast_p.def_abstract_eval
def _abstract_eval(*avals: Any, new_dtype: np.dtype, **_: Any) -> Any:
    def alike(x: Array, *bits: Array) -> list[Array]:
        y = lax.convert_element_type(x, new_dtype)
        return [functools.reduce(lambda y, b: jnp.where(b[..., 0] > 0, y, y), bits, y)]

    with jax.enable_x64(True):
        return _compat.trace(alike, avals).out_avals[0]


def _batch(axis_data: Any, operands: Sequence[Array], dims: Sequence[Any], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return cast_p.bind(*operands, **params), None
    moved = (
        batching.bdim_at_front(x, dim, axis_data.size, axis_data.explicit_mesh_axis)
        for x, dim in zip(operands, dims, strict=True)
    )
    return cast_p.bind(*moved, **params), 0


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    return cast_p.bind(*primals, **params), lax.convert_element_type(
        tangents[0], params["new_dtype"]
    )


@functools.partial(jax.jit, static_argnames=("new_dtype", "rounding", "saturate"))
def _compiled(*operands: Array, **params: Any) -> Array:
    return cast_p.bind(*operands, **params)


@cast_p.def_impl
def _run_eagerly(*operands: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _compiled(*operands, **params)


mlir.register_lowering(
    cast_p,
    lambda context, *operands, **params: _compat.lower_untyped(
        functools.partial(_kernel, **params), context, *operands
    ),
)
ad.primitive_jvps[cast_p] = _jvp
batching.fancy_primitive_batchers[cast_p] = _batch


def _cast(x: Any, key: Any, dtype: np.dtype, rounding: str, saturate: bool) -> Array:
    x = jnp.asarray(x)
    if not is_inexact(x.dtype) or (is_complex(x.dtype) and not is_complex(dtype)):
        raise TypeError(f"lastbit.cast rounds floats, and cannot take {x.dtype} to {dtype}.")
    shape = (*x.shape, 4 if is_complex(dtype) else 2)
    sharding = jax.typeof(x).sharding
    layout = sharding.update(spec=(*sharding.spec, None)) if any(sharding.spec) else None
    is_random = rounding == "stochastic"
    bits = [jax.random.bits(key, shape, np.uint32, out_sharding=layout)] if is_random else []
    return cast_p.bind(x, *bits, new_dtype=dtype, rounding=rounding, saturate=saturate)


_cast_with_tail = extend(_cast, Extended(2), None, (2, 3, 4))


def cast(
    x: Any,
    dtype: Any,
    *,
    rounding: Literal["nearest", "toward_zero", "stochastic"] = "nearest",
    saturate: bool = False,
    key: Any = None,
) -> Array:
    """`x` rounded once to a float `dtype`. The gradient passes straight through.

    Args:
      x: floats of any dtype, or a `DoubleDouble`. A Python float or a NumPy float64 array
        is rounded from all its bits, even with x64 off.
      rounding: "nearest" (ties to even), "toward_zero", or "stochastic": up or down, with
        chances that make the mean `x`.
      saturate: give the largest finite value, with the sign, in place of an overflow or infinity.
      key: the `jax.random` key of a stochastic rounding.
    """
    dtype = canonical(float_dtype(dtype, "dtype"))
    if rounding not in ROUNDINGS:
        raise ValueError(
            f"rounding cannot be {rounding!r}. The choices are {', '.join(ROUNDINGS)}."
        )
    if rounding == "stochastic" and key is None:
        raise ValueError(
            'rounding="stochastic" needs a key, such as key=jax.random.key(0). '
            "The choices without one are nearest and toward_zero."
        )
    options = (key, dtype, rounding, bool(saturate))
    if isinstance(x, Stored):
        return _cast_with_tail(x, *options)
    if isinstance(x, Array):
        return _cast(x, *options)
    if not isinstance(x, np.ndarray | np.generic | int | float | complex | list):
        raise TypeError(
            f"lastbit.cast takes one array, not a {type(x).__name__}. Use jax.tree.map."
        )
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return _cast(float(x) if isinstance(x, int) else x, *options)
