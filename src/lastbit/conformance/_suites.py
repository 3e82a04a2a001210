"""The suites: JAX's primitive harnesses, the accuracy survey, and a user's own file."""

import functools
import runpy
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._formats import is_inexact
from lastbit.conformance import _survey
from lastbit.conformance._cases import Case

BUILT_IN = ("primitives", "elementary")
DEFAULT_EACH = 2

_PREFIX = "case_"
# What a primitive leaves open must not count against a backend.
_DEFINED_PART: dict[str, Callable[[Any], Any]] = {
    "cholesky": jax.numpy.tril,
    "eig": lambda result: (result[0].real.sort(), result[0].imag.sort()),  # in any order
    "eigh": lambda result: (abs(result[0]), result[1]),  # vectors have any sign
    "qr": lambda result: abs(result[1]),
    "svd": lambda result: min(jax.tree.leaves(result), key=lambda x: x.ndim),
}


def _from_harness(harness: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    rng = np.random.RandomState(zlib.adler32(harness.fullname.encode()))
    defined = _DEFINED_PART.get(harness.group_name, lambda result: result)
    return lambda *args: defined(harness.dyn_fun(*args)), harness.dyn_args_maker(rng)


def _shown(value: Any) -> str:
    """A parameter as text that is the same in every process."""
    if isinstance(value, type) or callable(value):
        return getattr(value, "__name__", type(value).__name__)
    is_array = isinstance(value, np.ndarray | jax.Array) and value.ndim
    return f"{value.dtype}{list(value.shape)}" if is_array else str(value)


def _primitives() -> Iterator[Case]:
    try:
        harnesses = _compat.primitive_harnesses()
    except ModuleNotFoundError as error:
        raise ValueError(f"JAX's harnesses need {error.name}: pip install absl-py") from error
    for harness in harnesses:
        params = {key: _shown(value) for key, value in harness.params.items()}
        dtype, build = np.dtype(harness.dtype).name, functools.partial(_from_harness, harness)
        yield Case(harness.fullname, "primitives", harness.group_name, dtype, params, build)


def _users(path: str) -> Iterator[Case]:
    if not Path(path).is_file():
        raise ValueError(f"{path!r} is neither a file nor one of the suites {', '.join(BUILT_IN)}.")
    sys.path.insert(0, str(Path(path).resolve().parent))
    where = f"Importing {path}"
    try:
        for name, build in runpy.run_path(path).items():
            if name.startswith(_PREFIX) and callable(build):
                where = f"{name} in {path}, which must return (function, arguments),"
                fun, args = build()
                yield _users_case(path, name.removeprefix(_PREFIX), fun, tuple(args))
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise ValueError(f"{where} raised {type(error).__name__}: {error}") from error


def _users_case(path: str, name: str, fun: Callable[..., Any], args: Sequence[Any]) -> Case:
    dtypes = [x.dtype for x in jax.tree.leaves(args) if hasattr(x, "dtype")]
    dtypes = dtypes or [jax.numpy.result_type(x) for x in args if isinstance(x, int | float)]
    floats = [dtype for dtype in dtypes if is_inexact(dtype)]
    x64 = jax.enable_x64.value or any(dtype.name.endswith(("t64", "128")) for dtype in dtypes)
    dtype = str(next(iter(floats + dtypes), "none"))
    return Case(f"{Path(path).stem}.{name}", path, name, dtype, {}, lambda: (fun, args), x64)


@functools.cache
def load(suite: str) -> list[Case]:
    makers = {"primitives": _primitives, "elementary": _survey.cases}
    cases = list(makers[suite]() if suite in makers else _users(suite))
    if not cases:
        raise ValueError(f"{suite} defines no function {_PREFIX}NAME() -> (function, arguments).")
    return cases
