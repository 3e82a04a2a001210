"""The state that a function changes in the flax nnx objects among its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._audit.passage import moved
from lastbit._audit.paths import (
    Labelled,
    argument_names,
    by_parameter,
    leaves_by_path,
    marked_names,
    markers,
)
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape, loaded_nnx
from lastbit._interpreter.arithmetic import has_float_dtype


@dataclass(frozen=True)
class ObjectShape(CallShape):
    """A call with nnx objects. Its traced leaves are their state, and then the other inputs.

    The objects are split together, since as pytrees they would lose the variables they share.
    """

    places: tuple[int, ...]  # of the objects, among the leaves that are not static
    graph: Any
    state: Any  # its treedef

    def merge(self, traced: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = self.state.num_leaves
        objects = loaded_nnx().merge(self.graph, self.state.unflatten(traced[:count]))
        leaves = list(traced[count:])
        for place, made in zip(self.places, objects, strict=True):
            leaves.insert(place, made)
        return super().merge(leaves)

    def with_state(self, fun: Callable[..., Any], inputs: Sequence[Any]) -> Labelled:
        """What `fun` returns, and then the floats that it leaves in the objects."""
        args, kwargs = self.merge(inputs)
        returned = fun(*args, **kwargs)
        return beside(returned, by_parameter(fun, args, kwargs), inputs)


def split_call(
    fun: Any, statics: tuple[Any, Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[CallShape, list[Any]]:
    """As `ArgumentSplitter.split`. The function will get copies of the user's nnx objects."""
    nnx = loaded_nnx()
    if nnx and statics == (None, None):  # those of `nnx.jit`
        statics = _compat.static_arguments(getattr(fun, "jitted_fn", fun))
    kinds = (nnx.Pytree,) if nnx else ()
    shape, inputs = ArgumentSplitter(fun, *statics, whole=kinds).split(args, kwargs)
    places = tuple(i for i, x in enumerate(inputs) if isinstance(x, kinds))
    if not places:
        return shape, inputs
    graph, state = nnx.split([inputs[i] for i in places])
    leaves, tree = jax.tree.flatten(state)
    others = [x for x in inputs if not isinstance(x, kinds)]
    return ObjectShape(shape.tree, shape.statics, places, graph, tree), leaves + others


def names_of(fun: Callable[..., Any], shape: CallShape, count: int) -> list[str]:
    """Those of the call's flat inputs."""
    if isinstance(shape, ObjectShape):
        return marked_names(by_parameter(fun, *shape.merge(markers(count))), count)
    return argument_names(fun, shape)


def beside(returned: Any, arguments: Labelled, unchanged: Sequence[Any] = ()) -> Labelled:
    """A result, followed by each array of the arguments, under a path like `.model.kernel`."""
    seen, labels, parts = set(map(id, unchanged)), [""], [returned]
    for path, x in leaves_by_path(arguments):
        if isinstance(x, jax.Array | np.ndarray) and id(x) not in seen:
            seen.add(id(x))
            labels.append(f".{path}")
            parts.append(x)
    return Labelled(tuple(labels), tuple(parts))


def only_changed(jaxpr: Any, indices: Labelled) -> Any:
    """What `beside` made of the indices of a jaxpr's outputs, with only the floats it computes.

    Without any, this is the returned part alone.
    """
    sources = moved(jaxpr)
    state = zip(indices.labels[1:], indices.parts[1:], strict=True)
    kept = {
        label: i for label, i in state if has_float_dtype(jaxpr.out_avals[i]) and not sources[i]
    }
    returned = indices.parts[0]
    return Labelled(("", *kept), (returned, *kept.values())) if kept else returned


def selected(jaxpr: Any, indices: Any) -> Any:
    """`jaxpr` with the outputs whose indices are the leaves of a pytree."""
    chosen = tuple(map(int, jax.tree.leaves(indices)))
    is_whole = chosen == tuple(range(len(jaxpr.out_avals)))
    return jaxpr if is_whole else _compat.with_outputs(jaxpr, chosen)


def filled(indices: Any, outputs: Sequence[Any]) -> Any:
    return jax.tree.map(lambda i: outputs[i], indices)
