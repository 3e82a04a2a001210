"""The scope of each site: its named scopes, or else the calls that led to it."""

import ast
import functools
import linecache
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lastbit._interpreter.sites import Site

Path = tuple[str, ...]

# The names that JAX, equinox and plans add by themselves.
_NOT_THE_USERS = ("checkpoint", "rematted_computation", "eqx.", "lastbit.")
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MODULES = tuple(name.replace("/", os.sep) for name in ("nnx/nn/", "nnx/helpers.py", "equinox/nn/"))


def is_module_frame(frame: Any) -> bool:
    """Whether a library's frame is a layer, which deserves a scope as the user's own calls do."""
    is_layer = any(folder in frame.file_name for folder in _MODULES)
    return is_layer and frame.function_name.endswith(".__call__")


def _named(site: Site) -> Path:
    is_own = lambda name: not (name.startswith(_NOT_THE_USERS) or "->" in name)  # noqa: E731
    return tuple(filter(is_own, site.scopes))


@functools.lru_cache(maxsize=64)
def _loops_and_functions(source: str) -> list[Any] | None:
    """Each comes after those around it."""
    try:
        nodes = ast.walk(ast.parse(source))
    except (SyntaxError, ValueError):
        return None
    return [node for node in nodes if isinstance(node, (*_LOOPS, ast.FunctionDef, ast.Lambda))]


def _is_in_a_loop(frame: Any) -> bool:
    """Of its own function. Without the source, it may be."""
    source = "".join(linecache.getlines(frame.file_name))
    if (nodes := _loops_and_functions(source) if source else None) is None:
        return True
    at = frame.start_line, frame.start_column or 0
    around = [n for n in nodes if (n.lineno, n.col_offset) <= at < (n.end_lineno, n.end_col_offset)]
    return bool(around) and isinstance(around[-1], _LOOPS)


def shared_depth(sites: Sequence[Site], stacks: Sequence[tuple[Any, ...]]) -> int:
    """How many frames are the same call for every site, as those around the audit are."""
    repeats = Counter(
        (stack, site.name) for site, stack in zip(sites, stacks, strict=True) if stack
    )
    each, depth = list({stack for stack, _ in repeats}), 0
    while each and all(len(s) > depth + 1 and s[depth] == each[0][depth] for s in each):
        depth += 1
    if min(repeats.values(), default=1) > 1:  # the whole function may be one loop over blocks
        if not all(any(map(_is_in_a_loop, stack[depth:])) for stack in each):
            return max((i for i in range(depth) if _is_in_a_loop(each[0][i])), default=depth)
    return depth


def _name(frame: Any) -> str:
    return str(frame.function_name.removesuffix(".__call__").rpartition(".")[2])


def scopes_of(sites: Sequence[Site], stacks: Sequence[tuple[Any, ...]]) -> list[Path]:
    """Each stack runs from the audited function to the site."""
    named = list(map(_named, sites))
    # A library may name a few scopes, but only a model names many of its sites.
    has_names = 4 * sum(map(bool, named)) > len(named)
    derived = _from_calls(sites, stacks)
    return [
        own if own and (has_names or not calls) else calls
        for own, calls in zip(named, derived, strict=True)
    ]


def _from_calls(sites: Sequence[Site], stacks: Sequence[tuple[Any, ...]]) -> list[Path]:
    """A function that is called more than once gets a number for each call, as in `block_3`.

    A traceback does not tell apart the calls of one Python loop. But each repeats the same sites,
    so the k-th repeat of a site belongs to the k-th call, counted from the end in a backward pass.
    """
    marks = [(stack, s.name, s.is_backward) for s, stack in zip(sites, stacks, strict=True)]
    repeats = Counter(marks)
    calls: dict[Any, tuple[bool, int]] = {}  # the fewest repeats of a forward site in each
    for (stack, _, is_backward), count in repeats.items():
        for depth in range(1, len(stack)):
            call = stack[:depth], _name(stack[depth])
            calls[call] = min(calls.get(call, (True, count)), (is_backward, count))
    turns: dict[Any, int] = {}  # of the loop around each call, if it is in one
    first: dict[Any, int] = {}  # the number of its first turn, among the calls of that name
    totals: Counter[Any] = Counter()
    whole: dict[Any, int] = {(): 1}
    for (path, name), (_, count) in calls.items():
        outer = whole.get(path[:-1], 1)
        turns[path, name] = max(count // outer, 1) if _is_in_a_loop(path[-1]) else 1
        whole[path] = outer * turns[path, name]
        first[path, name] = totals[path[:-1], name]
        totals[path[:-1], name] += turns[path, name]
    seen: Counter[Any] = Counter()
    found = []
    for mark in marks:
        stack, _, is_backward = mark
        count = whole[stack[:-1]] if len(stack) > 1 else 1
        turn = min(seen[mark] // max(round(repeats[mark] / count), 1), count - 1)
        turn, parts = count - 1 - turn if is_backward else turn, []
        seen[mark] += 1
        for depth in reversed(range(1, len(stack))):
            path, name = stack[:depth], _name(stack[depth])
            turn, own = divmod(turn, turns[path, name])
            if name.isidentifier():
                is_one = totals[path[:-1], name] == 1
                parts.append(name if is_one else f"{name}_{first[path, name] + own}")
        found.append(tuple(reversed(parts)))
    return found
