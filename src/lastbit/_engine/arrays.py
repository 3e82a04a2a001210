"""The engine's own arithmetic on arrays, in NumPy where that is quicker and moves no data.

Each function that is decorated here takes `numpy` or `jax.numpy` as its first argument, `xp`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import tree_flatten, tree_unflatten

from lastbit import _compat
from lastbit._engine.shards import to_host

LARGE = 1 << 17  # elements, from which an array stays on its devices
BLOCK = 1 << 15  # elements, whose temporaries stay in the processor's cache
NUMPY = (np.ndarray, np.generic)


def is_local(x: Any) -> bool:
    return isinstance(x, NUMPY) or x.sharding.num_devices == 1


def is_for_host(x: Any) -> bool:
    return x.size < LARGE and is_local(x) and isinstance(x.dtype, np.dtype)


def is_readable(x: Any) -> bool:
    """Whether NumPy can read `x` without a long copy."""
    if isinstance(x, NUMPY) or is_for_host(x):
        return True
    return is_local(x) and next(iter(x.devices())).platform == "cpu"


def _compiled(fun: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def jitted(*static: tuple[str, Any]) -> Any:
        options = _compat.quick_compilation(False)
        return jax.jit(functools.partial(fun, jnp, **dict(static)), compiler_options=options)

    return lambda *args, **static: jitted(*static.items())(*args)


def anywhere(fun: Callable[..., Any], suits_numpy: Any = is_for_host) -> Callable[..., Any]:
    """Run `fun(xp, *arrays, **static)` in NumPy if the arrays are small, or else jitted."""
    compiled = _compiled(fun)

    @functools.wraps(fun)
    def call(*args: Any, **static: Any) -> Any:
        if _compat.is_tracing():
            return fun(jnp, *args, **static)
        leaves, tree = tree_flatten(args)
        if not all(map(suits_numpy, leaves)):
            return compiled(*args, **static)
        with np.errstate(all="ignore"):
            return fun(np, *tree_unflatten(tree, [np.asarray(x) for x in leaves]), **static)

    return call


def by_blocks(fun: Callable[..., Any]) -> Callable[..., np.ndarray]:
    """Reduce scalars and arrays of one shape to a row of figures for each block of elements.

    XLA on CPU stores what it is about to reduce, which takes five times as long. On other
    devices the whole array is one block.
    """
    compiled = _compiled(fun)

    @functools.wraps(fun)
    def call(*args: Any, **static: Any) -> np.ndarray:
        leaves, tree = tree_flatten(args)
        if not all(map(is_readable, leaves)):
            return to_host(compiled(*args, **static))[None]
        flat = [np.asarray(x).ravel() for x in leaves]
        starts = range(0, max(1, *map(len, flat)), BLOCK)
        blocks = ([x if len(x) == 1 else x[i : i + BLOCK] for x in flat] for i in starts)
        with np.errstate(all="ignore"):
            return np.array([fun(np, *tree_unflatten(tree, xs), **static) for xs in blocks])

    return call
