"""The parameters that lastbit's rules know. A new one may change what a primitive computes."""

from lastbit import _compat
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.sites import Site

# Every rule is at least as accurate as any request, and leaves sharding to the compiler.
_ANYWHERE = frozenset({"accuracy", "sharding", "out_sharding"})
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
_OF_PRIMITIVES = {
    "approx_top_k": "k reduction_dimension recall_target is_max_k aggregate_to_topk "
    "reduction_input_size_override",
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "cond": "branches branches_platforms",
    "conv_general_dilated": "window_strides padding lhs_dilation rhs_dilation dimension_numbers "
    "feature_group_count batch_group_count precision preferred_element_type",
    "convert_element_type": "new_dtype weak_type",
    "conj": "input_dtype _input_dtype",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "custom_linear_solve": "const_lengths jaxprs",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "eig": "compute_left_eigenvectors compute_right_eigenvectors implementation "
    "enable_eigvec_derivs",
    "eigh": "lower sort_eigenvalues subset_by_index algorithm",
    "empty empty2 zeros_like": "shape dtype memory_space",
    "fft": "fft_type fft_lengths",
    "geqp3": "use_magma",
    "integer_pow": "y",
    "iota": "dtype shape dimension",
    "mul": "out_dtype",
    "ormqr": "left transpose",
    "pmax pmin psum psum_invariant": "axes axis_index_groups",
    "polynomial": "unroll",
    "qr": "pivoting full_matrices use_magma",
    "reduce": "computation jaxpr dimensions",
    "reduce_max reduce_min reduce_prod reduce_sum": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_scatter": "axis_name scatter_dimension axis_index_groups axis_size tiled",
    "reduce_window": f"jaxpr consts {_WINDOW}",
    "reduce_window_max reduce_window_min reduce_window_sum": _WINDOW,
    "round": "rounding_method",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out linear _split_transpose",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": "update_jaxpr "
    "update_consts dimension_numbers indices_are_sorted unique_indices mode",
    "schur": "compute_schur_vectors sort_eig_vals select_callable",
    "select_and_gather_add select_and_scatter_add": f"select_prim {_WINDOW}",
    "sort": "dimension is_stable num_keys",
    "svd": "full_matrices compute_uv subset_by_index algorithm",
    "symmetric_product": "alpha beta",
    "top_k": "k axis is_stable",
    "triangular_solve": "left_side lower transpose_a conjugate_a unit_diagonal",
    "tridiagonal_solve": "perturb_singular",
    "while": "cond_jaxpr cond_nconsts body_jaxpr body_nconsts",
}
KNOWN = {
    name: _ANYWHERE.union(params.split())
    for names, params in _OF_PRIMITIVES.items()
    for name in names.split()
}


def require_known_parameters(site: Site) -> None:
    """For a site that a rule is about to compute in place of JAX."""
    unknown = site.params.keys() - KNOWN.get(site.name, _ANYWHERE)
    if unknown and _compat.is_built_in(site.equation.primitive):
        fault = f"{site} has the parameter {min(unknown)!r}, which its rule does not know"
        raise UnsupportedPrimitiveError(_compat.unsupported_jax(fault))
