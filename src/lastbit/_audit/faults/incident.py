"""What is known of the place at which a NaN or an infinity was made."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lastbit import _compat
from lastbit._audit.blame.places import dtype_of
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._engine.blocks import Kind, Node
from lastbit._engine.expressions import ancestors, literal, maker_name
from lastbit._engine.origins import Origin, Scene
from lastbit._engine.patches import Edit, Patch
from lastbit._interpreter.sites import sites_of

ROOTS = frozenset({"sqrt", "cbrt", "pow"})
ARCS = frozenset({"acos", "asin"})
LOGARITHMS = frozenset({"log", "log2", "log1p"})
_STEEP = ROOTS | ARCS | LOGARITHMS | {"acosh", "atanh", "atan2"}
_DIVIDES = frozenset({"div", "rem", "rsqrt", "integer_pow", "pow"})
OVERFLOW = frozenset(
    """
    add add_any conv_general_dilated convert_element_type cosh cumprod cumsum div dot_general exp
    exp2 expm1 fft integer_pow ldexp mul polynomial pow psum psum_invariant reduce_precision
    reduce_prod reduce_sum reduce_window_sum scatter-add sinh square sub
    """.split()
) | {"fitted gamma", "fitted erfcx"}
_SCALES = frozenset({"mul", "div", "neg", "convert_element_type", "add_any", "reduce_sum"})


class Incident:
    """The `root` made a value that is not finite, and the `last` made what reached the result."""

    def __init__(self, inquiry: Inquiry, origin: Origin, scenes: Mapping[Any, Scene]) -> None:
        self._inquiry, nodes = inquiry, inquiry.graph.all_nodes
        self.is_given = origin.root >= len(nodes)  # with an argument
        self.last = nodes[origin.maker]
        self.root = self.last if self.is_given else nodes[origin.root]
        unseen = Scene([], math.nan if origin.began_as_nan else math.inf, None)
        self.scene, self.last_scene = (scenes.get(key, unseen) for key in origin.scenes)
        self.name, self.dtype = self.root.site.name, dtype_of(self.root.site)
        self.solves = self.root.site.label in ("solve", "triangular_solve")
        self.numbers = [x for x in self.scene.operands if isinstance(x, float | complex)]

    def patches(self, node: Node, edit: Edit, amount: float) -> tuple[Patch, ...]:
        """For each run of the node's line, as in each layer of a model."""
        alike = (n for n in self._inquiry.graph.all_nodes if n.site.name == node.site.name)
        frame, is_backward = node.site.own_frame, node.site.is_backward
        return tuple(
            Patch(n.index, edit, amount)
            for n in alike
            if n is node or (n.site.own_frame == frame and n.site.is_backward == is_backward)
        )

    @property
    def is_constant(self) -> bool:
        """Whether the root only placed a value that the program holds."""
        if self.is_given or self.root.kind is not Kind.COMPUTE:
            return True
        return not all(map(np.isfinite, self.numbers))

    @property
    def is_exact(self) -> bool:
        """Whether the root gave an infinity that is right, as a mask's and `log(0)` are."""
        if self.is_constant:
            return self.is_given or not np.isnan(self.scene.result)
        if np.isnan(self.scene.result) or self.slope_of or self.solves:
            return False
        if self.is_pole:
            return _compat.is_in_scipy(self.root.site.all_frames())
        function = _compat.rule_name(self.root.site.equation) or self.name
        return function not in OVERFLOW or (function == "fitted gamma" and self.numbers == [0])

    @property
    def is_pole(self) -> bool:
        divisor = self.numbers[self.name in ("div", "rem") :][:1]
        return self.name in _DIVIDES and divisor == [0]

    @functools.cached_property
    def slope_of(self) -> str:
        """The steep function of whose derivative the root is a step, if any."""
        site, root = self.root.site, self.root
        if not any(_compat.is_differentiated(s.equation) for s in (site, *site.callers())):
            return ""
        if self.name == "div" and literal(root, 0) == 0.5 and maker_name(root, 1) == "sqrt":
            return "sqrt"
        frame = root.site.own_frame
        written = sites_of(self._inquiry.case.places.subject.written.jaxpr)
        steep = (s for s in written if s.name in _STEEP - {"sqrt"})
        first = next((s for s in steep if s.own_frame == frame), None)
        is_slope = first and first.equation is not site.equation and self.name in _DIVIDES
        return first.name if first and is_slope else ""

    @functools.cached_property
    def discarding(self) -> Node | None:
        """The `where` whose zero cotangent met the value."""
        if not self.last.site.is_backward or self.last.site.name not in ("mul", "div"):
            return None
        zeros = [self.last.makers[i] for i, x in enumerate(self.last_scene.operands) if x == 0]
        passes = lambda n: n.kind is Kind.MOVE or n.site.name in _SCALES  # noqa: E731
        found = (n for n in ancestors(zeros, 16, passes) if n.site.name == "select_n")
        written = (n for n in found if _compat.is_a_where(n.site.caller and n.site.caller.equation))
        own = self.root.site.own_frame
        return next((n for n in written if n.site.is_backward and n.site.own_frame != own), None)
