"""Which sites feed which, through moves, loops and branches."""

from collections.abc import Callable, Iterable, Iterator

from lastbit._engine.blocks import Block, Kind, Node
from lastbit._engine.graph import Graph

Sites = frozenset[int]
_NONE: Sites = frozenset()


class Dataflow:
    """Fills in each node's `sources`. A moved float depends on the floats, not on their indices."""

    def __init__(self, graph: Graph, inputs: int) -> None:
        self.operands: list[list[Sites]] = [[] for _ in graph.nodes]
        self.tests: dict[Node, Sites] = {}  # the sites that decide whether each while loop goes on
        self.states: Sites = _NONE  # the sites whose results a loop carries
        given = [frozenset([-1 - i]) for i in range(inputs)]
        self.given: list[list[Sites]] = [[] for _ in graph.nodes]  # the arguments in each operand
        self.outputs = list(map(_made, self._follow(graph.block, given)))
        self.arguments = [_NONE.union(*each) for each in self.given]
        self.readers: list[set[int]] = [set() for _ in graph.nodes]
        for site in range(len(graph.nodes)):
            for source in self.sources(site):
                self.readers[source].add(site)

    def _follow(self, block: Block, inputs: list[Sites]) -> list[Sites]:
        slots = inputs + [_NONE] * (len(block.slots) - len(inputs))
        for node in block.nodes:
            given = [slots[slot] for slot in node.inputs]
            node.sources[:] = map(_made, given)  # in place, since its tiles share the list
            if node.number >= 0:
                self.operands[node.number] = node.sources
                self.given[node.number] = [frozenset(-1 - i for i in s if i < 0) for s in given]
            for slot, sites in zip(node.outputs, self._through(node, given), strict=True):
                slots[slot] = sites
        return [slots[slot] for slot in block.outputs]

    def _through(self, node: Node, given: list[Sites]) -> list[Sites]:
        if node.kind is Kind.COMPUTE:
            return [frozenset([node.number])] * len(node.outputs)
        if node.kind is Kind.MOVE:
            dtypes = {getattr(aval, "dtype", None) for aval in node.site.out_avals}
            rows = zip(given, node.site.in_avals, strict=True)
            moved = [s for s, aval in rows if not any(node.floats) or aval.dtype in dtypes]
            return [moved[0] if len(moved) == 1 else _NONE.union(*moved)] * len(node.outputs)
        own = frozenset([node.number]) if node.number >= 0 else _NONE
        if not (loop := node.loop):
            each = [self._follow(branch, given[1:]) for branch in node.branches]
            rows = zip(node.floats, *each, strict=True)
            return [own.union(*sets, _NONE if is_float else given[0]) for is_float, *sets in rows]
        carry = slice(loop.constants, loop.constants + loop.carried)
        while True:
            results = self._follow(loop.body, given)
            grown = list(map(frozenset.union, given[carry], results))
            if grown == given[carry]:
                break
            given = [*given[: carry.start], *grown, *given[carry.stop :]]
        self.states |= _made(_NONE.union(*results[: loop.carried]))
        if loop.test:
            self.tests[node] = _made(self._follow(loop.test, given)[0])
        return [own | sites for sites in (*grown, *results[loop.carried :])]

    def sources(self, site: int) -> Sites:
        return _NONE.union(*self.operands[site])

    def upstream(self, sites: Iterable[int]) -> Iterator[int]:
        """The sites that feed `sites`, nearest first."""
        return spread(sites, self.sources)

    def downstream(self, sites: Iterable[int]) -> Iterator[int]:
        return spread(sites, self.readers.__getitem__)


def _made(sites: Sites) -> Sites:
    """Without the arguments, which have negative numbers."""
    return frozenset(site for site in sites if site >= 0)


def spread(start: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> Iterator[int]:
    """A breadth-first search. It yields a site of `start` only if a cycle leads back to it."""
    seen: set[int] = set()
    front = set(start)
    while front := {other for site in front for other in neighbours(site)} - seen:
        seen |= front
        yield from sorted(front, reverse=True)
