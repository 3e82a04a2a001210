"""The scopes of a report as a tree, and as the layers of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lastbit._report.findings import Scope

_DEEPEST = 8
OUTSIDE = "(no scope)"


@dataclass
class Branch:
    """A scope with all those inside it. It hands on what the last of them does."""

    name: str
    path: str
    share: float = 0.0
    own: float = 0.0  # the share of the sites that are in no inner scope
    digits: float = 0.0
    scopes: int = 0
    children: dict[str, "Branch"] = field(default_factory=dict)


def tree_of(scopes: Sequence[Scope]) -> Branch:
    """`scopes` are in the order in which they ran, and so are each branch's children."""
    root = Branch("", "")
    for scope in scopes:
        way, parts = [root], (scope.name or OUTSIDE).split("/", _DEEPEST)
        for depth, name in enumerate(parts, 1):
            way.append(way[-1].children.setdefault(name, Branch(name, "/".join(parts[:depth]))))
        way[-1].own += scope.share
        for branch in way:
            branch.share += scope.share
            branch.digits, branch.scopes = scope.digits, branch.scopes + 1
    return root


def layers_of(scopes: Sequence[Scope]) -> list[Branch]:
    """The outermost scopes. One that holds most of the others, as a model's own does, is opened."""
    root = tree_of(scopes)

    def opened(branch: Branch) -> list[Branch]:
        if 2 * branch.scopes <= root.scopes or not branch.children:
            return [branch]
        rest = [Branch(branch.name, branch.path, branch.own, digits=branch.digits)]
        inside = [layer for child in branch.children.values() for layer in opened(child)]
        return inside + rest * bool(branch.own)

    return opened(root) if root.children else []


def pruned(root: Branch, most: int) -> int:
    """Cut the tree down to the branches with the largest shares, and return how many went."""
    every, pending = [], [root]
    while pending:
        every += (children := list(pending.pop().children.values()))
        pending += children
    kept = {id(b) for b in sorted(every, key=lambda b: (-b.share, len(b.path)))[:most]}
    for branch in (root, *every):
        branch.children = {name: b for name, b in branch.children.items() if id(b) in kept}
    return len(every) - len(kept)
