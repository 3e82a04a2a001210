"""What the searches for faults share: one call, ways to run it again, and their findings' form."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lastbit._audit.blame.attribution import Case
from lastbit._audit.blame.places import dtype_of
from lastbit._audit.locations import library_frames, locate
from lastbit._engine.arrays import anywhere
from lastbit._engine.blocks import Node
from lastbit._engine.graph import Graph
from lastbit._engine.integers import low_of, true_of
from lastbit._engine.intervals import Survey
from lastbit._engine.kernels import Mode
from lastbit._engine.origins import is_finite
from lastbit._engine.patches import Patch
from lastbit._engine.replay import Replay
from lastbit._engine.shards import to_host
from lastbit._engine.values import terms_of
from lastbit._reference.measure import measure
from lastbit._reference.reference import Truth
from lastbit._reference.target import as_words
from lastbit._report.findings import NO_ELEMENT, Finding

Results = Sequence[Sequence[Any]]


@anywhere
def _differing(xp: Any, a: Any, b: Any) -> Any:
    return (a != b).sum()


@dataclass(frozen=True)
class Arguments:
    """The flat inputs as the user gave them, and a way to get their names."""

    given: Sequence[Any]
    names: Callable[[], Sequence[str]] | None


class Unmeant(NamedTuple):
    """Findings of a program that is not the one that was meant, and that one's results.

    The `digits_after` of each finding are those that the worst result has left.
    """

    findings: list[Finding]
    meant: Results | None = None


@dataclass(frozen=True)
class Inquiry:
    """Its `case` has all the results of the call."""

    case: Case
    truth: Truth
    arguments: Arguments

    @property
    def graph(self) -> Graph:
        return self.case.places.subject.graph

    @functools.cached_property
    def survey(self) -> Survey:
        return Survey(self.graph.block, self.case.arrays)

    @property
    def first_argument(self) -> int:
        """The inputs before it are the arrays that the function closed over."""
        return len(self.case.places.subject.constants)

    def name(self, position: int) -> str:
        """That of an input, or "" for an array that the function closed over."""
        if (i := position - self.first_argument) < 0:
            return ""
        return self.arguments.names()[i] if self.arguments.names else f"argument {i}"

    def reader(self, position: int) -> Node | None:
        """The first node that uses an input."""
        block = self.graph.block
        while node := next((node for node in block.nodes if position in node.inputs), None):
            if not node.loop:
                return node
            block, position = node.loop.body, node.inputs.index(position)
        return None

    def as_traced(self, patches: Sequence[Patch] = ()) -> Replay:
        modes = np.full(len(self.graph.nodes), Mode.TRACED, np.int8)
        return replace(Replay.fixed(1, modes), patches=tuple(patches))

    def exactly(self, patches: Sequence[Patch] = ()) -> Replay:
        return replace(Replay.reference(self.case.words), patches=tuple(patches))

    def digits(self, references: Results | None, values: Results | None = None) -> dict[int, float]:
        """Those of each float result, or of other `values`, against other references.

        They are normwise, since an element near a root is sensitive to any change of the inputs.
        """
        targets = self.case.targets
        if references is None:
            return dict.fromkeys(targets, 0.0)
        leaves = [
            replace(
                target.leaf,
                value=[terms_of(x)[0] for x in values[i]] if values else target.leaf.value,
                reference=list(map(as_words, references[i])),
            )
            for i, target in targets.items()
        ]
        outputs, _ = measure(leaves, elementwise=False)
        return {i: output.digits for i, output in zip(targets, outputs, strict=True)}

    def digits_left(self, meant: Results | None, cost: float, flips: float = 0.0) -> float | None:
        """Those against what was `meant`, if that is so many fewer than against the reference.

        A result that is no float has none, if more than the share `flips` of it differs.
        """
        if meant is None:
            return None
        targets, references = self.case.targets, self.truth.references
        for i, ((x, *_), (known, *_)) in enumerate(zip(meant, references, strict=True)):
            if i not in targets and isinstance(known.dtype, np.dtype) and known.dtype.kind in "biu":
                if to_host(_differing(true_of(x), known)) > flips * known.size:
                    return 0.0
        left = self.digits(meant).items()
        return min(
            (d for i, d in left if d <= targets[i].output._normwise_digits - cost), default=None
        )

    @staticmethod
    def is_finite(words: Sequence[Any]) -> bool:
        return all(is_finite(terms_of(low_of(x))[0]) for x in words)

    @staticmethod
    def has_nan(*arrays: Any) -> bool:
        return any(to_host(_differing(x, x)) for x in arrays)

    def finding(
        self, node: Node | None, kind: str, detail: str, advice: str, **fields: Any
    ) -> Finding:
        """Without a `node`, it is placed at the program's last one."""
        node = node or next(reversed(self.graph.all_nodes), None)
        places, site = self.case.places, node.site if node else None
        library = library_frames(site) if site else []
        blank = Finding(
            kind=kind,
            share=1.0,
            detail=detail,
            advice=advice,
            location=locate(site),
            library=library[0] if library else None,
            primitive=site.label if site else "",
            dtype=(dtype_of(site) if site else self.case.dtype).name,
            backward=bool(site and site.is_backward),
            digits_before=math.nan,
            digits_after=math.nan,
            operands=(),
            result=NO_ELEMENT,
            fed_by=(),
            scope=places.scope_of(node) if node else "",
            stack=places.stack_of(site) if site else (),
        )
        return replace(blank, **fields)
