"""A source file as a concrete syntax tree, which keeps its comments, encoding and line ends."""

import difflib
import functools
import io
import itertools
import linecache
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import libcst as cst
from libcst import metadata

_versions = itertools.count(1)
_COMPUTING = (
    cst.BinaryOperation, cst.UnaryOperation, cst.Comparison, cst.Call, cst.Subscript, cst.Attribute,
    cst.AugAssign,
)  # fmt: skip


class NoPatch(Exception):
    """Its message says why none can be written."""


def remembered(label: str, text: str) -> str:
    """A file name under which tracebacks and reports find this text."""
    name = f"{label} (version {next(_versions)})"
    linecache.cache[name] = len(text), None, io.StringIO(text, newline=None).readlines(), name
    return name


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _summary(code: CodeType) -> Any:
    numbers = {repr(x) for x in code.co_consts if isinstance(x, int | float)}
    return code.co_qualname, set(code.co_positions()), set(code.co_names), numbers


class SourceFile:
    """`path` is the file's own, and `name` is what its code is compiled under.

    Attributes:
        original: the bytes on disk. It is None for text that has no file, as in a notebook.
    """

    def __init__(self, path: str, name: str, content: bytes | str, original: bytes | None) -> None:
        self.path, self.name, self.original = path, name, original
        try:
            self.module = cst.parse_module(content)
        except (cst.ParserSyntaxError, SyntaxError, UnicodeError) as error:
            raise NoPatch(f"{Path(path).name} cannot be parsed as Python.") from error

    @classmethod
    def read(cls, name: str) -> "SourceFile":
        if os.path.isfile(name):
            content = Path(name).read_bytes()
            return cls(name, name, content, content)
        if text := "".join(linecache.getlines(name)):
            return cls(name, name, text, None)
        raise NoPatch(f"Python has no source for {name}.")

    def changed(self, module: cst.Module) -> "SourceFile":
        content = module.code if self.original is None else module.bytes
        return SourceFile(self.path, remembered(self.path, module.code), content, self.original)

    @functools.cached_property
    def _wrapper(self) -> metadata.MetadataWrapper:
        return metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)

    @functools.cached_property
    def positions(self) -> Any:
        return self._wrapper.resolve(metadata.PositionProvider)

    @functools.cached_property
    def _parents(self) -> Any:
        return self._wrapper.resolve(metadata.ParentNodeProvider)

    @functools.cached_property
    def _by_end(self) -> dict[tuple[int, int], list[cst.CSTNode]]:
        ends: dict[tuple[int, int], list[cst.CSTNode]] = {}
        for node, span in self.positions.items():
            if isinstance(node, _COMPUTING):
                ends.setdefault((span.end.line, span.end.column), []).append(node)
        return ends

    @functools.cached_property
    def text(self) -> str:
        """With the line ends that Python's compiler sees."""
        return re.sub("\r\n?", "\n", self.module.code)

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    def around(self, node: cst.CSTNode) -> Iterator[Any]:
        """The nodes that hold it, innermost first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def node_at(self, frame: Any) -> Any:
        """The expression that a frame was computing, or None. Python counts columns in bytes."""

        def place(line: int, offset: int) -> tuple[int, int]:
            text = self._lines[line - 1] if line <= len(self._lines) else ""
            return line, len(text.encode()[:offset].decode(errors="ignore"))

        if frame.end_column is None:
            return None
        start = place(frame.start_line, frame.start_column)
        for node in self._by_end.get(place(frame.end_line, frame.end_column), ()):
            # A method's call starts at its name, if that is on a later line than its object.
            is_method = isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute)
            for part in [node, node.func.attr] if is_method else [node]:  # type: ignore[attr-defined]
                if (self.positions[part].start.line, self.positions[part].start.column) == start:
                    return node
        return None

    def where(self, node: cst.CSTNode) -> str:
        return f"{Path(self.path).name}:{self.positions[node].start.line}"

    @functools.cached_property
    def codes(self) -> list[CodeType]:
        """That of each function. Nothing is run."""
        with warnings.catch_warnings(action="ignore"):
            return list(_codes(compile(self.text, self.name, "exec", dont_inherit=True)))

    def twin_of(self, code: CodeType) -> CodeType | None:
        """The function of this text that `code` was compiled from. None if the file has changed."""
        alike = (own for own in self.codes if own.co_firstlineno == code.co_firstlineno)
        return next((own for own in alike if _summary(own) == _summary(code)), None)


def unified_diff(path: str, before: bytes, after: bytes) -> str:
    """As `git diff` writes it, so that `git apply` and `patch -p1` take it."""
    relative = Path(os.path.relpath(path)) if Path(path).is_relative_to(Path.cwd()) else None
    names = [f"{side}/{relative.as_posix()}" if relative else path for side in "ab"]
    encoding = cst.parse_module(before).encoding.removesuffix("-sig")
    old, new = (re.findall(".*\n|.+", x.decode(encoding)) for x in (before, after))
    lines = difflib.unified_diff(old, new, names[0], names[1])
    return "".join(x if x.endswith("\n") else f"{x}\n\\ No newline at end of file\n" for x in lines)
