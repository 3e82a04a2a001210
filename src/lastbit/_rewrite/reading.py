"""From a jaxpr to formulas. What is not elementwise arithmetic in one dtype becomes a leaf."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from lastbit import _compat
from lastbit._formats import is_complex
from lastbit._interpreter.arithmetic import has_float_dtype
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.literals import Number, exact_number
from lastbit._interpreter.sites import Site, sites_of
from lastbit._rewrite.formulas.expressions import PI, Expr, number
from lastbit._rewrite.formulas.operations import OPERATIONS

# For a site and the value of one of its constants, that constant in the user's own names, if any.
Namer = Callable[[Site, float], Expr | None]

_PRIMITIVES = {name: name for name in OPERATIONS} | {"logistic": "sigmoid", "add_any": "add"}
_FUNCTIONS = {"arccosh": "acosh"} | {
    x: x for x in "hypot log_ndtr log_sigmoid logaddexp ndtr softplus where xlogy".split()
}
_REDUCTIONS = {"reduce_sum": "sum", "reduce_prod": "prod", "reduce_max": "amax"}
_PICKS = frozenset("dynamic_slice gather slice squeeze take take_along_axis".split())
_READ = frozenset(
    """
    broadcast_in_dim convert_element_type custom_jvp_call integer_pow jit one_minus_square select_n
    square
    """.split()
).union(_PRIMITIVES, _REDUCTIONS)
_LOOPS = frozenset({"scan", "while", "cond"})


class Reduction(NamedTuple):
    """A leaf that is the "sum", "mean", "prod" or "amax" of a formula, or a "pick" from it."""

    op: str
    operand: Expr
    axes: tuple[int, ...] = ()
    keepdims: bool = False
    shape: tuple[int, ...] = ()  # of the operand

    @property
    def terms(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def broadcasts_back(self) -> bool:
        return self.keepdims or len(self.axes) == len(self.shape)


def constant_of(value: float) -> Expr:
    """The number that the user meant: 0.1 is a tenth, and `jnp.pi / 2` is half of pi."""
    for unit, size, most in ((number(1), 1.0, 1000), (PI, math.pi, 12)):
        simple = Fraction(value / size).limit_denominator(most)
        if abs(simple) < 1e6 and abs(float(simple) * size - value) <= math.ulp(value) * (
            unit is PI
        ):
            return simple.numerator * unit / simple.denominator
    return number(Fraction(repr(value)))


def function_of(site: Site) -> str:
    return (_compat.jax_function_name(site.equation) or "").strip("_")


def bodies_of(site: Site) -> list[Any]:
    """Those that the reading goes into. A function with its own derivative is kept whole."""
    if site.name in _LOOPS:
        return [_compat.closed(jaxpr) for jaxpr in _programs(site)]
    body = inlined_body(site.equation)
    if body is None or function_of(site) in _FUNCTIONS.keys() | _PICKS:
        return []
    if site.name.startswith("custom_"):
        return [body] * function_of(site).startswith("softmax")
    is_plain = not _compat.is_library_call(site.equation)
    return [body] * (is_plain or all(s.name in _READ for s in sites_of(body.jaxpr)))


def _programs(site: Site) -> Sequence[Any]:
    if site.name == "while":
        return [site.params["body_jaxpr"]]
    return site.params.get("branches") or [site.params.get("jaxpr", *jaxprs_in_params(site.params))]


def invariants_of(site: Site) -> slice:
    """The operands of a call or a loop that its body gets as they are, as its first inputs."""
    if site.name == "scan":
        return slice(_compat.scan_counts(site.params)[0])
    if site.name == "while":
        first = site.params["cond_nconsts"]
        return slice(first, first + site.params["body_nconsts"])
    return slice(site.name == "cond", None)


class Reading:
    """
    Attributes:
        values: by the key of the calling site and the variable.
        makers, readers: the sites that make each expression, and those that read it.
        roots: the expressions that something other than a formula reads.
    """

    def __init__(self, jaxpr: Any, namer: Namer) -> None:
        self.jaxpr, self._namer = jaxpr, namer
        self.values: dict[tuple[Any, Any], Expr] = {}
        self.avals: dict[Expr, Any] = {}
        self.makers: dict[Expr, list[Site]] = {}
        self.readers: dict[Expr, list[Site]] = {}
        self.reductions: dict[Expr, Reduction] = {}
        self.closed_over: dict[int, Expr] = {}  # by the id of the array
        self.roots: dict[Expr, None] = {}
        self._leaves: dict[Any, Expr] = {}
        self._scalars: dict[Expr, float] = {}
        self.arguments = [self._leaf(i, aval) for i, aval in enumerate(jaxpr.in_avals)]
        self.outputs = self._follow(jaxpr, self.arguments, None)
        self.roots |= dict.fromkeys(self.outputs)

    def _leaf(self, key: Any, aval: Any) -> Expr:
        leaf = self._leaves.setdefault(key, Expr("leaf", value=len(self._leaves)))
        self.avals.setdefault(leaf, aval)
        return leaf

    def value_of(self, variable: Any, site: Site) -> Expr | None:
        """In the call that holds `site`, or in one around it."""
        keys = [*(caller.key for caller in site.callers()), ()]
        return next(filter(None, (self.values.get((key, variable)) for key in keys)), None)

    def _constant(
        self, value: Any, aval: Any, site: Site | None, meant: Number | None = None
    ) -> Expr:
        written = float(meant.real) if meant else _compat.as_written(value)
        is_real = isinstance(aval.dtype, np.dtype) and not is_complex(aval.dtype)
        if (
            aval.shape
            or not is_real
            or aval.dtype == bool
            or not math.isfinite(held := float(np.real(value if written is None else written)))
        ):
            return self.closed_over.setdefault(id(value), self._leaf(("constant", id(value)), aval))
        exact = constant_of(held)
        return (self._namer(site, held) if site and exact.op == "number" else None) or exact

    def _closed_over(self, value: Any, aval: Any) -> Expr:
        leaf = self.closed_over.setdefault(id(value), self._leaf(("constant", id(value)), aval))
        if not aval.shape and has_float_dtype(aval) and not is_complex(aval.dtype):
            self._scalars[leaf] = float(value)
        return leaf

    def _named(self, x: Expr, site: Site | None) -> Expr:
        """A scalar that the function closes over, such as a layer's weight, may have a name."""
        return (self._namer(site, self._scalars[x]) if site and x in self._scalars else None) or x

    def _follow(self, jaxpr: Any, inputs: Sequence[Expr], caller: Site | None) -> list[Expr]:
        key, bare = caller.key if caller else (), jaxpr.jaxpr
        constants = [
            self._closed_over(x, v.aval) for x, v in zip(jaxpr.consts, bare.constvars, strict=True)
        ]
        given = zip([*bare.constvars, *bare.invars], [*constants, *inputs], strict=True)
        self.values |= {(key, variable): x for variable, x in given}

        def read(atom: Any, site: Site | None = None) -> Expr:
            if not isinstance(atom, Literal):
                return self._named(self.values[key, atom], site)
            return self._constant(
                atom.val, atom.aval, site, exact_number(site, atom) if site else None
            )

        sites = [Site(equation, caller) for equation in bare.eqns]
        reducing = {site.own_frame for site in sites if site.name in _REDUCTIONS}
        for site in sites:
            operands = [read(atom, site) for atom in site.equation.invars]
            results = self._results(site, operands, site.own_frame in reducing)
            for x in operands if not site.is_backward else ():
                self.readers.setdefault(x, []).append(site)
            for variable, x in zip(site.equation.outvars, results, strict=True):
                self.values[key, variable] = x
                if x not in operands or x in self.reductions:
                    self.avals[x] = (
                        variable.aval if x in self.reductions else self.avals.get(x, variable.aval)
                    )
                    self.makers.setdefault(x, []).append(site)
        return list(map(read, bare.outvars))

    def _results(self, site: Site, operands: list[Expr], is_reducing: bool) -> list[Expr]:
        bodies = bodies_of(site)
        if bodies and site.name not in _LOOPS:
            return self._follow(bodies[0], operands, site)
        if len(site.out_avals) == 1 and (x := self._expression(site, operands, is_reducing)):
            return [x]
        self.roots |= dict.fromkeys(operands if not site.is_backward else ())
        for n, body in enumerate(bodies):
            fixed = operands[invariants_of(site)]
            others = [
                self._leaf((site.key, n, i), a)
                for i, a in enumerate(body.in_avals)
                if i >= len(fixed)
            ]
            self.roots |= dict.fromkeys(self._follow(body, [*fixed, *others], site))
        return [self._leaf((site.key, i), aval) for i, aval in enumerate(site.out_avals)]

    def _reduced(self, reduction: Reduction, site: Site) -> Expr:
        self.roots[reduction.operand] = None
        leaf = self._leaf(reduction if reduction.op != "pick" else site.key, site.out_avals[0])
        self.reductions[leaf] = reduction
        return leaf

    def _of_a_reduction(self, site: Site, operands: list[Expr]) -> Expr | None:
        """JAX's `mean` and `keepdims` are several steps of one call."""
        name, first = site.name, operands[0]
        if name in _REDUCTIONS:
            axes = tuple(map(int, site.params["axes"]))
            return self._reduced(
                Reduction(_REDUCTIONS[name], first, axes, False, site.in_avals[0].shape), site
            )
        if (
            name == "dot_general"
            and [a.ndim for a in site.in_avals] == [1, 1]
            and not site.out_avals[0].shape
        ):
            return self._reduced(
                Reduction("sum", Expr("mul", *operands), (0,), False, site.in_avals[0].shape), site
            )
        known = self.reductions.get(first)
        is_same_call = known and self.makers[first][-1].own_frame == site.own_frame
        if (function_of(site) or name) in _PICKS:
            return self._reduced(
                known
                if known and is_same_call and known.op == "pick"
                else Reduction("pick", first),
                site,
            )
        if known and known.op != "pick" and name == "broadcast_in_dim":
            kept = tuple(1 if axis in known.axes else n for axis, n in enumerate(known.shape))
            return (
                self._reduced(known._replace(keepdims=True), site)
                if site.out_avals[0].shape == kept
                else None
            )
        if (
            known
            and is_same_call
            and (name, known.op) == ("div", "sum")
            and operands[1] is number(known.terms)
        ):
            return self._reduced(known._replace(op="mean"), site)
        last = self.reductions.get(operands[-1])
        is_initial = (
            name == "max" and last and last.op == "amax" and first in self.closed_over.values()
        )
        return operands[-1] if is_initial else None

    def _expression(self, site: Site, operands: list[Expr], is_reducing: bool) -> Expr | None:
        name, made, given = site.name, site.out_avals[0], site.in_avals
        if (
            not operands
            or not isinstance(getattr(made, "dtype", None), np.dtype)
            or is_complex(made.dtype)
        ):
            return None
        first = operands[0]
        if name == "convert_element_type":
            is_idle = given[0].dtype == made.dtype or not first.leaves
            return (
                first
                if has_float_dtype(made)
                and (is_idle or (is_reducing and has_float_dtype(given[0])))
                else None
            )
        if has_float_dtype(made) and (reduced := self._of_a_reduction(site, operands)):
            return reduced
        if name == "broadcast_in_dim":
            trailing = tuple(range(made.ndim - given[0].ndim, made.ndim))
            return (
                first
                if tuple(site.params["broadcast_dimensions"]) == trailing and len(operands) == 1
                else None
            )
        op = _FUNCTIONS.get(function_of(site)) or _PRIMITIVES.get(name)
        numbers = [a for a, x in zip(given, operands, strict=True) if x.leaves and a.dtype != bool]
        if not all(map(has_float_dtype, numbers)) or any(is_complex(a.dtype) for a in numbers):
            return None
        if len({a.dtype for a in [*numbers, made]} - {np.dtype(bool)}) > 1 or (
            made.dtype != bool and not has_float_dtype(made)
        ):
            return None
        if name == "select_n" and len(operands) == 3 and given[0].dtype == bool:
            return Expr("where", first, operands[2], operands[1])
        if name in ("square", "one_minus_square"):
            square = Expr("power", first, value=2)
            return square if name == "square" else Expr("sub", number(1), square)
        if name == "integer_pow":
            named = self._namer(site, site.params["y"])
            return (
                Expr("pow", first, named) if named else Expr("power", first, value=site.params["y"])
            )
        if op == "pow" and operands[1].op == "number":
            exponent = operands[1].value
            if exponent.denominator == 1 or abs(exponent) == Fraction(1, 2):
                return (
                    Expr("power", first, value=int(exponent))
                    if exponent.denominator == 1
                    else Expr("sqrt" if exponent > 0 else "rsqrt", first)
                )
        return Expr(op, *operands) if op else None
