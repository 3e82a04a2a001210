"""What JAX's primitives are, and rules for new ones."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax._src import checkify, core
from jax._src.interpreters import ad, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import linalg

from lastbit._compat.programs import Equation

fma: Callable[..., jax.Array] | None = getattr(lax, "fma", None)  # JAX 0.12.1 and later


def register_dead_code_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(used_outputs, equation)`, for a primitive that takes no Ref; JAX 0.12 lists those."""

    def adapted(used: list[bool], *rest: Any) -> Any:
        equation = rest[-1]
        if not any(used) and not pe.has_effects(equation):
            return [False] * len(equation.invars), None
        return rule(used, equation)

    pe.dce_rules[primitive] = adapted


def register_checkify_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule(checkify_jaxpr, error, enabled, *operands, **params)`; JAX 0.12 adds a context."""
    leading = int(hasattr(checkify, "CheckifyContext"))

    def adapted(*args: Any, **params: Any) -> Any:
        transform = functools.partial(checkify.jaxpr_to_checkify_jaxpr, *args[:leading])
        return rule(transform, *args[leading:], **params)

    checkify.error_checks[primitive] = adapted


@functools.cache
def _built_in_primitives() -> frozenset[Any]:
    modules = [module for name, module in sys.modules.items() if name.startswith("jax._src.lax")]
    members = (member for module in modules for member in vars(module).values())
    return frozenset(m for m in members if isinstance(m, core.Primitive)) | {ad.add_jaxvals_p}


def is_built_in(primitive: Any) -> bool:
    """Whether `primitive` is one of `jax.lax`'s, which take any float dtype that XLA does."""
    return primitive in _built_in_primitives()


_ELEMENTWISE_PARAMS = frozenset(
    """
    accuracy exponent_bits input_dtype mantissa_bits new_dtype out_dtype rounding_method sharding
    unroll weak_type y
    """.split()
)


def is_elementwise(equation: Equation) -> bool:
    """Whether each element of the one result depends on the operands' elements in its place."""
    primitive = equation.primitive
    is_linear_algebra = getattr(linalg, f"{primitive.name}_p", None) is primitive
    simple = _ELEMENTWISE_PARAMS.issuperset(equation.params) and len(equation.outvars) == 1
    return simple and is_built_in(primitive) and not is_linear_algebra and bool(equation.invars)


def without_varying_types(primitive: Any, params: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The collective that computes the same where types do not say what varies across devices."""
    twins = {"psum_invariant": lax.psum_p, "all_gather_invariant": lax.all_gather_p}
    if primitive.name not in twins:
        return primitive, params
    return twins[primitive.name], params | {"axis_index_groups": None}


def sparse_definition(primitive: Any) -> Callable[..., Any] | None:
    """The JAX function that a primitive of `jax.experimental.sparse` is lowered through."""
    rule = getattr(mlir._lowerings.get(primitive), "rule", None)
    fun = inspect.getclosurevars(rule).nonlocals.get("fun") if inspect.isfunction(rule) else None
    return fun if getattr(fun, "__module__", "").startswith("jax.experimental.sparse") else None


def primitive_harnesses() -> list[Any]:
    """JAX's own test cases for its primitives, that the default platform is meant to run."""
    with jax.enable_x64(True):  # or there are no 64-bit ones
        from jax._src.internal_test_util import test_harnesses

        return [h for h in test_harnesses.all_harnesses if h.filter(jax.default_backend())]
