"""Changing a syntax tree: expressions, the statements before them, and imports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
import libcst.matchers as m

from lastbit._patches.files import SourceFile
from lastbit._patches.unused import without_unused

ATOM, POWER, SIGN, PRODUCT, SUM, AND, OR, COMPARISON, LOOSEST = range(8, -1, -1)
_BINDINGS = {
    **dict.fromkeys(
        [cst.Multiply, cst.Divide, cst.MatrixMultiply, cst.FloorDivide, cst.Modulo], PRODUCT
    ),
    **{cst.Power: POWER, cst.Add: SUM, cst.Subtract: SUM, cst.BitAnd: AND, cst.BitOr: OR},
}


def binding(node: cst.CSTNode) -> int:
    """How tightly an expression holds together, without its parentheses."""
    if isinstance(node, cst.BinaryOperation):
        return _BINDINGS.get(type(node.operator), LOOSEST)
    kinds = {cst.UnaryOperation: SIGN, cst.Comparison: COMPARISON}
    is_loose = isinstance(node, cst.IfExp | cst.Lambda | cst.BooleanOperation | cst.NamedExpr)
    return kinds.get(type(node), LOOSEST if is_loose else ATOM)  # type: ignore[arg-type]


def enclosed(node: Any, least: int) -> Any:
    """In parentheses, if it binds less tightly than that."""
    is_bare = binding(node) < least and not node.lpar
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if is_bare else node


def _least_binding(node: cst.CSTNode, parent: cst.CSTNode) -> int:
    if isinstance(parent, cst.BinaryOperation):
        return binding(parent) + ((node is parent.right) != (binding(parent) == POWER))
    if isinstance(parent, cst.UnaryOperation | cst.Comparison | cst.ComparisonTarget):
        return SIGN if isinstance(parent, cst.UnaryOperation) else OR
    return ATOM if isinstance(parent, cst.Attribute | cst.Subscript) else LOOSEST


def _comments(node: cst.CSTNode) -> list[str]:
    return [comment.value for comment in m.findall(node, m.Comment())]  # type: ignore[attr-defined]


@dataclass
class Edits:
    """Those of one file.

    Attributes:
        changes: for a node, what to make of it once its children have been changed.
        preludes: for a statement, the lines to put before it.
        contexts: for a statement, the `with` to put around it.
        may_be_unused: the assignments to remove, if nothing reads them any more.
    """

    changes: dict[cst.CSTNode, Callable[[Any], Any]] = field(default_factory=dict)
    preludes: dict[cst.CSTNode, list[str]] = field(default_factory=dict)
    contexts: dict[cst.CSTNode, str] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)
    may_be_unused: set[cst.CSTNode] = field(default_factory=set)

    def then(self, node: cst.CSTNode, change: Callable[[Any], Any]) -> None:
        first = self.changes.get(node, lambda x: x)
        self.changes[node] = lambda x: change(first(x))

    def applied(self, file: SourceFile) -> cst.Module:
        editor = _Editor(file, self)
        return _with_imports(file.module.visit(editor), list(self.imports.values()))


class _Editor(cst.CSTTransformer):
    def __init__(self, file: SourceFile, edits: Edits) -> None:
        self._file, self._edits = file, edits
        self._orphans: list[str] = []  # comments of the expressions that are gone
        self._doubtful: set[cst.CSTNode] = set()

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        edits, node = self._edits, updated_node
        if original_node in edits.changes:
            node = self._changed(original_node, node)
        if isinstance(node, cst.SimpleStatementSuite) and (
            original_node in edits.preludes or original_node in edits.contexts
        ):
            line = cst.SimpleStatementLine(node.body, trailing_whitespace=node.trailing_whitespace)
            return cst.IndentedBlock(self._statements(original_node, line))
        if isinstance(node, cst.BaseStatement):
            if isinstance(node, cst.FunctionDef):
                node = without_unused(node, self._doubtful)
            statements = self._statements(original_node, node)
            self._doubtful.update(statements[-1:] * (original_node in edits.may_be_unused))
            return cst.FlattenSentinel(statements)
        return node

    def _changed(self, original: Any, node: Any) -> Any:
        change = self._edits.changes[original]
        if isinstance(node, cst.AugAssign):
            operator = getattr(cst, type(node.operator).__name__.removesuffix("Assign"))()
            whole = cst.BinaryOperation(node.target, operator, enclosed(node.value, POWER))
            return cst.Assign([cst.AssignTarget(node.target)], change(whole), node.semicolon)
        bare = node.with_changes(lpar=(), rpar=())
        keeps_lines = any(
            m.findall(x, m.ParenthesizedWhitespace()) for x in (*node.lpar, *node.rpar)
        )
        is_broken = "\n" in self._file.module.code_for_node(bare) and node.lpar
        new = change(node if is_broken and not keeps_lines else bare)
        if keeps_lines:
            new = new.with_changes(lpar=node.lpar, rpar=node.rpar)
        self._orphans += [text for text in _comments(node) if text not in _comments(new)]
        return enclosed(new, _least_binding(original, next(self._file.around(original))))

    def _statements(self, original: Any, node: Any) -> list[Any]:
        """The comments above a statement go above all that takes its place."""
        orphans, self._orphans = self._orphans, []
        prelude, context = (
            self._edits.preludes.get(original, []),
            self._edits.contexts.get(original),
        )
        if not (orphans or prelude or context):
            return [node]
        above = [*node.leading_lines, *(cst.EmptyLine(comment=cst.Comment(x)) for x in orphans)]
        node = node.with_changes(leading_lines=())
        if context:
            node = cst.With(
                [cst.WithItem(cst.parse_expression(context))], cst.IndentedBlock([node])
            )
        first, *others = *map(cst.parse_statement, prelude), node
        return [first.with_changes(leading_lines=above), *others]


def _with_imports(module: cst.Module, lines: Sequence[str]) -> cst.Module:
    """After the imports and the docstring that the file starts with."""
    start = m.SimpleStatementLine([m.Import() | m.ImportFrom() | m.Expr(m.SimpleString())])
    of_jax = [
        i for i, x in enumerate(module.body) if m.matches(x, start) and m.findall(x, m.Name("jax"))
    ]
    count = next((i for i, x in enumerate(module.body) if not m.matches(x, start)), 0)
    count = of_jax[0] + 1 if of_jax else count  # a file may set JAX's environment before that
    added = list(map(cst.parse_statement, sorted(lines)))
    return module.with_changes(body=[*module.body[:count], *added, *module.body[count:]])
