"""`Policy` and `with_policy`."""

import functools
import linecache
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from lastbit import _compat
from lastbit._arithmetics.accumulating import EXACT, PAIRS, accumulator_name
from lastbit._arithmetics.per_site import PerSite, Treatments
from lastbit._arithmetics.pinning import is_out_of_reach, needs_pinning
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS, OWN_SUMS
from lastbit._arithmetics.treatments import (
    HELD_WIDE,
    KEEP,
    PINNED,
    Action,
    Treatment,
    adding_in,
    can_narrow_product,
    own_accumulator,
    widens,
)
from lastbit._formats import FLOAT32
from lastbit._formats.names import compute_format
from lastbit._formats.simulated import Simulated
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.arithmetic import Arithmetic, has_float_dtype
from lastbit._interpreter.plain import Plain
from lastbit._interpreter.sites import Site, sites_of
from lastbit._text import printable
from lastbit._transforms.number import keeping_tails
from lastbit._transforms.staging import extend

_SUMS = (frozenset(EXACT_SUMS) | HELD_WIDE | {"ragged_dot_general"}) - OWN_SUMS


@dataclass(frozen=True)
class Policy:
    """How `with_policy` changes a function. What is None is left as it was written.

    Attributes:
      compute: the dtype of the factors of matrix products and convolutions. Float8 factors
        get a scale for each tensor. It may also be one of the simulated formats "tf32", "mxfp8",
        "mxfp4", "nvfp4" and "int8".
      accumulate: the least that sums are added in: a dtype, "doubledouble" or "exact".
      scope: the name of the `jax.named_scope` to keep to, or a path of them such as "a/b".
    """

    compute: Any = None
    accumulate: Any = None
    scope: str | None = None

    def __post_init__(self) -> None:
        if self.compute is not None:
            object.__setattr__(self, "compute", compute_format(self.compute, "compute").name)
        if self.accumulate is not None:
            object.__setattr__(self, "accumulate", accumulator_name(self.accumulate))
        if self.scope is not None and not (isinstance(self.scope, str) and self.scope.strip("/")):
            raise ValueError(f"scope must be the name of a jax.named_scope, not {self.scope!r}.")

    def explain(self, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
        """What this policy changes in `fun(*args, **kwargs)`, by line. Nothing is run."""
        shape, values = ArgumentSplitter(fun).split(args, kwargs)
        arithmetic = PerSite(_Policies((self,)))
        jaxpr = _compat.without_dead_code(jax.make_jaxpr(shape.flat(fun))(*values))
        sites = list(sites_of(arithmetic.prepare(jaxpr)))
        treated = ((site, arithmetic.treatment(site)) for site in sites)
        changes = [(site, _describe(site, t)) for site, t in treated if t not in (KEEP, PINNED)]
        if self.accumulate == EXACT:
            left = (
                s
                for s in sites
                if is_out_of_reach(s) and (not self.scope or s.is_in_scope(self.scope))
            )
            changes += [(s, f"{s.name} is left as it is, and may depend on shapes") for s in left]
        return _by_line(changes) or "The policy changes nothing."


@dataclass(frozen=True)
class _Policies(Treatments):
    policies: tuple[Policy, ...]  # innermost first

    is_policy = True

    def of(self, site: Site, base: Arithmetic) -> Treatment:
        if not (site.out_avals and has_float_dtype(site.out_avals[0])):
            return KEEP
        active = [p for p in self.policies if p.scope is None or site.is_in_scope(p.scope)]
        compute = next((compute_format(p.compute, "compute") for p in active if p.compute), None)
        accumulator = next((p.accumulate for p in active if p.accumulate), None)
        if site.name not in _SUMS:
            is_pinned = accumulator == EXACT and base == Plain() and needs_pinning(site)
            return PINNED if is_pinned else KEEP
        if compute is not None and can_narrow_product(site, compute):
            wider = accumulator and widens(accumulator, FLOAT32)
            return Treatment(Action.NARROW, accumulator=wider, dtype=compute)
        held = base.format(site.out_avals[0].dtype).dtype
        wider = accumulator and widens(accumulator, own_accumulator(site, held))
        return adding_in(wider, is_policy=True)

    def prepare(self, jaxpr: Any) -> Any:
        scope = self.policies[0].scope
        if scope and not any(site.is_in_scope(scope) for site in sites_of(jaxpr)):
            found = sorted({name for site in sites_of(jaxpr) for name in site.scopes})
            message = f"The policy changes nothing: the function has no scope {scope!r}."
            warnings.warn(f"{message} The choices are {found}.", stacklevel=1)
        return jaxpr

    def factor_dtype(self) -> np.dtype | None:
        formats = [compute_format(p.compute, "compute") for p in self.policies if p.compute]
        return formats[0] if len(set(formats)) == 1 and isinstance(formats[0], np.dtype) else None

    def within(self, outer: "_Policies") -> Treatments:
        return _Policies(self.policies + outer.policies)


def _describe(site: Site, change: Treatment) -> str:
    accumulator = change.accumulator or "float32"
    is_exact = accumulator == EXACT and site.name in EXACT_SUMS
    names = {EXACT: "float64 or wider", PAIRS: "pairs"}
    adds = "adds exactly" if is_exact else f"adds in {names.get(accumulator, accumulator)}"
    if change.dtype is None:
        return f"{site.name} {adds}"
    if isinstance(change.dtype, Simulated):
        return f"{site.name} takes simulated {change.dtype}, {adds}"
    return f"{site.name} takes {'scaled ' * (change.dtype.itemsize == 1)}{change.dtype}, {adds}"


def _by_line(remarks: Iterable[tuple[Site, str]]) -> str:
    lines: dict[tuple[str, int], Counter[str]] = {}
    for site, remark in remarks:
        frame = site.user_frame()
        where = (frame.file_name, frame.start_line) if frame else ("<unknown>", 0)
        lines.setdefault(where, Counter())[remark + " (backward)" * site.is_backward] += 1
    text = []
    for (file, line), counts in sorted(lines.items()):
        text.append(f"{Path(file).name}:{line}  {linecache.getline(file, line).strip()}")
        text += [f"    {remark}" + f", {n} times" * (n > 1) for remark, n in counts.items()]
    return "\n".join(printable(line.rstrip()) for line in text)


def with_policy(
    fun: Callable[..., Any] | None = None,
    policy: Policy | None = None,
    *,
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Callable[..., Any]:
    """`fun` and its derivatives under `policy`. Its arguments and results keep their dtypes.

    Args:
      fun: any function that `jax.jit` accepts. Without it, the result is a decorator.
      policy: a `Policy`.
      static_argnums, static_argnames: as in `jax.jit`.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a lastbit.Policy, not {policy!r}.")
    statics = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if fun is None:
        return functools.partial(with_policy, policy=policy, **statics)  # type: ignore[arg-type]
    staged = extend(fun, PerSite(_Policies((policy,))), None, static_argnums, static_argnames)
    return keeping_tails(staged, static_argnames, static_argnums)
