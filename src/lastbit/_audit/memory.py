"""An audit's memory: estimating it from the jaxpr before anything runs, and giving it back."""

import ctypes
import math
import platform
from typing import Any

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from lastbit._formats import is_complex
from lastbit._interpreter.arithmetic import has_float_dtype

DEFAULT_MAX_BYTES = 16 << 30

_NOT_STORED = frozenset({"broadcast_in_dim", "iota", "reshape", "squeeze", "transpose"})
_COPIES = 2  # the reference beside its perturbed run, or beside the program's own values


def _elements(variable: Any) -> int:
    aval = variable.aval
    count = math.prod(getattr(aval, "shape", ()))
    return 2 * count if has_float_dtype(aval) and is_complex(aval.dtype) else count


def _peak(jaxpr: Any) -> int:
    """The most intermediate elements alive at once. A loop's body counts once."""
    last_read = {
        atom: position
        for position, reader in enumerate([*(e.invars for e in jaxpr.eqns), jaxpr.outvars])
        for atom in reader
        if not isinstance(atom, Literal)
    }
    alive = peak = 0
    freed: dict[int, int] = {}
    for position, equation in enumerate(jaxpr.eqns):
        before = alive
        if equation.primitive.name not in _NOT_STORED:
            for variable in equation.outvars:
                alive += _elements(variable)
                end = last_read.get(variable, position)
                freed[end] = freed.get(end, 0) + _elements(variable)
        peak = max(peak, alive, *(before + _peak(j) for j in jaxprs_in_params(equation.params)))
        alive -= freed.pop(position, 0)
    return peak


def bytes_per_word(jaxpr: Any) -> int:
    """The memory of an audit, for each float64 word of its reference."""
    # A kernel widens what it reads of the inputs, and no more.
    widened = max(map(_elements, [*jaxpr.constvars, *jaxpr.invars]), default=0)
    outputs = sum(map(_elements, jaxpr.outvars))
    return 8 * (widened + _COPIES * _peak(jaxpr) + outputs)


def prepare() -> None:
    """Once it has freed a block of this size, glibc reuses smaller ones (see `man mallopt`).

    Otherwise each site's result is on fresh pages, which adds a quarter to an audit's time.
    """
    np.empty(31 << 20, np.uint8)


def release() -> None:
    """glibc keeps the memory of freed small arrays, which later large ones cannot use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_of(max_bytes: float | None) -> float:
    if max_bytes is not None and not max_bytes > 0:
        raise ValueError(f"max_bytes must be a positive number of bytes, not {max_bytes!r}.")
    return DEFAULT_MAX_BYTES if max_bytes is None else max_bytes
