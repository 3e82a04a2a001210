"""Reading ranges, and `.npy`, `.npz` and `.safetensors` files, into a function's arguments."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from lastbit._audit.domain.between import between
from lastbit._audit.sweep import float_dtype, is_long_integer, round_input
from lastbit._cli.errors import InputError
from lastbit._cli.options import bounds_of
from lastbit._formats import FLOAT64, is_inexact, real_dtype
from lastbit._report.array_files import BadFile, position_of, read_arrays
from lastbit._text import printable

Call = tuple[list[Any], dict[str, Any]]


def float_option(option: str, name: str) -> np.dtype:
    try:
        return float_dtype(name.strip())
    except ValueError as error:
        raise InputError(f"{option}: {error}") from error


def load_calls(
    fun: Callable[..., Any], calls: Sequence[Sequence[str]], dtype: str | None, sweeps: bool = False
) -> tuple[list[Call], bool]:
    """The arguments in each call's files, and the x64 setting that keeps them all whole."""
    converted = None if dtype is None else float_option("--dtype", dtype)
    loaded = [_load_arguments(fun, paths, converted) for paths in calls]
    arrays = jax.tree.leaves(loaded)
    x64 = jax.enable_x64.value or any(_needs_x64(x, not sweeps) for x in arrays)
    long = {x.dtype.name for x in arrays if x.dtype.kind in "iu" and x.dtype.itemsize == 8}
    for name in () if x64 else sorted(long):
        print(
            f"lastbit: narrowed {name} to {name.replace('64', '32')}, as JAX does with x64 off. "
            f"The values fit, but their sums and products may wrap. JAX_ENABLE_X64=1 keeps {name}.",
            file=sys.stderr,
        )
    return loaded, x64


def _needs_x64(array: np.ndarray, floats_too: bool) -> bool:
    """Whether JAX would damage `array` with x64 off. A sweep rounds the floats itself."""
    if is_inexact(array.dtype):
        return floats_too and real_dtype(array.dtype) == FLOAT64
    return is_long_integer(array)


def _load_arguments(fun: Callable[..., Any], paths: Sequence[str], dtype: np.dtype | None) -> Call:
    """The arrays of the files, as `(args, kwargs)`. Unnamed ones fill the parameters left over."""
    unnamed: list[Any] = []
    named: dict[str, Any] = {}
    for path in paths:
        if bounds := bounds_of(path):
            unnamed.append(_range(path, bounds, dtype))
            continue
        arrays = {
            name: _convert(stored, f"{path}[{name!r}]" if name else path, dtype)
            for name, stored in _read(path)
        }
        if path.endswith(".safetensors") and not any(_is_argument(fun, name) for name in arrays):
            unnamed.append(arrays)  # a model's weights, as its own loader gives them
            continue
        for name, array in arrays.items():
            if name is None or position_of(name) >= 0:
                unnamed.append(array)
            elif not _insert(named, name.split("/"), array):
                raise InputError(f"{path} gives {name!r} a second time.")
    return _bind(fun, unnamed, named)


def _range(text: str, bounds: tuple[float, float], dtype: np.dtype | None) -> Any:
    try:
        return between(*bounds, dtype=dtype or "float32")
    except ValueError as error:
        raise InputError(f"{text.strip()}: {error}") from error


def _is_argument(fun: Callable[..., Any], name: str | None) -> bool:
    if name is None or position_of(name) >= 0:
        return True
    try:
        inspect.signature(fun).bind_partial(**{name.partition("/")[0]: None})
    except (TypeError, ValueError):
        return False
    return True


def _insert(tree: Any, keys: Sequence[str], array: np.ndarray) -> bool:
    """Put `array` in nested dicts, unless its place is taken."""
    if not isinstance(tree, dict):
        return False
    if keys[1:]:
        return _insert(tree.setdefault(keys[0], {}), keys[1:], array)
    return tree.setdefault(keys[0], array) is array


@contextlib.contextmanager
def blamed_on_file(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except BadFile as error:
        raise InputError(str(error)) from error


def _read(path: str) -> list[tuple[str | None, Any]]:
    with blamed_on_file(path):
        return read_arrays(path)


def _convert(array: Any, label: str, dtype: np.dtype | None) -> np.ndarray:
    if not isinstance(array, np.ndarray):
        raise InputError(f"{label} is not an array.")
    if array.dtype.type is np.void and array.dtype.names is None:
        return _from_raw_bytes(array, label, dtype)
    kind, size = array.dtype.kind, array.dtype.itemsize
    is_narrow_float = kind == "V" and array.dtype.names is None  # one of ml_dtypes
    if not is_narrow_float and (kind not in "biufc" or size > (16 if kind == "c" else 8)):
        raise InputError(f"{label} has dtype {array.dtype}, which JAX cannot compute with.")
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype is None or not is_inexact(array.dtype):
        return array
    converted = round_input(array, dtype)
    if not np.array_equal(converted.astype(array.dtype), array, equal_nan=True):
        overflowed = np.count_nonzero(np.isfinite(array) & ~np.isfinite(converted))
        note = f"lastbit: rounded {label} from {array.dtype} to {converted.dtype}"
        note += f"; {overflowed} of its values overflowed." if overflowed else "."
        print(printable(note), file=sys.stderr)
    return converted


def _from_raw_bytes(array: np.ndarray, label: str, dtype: np.dtype | None) -> np.ndarray:
    """NumPy saves the dtypes of ml_dtypes as bytes with no type."""
    size = array.dtype.itemsize
    if dtype is not None and not issubclass(dtype.type, np.floating) and dtype.itemsize == size:
        return array.view(dtype)
    likely = "bfloat16" if size == 2 else "float8_e4m3fn"
    advice = f"If they are {likely}, pass --dtype {likely}." if size <= 2 else "Save a float array."
    raise InputError(f"{label} holds {size}-byte values whose dtype NumPy did not save. {advice}")


def _bind(fun: Callable[..., Any], unnamed: list[Any], named: dict[str, Any]) -> Call:
    try:
        signature = inspect.signature(fun)
    except ValueError:  # some builtins have no signature
        return unnamed, named
    given = ", ".join([f"{len(unnamed)} unnamed", *map(repr, named)])
    args = []
    for parameter in signature.parameters.values():
        if parameter.kind > parameter.POSITIONAL_OR_KEYWORD:
            break
        if parameter.name in named:
            args.append(named.pop(parameter.name))
        elif unnamed:
            args.append(unnamed.pop(0))
        else:
            break
    args += unnamed
    try:
        signature.bind(*args, **named)
    except TypeError as error:
        parameters = ", ".join(signature.parameters)
        raise InputError(
            f"The inputs ({given}) do not fit the parameters ({parameters}): {error}."
        ) from error
    return args, named
