"""What the interpreter asks of an arithmetic."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit import _compat
from lastbit._formats import is_complex, is_inexact
from lastbit._interpreter.constants import as_array, is_large, large_constant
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
    """What a float is, and what the primitives that compute do to it. Must be hashable."""

    # Whether a value may be held in another format than that of its dtype.
    mixes: ClassVar[bool] = False

    @abc.abstractmethod
    def format(self, dtype: np.dtype) -> Format:
        """How a float that the program traced as `dtype` is held."""

    @abc.abstractmethod
    def rule(self, call: "Call", function: str | None) -> "Rule | None":
        """The rule for a primitive on floats, or for the whole of JAX's own `function`."""

    @abc.abstractmethod
    def unsupported(self, call: "Call") -> Sequence[Value]:
        """What becomes of a primitive that nothing has a rule for."""

    @abc.abstractmethod
    def around(self, inner: "Arithmetic") -> "Arithmetic":
        """The arithmetic of a function that was itself transformed with `inner`."""

    def widened_by(self, outer: "Arithmetic") -> "Arithmetic":
        """What becomes of this arithmetic inside one that sets a floor for every float."""
        return self

    def prepare(self, jaxpr: Any) -> Any:
        """Check or mark the user's program, before JAX's transformations act on it."""
        return jaxpr

    def residual_format(self, dtype: np.dtype) -> Format:
        """How a float is kept for the backward pass."""
        return self.format(dtype)

    def narrow_dtype(self, site: Site) -> np.dtype | None:
        """What `site` casts its operands to, if that is narrower than they were traced."""
        return None

    def factor_format(self) -> Format | None:
        """What `as_factor` gives: all that a site with a `narrow_dtype` reads of a value."""
        return None

    def as_factor(self, value: Value) -> Value:
        return value

    def has_x64(self) -> bool:
        """Whether its kernels may use 64-bit types where the user's program does not."""
        return True

    def is_idle(self, jaxpr: Any) -> bool:
        """Whether `jaxpr` would run just as in plain JAX."""
        return False

    def is_observable(self) -> bool:
        """Whether one float64 word holds each of its values, so that an audit can follow them."""
        return False

    def settled(self, value: Value, aval: Any) -> Value:
        """`value` as it is to be stored, where this arithmetic `mixes`."""
        return value

    def is_exact(self, site: Site) -> bool:
        """Whether a sum at `site` is promised to be exact, even in an outer arithmetic."""
        return False

    def at_site(
        self, call: "Call", compute: "Callable[[Call], Sequence[Value]]"
    ) -> Sequence[Value]:
        """Run a site that computes. An experiment may `compute` it in other arithmetics."""
        return compute(call)

    def enter(self, array: Any) -> Value:
        """A value that plain JAX computed."""
        if not has_float_dtype(array):
            return array
        if is_complex(array.dtype):
            kept = lax.complex(_as_stored(array.real), _as_stored(array.imag))
        else:
            kept = _as_stored(array)
        return convert(Words([kept], 1), self.format(array.dtype))

    def constant(self, value: Any, aval: Any) -> Value:
        """A literal, or an array that the program closed over."""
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


def leave(value: Value, aval: Any) -> Any:
    """`value` rounded once, to the dtype that the program traced it in."""
    return round_to(value, aval.dtype) if isinstance(value, Words) else value


@dataclass(frozen=True)
class Run:
    """What all the sites of one interpreted program share."""

    x64: bool  # the setting that the program was traced under
    devices: int = field(default_factory=jax.device_count)  # that an array may be split among
    has_effects: bool = True  # whether prints and other side effects take place
    warned: set[str] = field(default_factory=set)
    expansions: dict[int, Any] = field(default_factory=dict)  # by the equation's id
    formats: dict[Any, Any] = field(default_factory=dict)  # of loops and branches that mix them
    factors: dict[Any, list[bool]] = field(default_factory=dict)  # of `stacked_factors`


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
