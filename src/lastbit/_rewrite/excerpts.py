"""A function's source as text that runs by itself, with the imports and definitions it uses."""

import ast
import re
import textwrap
from collections.abc import Sequence
from types import CodeType
from typing import Any

from lastbit._interpreter.sites import sites_of
from lastbit._patches.moments import Moment
from lastbit._patches.versions import Trace

NAMELESS = "rewritten"  # the name that a lambda gets
_DEFINITIONS = ast.FunctionDef | ast.ClassDef
_IMPORTS = ast.Import | ast.ImportFrom


def _names(tree: ast.AST, context: type) -> set[str]:
    return {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, _IMPORTS):
        return {x.asname or x.name.partition(".")[0] for x in statement.names}
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
    return _names(statement, ast.Store) if is_assignment else set()


def _free(tree: ast.AST) -> set[str]:
    own = _names(tree, ast.Store) if isinstance(tree, ast.FunctionDef) else set()
    parameters = {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)}
    return _names(tree, ast.Load) - own - parameters


def _first_line(x: Any) -> int:
    return int(min(y.lineno for y in [x, *getattr(x, "decorator_list", ())]))


def _lambda_of(tree: ast.AST, code: CodeType) -> list[Any]:
    bodies = ((x, x.body) for x in ast.walk(tree) if isinstance(x, ast.Lambda))
    spans = set(code.co_positions())
    return [
        x for x, y in bodies if (y.lineno, y.end_lineno, y.col_offset, y.end_col_offset) in spans
    ][:1]


def _needed(tree: ast.Module, moments: Sequence[Moment]) -> tuple[list[Any], dict[str, Any]]:
    """The definitions that ran, the statements that they need, and their closures' numbers."""
    starts = {x.code.co_firstlineno for x in moments if not x.code.co_name.startswith("<")}
    chosen = _lambda_of(tree, moments[0].code) if moments[0].code.co_name == "<lambda>" else []
    lines, bodies = starts | {x.lineno for x in chosen}, [tree.body]
    for body in bodies:
        for x in body:
            if any(_first_line(x) <= line <= (x.end_lineno or 0) for line in lines):
                if isinstance(x, ast.ClassDef) or (
                    isinstance(x, ast.FunctionDef) and _first_line(x) in starts
                ):
                    chosen.append(x)
                else:
                    bodies.append(getattr(x, "body", []))
    cells = {name: x.locals.get(name) for x in moments for name in x.code.co_freevars}
    numbers = {}
    for x in chosen:
        for name in sorted(_free(x)):
            makers = [y for body in bodies for y in body if name in _bound(y)]
            if type(cells.get(name)) in (int, float, bool, str):
                numbers[name] = cells[name]
            else:
                chosen += [y for y in makers[-1:] if y not in chosen]
    return chosen, numbers


def _import(statement: Any, used: set[str]) -> str:
    """Of just the names that are used."""
    statement.names = [x for x in statement.names if (x.asname or x.name.partition(".")[0]) in used]
    return ast.unparse(statement)


def _excerpt(text: str, moments: Sequence[Moment]) -> str:
    chosen, numbers = _needed(ast.parse(text), moments)
    lines = text.split("\n")

    def code(x: Any) -> str:
        if isinstance(x, ast.Lambda):
            return (
                f"\n\ndef {NAMELESS}({ast.unparse(x.args)}):\n    return {ast.unparse(x.body)}\n\n"
            )
        own = textwrap.dedent("\n".join(lines[_first_line(x) - 1 : x.end_lineno]))
        return f"\n\n{own}\n\n" if isinstance(x, _DEFINITIONS) else own

    chosen.sort(key=lambda x: x.lineno)
    used = set().union(*map(_free, chosen))
    imports = [_import(x, used) for x in chosen if isinstance(x, _IMPORTS)]
    constants = [f"{name} = {value!r}" for name, value in numbers.items()]
    others = [code(x) for x in chosen if not isinstance(x, _IMPORTS)]
    return re.sub("\n{4,}", "\n\n\n", "\n".join([*imports, "", *constants, *others])).strip() + "\n"


def source_of(trace: Trace) -> str:
    """The outermost function's file, and each edited one.

    Raises:
        NoPatch: there is no source.
    """
    frames = (frame for site in sites_of(trace.jaxpr) for frame in trace.stack(site))
    computing = {(frame.file_name, frame.function_name) for frame in frames}
    moments = [x for x in trace.moments if (x.code.co_filename, x.code.co_qualname) in computing]
    edited = {file.name for file in trace.version.files.values() if file.name != file.path}
    names = list(dict.fromkeys(x.code.co_filename for x in moments))
    texts = [
        _excerpt(trace.file(name).text, [x for x in moments if x.code.co_filename == name])
        for name in reversed(names)
        if name == names[0] or name in edited
    ]
    return "\n\n".join(texts)
