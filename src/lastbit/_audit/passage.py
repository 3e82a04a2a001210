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

    def of(self, jaxpr: Any, given: Sequence[Sources] | None = None) -> list[Sources]:
        bare = _compat.closed(jaxpr).jaxpr
        given = given or [frozenset({i}) for i in range(len(bare.invars))]
        return propagate(bare, given, self._through, _NONE)

    def _through(self, site: Site, given: list[Sources]) -> Sequence[Sources]:
        passed = self._passed(site, given) if any(given) else None
        pairs = zip(site.out_avals, passed or [_NONE] * len(site.out_avals), strict=True)
        return [sources if has_float_dtype(aval) else _NONE for aval, sources in pairs]

    def _passed(self, site: Site, given: list[Sources]) -> Sequence[Sources] | None:
        name, params = site.name, site.params
        if name in self._primitives:
            return given if site.out_avals[1:] else [_NONE.union(*given)]
        if name == "div" and self._primitives is _CONTAGIOUS:
            return given[:1]
        if name == "select_n":
            return [frozenset.intersection(*given[1:])]
        if name in _CALLS:
            inner = _compat.closed(next(iter(jaxprs_in_params(params))))
            return self.of(inner, given) if len(inner.in_avals) == len(given) else None
        if name == "cond":
            branches = (self.of(branch, given[1:]) for branch in params["branches"])
            return [frozenset.intersection(*each) for each in zip(*branches, strict=True)]
        if name == "while":
            body = enumerate(self.of(params["body_jaxpr"]), params["body_nconsts"])
            return [given[params["cond_nconsts"] + i] if i in own else _NONE for i, own in body]
        if name == "scan":
            constants, carried = _compat.scan_counts(params)
            scanned = set(range(constants + carried, len(given)))
            return [
                _NONE.union(
                    *(given[j] for j in own & (scanned if i >= carried else {constants + i}))
                )
                for i, own in enumerate(self.of(params["jaxpr"]))
            ]
        return None
