"""All the cases, and the public functions that need none."""

import inspect
import pkgutil
import warnings

import jax.scipy.stats
import numpy as np
from tools.truth import arrays, densities, elementwise, matrices, signals
from tools.truth.cases import WRONG, outcomes

_ALL = [
    *(
        *elementwise.NUMPY,
        *arrays.NUMPY,
        *matrices.NUMPY,
        *signals.FFT,
        *elementwise.NN,
        *arrays.NN,
    ),
    *(*elementwise.SPECIAL, *arrays.SPECIAL, *densities.STATS, *arrays.STATS, *matrices.SCIPY),
    *signals.SIGNAL,
]
CASES = [case for case in _ALL if case.function]
_MODULES = "numpy numpy.linalg numpy.fft nn scipy.special scipy.linalg scipy.fft scipy.signal"

# They compute no float: they move, choose, compare or count, or work on integers and types.
_NEED_NONE = """
    all allclose amax amin any append apply_along_axis apply_over_axes arange argmax argmin
    argpartition argsort argwhere array array_equal array_equiv array_repr array_split array_str
    asarray astype atleast_1d atleast_2d atleast_3d bitwise_and bitwise_count bitwise_invert
    bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor block block_diag
    broadcast_arrays broadcast_shapes broadcast_to can_cast choose circulant clip column_stack
    compress concat concatenate conj conjugate convolution_matrix copy copysign count_nonzero delete
    diag diag_indices diag_indices_from diagflat diagonal digitize dsplit dstack einsum_path empty
    empty_like equal expand_dims extract eye fftshift fill_diagonal flatnonzero flip fliplr flipud
    fmax fmin from_dlpack frombuffer fromfile fromfunction fromiter frompyfunc fromstring full
    full_like gcd get_printoptions get_scaled_dot_general_config greater greater_equal hadamard
    hankel hard_tanh heaviside histogram histogram2d histogram_bin_edges histogramdd hsplit hstack
    identity ifftshift imag indices insert intersect1d invert isclose iscomplex iscomplexobj isdtype
    isfinite isin isinf isnan isneginf isposinf isreal isrealobj isscalar issubdtype iterable ix_
    lcm left_shift leslie less less_equal lexsort load logical_and logical_not logical_or
    logical_xor mask_indices matrix_rank matrix_transpose max maximum meshgrid min minimum minmax
    mode moveaxis nan_to_num nanargmax nanargmin nanmax nanmin ndim negative nonzero not_equal
    one_hot ones ones_like packbits pad partition permute_dims piecewise place positive
    printoptions promote_types put put_along_axis rankdata ravel ravel_multi_index real relu relu6
    repeat reshape resize result_type right_shift roll rollaxis rot90 save savez searchsorted select
    set_printoptions setdiff1d setxor1d shape signbit size sort sort_complex split squeeze stack
    swapaxes take take_along_axis tile toeplitz top_k transpose tri tril tril_indices
    tril_indices_from trim_zeros triu triu_indices triu_indices_from union1d unique unique_all
    unique_counts unique_inverse unique_values unpackbits unravel_index unstack vectorize vsplit
    vstack where zeros zeros_like
""".split()
# Their results are defined by the dtype, they need a GPU, or JAX has deprecated them.
_HAVE_NO_ORACLE = """
    nextafter spacing scaled_dot_general scaled_matmul bernoulli.ppf bessel_jn lpmn lpmn_values
""".split()


def unlisted() -> list[str]:
    """The public functions that have no case, and no reason to have none."""
    distributions = inspect.getmembers(jax.scipy.stats, inspect.ismodule)
    modules = [*_MODULES.split(), "scipy.stats", *(f"scipy.stats.{n}" for n, _ in distributions)]
    with warnings.catch_warnings(action="ignore"):
        names = [
            f"{module}.{name}"
            for module in modules
            for name, x in inspect.getmembers(pkgutil.resolve_name(f"jax.{module}"), callable)
            if not name.startswith("_") and not inspect.isclass(x)
        ]
    excused = tuple(f".{name}" for name in _NEED_NONE + _HAVE_NO_ORACLE)
    return sorted({name for name in names if not name.endswith(excused)} - {c.name for c in CASES})


def in_both_dtypes(number: int) -> list[tuple[str, str]]:
    """The outcomes of one case."""
    dtypes = map(np.dtype, ("float32", "float64"))
    try:
        return [(kind, f"{d} {text}") for d in dtypes for kind, text in outcomes(CASES[number], d)]
    except Exception as error:  # a crash is a third outcome too
        return [(WRONG, repr(error)[:300])]
