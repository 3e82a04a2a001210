"""Dataclasses to and from JSON's types, checked against their annotations."""

import dataclasses
import functools
import math
import re
import types
import typing
from typing import Any

import jax.numpy as jnp
import numpy as np

_NON_FINITE = ("nan", "inf", "-inf")
_NAMES = {
    bool: "true or false",
    dict: "an object",
    float: "a number",
    int: "an integer",
    list: "an array",
    str: "a string",
}


class Malformed(Exception):
    """Its message says where, and what should be there."""


def expect(data: Any, kind: type, where: str) -> Any:
    if type(data) is not kind:
        raise Malformed(f"{where} should be {_NAMES[kind]}")
    return data


def member(data: Any, key: str, kind: Any, where: str) -> Any:
    """`data[key]`, read as a `kind`."""
    if key not in expect(data, dict, where):
        raise Malformed(f"{where} lacks {key!r}")
    return decode(data[key], kind, f"{where}.{key}")


def encode(value: Any, kind: Any) -> Any:
    """`value`, which is a `kind`. A field's key is its name without a leading underscore."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else encode(value, parts[0])
    if origin is tuple:
        return [encode(item, parts[0]) for item in value]
    if origin is dict:
        return {key: encode(item, parts[1]) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return {key: encode(getattr(value, name), hint) for key, name, hint, _ in _fields(kind)}
    if kind is np.dtype:
        return value.name
    if kind is float and not math.isfinite(value):
        return str(float(value))
    return kind(value)  # NumPy's scalars become Python's


def decode(data: Any, kind: Any, where: str) -> Any:
    """The inverse of `encode`. A field with a default may be absent, as in an older file."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin is types.UnionType:
        return None if data is None else decode(data, parts[0], where)
    if origin is tuple:
        items = enumerate(expect(data, list, where))
        return tuple(decode(item, parts[0], f"{where}[{i}]") for i, item in items)
    if origin is dict:
        pairs = expect(data, dict, where).items()
        return {key: decode(item, parts[1], f"{where}[{key!r}]") for key, item in pairs}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        expect(data, dict, where)
        present = [field for field in _fields(kind) if field[0] in data or field[3]]
        return kind(**{name: member(data, key, hint, where) for key, name, hint, _ in present})
    if kind is np.dtype:
        return decode_dtype(expect(data, str, where), where)
    if kind is float and (type(data) is int or data in _NON_FINITE):
        return float(data)
    return expect(data, kind, where)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, str, Any, bool]]:
    """The key, name and annotation of each field, and whether it is required."""
    hints, missing = typing.get_type_hints(kind), dataclasses.MISSING
    return [
        (f.name.lstrip("_"), f.name, hints[f.name], f.default is f.default_factory is missing)
        for f in dataclasses.fields(kind)
    ]


def decode_dtype(name: str, where: str) -> np.dtype:
    # NumPy would also parse objects, strings and records.
    if re.fullmatch(r"bool|(u?int|b?float|complex)[1-9]\w*", name) and hasattr(jnp, name):
        return np.dtype(getattr(jnp, name))
    raise Malformed(f"{where} is {name!r}, which is not a dtype of this JAX")
