"""An expression of the user's that made a site, and what can be written there."""

import ast
import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import libcst as cst
import libcst.matchers as m

from lastbit._patches.files import SourceFile
from lastbit._patches.moments import Moment

UNKNOWN = object()
_USUAL_IMPORTS = {"jax.numpy": ("jnp", "import jax.numpy as jnp"), "jax": ("jax", "import jax")}
_PURE_MODULES = ("math", "numpy")


def text_of(node: cst.CSTNode) -> str:
    """On one line, and without the parentheses around it."""
    bare = node if isinstance(node, cst.Tuple) else node.with_changes(lpar=(), rpar=())
    text = cst.Module([]).code_for_node(bare)
    return ast.unparse(ast.parse(f"({text}\n)")) if "\n" in text or "\r" in text else text


def names_in(node: cst.CSTNode) -> set[str]:
    return {name.value for name in m.findall(node, m.Name())}  # type: ignore[attr-defined]


def evaluated(node: cst.CSTNode, moment: Moment) -> Any:
    """The value of an expression that only looks things up and does arithmetic, or UNKNOWN."""

    def value(part: cst.CSTNode) -> Any:
        return eval(_compiled(part), moment.globals, dict(moment.locals))

    def is_pure(call: Any) -> bool:
        owner = evaluated(call.func.value, moment) if isinstance(call.func, cst.Attribute) else None
        is_builtin = m.matches(call.func, m.Name("len") | m.Name("float") | m.Name("abs"))
        return is_builtin or (isinstance(owner, ModuleType) and owner.__name__ in _PURE_MODULES)

    try:
        return value(node) if all(map(is_pure, m.findall(node, m.Call()))) else UNKNOWN
    except Exception:  # a name is not bound yet, or the tracing of an operand has ended
        return UNKNOWN


@functools.lru_cache(maxsize=1024)
def _compiled(node: cst.CSTNode) -> Any:
    return compile(text_of(node), "<lookup>", "eval")


@dataclass(frozen=True, eq=False)
class Place:
    """`moments` are those of its function, in all of its calls."""

    file: SourceFile
    node: Any
    moments: tuple[Moment, ...]

    def __str__(self) -> str:
        return self.file.where(self.node)

    @functools.cached_property
    def around(self) -> list[Any]:
        return list(self.file.around(self.node))

    @property
    def statement(self) -> Any:
        kinds = cst.BaseStatement | cst.SimpleStatementSuite
        return next(node for node in self.around if isinstance(node, kinds))

    @property
    def function(self) -> Any:
        """The `def` around it, or else its statement."""
        return next((x for x in self.around if isinstance(x, cst.FunctionDef)), self.statement)

    @property
    def takes_statements(self) -> bool:
        """Whether what is computed just before its statement has the same variables."""
        inside = itertools.takewhile(lambda node: node is not self.statement, self.around)
        delays = cst.Lambda | cst.BaseComp | cst.IfExp | cst.BooleanOperation
        is_simple = isinstance(self.statement, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        is_alone = is_simple and len(self.statement.body) == 1
        return is_alone and not any(isinstance(node, delays) for node in inside)

    @property
    def visits(self) -> list[Moment]:
        """The moments at which its statement began, or went on."""
        span = self.file.positions[self.statement]
        return [x for x in self.moments if span.start.line <= x.line <= span.end.line]

    def operands(self) -> list[Any]:
        node = self.node
        if isinstance(node, cst.Call):
            receiver = [node.func.value] if isinstance(node.func, cst.Attribute) else []
            return [*receiver, *(arg.value for arg in node.args)]
        if isinstance(node, cst.Comparison):
            return [node.left, *(x.comparator for x in node.comparisons)]
        fields = ("left", "right", "expression", "target", "value")
        return [getattr(node, name) for name in fields if hasattr(node, name)]


class Vocabulary:
    """Names for JAX's functions and for new variables, at one place.

    Attributes:
        imports: by the name that it binds, each import that the file lacks.
    """

    def __init__(self, variables: dict[str, Any], taken: set[str]) -> None:
        self._variables, self._taken = variables, taken | variables.keys()
        self.imports: dict[str, str] = {}

    @classmethod
    def at(cls, place: Place) -> "Vocabulary":
        moment, own = place.visits[0], place.visits[0].code.co_varnames
        shared = {name: x for name, x in moment.globals.items() if name not in own}
        return cls(shared | moment.locals, names_in(place.function))

    def copy(self) -> "Vocabulary":
        other = Vocabulary(dict(self._variables), self._taken)
        other.imports = dict(self.imports)
        return other

    def fresh(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
        self._taken.add(found := next(x for x in names if x not in self._taken))
        return found

    def _owners(self, path: str) -> Iterator[str]:
        while path := path.rpartition(".")[0]:
            yield path

    def __call__(self, path: str) -> str:
        """Such as `jnp.expm1` for "jax.numpy.expm1"."""
        owners = list(self._owners(path))
        usual = next(owner for owner in owners if owner in _USUAL_IMPORTS)
        for owner in owners:
            bound = (
                name for name, x in self._variables.items() if x is sys.modules.get(owner, UNKNOWN)
            )
            if name := next(bound, None):
                return name + path.removeprefix(owner)
            if owner == usual:
                break
        name, line = _USUAL_IMPORTS[usual]
        if name in self._variables:
            name = self.fresh(name)
            line = f"import {usual} as {name}"
        self.imports[name], self._variables[name] = line, sys.modules[usual]
        self._taken.add(name)
        return name + path.removeprefix(usual)
