"""Factorizations and the solves that use them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lastbit._arithmetics.rules.table import replaces, rule, stored, widened
from lastbit._formats import FLOAT64, real_dtype
from lastbit._interpreter.arithmetic import Call, Value
from lastbit._interpreter.control import inlined_body
from lastbit._interpreter.sites import Site
from lastbit._words import Words, loops
from lastbit._words.container import move
from lastbit._words.convert import significant_bits
from lastbit._words.linalg import (
    cholesky,
    eigenvectors,
    exponential,
    lu,
    matrices,
    qr,
    refinement,
    schur,
    spectral,
    triangular,
    tridiagonal,
)
from lastbit._words.linalg.matrices import adjoint, identity
from lastbit._words.matmul import matmul

_GUARD_BITS = 8  # for formats that float64 words have room beyond
_REFINED_FROM = 96  # unknowns; a smaller system is factored sooner than refinement compiles


def _reshaped(x: Value, shape: Sequence[int]) -> Value:
    return move(lambda w: w.reshape(shape), x) if isinstance(x, Words) else x.reshape(shape)


def _on_stacks(name: str, first_rank: int = 2) -> Callable[[Callable[..., Any]], None]:
    """Register `fun(call, *operands)`, on float64 words with exactly one batch axis."""

    def register(fun: Callable[..., Any]) -> None:
        @rule(name, domain="both")
        def adapted(call: Call) -> Sequence[Value] | None:
            operands, avals = widened(call, in_float64=True), call.site.out_avals
            batch = operands[0].shape[:-first_rank]
            if not any(aval.size for aval in avals) or not math.prod(operands[0].shape):
                return _without_arithmetic(call)
            stacks = [_reshaped(x, (math.prod(batch), *x.shape[len(batch) :])) for x in operands]
            results = fun(call, *stacks)
            if results is NotImplemented:
                return None
            results = [results] if isinstance(results, Words) else results
            shaped = [_reshaped(x, aval.shape) for x, aval in zip(results, avals, strict=True)]
            return stored(call, shaped)

    return register


def _without_arithmetic(call: Call) -> Sequence[Value]:
    """The results for an empty matrix: identities and empty arrays, which JAX makes exactly."""
    return call.operands[-1:] if call.site.name == "ormqr" else call.run_as_traced()


def _precision(call: Call, a: Words) -> dict[str, Any]:
    """How far to refine a decomposition, and the dtype whose signs it takes."""
    bits = significant_bits(call.out_formats[0].real) + _GUARD_BITS
    is_double = real_dtype(call.site.in_avals[0].dtype) == FLOAT64
    single = np.dtype(np.complex64 if a.is_complex else np.float32)
    return {
        "bits": min(bits, significant_bits(a.format.real)),
        "plain_dtype": a.dtype if is_double else single,
    }


@_on_stacks("cholesky")
def _cholesky(call: Call, a: Words) -> Any:
    return cholesky.cholesky(a)


@_on_stacks("cholesky_update")
def _cholesky_update(call: Call, upper: Words, vector: Words) -> Any:
    return NotImplemented if upper.is_complex else cholesky.cholesky_update(upper, vector[:, None])


@_on_stacks("lu")
def _lu(call: Call, a: Words) -> Any:
    return lu.lu(a)


@_on_stacks("triangular_solve")
def _triangular_solve(call: Call, a: Words, b: Words) -> Any:
    return triangular.triangular_solve(a, b, **call.params)


def _is_whole_solve(call: Call) -> bool:
    """Whether the site is `jnp.linalg.solve` itself: its derivatives and batches share the name."""
    with jax.enable_x64(call.run.x64):
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in call.site.in_avals]
        (whole,) = jax.make_jaxpr(lambda a, b: jnp.linalg.solve(a, b))(*shapes).eqns
    return str(inlined_body(whole)) == str(inlined_body(call.site.equation))


@rule("solve()", domain="both")
def _solve(call: Call) -> Sequence[Value] | None:
    """Refinement takes n² steps in full precision. Where it stalls, the factorization runs."""
    if len(call.operands) != 2 or not all(isinstance(x, Words) for x in call.operands):
        return None
    a, b = call.operands
    *batch, n = a.shape[:-1] or (0,)
    rows = b.shape if len(b.shape) == 1 else b.shape[:-1]
    if a.count == 1 or n < _REFINED_FROM or a.shape != (*batch, n, n) or rows != (*batch, n):
        return None
    if a.format != b.format or not b.head.size or not _is_whole_solve(call):
        return None
    stacks = [_reshaped(x, (math.prod(batch), n, -1)) for x in widened(call, in_float64=True)]
    x, settled = refinement.solve(*stacks, bits=_precision(call, stacks[0])["bits"])
    results: Sequence[Value] = loops.cond(
        settled,
        lambda: stored(call, _reshaped(x, b.shape)),
        lambda: call.interpret(inlined_body(call.site.equation), call.operands),
    )
    return results


@_on_stacks("tridiagonal_solve", first_rank=1)
def _tridiagonal_solve(call: Call, below: Words, middle: Words, above: Words, b: Words) -> Any:
    bands = move(lambda *ws: jnp.stack(ws, 2), below, middle, above)
    unit = 2.0 ** -significant_bits(call.out_formats[0].real)
    perturbation = 2 * unit if call.params.get("perturb_singular") else 0.0
    tiny = float(jnp.finfo(call.site.out_avals[0].dtype).tiny)
    return tridiagonal.tridiagonal_solve(bands, b, perturbation=perturbation, tiny=tiny)


@rule("symmetric_product", domain="both")
def _symmetric_product(call: Call) -> Sequence[Value]:
    a, c = widened(call, in_float64=True)
    a = _reshaped(a, (math.prod(a.shape[:-2]), *a.shape[-2:]))
    # The factors count as JAX rounds them, like any constant.
    dtype = call.site.out_avals[0].dtype
    alpha, beta = (jnp.asarray(call.params[name], dtype) for name in ("alpha", "beta"))
    return stored(call, _reshaped(matmul(a, matrices.transpose(a)), c.shape) * alpha + c * beta)


@_on_stacks("geqrf")
def _geqrf(call: Call, a: Words) -> Any:
    return qr.householder(a)[:2]


@_on_stacks("geqp3")
def _geqp3(call: Call, a: Words, first: Any) -> Any:
    reflectors, taus, order = qr.householder(a, first != 0)
    return reflectors, order + 1, taus


@_on_stacks("householder_product")
def _householder_product(call: Call, a: Words, taus: Words) -> Any:
    return qr.apply_reflectors(a, taus, identity(a, *a.shape[1:]))


@_on_stacks("ormqr")
def _ormqr(call: Call, a: Words, taus: Words, c: Words) -> Any:
    if call.params["left"]:
        return qr.apply_reflectors(a, taus, c, adjoint=call.params["transpose"])
    return adjoint(qr.apply_reflectors(a, taus, adjoint(c), adjoint=not call.params["transpose"]))


@_on_stacks("qr")
def _qr(call: Call, a: Words) -> Any:
    (batch, m, n), pivoting = a.shape, call.params["pivoting"]
    reflectors, taus, order = qr.householder(a, jnp.zeros((batch, n), bool) if pivoting else None)
    width = m if call.params["full_matrices"] else min(m, n)
    q = qr.apply_reflectors(reflectors, taus, identity(a, m, width))
    return (q, qr.upper_triangle(reflectors, width), order)[: 3 if pivoting else 2]


@_on_stacks("eigh")
def _eigh(call: Call, a: Words) -> Any:
    vectors, values = spectral.eigh(a, lower=call.params["lower"], **_precision(call, a))
    chosen = slice(*(call.params["subset_by_index"] or (None,)))
    return vectors[..., chosen], values[..., chosen]


@_on_stacks("svd")
def _svd(call: Call, a: Words) -> Any:
    if call.params["subset_by_index"] not in (None, (0, min(a.shape[1:]))):
        return NotImplemented  # as in JAX on CPU and GPU
    options = {name: call.params[name] for name in ("full_matrices", "compute_uv")}
    return spectral.svd(a, **options, **_precision(call, a))


@_on_stacks("eig")
def _eig(call: Call, a: Words, unperturbed: Words | None = None) -> Any:
    """A perturbed run also gives the matrix as it was, so that the order stays the same."""
    sides = call.params["compute_left_eigenvectors"], call.params["compute_right_eigenvectors"]
    options, format = _precision(call, a), call.out_formats[0]
    plain = (unperturbed or a).head.astype(options["plain_dtype"])
    return eigenvectors.eig(a, plain, sides=sides, bits=53 if format.count == 1 else 53 * a.count)


@_on_stacks("schur")
def _schur(call: Call, a: Words, unperturbed: Words | None = None) -> Any:
    if call.params["sort_eig_vals"]:
        return NotImplemented
    options, start = _precision(call, a), (unperturbed or a).head
    results = schur.schur(a, start, start.astype(options["plain_dtype"]), bits=53 * a.count)
    return results[: len(call.site.out_avals)]


def _is_whole_expm(site: Site) -> bool:
    """Under vmap, its first sum and its transposes tell whether the batch axes are the first."""
    if len(site.in_avals) != 1 or [a.shape for a in site.out_avals] != [site.in_avals[0].shape]:
        return False
    rank, inner = site.in_avals[0].ndim, list(site.inner_sites())
    norm = [tuple(s.params["axes"]) for s in inner if s.name in ("reduce_sum", "reduce_max")]
    turns = [s.params["permutation"] for s in inner if s.name == "transpose"]
    is_in_order = rank < 4 or all(turn[0] == 0 for turn in turns if len(turn) == rank)
    return bool(rank == 2 or (norm[:2] == [(rank - 2,)] * 2 and is_in_order))


@replaces("expm", _is_whole_expm, domain="both")
def _expm(call: Call) -> Sequence[Value]:
    (a,) = widened(call, in_float64=True)
    if not a.head.size:
        return call.operands
    stack = _reshaped(a, (-1, *a.shape[-2:]))
    return stored(call, _reshaped(exponential.expm(stack, bits=53 * a.count), a.shape))
