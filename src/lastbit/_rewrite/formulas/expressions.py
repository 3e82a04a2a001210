"""Formulas as graphs. Equal expressions are one object, so `is` compares them.

Besides those of `OPERATIONS`, an expression's `op` is one of these:

    leaf      an input; `value` tells it from the others
    number    `value` is a Fraction
    named     a constant that the user may change; `value` is its text and its float
    pi
    power     its operand to the integer `value`
    series    the polynomial whose coefficients are `value`, lowest first
    where     as `jnp.where`
    branch    the same, but no NaN leaks from the arm that is not taken into the gradient. If its
              `value` is APPROXIMATE, its first arm is right only where its test holds.
"""

import ast
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, Union

from lastbit._rewrite.formulas.operations import OPERATIONS

Operand = Union["Expr", int, Fraction]

APPROXIMATE = "approximate"
CHOICES = frozenset({"where", "branch"})
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div"}
_EVERY: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Expr:
    """The constructor builds just what it is given. The operators also tidy signs and numbers."""

    op: str
    args: tuple["Expr", ...]
    value: Any
    leaves: frozenset["Expr"]

    def __new__(cls, op: str, *args: "Expr", value: Any = None) -> "Expr":
        with _lock:
            if (self := _EVERY.get(key := (op, args, value))) is None:
                _EVERY[key] = self = super().__new__(cls)
                self.op, self.args, self.value = key
                own = [self] if op == "leaf" else []
                self.leaves = frozenset(own).union(*(x.leaves for x in args))
        return self

    def __repr__(self) -> str:
        own = [str(self.value)] * (self.value is not None)
        return (
            own[0]
            if own and not self.args
            else f"{self.op}({', '.join([*map(repr, self.args), *own])})"
        )

    @functools.cached_property
    def size(self) -> float:
        """Its length in print, in operations. One that is used twice needs a name."""
        sizes = {
            "series": lambda x: len(x.value),
            "branch": lambda x: 7 - 3 * bool(x.value),
            "neg": lambda x: 0.5,
            "xlogy": lambda x: 3,
        }
        every = [x for x in nodes(self) if x.args]
        repeats = sum(bool(y.args) for x in every for y in x.args) + 1 - len(every) if every else 0
        return float(sum(sizes.get(x.op, lambda x: 1)(x) for x in every) + repeats / 4)

    @functools.cached_property
    def cost(self) -> float:
        own = {"series": lambda x: len(x.value), "branch": lambda x: 3}
        return sum(
            OPERATIONS[x.op].cost if x.op in OPERATIONS else own.get(x.op, lambda x: 1)(x)
            for x in nodes(self)
            if x.args and x.leaves
        )

    def with_args(self, args: Iterable["Expr"]) -> "Expr":
        args = tuple(args)
        return self if args == self.args else built(self.op, *args, value=self.value)

    def __add__(self, other: Operand) -> "Expr":
        return built("add", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return built("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return built("sub", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return built("sub", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return built("mul", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return built("mul", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return built("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return built("div", other, self)

    def __neg__(self) -> "Expr":
        return built("neg", self)

    def __pow__(self, exponent: int) -> "Expr":
        return built("power", self, value=exponent)


def number(value: int | Fraction) -> Expr:
    return Expr("number", value=Fraction(value))


ZERO, ONE, PI = number(0), number(1), Expr("pi")
_ODD = frozenset("asin asinh atan atanh cbrt erf sign sin sinh tan tanh".split())
_EVEN = frozenset({"abs", "cos", "cosh"})
_NEVER_NEGATIVE = frozenset(
    "abs acos acosh cosh erfc exp exp2 hypot ndtr pi rsqrt sigmoid softplus sqrt".split()
)
_KNOWN_VALUES = {(op, ZERO): ZERO for op in (*_ODD, "expm1", "log1p", "sqrt")} | {
    **{(op, ZERO): ONE for op in ("cos", "cosh", "exp", "exp2")},
    **{(op, ONE): ZERO for op in ("log", "log2")},
    **{(op, ONE): ONE for op in ("sqrt", "rsqrt", "cbrt")},
}
_INVERSES = {("log", "exp"), ("exp", "log"), ("log1p", "expm1"), ("expm1", "log1p"), ("neg", "neg")}


def is_never_negative(x: Expr) -> bool:
    if x.op == "number":
        return bool(x.value >= 0)
    if x.op in _NEVER_NEGATIVE or (x.op == "power" and x.value % 2 == 0):
        return True
    if x.op == "mul" and x.args[0] is x.args[1]:
        return True
    return x.op in ("add", "mul", "div", "power") and all(map(is_never_negative, x.args))


def negated(x: Expr) -> Expr | None:
    """`-x`, if that is shorter than `x`."""
    if x.op == "neg":
        return x.args[0]
    if x.op == "number":
        return number(-x.value) if x.value < 0 else None
    if x.op in ("mul", "div") and (first := negated(x.args[0])):
        return x.with_args([first, x.args[1]])
    return None


def built(op: str, *operands: Operand, value: Any = None) -> Expr:
    """As `Expr(...)`, with the simplifications that never cost a digit."""
    args = [x if isinstance(x, Expr) else number(x) for x in operands]
    a, b = args[0], args[-1]
    if op in ("add", "sub", "mul", "div") and a.op == b.op == "number" and (op != "div" or b.value):
        return number(OPERATIONS[op].exact(a.value, b.value))
    if (op, a) in _KNOWN_VALUES:
        return _KNOWN_VALUES[op, a]
    if (op, a.op) in _INVERSES or (op == "abs" and is_never_negative(a)):
        return a if op == "abs" else a.args[0]
    if op in _EVEN | _ODD and (plain := negated(a)):
        return built(op, plain) if op in _EVEN else -built(op, plain)
    if op in CHOICES and args[1] is b:
        return b
    tidy = _TIDY.get(op)
    return (tidy and tidy(*args, *[value] * (op == "power"))) or Expr(op, *args, value=value)


def _sum(a: Expr, b: Expr) -> Expr | None:
    if ZERO in (a, b):
        return a if b is ZERO else b
    if plain := negated(b):
        return a - plain
    return b - plain if (plain := negated(a)) else None


def _difference(a: Expr, b: Expr) -> Expr | None:
    if a is b or ZERO in (a, b):
        return ZERO if a is b else a if b is ZERO else -b
    return a + plain if (plain := negated(b)) else None


def _negation(a: Expr) -> Expr | None:
    if a.op == "number":
        return number(-a.value)
    if a.op == "sub":
        return a.args[1] - a.args[0]
    return a.with_args([-a.args[0], a.args[1]]) if a.op in ("mul", "div") else None


def _product(a: Expr, b: Expr) -> Expr | None:
    if b.op == "number":
        return b * a
    if a.op == "number" and a.value in (0, 1, -1):
        return ZERO if a is ZERO else b if a is ONE else -b
    if a.op == "number" and b.op == "mul" and b.args[0].op == "number":
        return (a * b.args[0]) * b.args[1]
    return (-a) * plain if (plain := negated(b)) else None


def _quotient(a: Expr, b: Expr) -> Expr | None:
    """JAX 0.10's XLA turns two divisions into one, so that is how they are written and judged."""
    if a is b or a is ZERO or b is ONE:
        return ONE if a is b else a
    if plain := negated(b):
        return -a / plain
    if a.op == "div" and a.leaves:
        return a.args[0] / (a.args[1] * b)
    return a * b.args[1] / b.args[0] if b.op == "div" and b.leaves else None


def _power(a: Expr, exponent: int) -> Expr | None:
    if exponent in (0, 1):
        return a if exponent else ONE
    if exponent == -1:
        return 1 / a
    if a.op == "number" and a.value and abs(exponent) <= 64:
        return number(a.value**exponent)
    if exponent % 2 == 0 and a.op in ("sqrt", "abs", "neg"):
        return a.args[0] ** (exponent // 2 if a.op == "sqrt" else exponent)
    return None


_TIDY: dict[str, Callable[..., Expr | None]] = {
    "add": _sum,
    "sub": _difference,
    "neg": _negation,
    "mul": _product,
    "div": _quotient,
    "power": _power,
}


def nodes(*roots: Expr, stops: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each once, after its operands. The walk does not go beneath one at which it `stops`."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        x, is_ready = stack.pop()
        if x in done:
            continue
        if is_ready or not x.args or (stops and stops(x)):
            done[x] = None
        else:
            stack.append((x, True))
            stack.extend((operand, False) for operand in reversed(x.args))
    return list(done)


def mapped(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """From the leaves up."""
    new: dict[Expr, Expr] = {}
    for x in nodes(root):
        new[x] = change(x.with_args(map(new.__getitem__, x.args)))
    return new[root]


def replaced(root: Expr, replacements: Mapping[Expr, Expr], is_tidy: bool = True) -> Expr:
    new = dict(replacements)
    for x in nodes(root, stops=replacements.__contains__):
        if x not in new:
            args = map(new.__getitem__, x.args)
            new[x] = x.with_args(args) if is_tidy else Expr(x.op, *args, value=x.value)
    return new[root]


@functools.cache
def pattern(text: str) -> Expr:
    """The expression of some Python. Its names are leaves."""

    def read(node: Any) -> Expr:
        match node:
            case ast.Name("pi"):
                return PI
            case ast.Name(name):
                return Expr("leaf", value=name)
            case ast.Constant(int(value)):
                return number(value)
            case ast.UnaryOp(operand=operand):
                return -read(operand)
            case ast.BinOp(base, ast.Pow(), exponent):
                return read(base) ** int(read(exponent).value)
            case ast.BinOp(left, op, right):
                return Expr(_OPERATORS[type(op)], read(left), read(right))
        return Expr(node.func.id, *map(read, node.args))

    return read(ast.parse(text, mode="eval").body)


def formula(text: str, **names: Expr) -> Expr:
    """`text` with these expressions for its names."""
    new = {Expr("leaf", value=name): x for name, x in names.items()}
    for x in nodes(pattern(text)):
        if x not in new:
            new[x] = built(x.op, *(new[y] for y in x.args), value=x.value) if x.args else x
    return new[pattern(text)]
