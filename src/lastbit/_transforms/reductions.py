"""`lastbit.sum` and its kin: ordinary programs, run with a stated accumulator."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_tuple

from lastbit._arithmetics.accumulating import EXACT, PAIRS, accumulator_name
from lastbit._arithmetics.per_site import PerSite, Treatments
from lastbit._arithmetics.statistic import Statistic
from lastbit._arithmetics.treatments import Treatment, adding_in, adds
from lastbit._formats import is_complex, is_inexact, precision, real_dtype
from lastbit._formats.names import canonical
from lastbit._interpreter.arithmetic import Arithmetic
from lastbit._interpreter.sites import Site
from lastbit._transforms import mapped_sums
from lastbit._transforms.norms import general_norm
from lastbit._transforms.number import keeping_tails
from lastbit._transforms.staging import extend

Axis = int | Sequence[int] | None


@dataclass(frozen=True)
class _EverySum(Treatments):
    accumulator: str

    is_observable = False

    def of(self, site: Site, base: Arithmetic) -> Treatment | None:
        return adding_in(self.accumulator) if adds(site) else None


@functools.cache
def _staged(program: Callable[..., Any], accumulator: str, statics: tuple[str, ...]) -> Any:
    return keeping_tails(
        extend(program, PerSite(_EverySum(accumulator)), None, None, statics), statics
    )


def _run(program: Callable[..., Any], accumulate: Any, *arrays: Any, **options: Any) -> Any:
    """The `options` are static. Without an accumulator, their `dtype` is that too."""
    if options.get("dtype") is not None:
        options["dtype"] = canonical(jnp.dtype(options["dtype"]))
        options["cast_first"] = accumulate is None
        if accumulate is None and is_inexact(options["dtype"]):
            accumulate = options["dtype"]
    accumulator = accumulator_name(EXACT if accumulate is None else accumulate)
    arrays = tuple(jnp.asarray(x) if isinstance(x, list | tuple) else x for x in arrays)
    return _staged(program, accumulator, tuple(options))(*arrays, **options)


def _axes(axis: Axis) -> tuple[int, ...] | None:
    return None if axis is None else tuple(map(operator.index, axis if np.ndim(axis) else [axis]))  # type: ignore[arg-type, list-item]


def _names(axis_name: Any) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(names)) < len(names):
        raise ValueError(f"axis_name must list each axis once, and this is {names}.")
    return names


def _no_out(out: None) -> None:
    if out is not None:
        raise NotImplementedError("The `out` argument is not supported, as in jax.numpy.")


def _statistic(
    x: Any,
    where: Any = None,
    centre: Any = None,
    *,
    kind: Any,
    axis: tuple[int, ...] | None,
    names: tuple[Hashable, ...] = (),
    dtype: Any = None,
    cast_first: bool = False,
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    x = jnp.asarray(x)
    if where is not None and jnp.result_type(where) != np.bool_:
        raise ValueError(f"`where` must be a boolean array, not one of {jnp.result_type(where)}.")
    axes = tuple(sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)))
    natural = x.dtype if is_inexact(x.dtype) else _as_in_jax(kind, x.dtype)
    dtype = natural if dtype is None else dtype
    if not is_inexact(dtype):
        if kind != "sum":
            raise TypeError(f"The dtype of a {kind} must be a float, not {dtype}.")
        return _added_over(names, jnp.sum(x, axes, dtype, keepdims=keepdims, where=where))
    is_spread = kind not in ("sum", "mean")
    if is_complex(x.dtype) and not is_complex(dtype) and cast_first and is_spread:
        raise ValueError(f"A complex array cannot be cast to {dtype}. Pass `accumulate` too.")
    if cast_first:
        x = x.astype(dtype)
    operands = [x]
    if where is not None:
        mask = jnp.broadcast_to(where, x.shape)
        operands = [jnp.where(mask, x, jnp.zeros_like(x)), mask][: 1 + (kind != "sum")]
    masked = len(operands) > 1
    if centre is not None:
        operands.append(
            jnp.broadcast_to(centre, x.shape).astype(x.dtype if cast_first else natural)
        )
    result_dtype = real_dtype(dtype) if is_spread else dtype
    result = Statistic(kind, axes + names, result_dtype, masked, ddof)(*operands)
    return jnp.expand_dims(result, axes) if keepdims else result


def _as_in_jax(kind: str, dtype: np.dtype) -> np.dtype:
    reduction = jnp.linalg.norm if kind == "norm" else getattr(jnp, kind)
    return jax.eval_shape(reduction, jax.ShapeDtypeStruct((1,), dtype)).dtype


def sum(
    x: Any,
    axis: Axis = None,
    *,
    dtype: Any = None,
    accumulate: Any = None,
    keepdims: bool = False,
    where: Any = None,
    axis_name: Any = None,
) -> Array:
    """The exact sum, rounded once. Its bits depend on neither the order nor the devices.

    Args:
      x: an array, or a `DoubleDouble`, which gives one.
      axis, keepdims, where: as in `jax.numpy.sum`.
      dtype: of the result. Without `accumulate`, `x` is cast to it and added in it.
      accumulate: "exact", "doubledouble" or a float dtype to add in; `x` is not cast to `dtype`.
      axis_name: mapped axes of `shard_map`, `pmap` or `vmap` to add over too, before rounding.
    """
    options = {"axis": _axes(axis), "names": _names(axis_name), "keepdims": keepdims}
    return _run(_statistic, accumulate, x, where, kind="sum", dtype=dtype, **options)


def mean(
    a: Any,
    axis: Axis = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = None,
    accumulate: Any = None,
    axis_name: Any = None,
) -> Array:
    """The exact mean, rounded once. With any accumulator it divides by the true count.

    The arguments are those of `jax.numpy.mean`, with the meanings that `lastbit.sum` gives them.
    """
    _no_out(out)
    options = {"axis": _axes(axis), "names": _names(axis_name), "keepdims": keepdims}
    return _run(_statistic, accumulate, a, where, kind="mean", dtype=dtype, **options)


def _spread(kind: str, summary: str) -> Callable[..., Array]:
    def spread(
        a: Any,
        axis: Axis = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = None,
        mean: Any = None,
        correction: float | None = None,
        accumulate: Any = None,
        axis_name: Any = None,
    ) -> Array:
        _no_out(out)
        if correction is not None and ddof != 0:
            raise ValueError("Pass ddof or correction, not both.")
        options = {"axis": _axes(axis), "names": _names(axis_name), "keepdims": keepdims}
        ddof = float(ddof if correction is None else correction)
        return _run(
            _statistic, accumulate, a, where, mean, kind=kind, dtype=dtype, ddof=ddof, **options
        )

    spread.__name__ = spread.__qualname__ = kind
    spread.__doc__ = f"""{summary}, within an ulp and with no overflow on the way.

    The arguments are those of `jax.numpy.{kind}`, with the meanings that `lastbit.sum` gives
    them. `ddof` is static.
    """
    return spread


var, std = _spread("var", "The variance"), _spread("std", "The standard deviation")


def _norm(x: Any, *, ord: Any, axis: Any, names: Any, keepdims: bool, is_wide: bool) -> Array:
    x = jnp.asarray(x)
    dtype = real_dtype(x.dtype) if is_inexact(x.dtype) else _as_in_jax("norm", x.dtype)
    like = jax.eval_shape(  # checks the arguments
        lambda x: jnp.linalg.norm(x.real.astype("float32"), ord, axis, keepdims), x
    )
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    is_vector = len(axes) == 1
    if ord in (None, "fro", "f") or (ord == 2 and is_vector):
        return _statistic(x, kind="norm", axis=axes, names=names, keepdims=keepdims)
    if ord == -2 and not is_vector:
        raise ValueError(
            "lastbit.norm cannot promise the last bit of a smallest singular value (ord=-2). "
            "Use lastbit.doubledouble(jnp.linalg.norm, static_argnums=(1, 2, 3))."
        )
    if names and (ord in (0, np.inf, -np.inf) or not is_vector):
        raise ValueError(f"axis_name needs a norm that is one sum, which ord={ord!r} is not.")
    x = x if is_inexact(x.dtype) else x.astype(dtype)
    if ord != 1 or not is_vector:
        return general_norm(x, ord, axes, names, is_wide).reshape(like.shape)
    sizes = _statistic(x, kind="norm", axis=()) if is_complex(x.dtype) else jnp.abs(x)
    return _statistic(sizes, kind="sum", axis=axes, names=names, keepdims=keepdims)


def norm(
    x: Any,
    ord: Any = None,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    accumulate: Any = None,
    axis_name: Any = None,
) -> Array:
    """The norm, within an ulp and with no overflow on the way.

    The arguments are those of `jax.numpy.linalg.norm` and `lastbit.sum`. A matrix's `ord=-2`
    is refused.
    """
    options = {"axis": _axes(axis), "names": _names(axis_name), "keepdims": keepdims}
    is_wide = accumulate is None or accumulator_name(accumulate) in (EXACT, PAIRS)
    return _run(_norm, accumulate, x, ord=ord, is_wide=is_wide, **options)


def _cumsum(x: Any, *, axis: int | None, dtype: Any, names: Any, cast_first: bool = False) -> Array:
    x = jnp.asarray(x)
    if names:
        x = x.astype(dtype) if cast_first else x
        return mapped_sums.cumsum(x, jnp.cumsum(x, axis, dtype), names, axis)
    both_floats = dtype is not None and is_inexact(dtype) and is_inexact(x.dtype)
    if both_floats and not cast_first and precision(dtype) < precision(x.dtype):
        return jnp.cumsum(x, axis).astype(dtype)
    return jnp.cumsum(x, axis, dtype)


def cumsum(
    a: Any,
    axis: int | None = None,
    dtype: Any = None,
    out: None = None,
    *,
    accumulate: Any = None,
    axis_name: Any = None,
) -> Array:
    """Each prefix's exact sum, rounded.

    The arguments are those of `jax.numpy.cumsum`, with the meanings that `lastbit.sum` gives them.
    With `axis_name`, each device's sums go on from those of the devices before it.
    """
    _no_out(out)
    return _run(_cumsum, accumulate, a, axis=axis, dtype=dtype, names=_names(axis_name))


def _dot(a: Any, b: Any, *, names: Any, **options: Any) -> Array:
    local = jnp.dot(a, b, **options)
    if names and is_inexact(local.dtype):
        return mapped_sums.dot(a, b, local, names, options["precision"])
    return _added_over(names, local)


def _added_over(names: Any, x: Array) -> Array:
    return lax.psum(x, names).astype(x.dtype) if names else x


def dot(
    a: Any,
    b: Any,
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    accumulate: Any = None,
    axis_name: Any = None,
) -> Array:
    """`jax.numpy.dot`, with each element the exact sum of exact products, rounded once.

    `accumulate` and `axis_name` are as in `lastbit.sum`. `precision` matters only where the
    accumulator is a dtype.
    """
    options = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return _run(_dot, accumulate, a, b, precision=precision, names=_names(axis_name), **options)


def _segment_sum(data: Any, segment_ids: Any, *, names: Any, **options: Any) -> Array:
    data, ids = jnp.asarray(data), jnp.asarray(segment_ids)
    local = jax.ops.segment_sum(data, ids, **options)
    if names and is_inexact(local.dtype):
        return mapped_sums.segment_sum(data, ids, local, names, options["mode"])
    return _added_over(names, local)


def segment_sum(
    data: Any,
    segment_ids: Any,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    accumulate: Any = None,
    axis_name: Any = None,
) -> Array:
    """`jax.ops.segment_sum`, with each segment's exact sum rounded once.

    `accumulate` and `axis_name` are as in `lastbit.sum`. The accumulator takes the place of
    `bucket_size`, which is ignored.
    """
    count: Any = num_segments
    if count is None:
        with jax.ensure_compile_time_eval():
            count = jnp.max(jnp.asarray(segment_ids), initial=0) + bool(np.size(segment_ids))
    if isinstance(count, jax.core.Tracer):
        raise TypeError("Under a transformation, segment_sum needs a static num_segments.")
    options: Any = {"indices_are_sorted": indices_are_sorted, "unique_indices": unique_indices}
    options |= {"mode": mode} | ({} if out_sharding is None else {"out_sharding": out_sharding})
    options |= {"num_segments": operator.index(count)}
    return _run(_segment_sum, accumulate, data, segment_ids, names=_names(axis_name), **options)


def _psum(x: Any, *, names: Any, groups: Any) -> Array:
    if groups is None:
        return _statistic(x, kind="sum", axis=(), names=names)
    return lax.psum(x, names, axis_index_groups=groups)


def psum(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """`jax.lax.psum` of a pytree, with each element's exact sum rounded once.

    To add each device's elements too, without rounding in between, use `lastbit.sum` with
    `axis_name`.
    """
    groups = axis_index_groups and tuple(map(tuple, axis_index_groups))

    def of_leaf(leaf: Any) -> Any:
        if not (hasattr(leaf, "dtype") and is_inexact(leaf.dtype)):
            return lax.psum(leaf, axis_name, axis_index_groups=axis_index_groups)
        return _run(_psum, EXACT, leaf, names=_names(axis_name), groups=groups)

    return jax.tree.map(of_leaf, x, is_leaf=lambda leaf: hasattr(leaf, "dtype"))
