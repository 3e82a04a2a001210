"""A function's results to and from JSON's types, bit for bit."""

import base64
import collections
import math
from typing import Any

import jax
import numpy as np

from lastbit._formats import is_inexact
from lastbit._report.records import Malformed, encode, member
from lastbit._transforms.number import DoubleDouble
from lastbit._words import Format, Words
from lastbit._words.container import to_leaves

_SCALARS = {"bool": bool, "int": int, "float": float, "str": str}
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "node": collections.OrderedDict}
_SHAPE, _NODES = tuple[int, ...], tuple[Any, ...]


def store(x: Any) -> Any:
    """A pytree as nested objects, each with its "type"."""
    kind = type(x)
    if x is None:
        return None
    if kind in _SCALARS.values():
        return {"type": kind.__name__, "value": encode(x)}
    if kind in _SEQUENCES.values():
        return {"type": kind.__name__, "items": [store(item) for item in x]}
    if kind is dict:
        return _store_mapping("dict", list(x), list(x.values()))
    if isinstance(x, DoubleDouble):
        with jax.enable_x64(True):
            return {"type": "doubledouble", "words": [_store_array(word) for word in x.words]}
    if isinstance(x, jax.Array | np.ndarray | np.generic):
        return _store_array(x)
    if isinstance(x, tuple) and hasattr(x, "_fields"):
        items = [store(item) for item in x]
        return {"type": "namedtuple", "name": kind.__name__, "fields": x._fields, "items": items}
    return _store_node(x)


def _store_array(x: Any) -> dict[str, Any]:
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        data = _store_array(jax.random.key_data(x))
        return {"type": "key", "impl": str(jax.random.key_impl(x)), "data": data}
    if x.dtype == jax.dtypes.float0:
        return {"type": "float0", "shape": x.shape}
    data64 = base64.b64encode(np.asarray(x).tobytes()).decode()
    return {"type": "array", "dtype": x.dtype.name, "shape": x.shape, "base64": data64}


def _store_node(x: Any) -> dict[str, Any]:
    """A custom node's children by name: its class could come back only by running its code."""
    children = jax.tree.leaves_with_path(x, is_leaf=lambda child: child is not x)
    if children and not children[0][0]:  # neither a node nor an array, as a dict's key may be
        return {"type": "str", "value": repr(x)}
    keys = [_name(path[0]) for path, _ in children]
    if len(set(keys)) < len(keys):
        keys = list(range(len(keys)))
    return _store_mapping("node", keys, [child for _, child in children])


def _name(entry: Any) -> Any:
    names = (getattr(entry, name) for name in ("name", "key", "idx") if hasattr(entry, name))
    return next(names, str(entry))


def _store_mapping(kind: str, keys: list[Any], items: list[Any]) -> dict[str, Any]:
    return {"type": kind, "keys": list(map(_store_key, keys)), "items": list(map(store, items))}


def _store_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return {"type": "tuple", "items": list(map(_store_key, key))}
    key = key.item() if isinstance(key, np.generic) else key
    return store(key if key is None or type(key) in _SCALARS.values() else repr(key))


def load(data: Any, where: str) -> Any:
    """The inverse of `store`."""
    if data is None:
        return None
    kind = member(data, "type", str, where)
    if kind in _SCALARS:
        return member(data, "value", _SCALARS[kind], where)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_load_all(data, "items", where))
    if kind in _MAPPINGS:
        keys, items = _load_all(data, "keys", where), _load_all(data, "items", where)
        if len(keys) != len(items):
            raise Malformed(f"{where} has {len(keys)} keys for {len(items)} items")
        return _MAPPINGS[kind](zip(keys, items, strict=True))
    if kind == "namedtuple":
        name = member(data, "name", str, where)
        fields = member(data, "fields", tuple[str, ...], where)
        make: Any = collections.namedtuple
        return make(name, fields, rename=True)(*_load_all(data, "items", where))
    if kind == "array":
        array = _load_array(data, where)
        # With x64 off, JAX would narrow a 64-bit array.
        fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array) if fits else array
    if kind == "float0":
        return np.zeros(member(data, "shape", _SHAPE, where), jax.dtypes.float0)
    if kind == "key":
        bits = _load_array(member(data, "data", Any, where), f"{where}.data")
        return jax.random.wrap_key_data(jax.device_put(bits), impl=member(data, "impl", str, where))
    if kind == "doubledouble":
        return _load_words(member(data, "words", _NODES, where), f"{where}.words")
    raise Malformed(f"{where} has the unknown type {kind!r}")


def _load_all(data: Any, key: str, where: str) -> list[Any]:
    items = enumerate(member(data, key, _NODES, where))
    return [load(item, f"{where}.{key}[{i}]") for i, item in items]


def _load_array(data: Any, where: str) -> np.ndarray:
    dtype, shape = member(data, "dtype", np.dtype, where), member(data, "shape", _SHAPE, where)
    raw = base64.b64decode(member(data, "base64", str, where), validate=True)
    if len(raw) != math.prod(shape) * dtype.itemsize or min(shape, default=0) < 0:
        raise Malformed(f"{where} has {len(raw)} bytes, which do not make {dtype}{list(shape)}")
    return np.frombuffer(bytearray(raw), dtype).reshape(shape)


def _load_words(data: Any, where: str) -> DoubleDouble:
    words = [_load_array(word, f"{where}[{i}]") for i, word in enumerate(data)]
    alike = len({(word.dtype, word.shape) for word in words}) == 1
    if len(words) not in (2, 4) or not alike or not is_inexact(words[0].dtype):
        raise Malformed(f"{where} should be two or four float arrays of one type")
    with jax.enable_x64(True):
        # Not `from_words`, whose sum would flush a subnormal tail.
        leaves = to_leaves(Words(jax.device_put(words), len(words)))
    return DoubleDouble._unflatten(Format(words[0].dtype, len(words)), leaves)
