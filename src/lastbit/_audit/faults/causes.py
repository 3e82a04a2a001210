"""Why a site made a NaN or an infinity, by the values that it met, and what mends that."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from lastbit import _compat
from lastbit._audit.blame.places import dtype_of
from lastbit._audit.faults import eigenvalues
from lastbit._audit.faults.inquiry import Inquiry
from lastbit._audit.locations import library_frames, locate
from lastbit._engine.blocks import Kind, Node
from lastbit._engine.expressions import ancestors, literal, maker, maker_name
from lastbit._engine.origins import Scene
from lastbit._engine.patches import Edit, Patch
from lastbit._engine.shards import to_host
from lastbit._formats import precision
from lastbit._interpreter.sites import sites_of
from lastbit._interpreter.walk import CALLBACKS
from lastbit._reference.doubts import way_out_of_range

_ROOTS = frozenset({"sqrt", "cbrt", "pow"})
_ARCS = frozenset({"acos", "asin"})
_LOGARITHMS = frozenset({"log", "log2", "log1p"})
_STEEP = _ROOTS | _ARCS | _LOGARITHMS | {"acosh", "atanh", "atan2"}
_DIVIDES = frozenset({"div", "rem", "rsqrt", "integer_pow", "pow"})
_OVERFLOW = frozenset(
    """
    add add_any conv_general_dilated convert_element_type cosh cumprod cumsum div dot_general exp
    exp2 expm1 fft integer_pow ldexp mul polynomial pow psum psum_invariant reduce_precision
    reduce_prod reduce_sum reduce_window_sum scatter-add sinh square sub
    """.split()
) | {"fitted gamma", "fitted erfcx"}
_LOWER_EDGES = {"sqrt": 0, "rsqrt": 0, "pow": 0, "log": 0, "log2": 0, "log1p": -1, "acosh": 1}
_SCALES = frozenset({"mul", "div", "neg", "convert_element_type", "add_any", "reduce_sum"})
_GUARD = (
    "ok = s > 0; jnp.where(ok, jnp.sqrt(jnp.where(ok, s, 1)), 0). Both are needed, since a where "
    "after the root leaves the NaN in the gradient."
)


@dataclass(frozen=True)
class Cause:
    """`patches` follow the advice, unless they only serve to go on to the next NaN.

    A cause `is_specific` if it says more than that a value was too large or outside a domain.
    """

    node: Node
    detail: str
    advice: str
    patches: tuple[Patch, ...]
    kind: str = "nan"
    follows_advice: bool = True
    is_specific: bool = True


class Incident:
    """The `root` made a value that is not finite, and the `last` made what reached the result."""

    def __init__(
        self, inquiry: Inquiry, root: Node | None, last: Node, scenes: Mapping[int, Scene]
    ) -> None:
        self._inquiry, self.root, self.last = inquiry, root or last, last
        self._is_given = root is None  # with an argument
        unseen = Scene([], math.nan, None)
        self.scene, self._last_scene = (scenes.get(n.index, unseen) for n in (self.root, last))
        self._name, self._dtype = self.root.site.name, dtype_of(self.root.site)
        self._solves = self.root.site.label in ("solve", "triangular_solve")
        self._numbers = [x for x in self.scene.operands if isinstance(x, float | complex)]

    def _patches(self, node: Node, edit: Edit, amount: float) -> tuple[Patch, ...]:
        """For each run of the node's line, as in each layer of a model."""
        alike = (n for n in self._inquiry.graph.all_nodes if n.site.name == node.site.name)
        frame, is_backward = _own_frame(node), node.site.is_backward
        return tuple(
            Patch(n.index, edit, amount)
            for n in alike
            if n is node or (_own_frame(n) == frame and n.site.is_backward == is_backward)
        )

    @property
    def _is_constant(self) -> bool:
        """Whether the root only placed a value that the program holds."""
        if self._is_given or self.root.kind is Kind.MOVE:
            return True
        return not all(map(np.isfinite, self._numbers))

    @property
    def is_exact(self) -> bool:
        """Whether the root gave an infinity that is right, as a mask's and `log(0)` are."""
        if self._is_constant:
            return self._is_given or not np.isnan(self.scene.result)
        if np.isnan(self.scene.result) or self.slope_of or self._solves:
            return False
        if self._is_pole:
            return _compat.is_in_scipy(self.root.site.all_frames())
        return (_compat.rule_name(self.root.site.equation) or self._name) not in _OVERFLOW

    @property
    def _is_pole(self) -> bool:
        divisor = self._numbers[self._name in ("div", "rem") :][:1]
        return self._name in _DIVIDES and divisor == [0]

    @functools.cached_property
    def slope_of(self) -> str:
        """The steep function of whose derivative the root is a step, if any."""
        site, root = self.root.site, self.root
        if not any(_compat.is_differentiated(s.equation) for s in (site, *site.callers())):
            return ""
        if self._name == "div" and literal(root, 0) == 0.5 and maker_name(root, 1) == "sqrt":
            return "sqrt"
        frame = _own_frame(root)
        written = sites_of(self._inquiry.case.places.subject.written.jaxpr)
        steep = (s for s in written if s.name in _STEEP - {"sqrt"})
        first = next((s for s in steep if next(s.frames(), None) == frame), None)
        is_slope = first and first.equation is not site.equation and self._name in _DIVIDES
        return first.name if first and is_slope else ""

    @functools.cached_property
    def discarding(self) -> Node | None:
        """The `where` whose zero cotangent met the value."""
        if not self.last.site.is_backward or self.last.site.name not in ("mul", "div"):
            return None
        zeros = [self.last.makers[i] for i, x in enumerate(self._last_scene.operands) if x == 0]
        passes = lambda n: n.kind is Kind.MOVE or n.site.name in _SCALES  # noqa: E731
        found = (n for n in ancestors(zeros, 16, passes) if n.site.name == "select_n")
        written = (n for n in found if _compat.is_a_where(n.site.caller and n.site.caller.equation))
        own = _own_frame(self.root)
        return next((n for n in written if n.site.is_backward and _own_frame(n) != own), None)

    def cause(self) -> Cause:
        known = self._masked_softmax() or eigenvalue_cause(self) or self._matrix()
        if known or not (where := self.discarding):
            return known or self._plain_cause()
        name = self.slope_of or self.root.site.label
        what = f"The slope of `{name}`" if self.slope_of else f"`{name}`"
        node, what = self.root, f"{what} gives {self.scene.result}"
        if self._is_constant:  # a mask, which is right where it stands
            node, what = self.last, "This line computes with an infinity or a NaN"
        detail = (
            f"{what} in a branch that the `where` on line "
            f"{locate(where.site).line} discards. The backward pass multiplies that branch by "
            "zero, and the product is NaN."
        )
        advice = (
            "Mask the argument too, so that the discarded branch stays finite: "
            "jnp.where(keep, f(jnp.where(keep, x, safe)), other), where f is harmless at safe."
        )
        fill = 0.0 if node.site.is_backward else 1.0
        return Cause(node, detail, advice, self._patches(node, Edit.FILL, fill))

    def _plain_cause(self) -> Cause:
        if self.is_exact:
            return self._from_an_infinity()
        if self._is_constant:
            return self._written()
        cause = self._slope() or self._pole() or self._overflow() or self._domain()
        if self.last is self.root or self.last.site.is_backward:
            return cause
        line = locate(self.last.site).line
        then = f"`{self.last.site.label}` on line {line} then gives NaN."
        if np.isnan(self.scene.result):
            then = f"Multiplying that by zero on line {line} does not remove it."
        return replace(cause, detail=f"{cause.detail} {then}")

    def _zeros(self) -> list[float]:
        return [x for x in self._last_scene.operands if isinstance(x, float)]

    def _masked_softmax(self) -> Cause | None:
        last, root = self.last, self.root
        if last.site.name == "sub" and self._last_scene.operands == [-math.inf] * 2:
            is_softmax = "reduce_max" in {n.site.name for n in ancestors([last.makers[1]], 4)}
            node = last
        else:
            total = maker(root, 1) if self._name == "div" and self._is_pole else None
            terms = ancestors([total], 4) if total and total.site.name == "reduce_sum" else ()
            is_softmax, node = "exp" in {n.site.name for n in terms}, root
        if not is_softmax:
            return None
        return Cause(
            node,
            "A row of this softmax or logsumexp is fully masked. Its weights are all zero, so they "
            "cannot be scaled to add up to 1.",
            "Mask the scores with jnp.finfo(dtype).min in place of -inf, and then set the fully "
            "masked rows to zero. Or leave one entry of each row unmasked.",
            self._patches(node, Edit.FILL_NANS if node.site.name == "sub" else Edit.FILL, 0.0),
        )

    def _matrix(self) -> Cause | None:
        if not (self._solves or self._name == "cholesky") or not self.scene.operands:
            return None
        matrix = to_host(self.scene.operands[0]).astype(complex)
        unit, size = 2.0 ** -precision(self._dtype), float(np.abs(matrix).max())
        if self._solves:
            factors = (n for n in ancestors([self.root.makers[0]], 6) if n.site.name == "lu")
            shift = _power_of_ten(math.sqrt(unit) * (size or 1))
            return Cause(
                self.root,
                f"The matrix is singular in {self._dtype}, so solving with it divides by zero.",
                f"Add a small multiple of the identity to the matrix, such as {shift:.0e}. If it "
                "is singular by nature, use jnp.linalg.lstsq or pinv.",
                self._patches(next(factors, self.root), Edit.JITTER, shift),
            )
        values = np.linalg.eigvalsh(matrix)
        least, most = float(values.min()), float(np.abs(values).max())
        detail = f"Its eigenvalues run from {least:.2g} to {values.max():.2g}."
        jitter = _power_of_ten(2 * max(-least, 0) + 4 * unit * (most or 1))
        patches = self._patches(self.root, Edit.JITTER, jitter)
        if -least > math.sqrt(unit) * most:
            return Cause(
                self.root,
                f"The matrix is not positive definite, so `cholesky` returns NaN. {detail}",
                "That is far more than rounding, so no width helps. Build the matrix so that it "
                "must be positive definite, as A @ A.T is, or use jnp.linalg.solve.",
                patches,
                follows_advice=False,
            )
        return Cause(
            self.root,
            f"The matrix is not positive definite in {self._dtype}, so `cholesky` returns NaN. "
            f"{detail}",
            f"Use more jitter: add {jitter:.0e} to the diagonal.",
            patches,
        )

    def _from_an_infinity(self) -> Cause:
        last, line = self.last, locate(self.root.site).line
        source = "comes in with an argument" if self._is_given else f"comes from line {line}"
        advice = "Handle the infinite elements with a where before this line."
        if 0 not in self._zeros():
            what = f"`{last.site.label}` gives NaN for an infinity"
        elif self._name in _LOGARITHMS and not self._is_given:
            what, source = "Zero times an infinity is NaN", f"is the log(0) on line {line}"
            advice = "Use jax.scipy.special.xlogy(x, y) for x * log(y), which is 0 where x is."
        else:
            what = "Zero times an infinity is NaN"
            advice = "Select with jnp.where in place of multiplying by a mask."
        patches = self._patches(last, Edit.FILL_NANS, 0.0)
        return Cause(last, f"{what}. The infinity {source}.", advice, patches, is_specific=False)

    def _written(self) -> Cause:
        root, library = self.root, library_frames(self.root.site)
        patches = self._patches(root, Edit.FILL_NANS, 0.0)
        if self._name == "gather" and self.scene.operands:
            indices, shape = to_host(self.scene.operands[1]), root.site.in_avals[0].shape
            return Cause(
                root,
                "An index is out of bounds, and JAX chooses to return NaN for it. The indices run "
                f"from {indices.min()} to {indices.max()}, in an array of shape {shape}.",
                "Keep the indices in range. Replace a padding index before the lookup, or pass "
                'mode="fill" with fill_value=0.',
                patches,
            )
        if library:
            function = library[-1].function.replace(".<locals>", "")
            detail = f"`{function}` chooses to return NaN for these arguments."
            advice = (
                "The arguments are outside its domain, or its method failed. The line inside the "
                "library shows the condition: check for that before the call."
            )
        else:
            detail = "This line writes a NaN itself, and that NaN reaches the result."
            advice = "If it marks missing values, return a mask beside a finite value instead."
        return Cause(root, detail, advice, patches, follows_advice=not library)

    def _slope(self) -> Cause | None:
        if not (name := self.slope_of):
            return None
        is_outside = name in _ARCS | _ROOTS | {"acosh"} and np.isnan(self.scene.result)
        library = library_frames(self.root.site)
        functions = [frame.function for frame in library]
        detail = f"The slope of `{name}` is infinite at the edge of its domain, which is reached."
        advice = f"Keep the argument of `{name}` off the edge, with a clip before it."
        if is_outside:
            detail = f"The argument of `{name}` is outside its domain, where it has no slope."
        if name in _ARCS:
            advice = (
                f"Clip the argument to 1 - {jnp.finfo(self._dtype).eps:.1e} in size, or get the "
                "angle from jnp.arctan2 of the sine and the cosine."
            )
        elif name == "sqrt" and (self._is_norm() or any("norm" in f for f in functions)):
            detail = (
                "The derivative of a norm at zero is 0/0: the slope of its root is infinite there, "
                "and the backward pass multiplies that by zero."
            )
            advice = f"Use a guarded norm. With s as the sum of squares: {_GUARD}"
        elif name in _ROOTS and not is_outside:
            detail = f"The slope of `{name}` at zero is infinite."
            advice = f"Guard the root, or add an epsilon under it. A guarded root of s is: {_GUARD}"
        elif name == "atan2":
            detail = "The derivative of `atan2` at (0, 0) is 0/0."
            advice = "Replace that point by (0, 1) with a where, before the call."
        if inside := next((f for f in library if "jax" not in Path(f.file).parts), None):
            option = (
                "eps_root" if "optax" in Path(inside.file).parts else "an epsilon, if it takes one"
            )
            advice = f"The line is inside a library: pass it {option}. In your own code, {advice[0].lower()}{advice[1:]}"
        return Cause(self.root, detail, advice, self._patches(self.root, Edit.FILL, 0.0))

    def _is_norm(self) -> bool:
        root = maker(self.root, 1)
        return root is not None and maker_name(root) in ("reduce_sum", "dot_general")

    def _pole(self) -> Cause | None:
        if not self._is_pole:
            return None
        what = f"`{self._name}` divides by zero."
        if self.root.site.is_backward:
            what = "The derivative of this line divides by zero."
        elif self._name == "div":
            what = f"This line divides {self._numbers[0]:.6g} by zero."
        return Cause(
            self.root,
            what,
            "Guard the divisor before it is used, as with jnp.where(d == 0, 1, d), or add an "
            f"epsilon that {self._dtype} can hold.",
            self._patches(self.root, Edit.FILL, 0.0),
            is_specific=False,
        )

    def _overflow(self) -> Cause | None:
        is_sum = not self._numbers and self._name in _OVERFLOW  # whose terms may cancel to NaN
        if np.isnan(self.scene.result) and not is_sum:
            return None
        largest = float(jnp.finfo(self._dtype).max)
        return Cause(
            self.root,
            f"`{self.root.site.label}` passes {self._dtype}'s largest value, {largest:.5g}.",
            way_out_of_range(self.root.site),
            self._patches(self.root, Edit.FILL, 1.0),
            "overflow",
            follows_advice=False,
            is_specific=False,
        )

    def _domain(self) -> Cause:
        name, root, info = self.root.site.label, self.root, jnp.finfo(self._dtype)
        given = " and ".join(f"{x:.9g}" for x in self._numbers) or "its operands"
        detail = f"`{name}` of {given} is NaN, because that is outside its domain."
        patches, advice = (
            self._patches(root, Edit.FILL, 0.0),
            "Check the operands before this line.",
        )
        if name in CALLBACKS:
            detail, advice = (
                "The callback returns NaN.",
                "Look for its source in the host function.",
            )
        elif name in _LOWER_EDGES:
            edge = _LOWER_EDGES[name]
            least = edge + float(info.eps if edge else info.tiny)
            patches = self._patches(root, Edit.AT_LEAST, least)
            advice = f"Clip the operand to at least {least:.{9 if edge else 3}g}."
        elif name in _ARCS | {"atanh", "erf_inv"}:
            patches = self._patches(root, Edit.WITHIN, 1 - float(info.eps))
            advice = f"Clip the operand to 1 - {info.eps:.1e} in size."
        if clips := patches[0].edit is not Edit.FILL:
            advice += " If it is far outside, find the line that should have kept it inside."
        return Cause(root, detail, advice, patches, follows_advice=clips, is_specific=False)


def eigenvalue_cause(incident: Incident) -> Cause | None:
    if decomposition := eigenvalues.divided_by_gaps(incident.root):
        return Cause(decomposition, "", "", (Patch(incident.root.index, Edit.FILL, 0.0),))
    return None


def _own_frame(node: Node) -> object:
    """The innermost frame outside JAX, which a slope shares with its function."""
    return next(node.site.frames(), None)


def _power_of_ten(x: float) -> float:
    return 10.0 ** math.ceil(math.log10(x))
