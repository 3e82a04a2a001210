"""`Plan`: what `repair` or `tune` changes in a function."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax

from lastbit import _compat
from lastbit._arithmetics.accumulating import EXACT, PAIRS
from lastbit._arithmetics.per_site import PerSite
from lastbit._arithmetics.treatments import Action, Treatment
from lastbit._report import records, storage
from lastbit._text import printable
from lastbit._transforms.staging import extend
from lastbit._tuning.computation import Computation, Step, computation_of, difference
from lastbit._tuning.depth import is_other_depth, ways_by_line
from lastbit._tuning.units import marked, units_of
from lastbit._tuning.ways import WAYS, Marks

VERSION = 2  # which adds the details of the computation
_FORMAT = "lastbit.plan"


@dataclass(frozen=True)
class Change:
    """What changes on one source line, as it stood when the plan was made."""

    file: str
    line: int
    source: str
    description: str


def _phrase(step: Step) -> str:
    way = WAYS[step.way]
    if way.action is Action.WIDEN:
        return f"in {step.way}" + ", with its literal as written" * step.has_literal
    if way.action is Action.ADD:
        special = {EXACT: "summed exactly", PAIRS: "summed in pairs"}
        return special.get(way.accumulator, f"summed in {way.accumulator}")
    if way.action is Action.HIGHEST:
        return 'with precision="highest"'
    return f"in {way.dtype}" if way.action is Action.NARROW else "kept from contraction"


def _description(steps: Iterable[Step]) -> str:
    by_phrase: dict[str, Counter[str]] = {}
    for step in steps:
        name = step.operation.partition("(")[0].partition("[")[0]
        name = "cast" if name == "convert_element_type" else name
        by_phrase.setdefault(_phrase(step), Counter())[name] += 1
    return "; ".join(
        ", ".join(name + f" ({n})" * (n > 1) for name, n in names.items()) + f" {phrase}"
        for phrase, names in by_phrase.items()
    )


@dataclass(frozen=True)
class Plan:
    """The changes that give a function its digits, or keep them in narrower dtypes.

    Attributes:
        digits: the fewest correct digits of any float result on any sample, measured on the
            compiled function. It holds for those samples, and is no proof.
        patch: a unified diff that makes the same changes in the source, with casts or
            `precision=`, and meets the same goal. None if no patch can be written.
    """

    digits: float
    _digits_before: float = field(repr=False)
    _seconds_before: float = field(repr=False)
    _seconds_after: float = field(repr=False)
    _name: str
    _samples: int = field(repr=False)
    _allow_float64: bool = field(repr=False)
    _computation: Computation = field(repr=False)
    _notes: tuple[str, ...] = field(repr=False, default=())
    patch: str | None = field(repr=False, default=None)
    _why_no_patch: str = field(repr=False, default="")
    # By path, the bytes of each patched file before and after. They are not stored.
    _files: Any = field(repr=False, default=None, compare=False)

    @property
    def changes(self) -> list[Change]:
        """One for each source line that changes."""
        lines: dict[tuple[str, int, str], list[Step]] = {}
        for step in self._computation.steps:
            if step.way:
                lines.setdefault((step.file, step.line, step.source), []).append(step)
        return [Change(*where, _description(lines[where])) for where in sorted(lines)]

    @functools.cached_property
    def _arithmetic(self) -> PerSite:
        return arithmetic_of(self._computation, self._allow_float64)

    @property
    def _ways(self) -> dict[int, Treatment]:
        return {n: WAYS[step.way] for n, step in enumerate(self._computation.steps) if step.way}

    def apply(
        self,
        fun: Callable[..., Any],
        *,
        static_argnums: int | Iterable[int] | None = None,
        static_argnames: str | Iterable[str] | None = None,
    ) -> Callable[..., Any]:
        """`fun` with these changes. It composes with `jit`, `vmap` and `grad`.

        Shapes may differ from the samples', and lines may have moved. A model may have another
        depth, if the plan treats each line alike in all its layers. If the computation has changed
        otherwise, a call raises a ValueError that names the difference.
        """
        return applied(self._arithmetic, fun, static_argnums, static_argnames)

    @property
    def _slowdown(self) -> str:
        """What must be said first of a plan that narrows, and yet costs time."""
        narrows = any(WAYS[step.way].action is Action.NARROW for step in self._computation.steps)
        if not narrows or self._seconds_after <= self._seconds_before:
            return ""
        times = self._seconds_after / self._seconds_before
        return f"is slower here: it takes {times:.2f} times as long as the function"

    def __str__(self) -> str:
        samples = f"{self._samples} sample{'s' * (self._samples > 1)}"
        digits = f"{self._digits_before:.1f} -> {self.digits:.1f} correct digits"
        lines = [f"{self._name}: {digits}, on {samples}"]
        lines[0] += f". This plan {self._slowdown}." * bool(self._slowdown)
        for change in self.changes:
            lines += [
                f"  {Path(change.file).name}:{change.line}  {change.source}",
                f"      {change.description}",
            ]
        if not self.changes:
            lines.append("  Nothing changes.")
        before, after = 1e3 * self._seconds_before, 1e3 * self._seconds_after
        lines += [f"time: {before:.3g} ms before, {after:.3g} ms after", *self._notes]
        return "\n".join(map(printable, lines))

    def to_html(self) -> str:
        """The plan and its patch as one page, which needs no network and runs no script."""
        from lastbit._render import page

        lines = str(self).split("\n")
        return page.document(self._name, [page.plan(lines, "", [], self.patch)], "plan")

    def to_json(self) -> str:
        """The whole plan, as strict JSON."""
        stored = {"format": _FORMAT, "version": VERSION, **records.encode(self)}
        del stored["files"]
        if not self._computation.details:  # it was loaded from version 1, and goes back to that
            stored["version"] = 1
            del stored["computation"]["details"], stored["patch"], stored["why_no_patch"]
            for step in stored["computation"]["steps"]:
                del step["column"]
        return json.dumps(stored, allow_nan=False, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """The plan that `to_json` wrote, in this release or an earlier one.

        Raises:
            ValueError: the text is not such a plan, or comes from a later format.
        """
        data = storage.parse(text, "plan") | {"files": None}
        storage.require_format(data, "plan", VERSION)
        try:
            plan: Plan = records.decode(data, cls, "plan")
        except records.Malformed as error:
            raise ValueError(f"This lastbit plan is damaged: {error}.") from error
        if unknown := {step.way for step in plan._computation.steps} - WAYS.keys():
            raise ValueError(f"This lastbit plan is damaged: there is no way {min(unknown)!r}.")
        return plan


def arithmetic_of(computation: Computation, allow_float64: bool) -> PerSite:
    def mark(jaxpr: Any) -> Any:
        jaxpr = _compat.without_refs(jaxpr, jax.enable_x64.value)
        new, ways = computation_of(jaxpr), [step.way for step in computation.steps]
        if is_other_depth(computation, new):
            ways = ways_by_line(computation, new)
        elif fault := difference(computation, new):
            raise ValueError(
                f"This plan was made for another computation: {fault}.\n"
                "Make a new plan, with lastbit.repair or lastbit.tune."
            )
        pairs = zip(units_of(jaxpr), ways, strict=True)
        return marked(jaxpr, {site.key: way for site, way in pairs if way})

    ways = frozenset(WAYS[step.way] for step in computation.steps)
    return PerSite(Marks(ways, mark, allow_float64))


def applied(arithmetic: PerSite, fun: Callable[..., Any], *statics: Any) -> Callable[..., Any]:
    staged = extend(fun, arithmetic, None, *statics)

    @functools.wraps(fun, updated=())
    def planned(*args: Any, **kwargs: Any) -> Any:
        with _compat.tracing_literals():
            return staged(*args, **kwargs)

    return planned


class TargetNotReachedError(ValueError):
    """No plan has the digits that were asked for. `plan` is the best that was reached."""

    def __init__(self, message: str, plan: Plan) -> None:
        super().__init__(message, plan)
        self.plan = plan

    def __str__(self) -> str:
        return str(self.args[0])
