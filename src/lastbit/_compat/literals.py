"""The Python numbers that tracing rounds into literals."""

import functools
import threading
import weakref
from typing import Any

import jax
from jax import lax
from jax._src import config, source_info_util
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.scipy import special

_WRITTEN: dict[int, tuple[Any, complex]] = {}  # by the id of a literal that is still alive
_MARK = "(?#lastbit)"  # a comment in a regular expression
_lock = threading.Lock()


def record_literals() -> None:
    """From now on, remember each Python number that tracing rounds into a literal.

    This changes no computation. Nor does keeping the lines of backward rules, which it starts too.
    """
    with _lock:
        _wrap_rules()


@functools.cache
def _wrap_rules() -> None:
    fold = pe.const_fold_rules[lax.convert_element_type_p]

    def fold_and_record(constants: Any, *rest: Any) -> Any:
        results = fold(constants, *rest)
        if results and (written := as_written(constants[0])) is not None:
            key = id(results[0])
            _WRITTEN[key] = weakref.ref(results[0], lambda _: _WRITTEN.pop(key, None)), written
        return results

    pe.const_fold_rules[lax.convert_element_type_p] = fold_and_record
    _keep_lines_of_backward_rules()
    if jax.__version_info__ < (0, 11):
        _name_recipes()


def _name_recipes() -> None:
    """JAX 0.10 inlines these. Traced for lastbit, each becomes a call that a rule can replace."""

    def named(fun: Any) -> Any:
        jitted, setting = jax.jit(fun), config.hlo_source_file_canonicalization_regex
        return lambda *args: (jitted if (setting.value or "").startswith(_MARK) else fun)(*args)

    for name in ("_ndtr", "_ndtri", "_betaln_impl"):
        setattr(special, name, named(getattr(special, name)))


def _keep_lines_of_backward_rules() -> None:
    """JAX gives all that a `custom_vjp` backward rule does the traceback of the forward call."""
    rules = (
        ad.fancy_transposes if ad.custom_lin_p in ad.fancy_transposes else ad.primitive_transposes
    )
    transpose = rules[ad.custom_lin_p]

    def with_own_lines(*args: Any, **params: Any) -> Any:
        state = source_info_util._source_info_context
        outer = state.context
        state.context = source_info_util.SourceInfo(None, outer.name_stack)
        try:
            return transpose(*args, **params)
        finally:
            state.context = outer

    rules[ad.custom_lin_p] = with_own_lines


def as_written(literal: Any) -> complex | None:
    """The Python number that a float literal was made from, if that is known.

    It is an `int` only if float64 cannot hold it.
    """
    if isinstance(literal, int) and abs(literal) < 2**64 and float(literal) != literal:
        return int(literal)
    if isinstance(literal, int | float | complex):
        return complex(literal) if isinstance(literal, complex) else float(literal)
    return _WRITTEN.get(id(literal), (None, None))[1]


def tracing_literals() -> Any:
    """A context that records literals, and so must not reuse what was traced outside it.

    It respells a pattern that is part of JAX's cache keys, and changes no computation.
    """
    record_literals()
    setting = config.hlo_source_file_canonicalization_regex
    is_marked = (setting.value or "").startswith(_MARK)
    return setting(setting.value if is_marked else f"{_MARK}{setting.value or '(?!)'}")


def tracing_apart(mark: int) -> Any:
    """A context that shares its traces only with those of the same `mark`."""
    setting = config.hlo_source_file_canonicalization_regex
    return setting(f"{setting.value or '(?!)'}(?#{mark})")
