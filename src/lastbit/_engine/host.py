"""Evaluating a small kernel in NumPy: XLA takes 30 ms to compile even one addition.

NumPy gets only what has one right answer: moves, integers, and basic arithmetic. All else
goes to XLA, one primitive at a time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._formats import FLOAT64, is_complex, is_inexact

Step = Callable[..., Any]
_MOST_IN_XLA = 4  # distinct primitives, beyond which compiling the whole kernel is quicker


def _broadcast(shape: Any, broadcast_dimensions: Any, **_: Any) -> Step:
    is_long = math.prod(shape) > 1024  # else a copy is quicker to make than a view

    def broadcast(x: Any) -> Any:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
        if is_long:
            return np.broadcast_to(x, shape)
        result = np.empty(shape, x.dtype)
        result[...] = x
        return result

    return broadcast


def _reshape(new_sizes: Any, dimensions: Any, **_: Any) -> Step:
    return lambda x: (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(start_indices: Any, limit_indices: Any, strides: Any) -> Step:
    index = tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)))
    return lambda x: x[index]


def _window(starts: Sequence[Any], sizes: Sequence[int], shape: Sequence[int]) -> Any:
    """XLA moves a window back inside its array."""
    rows = zip(starts, sizes, shape, strict=True)
    return tuple(slice(s := min(max(int(i), 0), n - size), s + size) for i, size, n in rows)


def _update(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(starts, update.shape, x.shape)] = update
    return result


def _pad(padding_config: Any) -> Step | None:
    def pad(x: Any, fill: Any) -> Any:
        rows = zip(x.shape, padding_config, strict=True)
        shape = [low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in rows]
        result = np.full(shape, fill, x.dtype)
        rows = zip(shape, padding_config, strict=True)
        result[tuple(slice(low, n - high, gap + 1) for n, (low, high, gap) in rows)] = x
        return result

    return None if any(min(widths) < 0 for widths in padding_config) else pad


def _select(which: Any, *cases: Any) -> Any:
    if not (count := np.count_nonzero(which)):
        return cases[0]
    if len(cases) == 2:
        if count == which.size:
            return cases[1]
        return np.where(which, cases[1], cases[0])
    return np.select([which == i for i in range(len(cases))], cases, cases[-1])


def _dot(dimension_numbers: Any, **_: Any) -> Step:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers

    def stacked(x: Any, batch: Any, summed: Any) -> tuple[Any, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return x.transpose([*batch, *free, *summed]).reshape(sizes), [x.shape[i] for i in free]

    def dot(a: Any, b: Any) -> Any:
        (left, rows), (right, columns) = (
            stacked(a, a_batch, a_summed),
            stacked(b, b_batch, b_summed),
        )
        # Not `@`, whose BLAS threads would go on spinning beside XLA's.
        product = np.einsum("bik,bjk->bij", left, right)
        return product.reshape([a.shape[axis] for axis in a_batch] + rows + columns)

    return dot


def _flushing(ufunc: Any, dtype: np.dtype) -> Step | None:
    """XLA takes a subnormal for zero, so NumPy must neither get nor make one."""
    if is_complex(dtype) or dtype.itemsize == 1:
        return None
    bits = np.dtype(f"uint{8 * dtype.itemsize}")
    one, least = bits.type(1), np.array(jnp.finfo(dtype).tiny).view(bits) << bits.type(1)

    def step(*operands: Any) -> Any:
        result = ufunc(*operands)
        for x in (*operands, result):  # without its sign; a zero wraps round to the top
            if ((x.view(bits) << one) - one).min(initial=least) < least - one:
                raise FloatingPointError
        return result

    return step


def _shift_right_logical(x: Any, count: Any) -> Any:
    unsigned = f"uint{8 * x.dtype.itemsize}"
    return (x.view(unsigned) >> count.view(unsigned)).view(x.dtype)


def _complex(real: Any, imag: Any) -> Any:
    result = np.empty(np.broadcast(real, imag).shape, np.result_type(real, np.complex64))
    result.real, result.imag = real, imag
    return result


def _always(step: Step) -> Callable[..., Step]:
    return lambda **_: step


def _reduction(ufunc: Any) -> Callable[..., Step]:
    return lambda axes, **_: lambda x: ufunc.reduce(x, axes, x.dtype)


# By primitive, a function from its parameters to the step, or to None if NumPy cannot take them.
_MOVES: dict[str, Callable[..., Step | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda dimension: lambda *xs: np.concatenate(xs, dimension),
    "dynamic_slice": lambda slice_sizes: lambda x, *at: x[_window(at, slice_sizes, x.shape)],
    "dynamic_update_slice": _always(_update),
    "ne": _always(np.not_equal),
    "pad": _pad,
    "reshape": _reshape,
    "rev": lambda dimensions: lambda x: np.flip(x, dimensions),
    "select_n": _always(_select),
    "slice": _slice,
    "split": lambda sizes, axis: lambda x: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda dimensions: lambda x: x.squeeze(dimensions),
    "stack": lambda axis: lambda *xs: np.stack(xs, axis),
    "transpose": lambda permutation: lambda x: x.transpose(permutation),
    "unstack": lambda axis: lambda x: tuple(np.moveaxis(x, axis, 0)),
    "complex": _always(_complex),
    "real": _always(np.real),
    "imag": _always(np.imag),
}
_UFUNCS: dict[str, Step] = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative,
    "abs": np.abs, "max": np.maximum, "min": np.minimum, "square": np.square, "sqrt": np.sqrt,
    "floor": np.floor, "is_finite": np.isfinite, "eq": np.equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "shift_left": np.left_shift,
    "shift_right_logical": _shift_right_logical,
}  # fmt: skip
_ARITHMETIC: dict[str, Callable[..., Step | None]] = {
    **{name: _always(ufunc) for name, ufunc in _UFUNCS.items()},
    "integer_pow": lambda y: {1: np.positive, 2: np.square}.get(y),
    "reduce_and": _reduction(np.bitwise_and),
    "reduce_or": _reduction(np.bitwise_or),
    "reduce_sum": _reduction(np.add),
}
_ON_FLOATS = _ARITHMETIC | {
    "div": _always(np.divide),
    "dot_general": _dot,
    "sign": _always(lambda x: np.copysign(np.sign(x), x)),
}
_ON_SIGNED = _ARITHMETIC | {"shift_right_arithmetic": _always(np.right_shift)}
_ON_COMPLEX = {name: _ARITHMETIC[name] for name in ("add", "add_any", "sub", "neg", "reduce_sum")}
_ROUND_ONCE = frozenset({"add", "add_any", "mul", "neg", "square", "sub"})
_FOR_THE_COMPILER = frozenset(
    {"lastbit_fence", "lastbit_guard", "lastbit_jointly", "optimization_barrier"}
)
_MOST_PRODUCTS = 1 << 17  # in a `dot_general`, which NumPy does in a plain loop


def _cast(equation: Any) -> Step | None:
    source, target = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    if equation.primitive.name == "bitcast_convert_type":
        return (lambda x: x.view(target)) if source.itemsize == target.itemsize else None
    # The two differ on a float that an integer or a float8 cannot hold.
    if is_inexact(target) and target.itemsize > 1:
        return (lambda x: x.astype(target)) if source.kind != "c" or target.kind == "c" else None
    return (lambda x: x.astype(target)) if {source.kind, target.kind} <= set("biu") else None


def _in_numpy(equation: Any, adds_floats: bool) -> Step | None:
    name = equation.primitive.name
    if name in ("convert_element_type", "bitcast_convert_type"):
        return _cast(equation)
    avals = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    dtypes = {aval.dtype for aval in avals} - {np.dtype(bool)}
    if name in _MOVES or len(dtypes) > 1:
        table = _MOVES
    elif not any(map(is_inexact, dtypes)):
        table = _ON_SIGNED if all(dtype.kind == "i" for dtype in dtypes) else _ARITHMETIC
    elif not adds_floats or dtypes.isdisjoint((FLOAT64, np.dtype(complex))):
        return _flushing(_UFUNCS[name], *dtypes) if name in _ROUND_ONCE else None
    else:
        table = {FLOAT64: _ON_FLOATS, np.dtype(complex): _ON_COMPLEX}.get(dtypes.pop(), {})
    return table[name](**equation.params) if name in table else None


@functools.lru_cache(maxsize=4096)
def _in_xla(primitive: Any, params: tuple[tuple[str, Any], ...], is_small: bool) -> Step:
    bind = functools.partial(primitive.bind, **dict(params))
    jitted = jax.jit(bind, compiler_options=_compat.quick_compilation(is_small))
    if primitive.multiple_results:
        return lambda *operands: list(map(np.asarray, jitted(*operands)))
    return lambda *operands: np.asarray(jitted(*operands))


class _Unsuitable(Exception):
    pass


class HostProgram:
    """A jaxpr as a list of steps on numbered values."""

    def __init__(self, jaxpr: _compat.Jaxpr, adds_floats: bool, is_small: bool) -> None:
        self._adds_floats, self._is_small = adds_floats, is_small
        self._values: list[Any] = [None] * len(jaxpr.in_avals)
        self._steps: list[tuple[Step, list[int], Any]] = []
        self._in_xla: set[Any] = set()
        self.written = self.taken = 0  # steps: as in the program, and as in one run
        self._outputs = self._add(jaxpr, list(range(len(self._values))))
        read = {slot for _, slots, _ in self._steps for slot in slots} | set(self._outputs)
        self._inputs = [slot for slot in range(len(jaxpr.in_avals)) if slot in read]

    def _slot(self, value: Any = None, aval: Any = None) -> int:
        self._values.append(None if aval is None else np.asarray(value).astype(aval.dtype))
        return len(self._values) - 1

    def _add(self, jaxpr: _compat.Jaxpr, inputs: list[int]) -> list[int]:
        constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
        slots = {variable: self._slot(x, variable.aval) for variable, x in constants}
        slots.update(zip(jaxpr.jaxpr.invars, inputs, strict=True))

        def read(atoms: Any) -> list[int]:
            return [
                self._slot(a.val, a.aval) if isinstance(a, Literal) else slots[a] for a in atoms
            ]

        for equation in jaxpr.jaxpr.eqns:
            name, results = equation.primitive.name, read(equation.invars)
            if name == "jit":
                results = self._add(equation.params["jaxpr"], results)
            elif name == "broadcast_in_dim" and (known := self._values[results[0]]) is not None:
                results = [self._slot()]
                self._values[-1] = _broadcast(**equation.params)(known)
            elif name not in _FOR_THE_COMPILER:
                operands = results
                results = [self._slot() for _ in equation.outvars]
                written = results if equation.primitive.multiple_results else results[0]
                self._steps.append((self._step(equation), operands, written))
            slots.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.jaxpr.outvars)

    def _step(self, equation: Any) -> Step:
        avals = [variable.aval for variable in (*equation.invars, *equation.outvars)]
        if not all(isinstance(getattr(aval, "dtype", None), np.dtype) for aval in avals):
            raise _Unsuitable
        if equation.primitive.name in ("cond", "scan") and self._adds_floats:
            return self._control(equation.primitive.name, equation.params)
        self.written, self.taken = self.written + 1, self.taken + 1
        is_product = equation.primitive.name in ("dot_general", "conv_general_dilated")
        if is_product and math.prod(aval.size for aval in avals) > _MOST_PRODUCTS**2:
            raise _Unsuitable
        if step := _in_numpy(equation, self._adds_floats):
            return step
        self._in_xla.add((equation.primitive, *avals))
        holds_program = any(jax.extend.core.jaxprs_in_params(equation.params))
        is_plain = _compat.is_built_in(equation.primitive) and not holds_program
        if len(self._in_xla) > _MOST_IN_XLA or not is_plain:
            raise _Unsuitable
        return _in_xla(equation.primitive, tuple(equation.params.items()), self._is_small)

    def _control(self, name: str, params: Any) -> Step:
        """Multi-word sums are short scans, and their rare cases are branches."""
        jaxprs, length = params.get("branches") or [params["jaxpr"]], params.get("length", 1)
        bodies = [HostProgram(jaxpr, self._adds_floats, self._is_small) for jaxpr in jaxprs]
        self.written += sum(body.written for body in bodies)
        self.taken += length * max(body.taken for body in bodies)
        if name == "cond":
            return lambda index, *operands: bodies[index](operands)
        constants, carried = _compat.scan_counts(params)
        if params["reverse"] or len(jaxprs[0].out_avals) > carried:
            raise _Unsuitable

        def scan(*operands: Any) -> Any:
            carry, stacks = list(operands[constants:][:carried]), operands[constants + carried :]
            for i in range(length):
                carry = bodies[0]([*operands[:constants], *carry, *(x[i] for x in stacks)])
            return carry

        return scan

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        """Raises FloatingPointError at an underflow, where XLA would flush and NumPy not."""
        values = self._values.copy()
        for slot in self._inputs:
            values[slot] = np.asarray(arrays[slot])
        with np.errstate(all="ignore", under="raise"):
            for step, operands, written in self._steps:
                result = step(*[values[slot] for slot in operands])
                if type(written) is int:
                    values[written] = result
                else:
                    for slot, x in zip(written, result, strict=True):
                        values[slot] = x
        return [values[slot] for slot in self._outputs]


def host_program(jaxpr: _compat.Jaxpr, adds_floats: bool, is_small: bool) -> HostProgram | None:
    """Unless it `adds_floats`, it leaves sums and quotients to XLA, which has its own ways."""
    try:
        return HostProgram(jaxpr, adds_floats, is_small)
    except _Unsuitable:
        return None
