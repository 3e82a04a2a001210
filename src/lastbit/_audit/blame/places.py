"""What is known of a program's sites before it runs: their lines, scopes and dtypes."""

import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lastbit._arithmetics.accumulating import MATRIX_PRODUCTS
from lastbit._arithmetics.rules.casts import CAST_NAME
from lastbit._audit.blame.scopes import is_module_frame, scopes_of, shared_depth
from lastbit._audit.locations import locate, location_of
from lastbit._engine.blocks import Node
from lastbit._engine.kernels import own_arithmetic
from lastbit._engine.subject import Subject
from lastbit._formats import FLOAT32, FLOAT64, precision, real_dtype
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.mixing import narrow_dtype
from lastbit._interpreter.sites import Site, is_library_file, work
from lastbit._interpreter.walk import TRANSFORMED
from lastbit._report.findings import Location

CASTS = frozenset({"convert_element_type", "reduce_precision", CAST_NAME})


class _Frame(NamedTuple):
    file_name: str
    function_name: str
    start_line: int
    start_column: int | None
    end_line: int | None
    end_column: int | None


def dtype_of(site: Site) -> np.dtype:
    """The real dtype that `site` rounds to, under any policy or plan around it."""
    own = own_arithmetic(site)
    if (narrow := narrow_dtype(own, site)) is not None:
        return narrow
    floats = (aval.dtype for aval in site.out_avals + site.in_avals if has_float_dtype(aval))
    return own.format(real_dtype(next(floats, FLOAT32))).dtype


def working_dtype(nodes: list[Node]) -> np.dtype:
    """The narrowest dtype in which, or in narrower ones, most of the work is done."""
    done: dict[np.dtype, float] = defaultdict(float)
    for node in nodes:
        site, dtype = node.site, dtype_of(node.site)
        if site.name in MATRIX_PRODUCTS and not any(s.name == TRANSFORMED for s in site.callers()):
            # A product with narrow factors and a wide result is narrow work.
            factors = [real_dtype(a.dtype) for a in site.in_avals if has_float_dtype(a)]
            dtype = max(factors, key=lambda d: d.itemsize, default=dtype)
        if site.name not in CASTS and not node.blocks:
            done[dtype] += node.runs * work(site, once=True, per_byte=0)
    so_far = 0.0
    for dtype in sorted(done, key=precision):
        if 2 * (so_far := so_far + done[dtype]) > sum(done.values()):
            return dtype
    return FLOAT64


class Places:
    """Each list has an item for each site that computes."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.nodes, self.flow = subject, subject.graph.nodes, subject.flow
        location = functools.cache(location_of)
        stacks = [_stack(node.site) for node in self.nodes]
        shared = shared_depth([node.site for node in self.nodes], stacks)
        self._stacks = [stack[shared:] for stack in stacks]
        self.locations: list[Location] = []
        for node, stack in zip(self.nodes, stacks, strict=True):
            own = [frame for frame in stack if not is_library_file(frame.file_name)]
            self.locations.append(location(own[-1]) if own else locate(node.site))
        self.backward = [node.site.is_backward for node in self.nodes]
        paths = scopes_of([node.site for node in self.nodes], self._stacks)
        self.scopes = ["/".join(path) for path in paths]

    def stack(self, number: int) -> tuple[Location, ...]:
        own = [location_of(f) for f in self._stacks[number] if not is_library_file(f.file_name)]
        return tuple(own) or (self.locations[number],)


def _stack(site: Site) -> tuple[_Frame, ...]:
    """The user's frames and those of a library's layers, outermost first."""
    kept = (f for f in site.frames() if not is_library_file(f.file_name) or is_module_frame(f))
    frames = [_Frame(*(getattr(f, name) for name in _Frame._fields)) for f in kept]
    # The traceback of a backward site repeats the frames of the call around it.
    return tuple(dict.fromkeys(reversed(frames)))
