"""`DoubleDouble`: extended-precision arithmetic as an array class."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._arithmetics.extended import Extended, can_have_tail
from lastbit._formats import is_inexact
from lastbit._transforms import host
from lastbit._transforms.staging import extend, take_share
from lastbit._transforms.stored import Stored
from lastbit._words import Format
from lastbit._words.container import from_leaves

_ARRAYS = (jax.Array, np.ndarray, np.generic)


@functools.cache
def _extended(fun: Callable[..., Any], words: int = 2, keep_tail: bool = True) -> Any:
    return extend(fun, Extended(words), DoubleDouble if keep_tail else None)


def keeping_tails(
    fun: Callable[..., Any], static_argnames: Any = None, static_argnums: Any = None
) -> Callable[..., Any]:
    """`fun`; but given a `DoubleDouble`, it runs in extended precision and returns them."""
    extended = extend(fun, Extended(2), DoubleDouble, static_argnums, static_argnames)

    @functools.wraps(fun, updated=())
    def either(*args: Any, **kwargs: Any) -> Any:
        leaves = jax.tree.leaves((args, kwargs), is_leaf=lambda x: isinstance(x, Stored))
        return (extended if any(isinstance(x, Stored) for x in leaves) else fun)(*args, **kwargs)

    return either


class _Options:
    """Static arguments, as one hashable leaf."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def _key(self) -> str:
        return repr((self.args, self.kwargs))

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Options) and self._key() == other._key()


def _call_method(x: Array, name: str, options: _Options, arrays: dict[str, Any]) -> Any:
    return getattr(x, name)(*options.args, **options.kwargs, **arrays)


def _index(x: Array, options: _Options, arrays: Sequence[Any], method: str, *values: Any) -> Any:
    remaining = iter(arrays)
    index = tuple(next(remaining) if i is _Options else i for i in options.args)
    return getattr(x.at[index], method)(*values, **options.kwargs)


def _sum_of(*words: Array) -> Array:
    # A zero is left out, which keeps the sign of a zero head.
    return functools.reduce(lambda a, b: a + jnp.where(b == 0, -0.0, b), words)


def _binary(fun: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "DoubleDouble", other: Any) -> Any:
        if not isinstance(other, (Stored, *_ARRAYS, int, float, complex, Fraction, Decimal)):
            return NotImplemented
        operands = (self, self._operand(other))
        return _extended(fun)(*(reversed(operands) if reflected else operands))

    return method


def _unary(fun: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda self: _extended(fun)(self)


def _method(name: str) -> Callable[..., Any]:
    def method(self: "DoubleDouble", *args: Any, **kwargs: Any) -> Any:
        traced = {
            key: self._operand(kwargs.pop(key))
            for key in ("where", "initial")
            if kwargs.get(key) is not None
        }
        return _extended(_call_method)(self, name, _Options(*args, **kwargs), traced)

    method.__name__, method.__doc__ = name, f"As `jax.Array.{name}`, with every word."
    return method


class _Indexer:
    """What `x.at` and `x.at[index]` are."""

    def __init__(self, x: "DoubleDouble", index: Any = ()) -> None:
        self._x, self._index = x, index if isinstance(index, tuple) else (index,)

    def __getitem__(self, index: Any) -> "_Indexer":
        return _Indexer(self._x, index)

    def _apply(self, method: str, *values: Any, **options: Any) -> Any:
        index = [_as_array(i) for i in self._index]
        static = [_Options if isinstance(i, _ARRAYS) else i for i in index]
        arrays = [i for i in index if isinstance(i, _ARRAYS)]
        operands = map(self._x._operand, values)
        return _extended(_index)(self._x, _Options(*static, **options), arrays, method, *operands)

    get = functools.partialmethod(_apply, "get")
    set = functools.partialmethod(_apply, "set")
    add = functools.partialmethod(_apply, "add")
    subtract = functools.partialmethod(_apply, "subtract")
    multiply = functools.partialmethod(_apply, "multiply")
    divide = functools.partialmethod(_apply, "divide")
    min = functools.partialmethod(_apply, "min")
    max = functools.partialmethod(_apply, "max")


def _as_array(index: Any) -> Any:
    return np.asarray(index) if isinstance(index, list) else index


def _stack(*items: Array) -> Array:
    return jnp.stack(items)


def _astype(x: Array, dtype: np.dtype) -> Array:
    return x.astype(dtype)


def _from_value(value: Any, dtype: np.dtype | None) -> "DoubleDouble":
    leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, Stored))
    dtype = dtype or host.default_dtype(value)
    if not any(isinstance(leaf, Stored | jax.Array) for leaf in leaves):
        format = Format(dtype, 2)
        return DoubleDouble._unflatten(format, host.to_stored(value, format))
    if isinstance(value, list | tuple):
        value = _extended(_stack)(*(_from_value(item, dtype) for item in value))
    elif isinstance(value, jax.Array):
        value = lax.convert_element_type(value, value.dtype)  # no longer a weak Python number
    result: DoubleDouble = _extended(_astype)(value, dtype)
    return result


class DoubleDouble(Stored):
    """An array whose elements are unevaluated sums of two (or four) floats.

    Args:
      value: an array, int, float, decimal string or Fraction, or nested lists of them.
        It is held to both words: a string or an int is not rounded to one word first.
      dtype: the dtype of each word; by default the array's, or JAX's default float.

    It is a pytree, and has the operators, indexing and reductions of an array. For
    any other function, pass it to `doubledouble(fun, keep_tail=True)`.
    """

    __slots__ = ()
    __module__ = "lastbit"
    __array_ufunc__ = None  # NumPy's operators defer to the reflected ones here

    def __init__(self, value: Any, dtype: Any = None) -> None:
        if dtype is not None:
            if not is_inexact(dtype) or not can_have_tail(dtype):
                raise TypeError(f"A DoubleDouble's words must be floats, not {np.dtype(dtype)}.")
            dtype = jax.eval_shape(lambda: jnp.zeros((), dtype)).dtype  # warns if x64 is needed
        made = _from_value(value, dtype)
        self._format, self._leaves = made._format, made._leaves

    @classmethod
    def from_pair(cls, hi: Any, lo: Any) -> "DoubleDouble":
        """The exact sum `hi + lo`."""
        return cls.from_words(hi, lo)

    @classmethod
    def from_words(cls, *words: Any) -> "DoubleDouble":
        """The sum of up to two floats as a pair, or of three or four as four words."""
        if not 1 <= len(words) <= 4:
            raise ValueError(f"A DoubleDouble has at most four words, and {len(words)} were given.")
        dtype = host.default_dtype(words)
        exact = [w if hasattr(w, "dtype") and w.dtype == dtype else cls(w, dtype) for w in words]
        result: DoubleDouble = _extended(_sum_of, 2 if len(words) <= 2 else 4)(*exact)
        return result

    @property
    def words(self) -> tuple[Array, ...]:
        """Every word, largest first. A derivative flows through the first alone."""
        head, *tail = from_leaves(take_share(self)._leaves, self._format).parts
        return (head, *map(lax.stop_gradient, tail))

    @property
    def hi(self) -> Array:
        """The first word."""
        return self.words[0]

    @property
    def lo(self) -> Array:
        """The second word."""
        return self.words[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_array(self, dtype: Any = None) -> Array:
        """The value rounded once to `dtype`, by default that of the words."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        result: Array = _extended(_astype, keep_tail=False)(self, dtype)
        return result

    def block_until_ready(self) -> "DoubleDouble":
        jax.block_until_ready(self._leaves)
        return self

    def _operand(self, value: Any) -> Any:
        """A Python number enters with all its digits, and is weak, as in JAX."""
        if isinstance(value, (Stored, *_ARRAYS, bool)):
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
                narrowed = jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype
                return DoubleDouble(value) if narrowed else value
            return value
        try:
            dtype = jnp.result_type(self.dtype, host.promotes_as(value))
        except jax.dtypes.TypePromotionError:
            return value  # for the operation to refuse, as it does beside an array
        return host.scalar_operand(value, Format(dtype, self._format.count), DoubleDouble)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, reflected=True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, reflected=True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, reflected=True)
    __truediv__ = _binary(operator.truediv)
    __rtruediv__ = _binary(operator.truediv, reflected=True)
    __floordiv__ = _binary(operator.floordiv)
    __rfloordiv__ = _binary(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _binary(operator.mod), _binary(operator.mod, reflected=True)
    __matmul__, __rmatmul__ = _binary(operator.matmul), _binary(operator.matmul, reflected=True)
    __rpow__, _power = _binary(operator.pow, reflected=True), _binary(operator.pow)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __hash__ = None  # type: ignore[assignment]
    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(operator.abs)
    sqrt = _unary(jnp.sqrt)
    real, imag = property(_unary(jnp.real)), property(_unary(jnp.imag))
    T, mT = property(_unary(jnp.transpose)), property(_unary(jnp.matrix_transpose))
    at = property(_Indexer)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int | np.integer):
            return _method("__pow__")(self, int(exponent))
        return self._power(exponent)

    def __round__(self, ndigits: int = 0) -> Any:
        return _method("round")(self, ndigits)

    def dot(self, other: Any) -> Any:
        return _extended(jnp.dot)(self, self._operand(other))

    def clip(self, min: Any = None, max: Any = None) -> Any:
        bounds = (None if bound is None else self._operand(bound) for bound in (min, max))
        return _extended(jnp.clip)(self, *bounds)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if any(isinstance(i, _ARRAYS) and i.ndim and i.dtype != np.bool_ for i in items):
            return self.at[index].get()  # a repeated index is a sum in the gradient
        return self._unflatten(self._format, [leaf[index] for leaf in take_share(self)._leaves])

    def __len__(self) -> int:
        return len(self._leaves[0])

    def __iter__(self) -> Iterator["DoubleDouble"]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.hi)

    def _exact(self) -> Fraction | float:
        words = [float(word) for word in self.words]
        ordinary = math.isfinite(words[0]) and any(words)
        return sum(map(Fraction, words), Fraction()) if ordinary else words[0]

    def __float__(self) -> float:
        return float(self._exact())

    def __int__(self) -> int:
        return int(self._exact())

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError(
            "A DoubleDouble would lose its tail here. Round it with .to_array(), or pass it "
            "to a function transformed by lastbit.doubledouble."
        )

    def __str__(self) -> str:
        return self._digits(prefix="")

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "shape") for leaf in self._leaves):  # as `jax.tree.map` makes
            return f"DoubleDouble({self._leaves})"
        words = "" if self._format.count == 2 else f", words={self._format.count}"
        return f"DoubleDouble({self._digits('DoubleDouble(', ', ')}, dtype={self.dtype}{words})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        if self.ndim:
            raise TypeError(
                f"Only a scalar can be formatted with {spec!r}, not shape {self.shape}."
            )
        value = self._exact()
        if isinstance(value, float):
            return format(value, spec)
        if "." not in spec:  # no digits were asked for
            return format(Decimal(str(self)), spec)
        return format(Context(prec=2200).divide(value.numerator, value.denominator), spec)

    def _digits(self, prefix: str, separator: str = " ") -> str:
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in self._leaves):
            return f"<traced, shape {self.shape}>"
        return host.to_text(self._leaves, self._format, prefix, separator)


for _name in """
    all any argmax argmin argsort astype conj conjugate copy cumprod cumsum diagonal flatten max
    mean min prod ptp ravel reshape round sort squeeze std sum swapaxes trace transpose var
""".split():
    setattr(DoubleDouble, _name, _method(_name))

jax.tree_util.register_pytree_node(DoubleDouble, Stored._flatten, DoubleDouble._unflatten)
