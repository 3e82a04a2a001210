"""Special functions: the primitives, and JAX's own recipes that are fitted to one dtype."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from lastbit import _compat
from lastbit._arithmetics.rules.table import elementwise, replaces, rule, stored, widened
from lastbit._formats import FLOAT64, is_complex
from lastbit._interpreter.arithmetic import Call, Value, has_float_dtype
from lastbit._interpreter.sites import Site, propagate
from lastbit._words import Words, special
from lastbit._words.special import normal

elementwise(
    {
        "erf": special.erf,
        "erfc": special.erfc,
        "erf_inv": special.erf_inv,
        "lgamma": special.lgamma,
        "digamma": special.digamma,
        "polygamma": special.polygamma,
        "zeta": special.zeta,
        "bessel_i0e": special.bessel_i0e,
        "bessel_i1e": special.bessel_i1e,
    },
    in_float64=True,
)


def _needs_guard_words(call: Call) -> bool:
    """Whether the result keeps all the digits of the float64 words that compute it."""
    format = call.out_formats[0]
    return bool(format.dtype == FLOAT64 and format.count > 1)


def _guarded(kernel: Callable[..., Words], call: Call) -> Sequence[Value]:
    return stored(call, kernel(*widened(call, True), guarded=_needs_guard_words(call)))


_GUARDED: dict[str, Callable[..., Words]] = {
    "igamma": special.igamma,
    "igammac": special.igammac,
    "igamma_grad_a": special.igamma_grad_a,
    "regularized_incomplete_beta": special.betainc,
}
for _name, _kernel in _GUARDED.items():
    rule(_name)(partial(_guarded, _kernel))

Axes = dict[int, tuple[int, ...]]  # by operand: where each of its axes lies in a value


def _follow_axes(jaxpr: Any, inputs: Sequence[Axes]) -> list[Axes]:
    """Where the operands' axes lie in the results of an elementwise function.

    vmap leaves the broadcasts and transposes that align the operands inside the call.
    """

    def through(site: Site, operands: list[Axes]) -> list[Axes]:
        params = site.params
        if site.name in ("jit", "custom_jvp_call"):
            body = _compat.closed(params.get("jaxpr") or params["call_jaxpr"]).jaxpr
            return _follow_axes(body, operands)
        merged = {i: axes for operand in operands for i, axes in operand.items()}
        if site.name in ("broadcast_in_dim", "transpose"):
            moves = params.get("broadcast_dimensions", np.argsort(params.get("permutation", ())))
            merged = {i: tuple(int(moves[axis]) for axis in axes) for i, axes in merged.items()}
        return [merged] * len(site.out_avals)

    return propagate(jaxpr, inputs, through, {})


def _aligned(x: Words, axes: Sequence[int], shape: tuple[int, ...]) -> Words:
    order = [int(axis) for axis in np.argsort(axes)]
    return x.map(lambda word: lax.broadcast_in_dim(word.transpose(order), shape, sorted(axes)))


def _is_whole(arity: int, kinds: Sequence[str], site: Site) -> bool:
    """The pieces that autodiff splits a jit into have other signatures."""
    operands = site.in_avals[site.params.get("num_consts", 0) :]
    is_whole = site.name in kinds and len(operands) == arity
    is_real = all(has_float_dtype(a) and not is_complex(a.dtype) for a in operands + site.out_avals)
    return is_whole and is_real and (site.name != "jit" or len(site.out_avals) == 1)


def _recipe(kernel: Callable[..., Any], arity: int, call: Call) -> Sequence[Value]:
    site, constants = call.site, call.params.get("num_consts", 0)
    operands, shape = widened(call, True)[constants:], site.out_avals[0].shape
    if arity > 1:
        body = _compat.closed(call.params.get("jaxpr") or call.params["call_jaxpr"]).jaxpr
        own = [{i: tuple(range(len(x.shape)))} for i, x in enumerate(operands)]
        axes = _follow_axes(body, [{}] * constants + own)[0]
        operands = [_aligned(x, axes[i], shape) for i, x in enumerate(operands)]
    options = {"guarded": _needs_guard_words(call)} if kernel is special.gamma else {}
    results = kernel(*operands, **options)
    # Of a slope and its companion, dead-code elimination may have left only the slope.
    return stored(call, results[: len(site.out_avals)] if isinstance(results, tuple) else results)


# The kernel and its number of operands, for each function that JAX fits to a dtype.
_CUSTOM_JVP_RECIPES: dict[str, tuple[Callable[..., Any], int]] = {
    "erfcx": (special.erfcx, 1),
    "erfcx slope": (lambda x, _: normal.erfcx_slope(x), 2),
    "ndtr": (special.ndtr, 1),
    "log_ndtr": (special.log_ndtr, 1),
    "log_ndtr slope": (normal.log_ndtr_slope, 1),
    "ndtri": (special.ndtri, 1),
    "ndtri slope": (normal.ndtri_slope, 2),
    "erfcinv": (special.erfcinv, 1),
    "erfcinv slope": (normal.erfcinv_slope, 2),
    "erf_inv slope": (normal.erf_inv_slope, 2),
    "exp(-x²)": (normal.gaussian, 1),
    "exp(-x²/2)": (partial(normal.gaussian, rate=-0.5), 1),
    "gamma": (special.gamma, 1),
}
_JITTED = ("ndtr", "ndtri")  # in JAX 0.10, where `_compat` makes them calls
for _name, (_kernel, _arity) in _CUSTOM_JVP_RECIPES.items():
    _applies = partial(_is_whole, _arity, ["custom_jvp_call", *["jit"] * (_name in _JITTED)])
    replaces(f"fitted {_name}", _applies)(partial(_recipe, _kernel, _arity))
replaces("fitted betaln", partial(_is_whole, 2, ["jit"]))(partial(_recipe, special.betaln, 2))
