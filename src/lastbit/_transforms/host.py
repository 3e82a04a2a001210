"""Between Python or NumPy values and stored words, with no rounding on the way."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._formats import is_complex, is_inexact, real_dtype
from lastbit._transforms.stored import Stored
from lastbit._words import Format, Words
from lastbit._words.container import to_leaves
from lastbit._words.convert import convert, from_integer
from lastbit._words.exact import split_number, to_decimal, to_number


def promotes_as(value: Any) -> Any:
    """What JAX's promotion sees in `value`. A number that JAX cannot read is a Python float."""
    if isinstance(value, Stored):
        return value.dtype
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype in (np.longdouble, np.clongdouble):
            return jax.dtypes.canonicalize_dtype(complex if is_complex(value.dtype) else float)
        return value if jax.extend.core.valid_jaxtype(value) else float
    return next((kind for kind in (bool, int, complex) if isinstance(value, kind)), float)


def default_dtype(value: Any) -> np.dtype:
    """The dtype that the numbers in `value` promote to, or the default float if that is none."""
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Stored))
    kinds = {(type(x), getattr(x, "dtype", 0), getattr(x, "weak_type", 0)): x for x in leaves}
    dtype = jnp.result_type(*map(promotes_as, kinds.values() or [0.0]))
    return dtype if is_inexact(dtype) else jnp.result_type(float)


def _split(value: Any, format: Format) -> Sequence[float | complex]:
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = value.item()  # exact; a long double stays one
    if isinstance(value, list | tuple | np.ndarray):
        raise ValueError("A DoubleDouble needs nested lists of equal lengths.")
    if isinstance(value, complex) and is_complex(format.dtype):
        parts = (_split(part, format.real) for part in (value.real, value.imag))
        return list(map(complex, *parts))
    return split_number(to_number(value), format.real)


def _pack(words: np.ndarray, format: Format) -> list[jax.Array]:
    """Words along the last axis, as the arrays that store them."""
    words = np.ascontiguousarray(words.astype(format.dtype)).view(format.leaf_dtype)
    return [jnp.asarray(words[..., i]) for i in range(format.leaf_count)]


@functools.partial(jax.jit, static_argnums=1)
def _split_array(x: jax.Array, format: Format) -> list[jax.Array]:
    is_float = is_inexact(x.dtype)
    return to_leaves(convert(Words([x], 1), format) if is_float else from_integer(x, format))


def to_stored(value: Any, format: Format) -> list[jax.Array]:
    """The leaves of a DoubleDouble that holds `value`, which has no JAX array in it."""
    if isinstance(value, list | tuple) and {type(x) for x in jax.tree.leaves(value)} == {float}:
        value = np.array(value)
    if isinstance(value, np.ndarray) and value.ndim and jax.extend.core.valid_jaxtype(value):
        if is_complex(value.dtype) and not is_complex(format.dtype):
            raise TypeError(f"Complex values do not fit {format.dtype} words.")
        with _compat.kernel_settings(), jax.core.eval_context():  # which keep 64-bit values
            leaves: list[jax.Array] = _split_array(value, format)
        return leaves
    items = np.array(value, dtype=object)
    words = np.array([_split(item, format) for item in items.flat])
    return _pack(words.reshape(*items.shape, format.count), format)


def scalar_operand(value: Any, format: Format, wrap: type[Stored]) -> Any:
    """A Python number as a plain scalar if one word holds it, which kernels are faster with."""
    words = np.array(_split(value, format))
    if words[1:].any():
        return wrap._unflatten(format, _pack(words, format))
    return words[:1].astype(format.dtype).reshape(())


def to_text(leaves: Sequence[Any], format: Format, prefix: str, separator: str) -> str:
    """Every digit of each element, laid out and abridged as NumPy prints arrays."""
    stacked = np.stack([np.asarray(leaf) for leaf in leaves], axis=-1).view(format.dtype)
    words, dtype = stacked.reshape(-1, format.count), real_dtype(format.dtype)

    def element(index: Any) -> str:
        real = to_decimal([float(word.real) for word in words[index]], dtype)
        if not is_complex(format.dtype):
            return real
        imag = to_decimal([float(word.imag) for word in words[index]], dtype)
        return f"{real}{'' if imag.startswith('-') else '+'}{imag}j"

    indices = np.arange(len(words)).reshape(stacked.shape[:-1])
    return np.array2string(indices, separator=separator, prefix=prefix, formatter={"int": element})
