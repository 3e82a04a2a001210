"""`Policy` and `with_policy`."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax

from lastbit import _compat
from lastbit._arithmetics.accumulating import EXACT, PAIRS, accumulator_name
from lastbit._arithmetics.policies import Change, Policed
from lastbit._arithmetics.rules.exact_sums import EXACT_SUMS
from lastbit._formats.names import compute_dtype
from lastbit._interpreter.arguments import ArgumentSplitter
from lastbit._interpreter.listing import by_line
from lastbit._interpreter.sites import Site, sites_of
from lastbit._transforms.number import keeping_tails
from lastbit._transforms.staging import extend


@dataclass(frozen=True)
class Policy:
    """How `with_policy` changes a function. What is None is left as it was written.

    Attributes:
      compute: the dtype of the factors of matrix products and convolutions. Float8 factors
        get a scale for each tensor.
      accumulate: the least that sums are added in: a dtype, "doubledouble" or "exact".
      scope: the name of the `jax.named_scope` to keep to, or a path of them such as "a/b".
    """

    compute: Any = None
    accumulate: Any = None
    scope: str | None = None

    def __post_init__(self) -> None:
        if self.compute is not None:
            object.__setattr__(self, "compute", compute_dtype(self.compute, "compute").name)
        if self.accumulate is not None:
            object.__setattr__(self, "accumulate", accumulator_name(self.accumulate))
        if self.scope is not None and not (isinstance(self.scope, str) and self.scope.strip("/")):
            raise ValueError(f"scope must be the name of a jax.named_scope, not {self.scope!r}.")

    def explain(self, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
        """What this policy changes in `fun(*args, **kwargs)`, by line. Nothing is run."""
        shape, values = ArgumentSplitter(fun).split(args, kwargs)
        arithmetic = Policed((self,))
        jaxpr = _compat.without_dead_code(jax.make_jaxpr(shape.flat(fun))(*values))
        sites = sites_of(arithmetic.prepare(jaxpr))
        changes = [(site, _describe(site, c)) for site in sites if (c := arithmetic.change(site))]
        return by_line(changes) or "The policy changes nothing."


def _describe(site: Site, change: Change) -> str:
    accumulator = change.accumulator or "float32"
    is_exact = accumulator == EXACT and site.name in EXACT_SUMS
    names = {EXACT: "float64 or wider", PAIRS: "pairs"}
    adds = "adds exactly" if is_exact else f"adds in {names.get(accumulator, accumulator)}"
    if change.compute is None:
        return f"{site.name} {adds}"
    return f"{site.name} takes {'scaled ' * (change.compute.itemsize == 1)}{change.compute}, {adds}"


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
    staged = extend(fun, Policed((policy,)), None, static_argnums, static_argnames)
    return keeping_tails(staged, static_argnames, static_argnums)
