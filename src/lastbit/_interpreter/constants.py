"""Keeping a large constant the size that it has in plain JAX.

XLA computes whatever depends on constants alone as it compiles, and stores the results: a
widened copy, or each half of a split. It does not look through a barrier.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from lastbit._words import Format, Words
from lastbit._words.convert import convert

_LARGE = 1024  # elements


def is_large(aval: Any) -> bool:
    return all(isinstance(n, int) for n in aval.shape) and aval.size > _LARGE


def _grows(aval: Any, format: Format) -> bool:
    return format != Format(aval.dtype, 1)


def as_array(value: Any, aval: Any) -> Array:
    """JAX knows a constant by its identity. Naming its dtype copies it, into a new literal."""
    keep = is_large(aval) and value.dtype == aval.dtype
    return jnp.asarray(value, None if keep else aval.dtype)


def large_constant(value: Any, aval: Any, format: Format) -> Words:
    """A float array in `format`."""
    is_broadcast = isinstance(value, np.ndarray) and 0 in value.strides
    array = as_array(value, aval)
    if _grows(aval, format) and not is_broadcast:
        array = lax.optimization_barrier(array)
    return convert(Words([array], 1), format)


def is_folded_wider(operand: Any, aval: Any, format: Format) -> bool:
    """Whether a lowered float `operand` is a large literal that `format` would add to."""
    if not is_large(aval) or not _grows(aval, format) or isinstance(operand.owner, mlir.ir.Block):
        return False
    operation = operand.owner.operation
    return operation.name == "stablehlo.constant" and not getattr(
        operation.attributes["value"], "is_splat", False
    )
