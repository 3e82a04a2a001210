"""Whether an edit is right for every call, and not only for the one that was traced."""

import re
from collections.abc import Collection, Iterator, Sequence
from types import ModuleType
from typing import Any

import libcst as cst
import libcst.matchers as m

from lastbit import _compat
from lastbit._patches.files import NoPatch
from lastbit._patches.places import UNKNOWN, Place, evaluated, names_in, text_of

_BRANCHES = m.If() | m.IfExp() | m.Match()
_BLOCKS = m.If() | m.For() | m.While() | m.Try() | m.Match()
_BINDS = m.AssignTarget() | m.AugAssign() | m.AnnAssign() | m.For() | m.NamedExpr()
_OF_A_SHAPE = frozenset({"shape", "size", "ndim", "len"})


def _assigned(node: cst.CSTNode) -> set[str]:
    return {name for x in m.findall(node, _BINDS) for name in names_in(getattr(x, "target", x))}


def _always_feeds(maker: Place, place: Place) -> bool:
    """Whether `maker` always runs before `place`, with nothing conditional between them."""
    code, callee = maker.visits[0].code, getattr(maker.node, "func", None)
    if isinstance(callee, cst.Name) and callee.value in code.co_varnames[: code.co_argcount]:
        return False
    own = [x for x in maker.around if x not in (place.node, *place.around)]
    if any(
        isinstance(x, cst.IfExp | cst.BooleanOperation | cst.BaseCompoundStatement) for x in own
    ):
        return False
    lines = place.file.positions
    first, last = (lines[p.statement].start.line for p in (maker, place))
    blocks = (x for x in m.findall(place.function, _BLOCKS) if first < lines[x].start.line <= last)
    optional = (x for x in blocks if x not in place.around or isinstance(x, cst.For | cst.While))
    return first <= last and not any(_assigned(x) & _assigned(maker.statement) for x in optional)


def require_fixed(place: Place, makers: Sequence[Place], helpers: Sequence[Place]) -> None:
    """The new form at `place` relies on how `makers` compute one value, through these helpers."""
    has_branches = any(m.findall(helper.function, _BRANCHES) for helper in helpers)
    if has_branches or (makers and not any(_always_feeds(maker, place) for maker in makers)):
        raise NoPatch(f"Python may compute a part of the formula at {place} in another way.")


def _lookups(node: Any) -> Iterator[cst.CSTNode]:
    """Such as `eps` and `self.scale`."""
    root = node
    while isinstance(root, cst.Attribute):
        root = root.value
    if isinstance(root, cst.Name):
        yield node
    else:
        parts = [node.value] if isinstance(node, cst.Arg | cst.Attribute) else node.children
        yield from (lookup for part in parts for lookup in _lookups(part))


def _is_a_setting(node: Any, place: Place) -> bool:
    """Whether it is a value that the caller or the module chooses, and JAX does not trace."""
    value, names, moment = evaluated(node, place.visits[0]), names_in(node), place.visits[0]
    if value is UNKNOWN or callable(value) or _compat.variable_of(value) or names & _OF_A_SHAPE:
        return False
    definitions = (x for x in m.findall(place.function, m.Assign()) if _assigned(x) & names)
    variables = [x for name, x in (moment.globals | moment.locals).items() if name in names]
    is_own = variables and not any(
        isinstance(x, ModuleType) or _compat.variable_of(x) for x in variables
    )
    return bool(is_own) and not any(names_in(x) & _OF_A_SHAPE for x in definitions)


def require_settings_kept(
    replaced: Sequence[Place], code: str, may_cancel: Collection[str]
) -> None:
    """The new `code` must not stand on the value that a variable had in this call."""
    for place in replaced:
        for node in _lookups(place.node):
            text = text_of(node)
            is_kept = text in may_cancel or re.search(rf"(?<![\w.]){re.escape(text)}\b(?!=)", code)
            if not is_kept and _is_a_setting(node, place):
                raise NoPatch(f"The new formula at {place} holds only for this value of `{text}`.")
