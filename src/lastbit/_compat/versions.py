"""Which JAX this is, and whether it has the private names that are looked up as lastbit runs."""

import pkgutil
from importlib.metadata import version

_PRIVATE_NAMES = """
    config._check_vma config.compute_on_context_manager config.threefry_partitionable
    config.config_states dispatch.xla_primitive_callable pmap._cached_shard_map
    config.hlo_source_file_canonicalization_regex compute_on.compute_on_p
    compute_on.extend_compute_type core.EvalTrace core.InternalMutableArrayEffect core.trace_ctx
    core.unsafe_am_i_under_a_jit interpreters.ad.backward_pass interpreters.ad.custom_lin_p
    interpreters.ad.fancy_transposes interpreters.ad.add_jaxvals_p interpreters.mlir._lowerings
    interpreters.mlir.lower_with_sharding_in_types interpreters.partial_eval.close_jaxpr
    interpreters.partial_eval.const_fold_rules interpreters.partial_eval.convert_constvars_jaxpr
    interpreters.partial_eval.dce_jaxpr interpreters.partial_eval.has_effects
    interpreters.partial_eval.trace_to_jaxpr_dynamic
    interpreters.partial_eval.trace_to_jaxpr_nounits
    sharding_impls.UnspecifiedValue source_info_util._source_info_context source_info_util.Scope
    source_info_util.raw_frame_to_frame source_info_util.user_context source_info_util.user_frames
    state.discharge.discharge_state xla_bridge.expand_platform_alias xla_metadata.set_xla_metadata
""".split()


def unsupported_jax(fault: str) -> str:
    import jax
    import jaxlib

    return (
        f"lastbit {version('lastbit')} cannot work with jax {jax.__version__} and jaxlib "
        f"{jaxlib.__version__}: {fault}. Upgrade lastbit, or install the JAX that it was tested "
        "with, which its README names."
    )


def missing_names() -> list[str]:
    missing = []
    for name in _PRIVATE_NAMES:
        try:
            pkgutil.resolve_name(f"jax._src.{name}")
        except (ImportError, AttributeError):
            missing.append(f"jax._src.{name}")
    return missing
