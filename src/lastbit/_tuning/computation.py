"""What a function computes, recorded without its lines or shapes, and how two such differ."""

import difflib
import linecache
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._arithmetics.treatments import Treatment
from lastbit._audit.locations import locate
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site
from lastbit._report.findings import Location
from lastbit._text import printable
from lastbit._tuning.dataflow import Dataflow, members
from lastbit._tuning.details import Detail, details_of
from lastbit._tuning.units import is_unit, outline, parts
from lastbit._tuning.ways import NAMES

_SAME_AT_ANY_SIZE = ("axes", "axis", "dimension", "dimension_numbers", "reverse", "y")
_POSITIONS = ("start_indices", "limit_indices", "strides", "permutation", "dimensions", "length")


@dataclass(frozen=True)
class Step:
    """One unit, and what the plan does to it."""

    operation: str  # with its dtypes
    constants: tuple[float, ...]
    reads: str  # a digest of the units and the arguments that make each operand
    file: str
    line: int
    source: str
    way: str = ""  # its name in `WAYS`
    has_literal: bool = False  # that its dtype cannot hold
    column: int | None = None  # where its expression ends, from the start of `source`

    def __str__(self) -> str:
        return f"`{self.operation}` at {Path(self.file).name}:{self.line} ({self.source})"


@dataclass(frozen=True)
class Computation:
    steps: tuple[Step, ...]
    # What data moves depend on the shapes, and on JAX's release.
    setting: str
    moves: tuple[str, ...]
    sizes: tuple[int, ...]  # that a constant may come from
    details: tuple[Detail, ...] = ()  # a plan of version 1 has none

    def with_ways(self, ways: Sequence[Treatment]) -> "Computation":
        steps = (replace(step, way=NAMES[way]) for step, way in zip(self.steps, ways, strict=True))
        return replace(self, steps=tuple(steps))


def _listed(site: Site, names: Sequence[str]) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(v) for v in value]
        return int(value) if isinstance(value, Integral) else value  # or a mapped axis's name

    shown = [f"{name}={plain(site.params[name])}" for name in names if name in site.params]
    return f"[{', '.join(shown)}]" if shown else ""


def _column(where: Location) -> int | None:
    text = linecache.getline(where.file, where.line)
    return where.end_column and where.end_column - (len(text) - len(text.lstrip()))


def _step(site: Site, sources: Sequence[int]) -> Step:
    literals: list[Any] = [
        a for a in site.equation.invars if isinstance(a, Literal) and has_float_dtype(a.aval)
    ]
    held = [complex(a.aval.dtype.type(a.val)) for a in literals]
    written = [_compat.as_written(a.val) or value for a, value in zip(literals, held, strict=True)]
    dtypes = ", ".join(str(aval.dtype) for aval in site.in_avals if has_float_dtype(aval))
    results = ", ".join(str(aval.dtype) for aval in site.out_avals if has_float_dtype(aval))
    # A call of JAX's shows its static arguments only in what it does.
    summing = (p for p in parts(site) if p is site or p.name.startswith(("reduce_", "cum", "dot_")))
    options = "".join(
        dict.fromkeys(
            _listed(p, _SAME_AT_ANY_SIZE)
            for p in summing
            if _compat.is_built_in(p.equation.primitive)
        )
    )
    name = site.params["name"] if site.name == "jit" else site.label
    where = locate(site)
    return Step(
        f"{str(name).strip('_')}{options}({dtypes}) -> {results or 'no float'}",
        tuple(
            float(part)
            for value in written
            for part in (value.real, value.imag)[: 1 + bool(value.imag)]
        ),
        f"{zlib.crc32(repr([list(members(s)) for s in sources]).encode()):08x}",
        where.file,
        where.line,
        where.source,
        has_literal=any(w != h and w == w for w, h in zip(written, held, strict=True)),
        column=_column(where),
    )


def computation_of(jaxpr: Any, constants: Sequence[Any] = ()) -> Computation:
    """The first inputs of `jaxpr` are these `constants`, and the others are its arguments."""
    arguments = len(jaxpr.in_avals) - len(constants)
    sites = list(outline(jaxpr))
    units = list(filter(is_unit, sites))
    numbers = {site.key: number for number, site in enumerate(units)}
    flow = Dataflow(jaxpr.jaxpr, numbers, arguments)
    avals = jaxpr.in_avals[len(jaxpr.in_avals) - arguments :]
    shapes = {getattr(aval, "shape", ()) for site in sites for aval in site.in_avals}
    return Computation(
        tuple(map(_step, units, flow.operands)),
        " ".join([jax.__version__, *(_compat.untyped(aval).str_short() for aval in avals)]),
        tuple(
            site.name + listed
            for site in sites
            if site.key not in numbers and (listed := _listed(site, _POSITIONS))
        ),
        tuple(sorted(set().union(*map(_sizes, shapes)))),
        details_of(jaxpr, constants),
    )


def _sizes(shape: Sequence[int]) -> set[int]:
    """Each number of elements that some of the axes have."""
    sizes = {1}
    for length in filter(None, shape):
        sizes |= {size * length for size in sizes}
    return sizes


def _follows_a_size(a: float, b: float, old: Computation, new: Computation) -> bool:
    """Whether a constant went from `a` to `b` with a size: by a power of it, or by adding it."""

    def explains(s: int, t: int) -> bool:
        ratios = [(t - less) / (s - less) for less in (0, 1) if min(s, t) > less]
        moved = [a * ratio**power for ratio in ratios for power in (1, -1, 0.5, -0.5, 2, -2)]
        moved += [a + share * (t - s) for share in (1, -1, 0.5, -0.5)]
        return any(math.isclose(b, value, rel_tol=1e-6) for value in moved)

    kept = set(old.sizes) & set(new.sizes)
    pairs = ((s, t) for s in old.sizes for t in new.sizes if not {s, t} <= kept)
    least = 1 if _has_other_unit_axes(old, new) else 2
    return any(explains(s, t) for s, t in pairs if min(s, t) >= least)


def _has_other_unit_axes(old: Computation, new: Computation) -> bool:
    """JAX squeezes such axes out of products, and sums gradients over them."""
    before, after = (re.findall(r"(?<=[\[,])\d+", side.setting) for side in (old, new))
    return [n == "1" for n in before] != [n == "1" for n in after]


def difference(old: Computation, new: Computation) -> str:
    """The first way in which the `new` computation is not the `old`; empty if there is none."""
    has_unit_axes = _has_other_unit_axes(old, new)
    axes = re.compile(r"\[.*\]" if has_unit_axes else "$")
    before, after = ([axes.sub("", step.operation) for step in side.steps] for side in (old, new))
    for kind, i, j, k, m in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal":
            was, now = (
                " and ".join(map(str, steps[:2])) for steps in (old.steps[i:j], new.steps[k:m])
            )
            change = f"{now} is new" if now else f"{was} is gone"
            change = f"{now} is in place of {was}" if was and now else change
            return printable(change + ". An axis of size 1 can cause that" * has_unit_axes)
    is_resized = old.setting != new.setting
    for was_step, step in zip(old.steps, new.steps, strict=True):
        if not are_same(was_step.constants, step.constants, old, new):
            return printable(
                f"{step} has the constants {list(step.constants)}, not {list(was_step.constants)}"
            )
        if was_step.reads != step.reads:
            return printable(f"{step} reads other operands")
    if not is_resized and old.moves != new.moves:
        changed = (line for line in difflib.ndiff(old.moves, new.moves) if line[0] in "+-")
        return printable(f"it moves its data otherwise ({', '.join(list(changed)[:2])})")
    return "" if has_unit_axes else printable(_other_detail(old, new))


def are_same(
    was: Sequence[float], now: Sequence[float], old: Computation, new: Computation
) -> bool:
    is_resized = old.setting != new.setting
    return len(was) == len(now) and all(
        a == b or (a != a and b != b) or (is_resized and _follows_a_size(a, b, old, new))
        for a, b in zip(was, now, strict=True)
    )


def _other_detail(old: Computation, new: Computation) -> str:
    """Another release of JAX may move data otherwise, so only its units are compared."""
    if not old.details or old.setting.split()[0] != new.setting.split()[0]:
        return ""
    is_resized = old.setting != new.setting
    before, after = ([d for d in side.details if d.loose or not is_resized] for side in (old, new))
    for was, now in zip(before, after, strict=False):
        if not (_is_resized_copy(was, now, old, new) if is_resized else was.exact == now.exact):
            return f"{now} has other operands, constants or options"
    return ""


def _is_resized_copy(was: Detail, now: Detail, old: Computation, new: Computation) -> bool:
    if bool(was.steps) != bool(now.steps):  # a small matrix on one side
        return was.loose == now.loose
    arrays = zip(was.arrays, now.arrays, strict=False)
    if any(a != b and a.split(":")[0] == b.split(":")[0] for a, b in arrays):
        return False
    is_alike = (was.loose, was.steps) == (now.loose, now.steps)
    return is_alike and are_same(was.numbers, now.numbers, old, new)
