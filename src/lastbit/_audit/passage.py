"""Which inputs of a program reach each of its outputs through certain primitives alone."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import jaxprs_in_params

from lastbit import _compat
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.sites import Site, propagate

Sources = frozenset[int]

_NONE: Sources = frozenset()
_MOVES = frozenset(
    "broadcast_in_dim copy device_put mesh_cast name pvary reshape reshard sharding_constraint "
    "squeeze stop_gradient transpose".split()
)
# The result of each is not finite wherever an operand is not.
_CONTAGIOUS = _MOVES | frozenset(
    "abs add add_any concatenate convert_element_type cos mul neg psum psum_invariant rev sin "
    "sqrt square sub".split()
)
_CALLS = frozenset(
    "checkpoint closed_call custom_jvp_call custom_vjp_call jit remat2 shard_map".split()
)


def moved(jaxpr: Any) -> list[Sources]:
    """For each output, the input that it merely hands back, if it does."""
    return _Passage(_MOVES).of(jaxpr)


def infecting(jaxpr: Any) -> list[Sources]:
    """For each output, the inputs that cannot hold a NaN or an infinity unless it does too."""
    return _Passage(_CONTAGIOUS).of(jaxpr)


class _Passage:
    """It errs only by leaving a source out."""

    def __init__(self, primitives: frozenset[str]) -> None:
        self._primitives = primitives

    def of(self, jaxpr: Any) -> list[Sources]:
        bare = _compat.closed(jaxpr).jaxpr
        facts = [frozenset({i}) for i in range(len(bare.invars))]
        return propagate(bare, facts, self._through, _NONE)

    def _through(self, site: Site, given: list[Sources]) -> Sequence[Sources]:
        count = len(site.out_avals)
        if not any(given):
            return [_NONE] * count
        if site.name == "select_n":
            return [frozenset.intersection(*given[1:])]
        return [
            _NONE.union(*(given[i] for i in operands)) if has_float_dtype(aval) else _NONE
            for aval, operands in zip(site.out_avals, self._operands(site, count), strict=True)
        ]

    def _operands(self, site: Site, count: int) -> Sequence[Sources]:
        """For each result of a site, the operands that pass to it."""
        name, params, operands = site.name, site.params, range(len(site.in_avals))
        if name in self._primitives:
            return [frozenset(operands)] if count == 1 else [frozenset({i}) for i in range(count)]
        if name == "div" and self._primitives is _CONTAGIOUS:
            return [frozenset({0})]
        if name in _CALLS:
            inner = _compat.closed(next(iter(jaxprs_in_params(params))))
            return self.of(inner) if len(inner.in_avals) == len(operands) else [_NONE] * count
        if name == "cond":
            branches = zip(*map(self.of, params["branches"]), strict=True)
            return [frozenset(i + 1 for i in frozenset.intersection(*each)) for each in branches]
        if name == "while":
            first, skipped = params["body_nconsts"], params["cond_nconsts"]
            body = enumerate(self.of(params["body_jaxpr"]), first)
            return [frozenset({i + skipped}) if i in sources else _NONE for i, sources in body]
        if name == "scan":
            constants, carried = _compat.scan_counts(params)
            scanned = frozenset(operands[constants + carried :])
            return [
                sources & ({constants + i} if i < carried else scanned)
                for i, sources in enumerate(self.of(params["jaxpr"]))
            ]
        return [_NONE] * count
