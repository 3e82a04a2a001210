"""Source text that runs by itself: a function, with the imports and the definitions that it uses."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit._audit.calls import name_of
from lastbit._audit.paths import argument_names
from lastbit._interpreter.sites import sites_of
from lastbit._patches.edits import ATOM, SIGN
from lastbit._patches.files import NoPatch, remembered
from lastbit._patches.places import Vocabulary
from lastbit._patches.versions import Trace
from lastbit._rewrite.formulas.expressions import Expr, nodes
from lastbit._rewrite.printing import Printer, Text

_DEFINITIONS = ast.FunctionDef | ast.ClassDef


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {x.asname or x.name.partition(".")[0] for x in statement.names}
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
    names = (x for x in ast.walk(statement) if isinstance(x, ast.Name))
    return {x.id for x in names if is_assignment and isinstance(x.ctx, ast.Store)}


def _free(statement: ast.stmt) -> set[str]:
    names = [x for x in ast.walk(statement) if isinstance(x, ast.Name)]
    own = (
        {x.id for x in names if isinstance(x.ctx, ast.Store)}
        if isinstance(statement, ast.FunctionDef)
        else set()
    )
    own |= {x.arg for x in ast.walk(statement) if isinstance(x, ast.arg)}
    return {x.id for x in names if isinstance(x.ctx, ast.Load)} - own


def _excerpt(text: str, wanted: Sequence[int], variables: dict[str, Any]) -> str:
    """The definitions that start on these lines. A number that they close over is written out."""
    tree, lines = ast.parse(text), text.split("\n")

    def first_line(x: Any) -> int:
        return int(min(y.lineno for y in [x, *getattr(x, "decorator_list", ())]))

    def holds(x: ast.stmt) -> bool:
        return any(first_line(x) <= line <= (x.end_lineno or 0) for line in wanted)

    visible, chosen, bodies = [], [], [tree.body]
    for body in bodies:
        visible += body
        for x in filter(holds, body):
            is_outer = isinstance(x, ast.FunctionDef) and first_line(x) not in wanted
            bodies += [x.body] if is_outer else []  # type: ignore[attr-defined]
            chosen += [x] * (not is_outer and isinstance(x, _DEFINITIONS))
    numbers: dict[str, Any] = {}
    for x in chosen:
        for name in sorted(_free(x)):
            makers = [y for y in visible if name in _bound(y)]
            if type(variables.get(name)) in (int, float, bool, str) and not any(
                y in tree.body for y in makers
            ):
                numbers[name] = variables[name]
            else:
                chosen += [y for y in makers[-1:] if y not in chosen]
    chosen.sort(key=lambda x: (not isinstance(x, ast.Import | ast.ImportFrom), x.lineno))
    parts = [textwrap.dedent("\n".join(lines[first_line(x) - 1 : x.end_lineno])) for x in chosen]
    parts = [
        f"\n\n{part}\n\n" if isinstance(x, _DEFINITIONS) else part
        for x, part in zip(chosen, parts, strict=True)
    ]
    count = sum(isinstance(x, ast.Import | ast.ImportFrom) for x in chosen)
    parts[count:count] = ["", *(f"{name} = {value!r}" for name, value in numbers.items())]
    return re.sub("\n{4,}", "\n\n\n", "\n".join(parts)).strip() + "\n"


def is_a_definition(fun: Any) -> bool:
    inner = inspect.unwrap(fun) if isinstance(fun, jax.stages.Wrapped) else fun
    return (
        inspect.isfunction(inner)
        and not hasattr(inner, "__wrapped__")
        and inner.__name__ != "<lambda>"
    )


def written(trace: Trace) -> str:
    """The user's functions that ran, as this version has them.

    Raises:
        NoPatch: there is no source.
    """
    texts = []
    computing = {
        (f.file_name, f.function_name) for site in sites_of(trace.jaxpr) for f in trace.stack(site)
    }
    moments = [x for x in trace.moments if (x.code.co_filename, x.code.co_qualname) in computing]
    for name in reversed(dict.fromkeys(x.code.co_filename for x in moments)):
        own = [x for x in moments if x.code.co_filename == name]
        if name == moments[0].code.co_filename or " (version " in name:
            closed_over = {n: x.locals.get(n) for x in own for n in x.code.co_freevars}
            text = re.sub("\r\n?", "\n", trace.file(name).module.code)
            texts.append(
                _excerpt(
                    text,
                    [x.code.co_firstlineno for x in own if x.code.co_name[0] != "<"],
                    closed_over,
                )
            )
    return "\n\n".join(texts)


class _Hole(str):
    def __repr__(self) -> str:
        return str(self)


def generated(
    trace: Trace, arguments: Sequence[Expr], outputs: Sequence[Expr]
) -> tuple[str, Callable[..., Any]]:
    """A function that returns these formulas, and its source.

    Raises:
        NoPatch: the call has a static argument, or a result is no plain container.
    """
    fun = trace.version.original
    args, kwargs = trace.shape.merge(trace.inputs)
    if any(trace.shape.statics):
        raise NoPatch("The function has no source to edit, and has a static argument.")
    texts = [re.sub(r"^args\[(\d+)\]", r"x\1", x) for x in argument_names(fun, trace.shape)]
    parameters = dict.fromkeys(re.split(r"[.[]", text)[0] for text in texts)
    if len(parameters) != len(args) + len(kwargs):
        raise NoPatch("The function has no source to edit, and has an argument that is no array.")
    vocabulary = Vocabulary(dict(parameters), set())
    spelled = {x: Text(text) for x, text in zip(arguments, texts, strict=True)}
    constants = []
    for x in (x for x in nodes(*outputs) if x.op == "named"):
        text, value = x.value
        spelled[x] = (
            Text(vocabulary.fresh(text))
            if text.isidentifier()
            else Text(repr(value), SIGN if value < 0 else ATOM)
        )
        constants += [f"{spelled[x].code} = {value!r}"] * text.isidentifier()
    printer = Printer(vocabulary, spelled)
    results = jax.tree.unflatten(
        jax.tree.structure(trace.like), [_Hole(x.code) for x in printer.print(*outputs)]
    )
    if any(
        type(x) not in (tuple, list, dict, _Hole)
        for x in jax.tree.leaves(results, lambda x: type(x) not in (tuple, list, dict))
    ):
        raise NoPatch("The function has no source to edit, and returns an object of its own class.")
    name = name_of(fun) if name_of(fun).isidentifier() else "rewritten"
    body = textwrap.indent("\n".join([*printer.lines, f"return {results!r}"]), "    ")
    head = ["\n".join(sorted(vocabulary.imports.values())), "\n".join(constants)]
    source = (
        "\n\n".join(filter(None, head)) + f"\n\n\ndef {name}({', '.join(parameters)}):\n{body}\n"
    )
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source := source.lstrip(), remembered(f"<{name}>", source), "exec"), namespace)
    return source, namespace[name]
