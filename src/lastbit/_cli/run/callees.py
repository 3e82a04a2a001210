"""The kinds of compiled program that a script calls, behind one interface."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._audit.paths import Labelled
from lastbit._cli.run import wrappers
from lastbit._cli.run.ownership import Origin, find_origin, is_own_module, traced_origin
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape, per_function

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_ABSTRACT = jax.ShapeDtypeStruct, jax.core.ShapedArray  # what `lower` takes for an array
_LEAVES = jax.Array, np.ndarray, np.generic, int, float


@dataclasses.dataclass
class History:
    """What is known of each signature. `jax.jit(f)` in a loop makes a new callee each time."""

    signatures: dict[Hashable, Any] = dataclasses.field(default_factory=dict)
    latest: tuple[Any, Any] = (None, None)  # comparing a key costs less than hashing it


_history_of = per_function(lambda _: History())
_loop_history = functools.cache(lambda _: History())


class Callee:
    """A jitted function. Those below differ from it in where the user's function is."""

    is_one_program = True  # whether all the calls with one signature run the same program
    is_driven = False  # whether a library made it, round the function that `identify` finds
    obstacle = ""  # why no call can be audited
    may_donate = False
    _tree: Any = None  # of the last call's arguments

    def __init__(self, jitted: Any, fun: Any, origin: Origin | None) -> None:
        self.run, self._jitted, self._fun, self.origin = jitted, jitted, fun, origin
        self.history = _history_of(fun)
        nums, names = _compat.static_arguments(jitted)
        self._statics = tuple(nums or ()), tuple(names or ())
        self._donated = _compat.donated_arguments(jitted)
        self._kind: Hashable = (self._statics, self._donated)
        self.may_donate = any(self._donated)

    def flatten(self, args: Args, kwargs: Kwargs) -> tuple[list[Any], Hashable]:
        """The inputs, and the rest of the call. Every call pays for this, so it is not `shape`."""
        nums, names = self._statics
        statics = []
        if nums or names:
            places = [n % len(args) for n in nums if -len(args) <= n < len(args)]
            statics = [args[i] for i in places] + [kwargs[k] for k in names if k in kwargs]
            args = tuple(None if i in places else x for i, x in enumerate(args))
            kwargs = {k: None if k in names else x for k, x in kwargs.items()}
        inputs, tree = self._flatten((args, kwargs))
        return inputs, (self._kind, tree, *statics, *map(type, statics))

    def _flatten(self, call: Any) -> tuple[list[Any], Any]:
        """Following the last call's structure takes a third of the time of finding it again."""
        if (tree := self._tree) is not None:
            try:
                inputs = tree.flatten_up_to(call)
                if all(issubclass(kind, _LEAVES) for kind in set(map(type, inputs))):
                    return inputs, tree
            except ValueError:
                pass
        inputs, tree = jax.tree_util.tree_flatten(call)
        self._tree = tree
        return inputs, tree

    def shape(self, args: Args, kwargs: Kwargs) -> CallShape:
        splitter = ArgumentSplitter(self._fun, *self._statics, whole=_ABSTRACT)
        return splitter.split(args, kwargs)[0]

    def donated(self, shape: CallShape) -> list[int]:
        """The indices of the inputs that a call may delete."""
        nums, names = self._donated
        positional, named = shape.tree.children()
        args, keywords = positional.children(), named.node_data()[1]
        marks = [i in nums or i - len(args) in nums for i in range(len(args))]
        marks += [k in names for k in keywords]
        parts = zip(marks, args + named.children(), strict=True)
        flags = [mark for mark, part in parts for _ in range(part.num_leaves)]
        traced = [flag for flag, static in zip(flags, shape.statics, strict=True) if static is None]
        return [i for i, flag in enumerate(traced) if flag]

    def jaxpr(self, args: Args, kwargs: Kwargs) -> Any:
        """After a call with these types, this runs none of the script's code."""
        return self._jitted.trace(*args, **kwargs).jaxpr

    def identify(self, shape: CallShape, script: str) -> Origin | None:
        """The user's function, where that shows without a look at the program."""
        return self.origin or find_origin(
            wrappers.ask(self._fun, lambda w: w.function(shape)), script
        )

    def input_names(self, shape: CallShape) -> Sequence[str]:
        return wrappers.ask(self._fun, lambda w: w.input_names(shape))

    def judged(self, shape: CallShape, jaxpr: Any, results: Any) -> Any:
        """The result as the user's function has it, with the indices of outputs for leaves."""
        return wrappers.ask(self._fun, lambda w: w.judged(shape, jaxpr, results))


class Pmapped(Callee):
    """JAX jits a function of flat arguments for each way in which a `pmap` is called."""

    def __init__(self, jitted: Any, mapped: _compat.Mapped) -> None:
        super().__init__(jitted, _compat.jitted_function(jitted), None)
        self._mapped = mapped

    def identify(self, shape: CallShape, script: str) -> Origin | None:
        return find_origin(self._mapped.fun, script)

    def input_names(self, shape: CallShape) -> Sequence[str]:
        return wrappers.pmapped_names(self._mapped)


class Compiled(Callee):
    """What `lower(...).compile()` gives. It takes no static arguments."""

    def __init__(
        self, run: Callable[..., Any], source: Callee, shape: CallShape, jaxpr: Any
    ) -> None:
        self.run, self._source, self._shape, self._jaxpr = run, source, shape, jaxpr
        self.origin, self.history, self.may_donate = source.origin, History(), source.may_donate
        self._fun, self._statics, self._kind = run, ((), ()), None

    def donated(self, shape: CallShape) -> list[int]:
        return self._source.donated(self._shape)

    def jaxpr(self, args: Args, kwargs: Kwargs) -> Any:
        return self._jaxpr

    def identify(self, shape: CallShape, script: str) -> Origin | None:
        return self._source.identify(self._shape, script)

    def input_names(self, shape: CallShape) -> Sequence[str]:
        return self._source.input_names(self._shape)

    def judged(self, shape: CallShape, jaxpr: Any, results: Any) -> Any:
        return self._source.judged(self._shape, jaxpr, results)


class Loop(Callee):
    """A loop outside any jit. A new closure gives it a new program, but not a new signature."""

    is_one_program = False

    def __init__(self, loop: _compat.EagerLoop, origin: Origin, script: str) -> None:
        self.is_driven = not is_own_module(loop.caller, script)
        self.run = self._jitted = self._fun = loop.jitted
        self._loop, self.origin, self.history = loop, origin, _loop_history(origin)
        self._statics = self._donated = (), ()
        self._kind = (
            loop.length,
            loop.is_differentiated,
            bool(loop.body.effects),
            *loop.body.out_avals,
        )
        if loop.is_differentiated:  # JAX has split it, and its results are JAX's own residuals
            self.obstacle = "it is a loop that is differentiated outside any jit"

    def input_names(self, shape: CallShape) -> Sequence[str]:
        names = self._loop.operand_names
        names = names if len(names) == len(shape.statics) else [""] * len(shape.statics)
        return [name or "an array that the loop closes over" for name in names]

    def judged(self, shape: CallShape, jaxpr: Any, results: Any) -> Any:
        indices, paths = tuple(range(results.num_leaves)), tuple(self._loop.result_paths)
        return Labelled(paths, indices) if len(paths) == len(indices) else indices


@_compat.weakref_lru_cache
def loop_origin(body: Any, script: str) -> Origin | None:
    return traced_origin(body, script)
