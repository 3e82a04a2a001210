"""A function as it is, or with edited source. No module is imported again, and no file changes."""

import contextlib
import functools
import gc
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax

from lastbit import _compat
from lastbit._interpreter.arguments import ArgumentSplitter, CallShape
from lastbit._interpreter.sites import Site, is_library_file
from lastbit._patches.edits import Edits
from lastbit._patches.files import NoPatch, SourceFile, unified_diff
from lastbit._patches.moments import Moment, noting_moments
from lastbit._patches.places import Place
from lastbit._text import describe

_DEEPEST, _MOST_OBJECTS = 8, 200_000  # in the search for the functions that ran
_marks = itertools.count()
_lock = threading.RLock()


def _functions(roots: Sequence[Any]) -> Iterator[FunctionType]:
    """Those that can be reached through containers, closures, wrappers and classes."""
    seen, front = set(), list(roots)
    for _ in range(_DEEPEST):
        found: list[Any] = []
        for x in front[:_MOST_OBJECTS]:
            if id(x) in seen or issubclass(type(x), ModuleType | jax.core.Tracer):
                continue
            seen.add(id(x))
            if type(x) is FunctionType:
                yield x
                found += [*(x.__closure__ or ()), *vars(x).values(), *(x.__defaults__ or ())]
            else:
                found += gc.get_referents(x)
        front = list(filter(gc.is_tracked, found))


@dataclass(frozen=True)
class Version:
    """
    Attributes:
        files: by path, each file that has been read, with its edits.
        codes: the code that takes the place of each function's own.
        imports: the statements that the edits have added, with the globals that they go in.
    """

    original: Callable[..., Any]
    statics: tuple[Any, Any] = (None, None)
    files: dict[str, SourceFile] = field(default_factory=dict)
    codes: Mapping[FunctionType, CodeType] = field(default_factory=dict)
    imports: Sequence[tuple[dict[str, Any], str, str]] = ()

    @contextlib.contextmanager
    def _in_force(self) -> Iterator[None]:
        with _lock, contextlib.ExitStack() as undo:
            for function, code in self.codes.items():
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
            for namespace, name, line in self.imports:
                if name not in namespace:
                    exec(line, namespace)
                    undo.callback(namespace.pop, name)
            yield

    @functools.cached_property
    def fun(self) -> Callable[..., Any]:
        """Where other functions change too, their code is swapped while a call is traced."""
        original, mark = self.original, next(_marks)
        if not self.codes:
            return original
        if list(self.codes) == [original] and isinstance(original, FunctionType):
            namespace = dict(original.__globals__) if self.imports else original.__globals__
            exec("\n".join(line for *_, line in self.imports), namespace)
            own = FunctionType(
                self.codes[original], namespace, None, original.__defaults__, original.__closure__
            )
            own.__kwdefaults__, own.__doc__ = original.__kwdefaults__, original.__doc__
            return own

        # An eager call of a jitted helper would find the old code in JAX's cache of executables.
        @functools.partial(jax.jit, static_argnums=0)
        def flat(shape: CallShape, *inputs: Any) -> Any:
            with self._in_force(), _compat.tracing_apart(mark):
                return shape.flat(_compat.nestable(original))(*inputs)

        @functools.wraps(original, updated=())
        def edited(*args: Any, **kwargs: Any) -> Any:
            shape, inputs = ArgumentSplitter(original, *self.statics).split(args, kwargs)
            return flat(shape, *inputs)

        return edited

    @property
    def changes(self) -> dict[str, tuple[bytes, bytes]]:
        """By path, the bytes of each edited file before and after."""
        edited = [file for file in self.files.values() if file.name != file.path]
        if unsaved := [file.path for file in edited if file.original is None]:
            raise NoPatch(f"{unsaved[0]} is not a file.")
        return {file.path: (file.original or b"", file.module.bytes) for file in edited}

    def trace(self, shape: CallShape, inputs: Sequence[Any]) -> "Trace":
        def flat(*values: Any) -> Any:
            result = shape.flat(_compat.nestable(self.original))(*values)
            return jax.tree.map(lambda x: None if callable(x) or isinstance(x, str) else x, result)

        with self._in_force(), _compat.tracing_literals(), _compat.tracing_apart(next(_marks)):
            with jax.check_tracer_leaks(False), noting_moments() as moments:
                jaxpr, like = jax.make_jaxpr(flat, return_shape=True)(*inputs)
        return Trace(self, shape, inputs, jaxpr, like, moments)


def diff_of(changes: Mapping[str, tuple[bytes, bytes]]) -> str:
    return "".join(unified_diff(path, *contents) for path, contents in sorted(changes.items()))


@dataclass(eq=False)
class Trace:
    version: Version
    shape: CallShape
    inputs: Sequence[Any]
    jaxpr: Any
    like: Any  # the types of its results
    moments: list[Moment]
    _places: dict[Any, Place | None] = field(default_factory=dict)

    @functools.cached_property
    def _by_function(self) -> dict[tuple[str, str], list[Moment]]:
        found: dict[tuple[str, str], list[Moment]] = {}
        for moment in self.moments:
            found.setdefault((moment.code.co_filename, moment.code.co_qualname), []).append(moment)
        return found

    @property
    def result_types(self) -> list[Any]:
        return [(aval.shape, aval.dtype) for aval in self.jaxpr.out_avals]

    def file(self, name: str) -> SourceFile:
        files = self.version.files
        if known := next((file for file in files.values() if file.name == name), None):
            return known
        if name in files or any(name.startswith(f"{path} (version ") for path in files):
            raise NoPatch(f"An earlier edit of {Path(name).name} does not reach this function.")
        files[name] = SourceFile.read(name)
        return files[name]

    def stack(self, site: Site) -> tuple[Any, ...]:
        """The user's frames within the traced function, innermost first."""
        own = (f for f in site.frames() if not is_library_file(f.file_name))
        return tuple(
            dict.fromkeys(f for f in own if (f.file_name, f.function_name) in self._by_function)
        )

    def place(self, frame: Any) -> Place | None:
        """None if the frame's columns are not those of an expression."""
        if frame not in self._places:
            file = self.file(frame.file_name)
            node = file.node_at(frame)
            lines = frame.start_line, frame.end_line, frame.start_column, frame.end_column
            every = self._by_function[frame.file_name, frame.function_name]
            codes = {code for code in {x.code for x in every} if lines in code.co_positions()}
            if any(file.twin_of(code) is None for code in codes):
                raise NoPatch(
                    f"{Path(file.path).name} is not the code that is running. It may have "
                    "changed since it was imported."
                )
            place = node and Place(file, node, tuple(x for x in every if x.code in codes))
            self._places[frame] = place if place and place.visits else None
        return self._places[frame]

    def edited(self, edits: Mapping[SourceFile, Edits]) -> "Trace":
        """The trace of the edited function.

        Raises:
            NoPatch: it does not run, or its results have other types.
        """
        old = self.version
        files, codes, imports = dict(old.files), dict(old.codes), list(old.imports)
        ran = {moment.code: moment.globals for moment in self.moments}
        roots = [
            old.original,
            *self.shape.merge(self.inputs),
            *(x.locals for x in self.moments),
            *ran.values(),
        ]
        live = [f for f in _functions(roots) if old.codes.get(f, f.__code__) in ran]
        for file, own in edits.items():
            files[file.path] = new = file.changed(own.applied(file))
            for function in live:
                code = old.codes.get(function, function.__code__)
                if code.co_filename == file.name and (twin := file.twin_of(code)):
                    codes[function] = _successor(twin, file, new)
            namespace = next(x for code, x in ran.items() if code.co_filename == file.name)
            imports += [(namespace, *item) for item in own.imports.items()]
        try:
            trace = Version(old.original, old.statics, files, codes, imports).trace(
                self.shape, self.inputs
            )
        except Exception as error:  # it is the user's code
            raise NoPatch(f"The edited function raises {describe(error)}") from error
        if trace.result_types != self.result_types:
            raise NoPatch("The edit would change the dtype or the shape of a result.")
        return trace


def _successor(code: CodeType, old: SourceFile, new: SourceFile) -> CodeType:
    before, after = (
        [x for x in file.codes if x.co_qualname == code.co_qualname] for file in (old, new)
    )
    if len(before) != len(after):
        raise NoPatch(f"The edit would add or remove a {code.co_name}.")
    return after[[x is code for x in before].index(True)]
