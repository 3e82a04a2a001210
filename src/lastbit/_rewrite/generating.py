"""Writing a function from its formulas, where its own source cannot be edited."""

import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax

from lastbit._audit.calls import name_of
from lastbit._audit.paths import argument_names
from lastbit._patches.edits import ATOM, SIGN
from lastbit._patches.files import NoPatch, remembered
from lastbit._patches.places import Vocabulary
from lastbit._patches.versions import Trace
from lastbit._rewrite.excerpts import NAMELESS
from lastbit._rewrite.formulas.expressions import Expr, nodes, replaced
from lastbit._rewrite.printing import Printer, Text
from lastbit._rewrite.reading import Reading

_CONTAINERS = (tuple, list, dict)


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def _opened(x: Expr, reading: Reading) -> Expr:
    """With each sum written out."""
    sums = {leaf: reading.reductions[leaf] for leaf in x.leaves & reading.reductions.keys()}
    forms = {
        leaf: Expr(found.op, _opened(found.operand, reading), value=found)
        for leaf, found in sums.items()
        if found.op != "pick"
    }
    return replaced(x, forms, is_tidy=False)


def generated(
    trace: Trace, reading: Reading, outputs: Sequence[Expr]
) -> tuple[str, Callable[..., Any]]:
    """The source of a function that returns these formulas, and that function.

    Raises:
        NoPatch: a result is no formula, or the call is not one of arrays in plain containers.
    """
    fun, (args, kwargs) = trace.version.original, trace.shape.merge(trace.inputs)
    texts = [re.sub(r"^args\[(\d+)\]", r"x\1", x) for x in argument_names(fun, trace.shape)]
    parameters = dict.fromkeys(re.split(r"[.[]", text)[0] for text in texts)
    if any(trace.shape.statics) or len(parameters) != len(args) + len(kwargs):
        raise NoPatch("Nor can it be written anew, since it has an argument that is no array.")
    outputs, vocabulary = (
        [_opened(x, reading) for x in outputs],
        Vocabulary(dict(parameters), set()),
    )
    spelled = {x: Text(text) for x, text in zip(reading.arguments, texts, strict=True)}
    constants = []
    for x in (x for x in nodes(*outputs) if x.op == "named"):
        text, value = x.value
        spelled[x] = Text(repr(value), SIGN if value < 0 else ATOM)
        if text.isidentifier():
            spelled[x] = Text(vocabulary.fresh(text))
            constants.append(f"{spelled[x].code} = {value!r}")
    printer = Printer(vocabulary, spelled)
    codes = [_Code(text.code) for text in printer.print(*outputs)]
    results = jax.tree.unflatten(jax.tree.structure(trace.like), codes)
    if jax.tree.leaves(results, lambda x: type(x) not in _CONTAINERS) != codes:
        raise NoPatch("Nor can it be written anew, since it returns an object of its own class.")
    name = name_of(fun) if name_of(fun).isidentifier() else NAMELESS
    body = textwrap.indent("\n".join([*printer.lines, f"return {results!r}"]), "    ")
    head = "\n\n".join(
        filter(None, map("\n".join, [sorted(vocabulary.imports.values()), constants]))
    )
    source = f"{head}\n\n\ndef {name}({', '.join(parameters)}):\n{body}\n".lstrip()
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, remembered(f"<{name}>", source), "exec"), namespace)
    return source, namespace[name]
