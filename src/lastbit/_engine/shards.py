"""Arrays that lie on several devices, perhaps of several processes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def spans_processes(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def to_host(x: Any) -> np.ndarray:
    """All of `x`. If it spans processes, each of them must ask, and in the same order."""
    if not spans_processes(x) or x.is_fully_replicated:
        return np.asarray(x)
    from jax.experimental.multihost_utils import process_allgather

    with jax.enable_x64(True), jax.set_mesh(None), jax.debug_nans(False), jax.debug_infs(False):
        return np.asarray(process_allgather(x, tiled=True))


def local_copy(tree: Any) -> Any:
    """`tree`, in arrays that this process can read without the others."""

    def copy(x: Any) -> Any:
        if not spans_processes(x):
            return x
        if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return to_host(x)
        bits = to_host(jax.random.key_data(x))
        with jax.set_mesh(None):
            return jax.random.wrap_key_data(jnp.asarray(bits), impl=jax.random.key_impl(x))

    return jax.tree.map(copy, tree)


def placed_like(x: Any, model: Any) -> Any:
    """`x` with the sharding of `model`, unless JAX is free to move that."""
    if not isinstance(model, jax.Array) or not model.committed:
        return x
    with jax.enable_x64(True):
        if spans_processes(model) and not spans_processes(x):  # each process has all of it
            return jax.make_array_from_callback(x.shape, model.sharding, np.asarray(x).__getitem__)
        return jax.device_put(x, model.sharding)


def on_any_process(flag: np.bool_) -> bool:
    from jax.experimental.multihost_utils import process_allgather

    with jax.set_mesh(None):
        return bool(np.any(process_allgather(flag)))
