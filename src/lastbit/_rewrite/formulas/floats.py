"""What JAX computes for a formula and for its gradient, without compiling it.

Arithmetic runs in NumPy, with subnormals flushed as on a CPU. Each function runs in a kernel of
JAX's own. The compiler may fuse and reorder, so the search checks its choice with `compiled`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._rewrite.formulas.expressions import CHOICES, Expr, nodes
from lastbit._rewrite.formulas.operations import OPERATIONS, TESTS
from lastbit._rewrite.formulas.truth import constant

LENGTH = 1280  # of each array, or a multiple of it, so that a kernel is compiled once
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg pow lt le gt ge eq ne".split()},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}
_IN_NUMPY: dict[str, Callable[..., Any]] = _OPERATORS | {
    "abs": np.abs,
    "stop_gradient": operator.pos,
}
del _IN_NUMPY["pow"]


def horner(coefficients: Sequence[Any], x: Any) -> Any:
    return functools.reduce(lambda total, c: c + x * total, reversed(coefficients))


def in_jax(x: Expr, operands: Sequence[Any]) -> Any:
    if x.op in CHOICES:
        return jnp.where(*operands)
    if x.op in ("power", "series"):
        return (
            operands[0] ** x.value
            if x.op == "power"
            else horner(list(map(float, x.value)), operands[0])
        )
    return (_OPERATORS.get(x.op) or OPERATIONS[x.op].function)(*operands)


def as_function(
    root: Expr, leaves: Sequence[Expr], step: Callable[[Expr, Sequence[Any]], Any] = in_jax
) -> Callable[..., Any]:
    def function(*given: Any) -> Any:
        values = dict(zip(leaves, given, strict=True))
        for x in nodes(root, stops=lambda x: not x.leaves):
            if x not in values:
                values[x] = step(x, [values[y] for y in x.args]) if x.leaves else _constant(x)
        return values[root]

    return function


def _constant(x: Expr) -> float | bool:
    return bool(constant(x)) if x.op in TESTS else constant(x)


def compiled(function: Callable[..., Any]) -> Callable[..., tuple[np.ndarray, np.ndarray]]:
    """The values and the slopes of a function of scalars, at arrays of points."""

    def at(*xs: Any) -> Any:
        return jnp.asarray(function(*xs), xs[0].dtype)

    # A value is compiled without its gradient, as a user's is.
    values = jax.jit(jax.vmap(at))
    slopes = jax.jit(jax.vmap(jax.grad(lambda xs: at(*xs))))

    def run(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        with jax.debug_nans(False), jax.debug_infs(False):
            return np.asarray(values(*arrays)), np.stack(slopes(arrays))

    return run


@functools.cache
def _kernel(op: str) -> Callable[..., Any]:
    function = _OPERATORS.get(op) or OPERATIONS[op].function

    def with_slopes(*xs: Any) -> Any:
        value, backward = jax.vjp(function, *xs)
        return jnp.stack([value, *backward(jnp.ones_like(value))])

    return jax.jit(with_slopes)


class Floats:
    """At fixed points. It remembers each expression's values until it is told to `forget`."""

    def __init__(self, leaves: Sequence[Expr], arrays: Sequence[np.ndarray]) -> None:
        self._given = dict(zip(leaves, arrays, strict=True))
        self.dtype, self.count = arrays[0].dtype, len(arrays[0])
        self._least = self.dtype.type(0 if self.dtype == np.float16 else jnp.finfo(self.dtype).tiny)
        self.forget()

    def forget(self) -> None:
        self._values: dict[Expr, Any] = dict(self._given)
        self._slopes: dict[Expr, Sequence[Any]] = {}

    def _flushed(self, x: Any) -> Any:
        return x * (np.abs(x) >= self._least).astype(self.dtype)

    def _power(self, a: Any, exponent: int) -> Any:
        whole = self._flushed(_by_squaring(a, abs(exponent)))
        return whole if exponent >= 0 else self._flushed(self.dtype.type(1) / whole)

    def _compute(self, x: Expr, args: list[Any]) -> Any:
        kind = self.dtype.type
        if not x.leaves:
            return np.full(self.count, _constant(x), bool if x.op in TESTS else self.dtype)
        if x.op in _IN_NUMPY:
            result = _IN_NUMPY[x.op](*args)
            return self._flushed(result) if x.op in ("mul", "div") else result
        if x.op in CHOICES:
            return np.where(*args)
        if x.op == "power":
            return self._power(args[0], x.value)
        if x.op == "series":
            slope = [kind(float(i * c)) for i, c in enumerate(x.value)][1:]
            self._slopes[x] = [horner(slope, args[0])]
            return horner([kind(float(c)) for c in x.value], args[0])
        length = -(-self.count // LENGTH) * LENGTH
        padded = args if self.count == length else [np.resize(a, length) for a in args]
        value, *self._slopes[x] = np.asarray(_kernel(x.op)(*padded))[:, : self.count]
        return value

    def value(self, root: Expr) -> np.ndarray:
        values = self._values
        for x in nodes(root, stops=lambda x: x in values or not x.leaves):
            if x not in values:
                values[x] = self._compute(x, [values[y] for y in x.args] if x.leaves else [])
        return values[root]  # type: ignore[no-any-return]

    def _backward(self, x: Expr, g: Any) -> Sequence[Any]:
        """JAX's own rules, with their order of operations."""
        a, b, zero = self._values[x.args[0]], self._values[x.args[-1]], self.dtype.type(0)
        match x.op:
            case "add":
                return g, g
            case "sub":
                return g, -g
            case "neg":
                return (-g,)
            case "abs":
                return (np.where(a >= 0, g, -g),)
            case "mul":
                return self._flushed(g * b), self._flushed(g * a)
            case "div":
                return self._flushed(g / b), -self._flushed(g * self._power(b, -2)) * a
            case "power":
                return (g * (self.dtype.type(x.value) * self._power(a, x.value - 1)),)
            case "where" | "branch":
                return None, np.where(a, g, zero), np.where(a, zero, g)
        return [g * slope for slope in self._slopes.get(x, ())]

    def gradient(self, root: Expr) -> np.ndarray:
        """A row for each leaf. `value` has been called."""
        adjoints = {root: np.ones(self.count, self.dtype)}
        needed: dict[Expr, Any] = {root: True}  # where no branch leaves the expression out
        for x in reversed(nodes(root, stops=lambda x: not x.leaves)):
            if not x.args or x not in adjoints or not x.leaves:
                continue
            for i, (operand, g) in enumerate(
                zip(x.args, self._backward(x, adjoints[x]), strict=False)
            ):
                if g is None or not operand.leaves:
                    continue
                lanes = needed[x]
                if x.op == "branch":
                    lanes = lanes & (self._values[x.args[0]] ^ (i == 2))
                g = g if lanes is True else np.where(lanes, g, self.dtype.type(0))
                adjoints[operand] = adjoints[operand] + g if operand in adjoints else g
                before = needed.get(operand, False)
                needed[operand] = True if lanes is True or before is True else lanes | before
        return np.stack([adjoints.get(x, np.zeros(self.count, self.dtype)) for x in self._given])


def _by_squaring(a: Any, exponent: int) -> Any:
    if exponent < 2:
        return a if exponent else np.ones_like(a)
    half = _by_squaring(a * a, exponent // 2)
    return half * a if exponent % 2 else half
