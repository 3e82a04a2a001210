"""Primitives that only move data, and so run on the stored words."""

from collections.abc import Sequence

from jax import lax

from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.mixing import joined, settled
from lastbit._interpreter.sites import Site
from lastbit._words import Words, order
from lastbit._words.container import move

MOVES = frozenset(
    """
    broadcast_in_dim broadcast_to concatenate dynamic_slice dynamic_update_slice pad reshape rev
    slice split squeeze stack tile transpose unstack sharding_constraint layout_constraint
    all_gather all_gather_invariant all_to_all ppermute pbroadcast
    """.split()
)
# Sharding types and varying axes are gone by the time a program is lowered.
IDENTITIES = frozenset(
    """
    copy name stop_gradient stage reshard relayout pvary preduced device_put
    reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
    """.split()
)


def moves(site: Site) -> bool:
    is_overwrite = site.name == "scatter" and site.params["update_jaxpr"] is None
    return site.name in MOVES or site.name in ("gather", "select_n") or is_overwrite


def move_words(call: Call, **changes: object) -> Sequence[Value]:
    """Run a primitive whose floats share one dtype, once for each array that stores them."""
    operands = joined(settled(call.arithmetic, call.operands, call.site.in_avals))
    floats = [x for x in operands if isinstance(x, Words)]

    def on_leaves(*leaves: object) -> list[Value]:
        remaining = iter(leaves)
        arrays = [next(remaining) if isinstance(x, Words) else x for x in operands]
        return call.bind(*arrays, **changes)

    results: list[Value] = move(on_leaves, *floats)
    return results


def gather(call: Call) -> Sequence[Value]:
    operand, indices = call.operands
    if len(operand.parts) == 1 or call.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return move_words(call)
    # The fill value belongs to the head alone.
    (result,) = move_words(call, fill_value=0)
    (inside,) = call.bind(lax.full(operand.shape, True), indices, fill_value=False)
    fill = call.arithmetic.constant(call.params["fill_value"], call.site.out_avals[0])
    return [order.where(inside, *joined([result, fill]))]


def select(call: Call) -> Sequence[Value]:
    which, *cases = call.operands
    return [order.select(which, joined(cases))]
