"""What the interpreter asks of an arithmetic."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._formats import is_complex, is_inexact
from lastbit._hardware.emulation import Emulation
from lastbit._hardware.methods import MATRIX_PRODUCTS, NotOnDevice
from lastbit._interpreter.constants import as_array, is_large, large_constant
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.literals import Number
from lastbit._interpreter.sites import Site
from lastbit._words import Format, Words, round_to
from lastbit._words.convert import convert
from lastbit._words.error_free import rounded

Value = Any  # `Words` for a real or complex float; otherwise the array, key or token itself

_SHARDING_PARAMS = ("sharding", "out_sharding")


def has_float_dtype(aval: Any) -> bool:
    return hasattr(aval, "dtype") and is_inexact(aval.dtype)


def _as_stored(x: Array) -> Array:
    """`rounded`, but a NaN keeps its sign, which `signbit` and `top_k` read."""
    if x.dtype.itemsize == 1:
        return rounded(x)
    return jnp.where(x != x, jnp.where(jnp.signbit(x), -np.nan, np.nan).astype(x.dtype), x)


class Arithmetic(abc.ABC):
    """What a float is, and what the primitives that compute do to it.

    An arithmetic is part of JAX's cache keys, so it must be immutable and hashable. The interpreter
    itself runs control flow, moves and integer primitives.
    """

    emulation: Emulation | None = None  # of the products that run as JAX's own primitives

    @abc.abstractmethod
    def format(self, dtype: np.dtype) -> Format:
        """How a float that the program traced as `dtype` is held. Rules must give this format."""

    @abc.abstractmethod
    def rule(self, call: "Call", function: str | None) -> "Rule | None":
        """The rule for a primitive on floats, or for the whole of JAX's own `function`.

        It must not compute, as it may be asked without operands. Without a rule, the interpreter
        runs the function's body or the primitive's definition, or else calls `unsupported`.
        """

    @abc.abstractmethod
    def unsupported(self, call: "Call") -> Sequence[Value]:
        """The results of a primitive that has no rule. If they lack digits, raise or warn."""

    @abc.abstractmethod
    def around(self, inner: "Arithmetic") -> "Arithmetic":
        """The arithmetic in which to run a function that was itself transformed with `inner`."""

    def has_x64(self, has_float64: bool) -> bool:
        """Whether its kernels may use 64-bit types where the user's program does not."""
        return True

    def is_observable(self) -> bool:
        """Whether an audit may run its sites one by one. One word must then hold each value."""
        return False

    def rolls_loops(self) -> bool:
        """Whether a run of equal steps may become a loop. It must treat all sites alike."""
        return False

    def at_site(
        self, call: "Call", compute: "Callable[[Call], Sequence[Value]]"
    ) -> Sequence[Value]:
        """Run a site that computes. `compute` applies the rule, to this call or to another."""
        return compute(call)

    def enter(self, array: Any) -> Value:
        """An array that plain JAX computed, in this format. It must keep its rounding."""
        if not has_float_dtype(array):
            return array
        if is_complex(array.dtype):
            kept = lax.complex(_as_stored(array.real), _as_stored(array.imag))
        else:
            kept = _as_stored(array)
        return convert(Words([kept], 1), self.format(array.dtype))

    def constant(self, value: Any, aval: Any) -> Value:
        """A literal, or an array that the program closed over, as `aval` rounds it."""
        if not has_float_dtype(aval):
            is_number = isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0
            return as_array(value, aval) if is_number else value
        format = self.format(aval.dtype)
        if is_large(aval):
            return large_constant(value, aval, format)
        if isinstance(value, Array):
            return convert(Words([value], 1), format)
        exact = np.asarray(value).astype(aval.dtype).astype(format.dtype)
        return Words([lax.convert_element_type(exact, format.dtype)], format.count)

    def exact_constant(self, number: Number, value: Any, aval: Any) -> Value:
        """A literal that stands for `number`, to all the digits that its format holds."""
        format = self.format(aval.dtype)
        return (
            self.constant(value, aval) if format == Format(aval.dtype, 1) else number.held(format)
        )


def leave(value: Value, aval: Any) -> Any:
    """`value` rounded once, to the dtype that the program traced it in."""
    return round_to(value, aval.dtype) if isinstance(value, Words) else value


@dataclass(frozen=True)
class Run:
    """What all the sites of one interpreted program share."""

    x64: bool  # the setting that the program was traced under
    devices: int = field(default_factory=jax.device_count)  # that an array may be split among
    # If not, as for a reference, it has no side effects and runs wherever its operands are.
    is_the_program: bool = True
    emulation: Emulation | None = None  # of the whole program
    platforms: tuple[str, ...] = ()  # that it is lowered for, if they are known
    warned: set[str] = field(default_factory=set)
    expansions: dict[int, Any] = field(default_factory=dict)  # by the equation's id
    formats: dict[Any, Any] = field(default_factory=dict)  # of loops and branches that mix them
    factors: dict[Any, list[bool]] = field(default_factory=dict)  # of `stacked_factors`
    rounded: frozenset[Any] = frozenset()  # of `rounded_products`
    loops: list[Any] = field(default_factory=list)  # kept, as their equations' ids are keys

    @property
    def has_float64(self) -> bool:
        """A TPU only emulates it, with fewer digits and float32's range."""
        return "tpu" not in self.platforms


@dataclass(frozen=True)
class Call:
    """One site about to run."""

    site: Site
    operands: Sequence[Value]
    arithmetic: Arithmetic
    run: Run
    walk: Callable[..., list[Value]]

    def interpret(
        self, jaxpr: Any, operands: Sequence[Value], arithmetic: Arithmetic | None = None
    ) -> list[Value]:
        """Run a jaxpr beneath this site."""
        return self.walk(jaxpr, operands, arithmetic or self.arithmetic, self.run, self.site)

    def under(self, arithmetic: Arithmetic, operands: Sequence[Value]) -> "Call":
        """This site in another arithmetic."""
        return replace(self, arithmetic=arithmetic, operands=operands)

    @property
    def params(self) -> dict[str, Any]:
        return self.site.params

    @property
    def emulation(self) -> Emulation | None:
        return self.site.emulation or self.run.emulation

    @property
    def out_formats(self) -> list[Any]:
        """The format of each result, or None for one that is no float."""
        return [
            self.arithmetic.format(aval.dtype) if has_float_dtype(aval) else None
            for aval in self.site.out_avals
        ]

    def bind(self, *arrays: Any, **changes: Any) -> list[Any]:
        """Run the primitive itself on plain arrays, with `changes` to its parameters."""
        untyped = {name: None for name in _SHARDING_PARAMS if self._is_sharding_type(name)}
        primitive, params = _compat.without_varying_types(
            self.site.equation.primitive, self.params | untyped | changes
        )
        if self.site.name in MATRIX_PRODUCTS and (emulation := self.emulation):
            try:
                return [emulation.product(primitive, arrays, params)]
            except NotOnDevice as error:
                raise UnsupportedPrimitiveError(f"{self.site} {error}") from None
        with _compat.random_settings(self.site.equation):
            results = primitive.bind(*arrays, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    def _is_sharding_type(self, name: str) -> bool:
        return name in self.params and self.site.name != "sharding_constraint"

    def run_as_traced(self) -> list[Value]:
        """Round the operands, and run the primitive as the user wrote it."""
        arrays = map(leave, self.operands, self.site.in_avals)
        return [self.arithmetic.enter(result) for result in self.bind(*arrays)]


Rule = Callable[[Call], Sequence[Value] | None]  # None: no rule for these parameters
