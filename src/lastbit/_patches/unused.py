"""Removing the assignments that an edit has left with no reader. Their comments stay."""

import ast
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

import libcst as cst
import libcst.matchers as m

_ASSIGNMENT = m.SimpleStatementLine([m.Assign([m.AssignTarget(m.Name())]) | m.AugAssign(m.Name())])


def _tree(node: cst.CSTNode) -> ast.AST:
    return ast.parse(textwrap.dedent(cst.Module([]).code_for_node(node)))


def _reads(tree: ast.AST, name: str) -> bool:
    for node in ast.walk(tree):
        read = node.target if isinstance(node, ast.AugAssign) else node
        if isinstance(read, ast.Name) and read.id == name:
            if read is not node or not isinstance(read.ctx, ast.Store):
                return True
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
    return False


def _target(line: Any) -> str | None:
    if not m.matches(line, _ASSIGNMENT):
        return None
    first = line.body[0]
    target: Any = first.target if isinstance(first, cst.AugAssign) else first.targets[0].target
    return str(target.value)


def _is_unused(name: str, later: Sequence[Any], function: ast.AST, is_outermost: bool) -> bool:
    if not _reads(function, name):
        return True
    kinds = ast.FunctionDef | ast.Lambda | ast.Global | ast.Nonlocal
    if any(_reads(x, name) for x in list(ast.walk(function))[2:] if isinstance(x, kinds)):
        return False
    for line in later:
        if _reads(_tree(line), name) or m.findall(line, m.Break() | m.Continue()):
            return False
        if _target(line) == name:
            return True
    return is_outermost


def _without(block: Any, index: int) -> Any:
    gone, rest = block.body[index], list(block.body[index + 1 :])
    comment = gone.trailing_whitespace.comment
    kept = [*gone.leading_lines, *[cst.EmptyLine(comment=comment)] * bool(comment)]
    rest[0] = rest[0].with_changes(leading_lines=[*kept, *rest[0].leading_lines])
    return block.with_changes(body=[*block.body[:index], *rest])


def without_unused(function: cst.FunctionDef, doubtful: Collection[cst.CSTNode]) -> Any:
    """Only the `doubtful` statements may go. They are known by their small statements."""
    mark = cst.Module([]).code_for_node
    texts = {mark(line.body[0]) for line in doubtful if _target(line)}  # type: ignore[attr-defined]
    if not any(line in doubtful for line in m.findall(function, _ASSIGNMENT)):
        return function
    while True:
        whole, blocks = _tree(function), m.findall(function, m.IndentedBlock())
        found = (
            (block, i)
            for block in blocks
            for i, line in reversed(list(enumerate(block.body[:-1])))  # type: ignore[attr-defined]
            if (name := _target(line)) and mark(line.body[0]) in texts
            if _is_unused(name, block.body[i + 1 :], whole, block is function.body)  # type: ignore[attr-defined]
        )
        block, index = next(found, (None, 0))
        if block is None:
            return function
        function = function.deep_replace(block, _without(block, index))  # type: ignore[assignment]
