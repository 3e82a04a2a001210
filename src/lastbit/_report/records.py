"""Dataclasses to and from JSON's types. A field's key is its name without a leading underscore."""

import dataclasses
import math
import re
from typing import Any

import jax.numpy as jnp
import msgspec
import numpy as np


class Malformed(ValueError):
    """Its message says where, and what should be there."""


def encode(value: Any) -> Any:
    """JSON has no infinities or NaNs, so they become strings."""
    if dataclasses.is_dataclass(value):
        value = {f.name.lstrip("_"): getattr(value, f.name) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(encode, value))
    value = value.item() if isinstance(value, np.generic) else value
    is_text = isinstance(value, np.dtype) or (type(value) is float and not math.isfinite(value))
    return str(value) if is_text else value


def decode(data: Any, kind: Any, where: str) -> Any:
    """The inverse of `encode`. A field with a default may be absent, as in an older file."""
    if dataclasses.is_dataclass(kind) and isinstance(data, dict):
        names = {field.name.lstrip("_"): field.name for field in dataclasses.fields(kind)}
        data = {name: data[key] for key, name in names.items() if key in data}
    try:
        return msgspec.convert(data, kind, strict=False, dec_hook=lambda _, x: dtype_named(x))
    except msgspec.ValidationError as error:
        fault, _, path = str(error).partition(" - at `$")
        raise Malformed(f"{where}{path.rstrip('`')} is wrong ({fault})") from error


def member(data: Any, key: str, kind: Any, where: str) -> Any:
    """`data[key]`, read as a `kind`."""
    if key not in decode(data, dict, where):
        raise Malformed(f"{where} lacks {key!r}")
    return decode(data[key], kind, f"{where}.{key}")


def dtype_named(name: str) -> np.dtype:
    # NumPy would also parse objects, strings and records.
    if re.fullmatch(r"bool|(u?int|b?float|complex)[1-9]\w*", name) and hasattr(jnp, name):
        return np.dtype(getattr(jnp, name))
    raise Malformed(f"{name!r} is not a dtype of this JAX")
