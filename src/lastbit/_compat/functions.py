"""Telling JAX's own functions and constants by their private names, files and tracebacks.

A release of JAX that renames one of these raises no error: the rule for it just stops applying.
The tests of the special functions and of the constants then fail.
"""

import inspect
import itertools
import os
from typing import Any

import jax
from jax._src import core

from lastbit._compat.programs import Equation

_JAX = os.path.dirname(jax.__file__)
_JAX_SOURCE = os.path.dirname(core.__file__) + os.sep
_LIBRARY = ("lax/", "nn/", "numpy/", "ops/", "random/", "scipy/")
# The names under which lastbit lists its rules.
_RULE_NAMES = {
    "_betaln": "fitted betaln",
    "_erfcinv": "fitted erfcinv",
    "_erfcinv_grad": "fitted erfcinv slope",
    "_erfcx": "fitted erfcx",
    "_erfcx_grad": "fitted erfcx slope",
    "_frexp": "frexp",
    "_log_ndtr": "fitted log_ndtr",
    "_log_ndtr_grad_and_shift": "fitted log_ndtr slope",
    "_ndtr": "fitted ndtr",
    "_ndtri": "fitted ndtri",
    "_ndtri_grad": "fitted ndtri slope",
    "erf_inv_jvp_scale": "fitted erf_inv slope",
    "exp_neg_half_sq": "fitted exp(-x²/2)",
    "exp_neg_sq": "fitted exp(-x²)",
    "gamma_real": "fitted gamma",
    "log_ndtr": "fitted log_ndtr",  # JAX 0.10
}
_JIT_BOUNDARY = "reraise_with_filtered_traceback"  # all that shows of an inlined function
_TRANSFORMS = frozenset({"grad", "value_and_grad", "vmap", "jacfwd", "jacrev", "checkpoint"})
_DIFFERENTIATES = frozenset({"_pjit_jvp", "_pjit_linearize"})
_OF_INLINED_FUNCTIONS = ("1/ln 10", "pi/180", "180/pi", "1/3")
_CONSTANTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["erf", "erfc"], ("2/sqrt pi", "-2/sqrt pi")),
    "cbrt": ("1/3",),
    "erf_inv": ("sqrt pi/2",),
    "_ndtr": ("sqrt 1/2",),
    **dict.fromkeys(["radians", "degrees"], _OF_INLINED_FUNCTIONS),
    **dict.fromkeys(["sinc", "sinpi", "cospi", "tanpi"], ("pi", "-pi")),
    **dict.fromkeys(["asinpi", "acospi", "atanpi", "atan2pi"], ("1/pi", "-1/pi", "pi")),
    **dict.fromkeys(["exp2m1", "log2p1", "logaddexp2", "_logaddexp2_jvp"], ("ln 2", "1/ln 2")),
    # In JAX 0.10, the derivatives of log_ndtr and of erfcx, whose rule is a lambda.
    "_norm_logpdf": ("ln sqrt 2pi",),
    "<lambda>": ("2/sqrt pi",),
}
# JAX's own frames that say nothing of what was computed.
_PLUMBING = tuple(
    """
    core.py pjit.py api traceback_util.py source_info_util.py interpreters/ linear_util.py
    profiler.py lax/ numpy/ufunc numpy/array_methods.py numpy/util.py custom_derivatives.py util.py
    numpy/reductions.py numpy/indexing.py numpy/lax_numpy.py ops/scatter.py numpy/einsum.py
    numpy/tensor_contractions.py numpy/vectorize.py tree ad_ shard_map.py flattree.py hijax.py
    stages.py
    """.split()
)


def _within_jax(file: str) -> str:
    return file.partition(_JAX_SOURCE)[2].replace(os.sep, "/")


def _source_file(equation: Equation) -> str:
    """Where in `jax._src` the function that `equation` calls is defined; "" for any other."""
    body = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
    return _within_jax(getattr(getattr(body, "debug_info", None), "func_src_info", ""))


def jax_function_name(equation: Equation) -> str | None:
    """The name of the function of JAX's own that `equation` calls, if it calls one.

    The parts that autodiff splits a function into keep its name, but not its arguments' names.
    """
    if equation.primitive.name == "call_hi_primitive":  # JAX 0.12
        kind = type(equation.params["_prim"])
        return kind.__name__ if kind.__module__.startswith("jax.") else None
    if equation.primitive.name not in ("jit", "custom_jvp_call") or not _source_file(equation):
        return None
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    is_part = equation.primitive.name == "jit" and body.debug_info.arg_names is None
    return None if is_part else str(body.debug_info.func_name)


def rule_name(equation: Equation) -> str | None:
    """As `jax_function_name`, but the same in every release of JAX."""
    name = jax_function_name(equation)
    return name and _RULE_NAMES.get(name, name)


def is_library_call(equation: Equation) -> bool:
    """Whether it calls a jitted function of `jax.numpy`, `jax.scipy` or their kin."""
    return equation.primitive.name == "jit" and _source_file(equation).startswith(_LIBRARY)


def calls_a_sampler(equation: Equation) -> bool:
    """Whether it calls a function of `jax.random` that does more than move the user's data."""
    is_random = equation.primitive.name == "jit" and _source_file(equation).startswith("random/")
    return is_random and equation.params["name"] != "_shuffle"


def _callers(equation: Equation) -> list[str]:
    """JAX's functions between the user's code and `equation`, innermost first."""
    traceback = equation.source_info.traceback
    frames = traceback.frames if traceback else []
    inside = itertools.takewhile(lambda frame: frame.file_name.startswith(_JAX), frames)
    return [frame.function_name.rpartition(".")[2] for frame in inside]


def is_in_sinc(equation: Equation) -> bool:
    return "sinc" in _callers(equation)


def possible_constants(equation: Equation) -> list[str]:
    """The constants that JAX's own function may have rounded into a literal of `equation`."""
    callers = _callers(equation)
    known = [constant for name in callers for constant in _CONSTANTS.get(name, ())]
    if callers[-1:] == [_JIT_BOUNDARY]:
        known += _OF_INLINED_FUNCTIONS
    if callers[-2:] == [_JIT_BOUNDARY, "__call__"] and _DIFFERENTIATES.intersection(callers):
        known.append("ln 2")  # JAX 0.12's logaddexp2 is a ufunc, and shows as any other does
    return known


def is_plumbing(frame: Any) -> bool:
    return _within_jax(frame.file_name).startswith(_PLUMBING)


def is_in_a_reduction(frame: Any) -> bool:
    return _within_jax(frame.file_name) == "numpy/reductions.py"


def transform_of(fun: Any) -> str | None:
    """The name of JAX's function, such as "grad", that made `fun` from another."""
    if not fun.__globals__.get("__name__", "").startswith("jax."):
        return None
    maker: str = fun.__code__.co_qualname.partition(".")[0].lstrip("_")
    if maker != "api_boundary":  # JAX's traceback filter, round the function that we want
        return maker if maker in _TRANSFORMS else None
    inner = inspect.getclosurevars(fun).nonlocals.get("fun")
    is_direct = inspect.isfunction(inner) and inner is not getattr(fun, "__wrapped__", None)
    return transform_of(inner) if is_direct else None
