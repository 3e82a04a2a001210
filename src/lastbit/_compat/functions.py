"""Telling JAX's own functions and constants by their private names, files and tracebacks.

If a release of JAX renames a special function, its rule stops applying, and it then counts as a
recipe with no replacement. If it moves their files, lastbit's check at first use fails.
"""

import enum
import inspect
import itertools
import os
from collections.abc import Iterable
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
    "betaln": "fitted betaln",  # JAX 0.10
    "erf_inv_jvp_scale": "fitted erf_inv slope",
    "exp_neg_half_sq": "fitted exp(-x²/2)",
    "exp_neg_sq": "fitted exp(-x²)",
    "gamma_real": "fitted gamma",
    "log_ndtr": "fitted log_ndtr",  # JAX 0.10
}
_JIT_BOUNDARY = "reraise_with_filtered_traceback"  # all that shows of an inlined function
_TRANSFORMS = frozenset({"grad", "value_and_grad", "vmap", "jacfwd", "jacrev", "checkpoint"})
_DIFFERENTIATES = frozenset({"_pjit_jvp", "_pjit_linearize"})
# Where JAX writes formulas, and the functions whose derivative rules hold constants.
_FORMULAS = ("nn/", "scipy/", "third_party/", "image/", "numpy/window_f", "lax/other", "lax/erf")
_SCALES = ("nn/functions", "scipy/fft")
_WITH_CONSTANTS = frozenset(
    """
    acospi asinpi atan2pi atanpi cbrt cospi degrees erf erf_inv erfc exp2m1 log2p1 radians sinc
    sinpi tanpi
    """.split()
)
_SPECIAL = (
    "lax/erf.py",
    *(f"scipy/{name}.py" for name in ("special", "bessel", "betaln", "gamma")),
    *(f"third_party/scipy/{name}.py" for name in ("special", "betaln")),
)
_EXACT_FORMULAS = frozenset(
    """
    <lambda> beta betainc betaln boxcox boxcox1p comb cosm1 _cosm1 _cosm1_jvp digamma entr erf erfc
    erfcinv _erfcinv_jvp _erfcinv_grad_jvp erfcx _erfcx_jvp _erfcx_grad_jvp erfinv expit factorial
    gamma _gamma_real_jvp gammainc gammaincc gammaln gammasgn i0 i0e i1 i1e kl_div _log_p_over_q
    log_ndtr _log_ndtr_jvp log_softmax logit _logit lpmn lpmn_values multigammaln ndtr _ndtr ndtri
    _ndtri_jvp _ndtri_grad_jvp _norm_logpdf poch _poch_m_derivative _poch_z_derivative polygamma
    rel_entr _rel_entr _rel_entr_jvp softmax sph_harm_y _sph_harm _gen_associated_legendre
    _gen_derivatives _gen_recurrence_mask xlog1py _xlog1py_jvp xlogy _xlogy_jvp _xlogx _xlogx_jvp
    zeta _exp_neg_sq_jvp _exp_neg_half_sq_jvp _ndtr_jvp _log_ndtr_grad_and_shift_jvp
    _erf_inv_jvp_scale_jvp
    """.split()
)
_RECIPES = frozenset(
    """
    expm _calc_P_Q _squaring expm_frechet eigh_tridiagonal _entropy_small_mu _entropy_medium_mu
    _entropy_large_mu
    """.split()
)
_FITTED_FILES = {"tpu/linalg/qdwh.py": "qdwh"}  # the default method of polar
if jax.__version_info__ >= (0, 12):
    _FITTED_FILES["scipy/stats/truncnorm.py"] = "truncnorm"
_ROUNDINGS = frozenset({"ceil", "fix", "floor", "rint", "round", "trunc"})
_KEEP_BOOKS = tuple(
    """
    lax/control_flow/ lax/linalg.py lax/slicing.py numpy/indexing.py numpy/linalg.py random/
    scipy/linalg.py scipy/sparse/
    """.split()
)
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


def is_named_recipe(equation: Equation) -> bool:
    """Whether it is a call only because `tracing_literals` made it one."""
    is_old = jax.__version_info__ < (0, 11) and equation.primitive.name == "jit"
    return is_old and equation.params["name"] in ("_ndtr", "_ndtri", "betaln")


def calls_a_sampler(equation: Equation) -> bool:
    """Whether it calls a function of `jax.random` that does more than move the user's data."""
    is_random = equation.primitive.name == "jit" and _source_file(equation).startswith("random/")
    return is_random and equation.params["name"] != "_shuffle"


def _own_frames(equation: Equation) -> list[Any]:
    """JAX's frames between the user's code and `equation`, innermost first."""
    traceback = equation.source_info.traceback
    return _own_of(traceback.frames if traceback else [])


def _callers(equation: Equation) -> list[str]:
    return [frame.function_name.rpartition(".")[2] for frame in _own_frames(equation)]


def is_in_sinc(equation: Equation) -> bool:
    return "sinc" in _callers(equation)


class Author(enum.Enum):
    FORMULA = enum.auto()
    SCALES = enum.auto()  # a formula that may also scale by the root of a length
    INLINED = enum.auto()  # a function such as log10, which leaves no frame of its own


def author_of_literals(equation: Equation, caller: Equation | None) -> Author | None:
    """None if the user wrote the literals of `equation`, which is in the body of `caller`."""
    files = [_within_jax(frame.file_name) for frame in _own_frames(equation)]
    if any(file.startswith(_SCALES) for file in files):
        return Author.SCALES
    callers = _callers(equation)
    is_formula = any(file.startswith(_FORMULAS) for file in files)
    if is_formula or _WITH_CONSTANTS.intersection(callers):
        return Author.FORMULA
    if caller is not None and _source_file(caller).startswith(("lax/other", "numpy/ufuncs")):
        return Author.FORMULA
    if callers[-2:] == [_JIT_BOUNDARY, "__call__"] and _DIFFERENTIATES.intersection(callers):
        return Author.FORMULA  # JAX 0.12's logaddexp2 is a ufunc, and shows as any other does
    is_inlined = callers[-1:] == [_JIT_BOUNDARY] or (caller and is_library_call(caller))
    return Author.INLINED if is_inlined and equation.primitive.name == "mul" else None


def recipe_of(equation: Equation) -> str | None:
    """The public function, if `equation` is a step of an approximation that JAX fits to a dtype.

    In the files of the special functions, each is taken for one unless it is known to be exact.
    """
    traceback = equation.source_info.traceback
    codes = traceback.raw_frames()[0] if traceback else []
    own = itertools.takewhile(lambda code: code.co_filename.startswith(_JAX), codes)
    frames = [(_within_jax(c.co_filename), c.co_qualname.partition(".")[0]) for c in own]
    special = [name for file, name in frames if file.startswith(_SPECIAL)]
    others = [name for file, name in frames if file.startswith("scipy/") and name in _RECIPES]
    if others or not _EXACT_FORMULAS.issuperset(special):
        return str((others or special)[-1].strip("_"))
    return next((_FITTED_FILES[file] for file, _ in frames if file in _FITTED_FILES), None)


def is_plumbing(frame: Any) -> bool:
    return _within_jax(frame.file_name).startswith(_PLUMBING)


def is_in_a_reduction(frame: Any) -> bool:
    return _within_jax(frame.file_name) == "numpy/reductions.py"


def _own_of(frames: Iterable[Any]) -> list[Any]:
    return list(itertools.takewhile(lambda frame: frame.file_name.startswith(_JAX), frames))


def keeps_books(frames: Iterable[Any]) -> bool:
    """Whether an equation with these frames works on JAX's own indices, pivots or counters."""
    return any(_within_jax(frame.file_name).startswith(_KEEP_BOOKS) for frame in _own_of(frames))


def is_in_scipy(frames: Iterable[Any]) -> bool:
    return any("scipy/" in _within_jax(frame.file_name) for frame in _own_of(frames))


def is_in_a_formula(equations: Iterable[Equation]) -> bool:
    """Whether an equation and its callers are a step of one of JAX's functions, but a rounding."""
    for equation in equations:
        names = [frame.function_name for frame in _own_frames(equation) if not is_plumbing(frame)]
        names += [equation.params["name"]] if is_library_call(equation) else []
        if not _ROUNDINGS.issuperset(name.strip("_") for name in names):
            return True
    return False


def is_a_where(caller: Equation | None) -> bool:
    """Whether a select beneath `caller` is one that its user wrote, as a `where` or a `cond`."""
    return not (caller and is_library_call(caller)) or caller.params["name"] in ("_where", "select")


def is_in_a_division(frames: Iterable[Any]) -> bool:
    """JAX takes a remainder to round a quotient down."""
    return any(frame.function_name == "floor_divide" for frame in _own_of(frames))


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
