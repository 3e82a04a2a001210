"""What a report calls the leaves of a call's arguments and of its result."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from lastbit._interpreter.arguments import CallShape


def leaf_paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    return [jax.tree_util.keystr(keys) for keys, _ in jax.tree.leaves_with_path(tree, is_leaf)]


def argument_names(fun: Callable[..., Any], shape: CallShape) -> list[str]:
    """Those of the traced leaves, such as `params['w']`."""
    args, kwargs = shape.tree.unflatten(range(len(shape.statics)))
    try:
        parameters = list(inspect.signature(fun).parameters.values())
    except ValueError:  # some builtins have no signature
        parameters = []
    known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    positional = [(known[i] if i < len(known) else f"args[{i}]", x) for i, x in enumerate(args)]
    rows = (*positional, *sorted(kwargs.items()))
    names = [name + path for name, x in rows for path in leaf_paths(x)]
    return [name for name, static in zip(names, shape.statics, strict=True) if static is None]
