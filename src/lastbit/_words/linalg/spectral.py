"""Eigenvalues and singular values, by refining the platform's own float64 decomposition.

Each round makes the bases orthonormal (Newton and Schulz) and projects the matrix onto
them, both in full precision. What is left off the diagonal is small, so float64 is enough
to work out the next rotation: to first order between values that are well apart, and by a
decomposition of the shifted block within a cluster, after Ogita and Aishima (2018, 2019).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops
from lastbit._words.arithmetic import ldexp, scale
from lastbit._words.container import Words, move
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices, qr
from lastbit._words.linalg.matrices import adjoint, dagger, identity, indices, join, pick
from lastbit._words.matmul import gemm, matmul
from lastbit._words.order import canonical, where

_COUPLED = 2.0**-26  # two values share a cluster if their entry exceeds this much of their gap
_LARGEST_ANGLE = 2.0**-16  # of a first-order rotation; a larger one waits for the next round
_NOISE = 2  # in units of 2**-bits times the matrix's norm: an entry that counts as zero
_SETTLED = 6  # in the same units: the largest entry that may stay off the diagonal
_MOST_ROUNDS = 24  # each gains some 50 bits, or 26 beside a cluster
_MOST_NEWTON_STEPS = 6


def _peak(x: Array) -> Array:
    return jnp.max(matrices.magnitude(x), (1, 2), keepdims=True)


def _phase(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.sign(x))


def _differences(x: Array) -> Array:
    return x[:, None, :] - x[:, :, None]


def _with_diagonal(x: Array, values: Array) -> Array:
    return jnp.where(jnp.eye(x.shape[1], dtype=bool), values[:, None, :], x)


def _angles(entries: Array, gaps: Array, allowed: Array) -> Array:
    allowed &= matrices.magnitude(entries) < _LARGEST_ANGLE * jnp.abs(gaps)
    return jnp.where(allowed, entries / jnp.where(allowed, gaps, 1), 0)


def _cluster_starts(linked: Array) -> Array:
    """For each index, where its cluster starts: the shortest runs that no link leaves."""
    rows, columns = indices(linked)
    reach = lax.cummin(jnp.min(jnp.where(linked, columns, rows), 2), 1, reverse=True)
    return lax.cummax(jnp.where(reach == columns[0], reach, 0), 1)


class _Clusters(NamedTuple):
    together: Array  # whether two indices share a cluster
    rotation: Array  # block diagonal
    offsets: Array  # the new values, less the old one at the start of each cluster
    start_gaps: Array  # the differences between those old values


def _diagonalize_clusters(off_diagonal: Array, gaps: Array, starts: Array) -> _Clusters:
    """All clusters in one `eigh`: each is shifted, scaled, and given an interval of its own."""
    together = starts[:, :, None] == starts[:, None, :]
    from_starts = pick(gaps, starts, 1)
    shifted = jnp.diagonal(from_starts, axis1=1, axis2=2)
    blocks = _with_diagonal(jnp.where(together, off_diagonal, 0), shifted)
    radius = jnp.max(jnp.where(together, jnp.abs(blocks).sum(2)[:, None, :], 0), 2)
    centres = 4.0 * jnp.cumsum(starts == indices(gaps)[1][0], 1)
    blocks /= jnp.where(radius == 0, 1, radius)[:, :, None]
    eye = jnp.eye(gaps.shape[1], dtype=blocks.dtype)
    vectors, values = lax.cond(
        jnp.any(together & (eye == 0)),
        lambda: tuple(lax.linalg.eigh(blocks + eye * centres[:, None, :])),
        lambda: (jnp.broadcast_to(eye, blocks.shape), centres),
    )
    vectors *= _phase(jnp.diagonal(vectors, axis1=1, axis2=2)).conj()[:, None, :]
    rotation = jnp.where(together, vectors, 0)
    return _Clusters(together, rotation, (values - centres) * radius, pick(from_starts, starts, 2))


def _eigen_rotation(
    off_diagonal: Array, values: Array, gaps: Array, noise: Array
) -> tuple[Array, ...]:
    """The next rotation Q(I + G), as Q and then the terms of G."""
    entries = (off_diagonal + dagger(off_diagonal)) / 2
    linked = jnp.abs(entries) > jnp.maximum(_COUPLED * jnp.abs(gaps), noise)
    clusters = _diagonalize_clusters(entries, gaps, _cluster_starts(linked))
    q, apart = clusters.rotation, ~clusters.together
    entries = gemm(dagger(q), gemm(jnp.where(apart, entries, 0), q))
    return q, _angles(entries, clusters.start_gaps + _differences(clusters.offsets), apart)


def _singular_rotations(
    off_diagonal: Array, values: Array, gaps: Array, noise: Array
) -> tuple[Array, ...]:
    """`_eigen_rotation` for the left and the right basis, stacked.

    Turning both alike clears the Hermitian part, and turning them apart the skew part. That
    takes large angles among values near zero, so the first cluster may get an SVD instead.
    """
    _, columns = indices(gaps)
    hermitian = (off_diagonal + dagger(off_diagonal)) / 2
    skew = off_diagonal - hermitian
    sums = values[:, :, None] + values[:, None, :]
    near_zero = jnp.any(jnp.abs(skew) > jnp.maximum(_COUPLED * jnp.abs(sums), noise), 2)
    linked = jnp.abs(hermitian) > jnp.maximum(_COUPLED * jnp.abs(gaps), noise)
    starts = _cluster_starts(linked | (near_zero[:, :, None] & (columns == 0)))
    clusters = _diagonalize_clusters(hermitian, gaps, starts)

    small = (starts == 0) & jnp.any(near_zero, 1, keepdims=True)
    both_small = small[:, :, None] & small[:, None, :]
    eye = jnp.eye(gaps.shape[1], dtype=skew.dtype)
    block = jnp.where(both_small, off_diagonal + eye * values[:, None, :], 0)
    norm = _peak(block) * 2 * small.sum(1)[:, None, None]
    block = block / jnp.where(norm == 0, 1, norm) + eye * 2 * ~small[:, None, :]
    u, s, vh = lax.cond(
        jnp.any(small),
        lambda: tuple(lax.linalg.svd(block)),
        lambda: (block, values, block),
    )
    u, s, v = u[..., ::-1], s[:, ::-1] * norm[:, 0], dagger(vh)[..., ::-1]
    turn = _phase(jnp.diagonal(v, axis1=1, axis2=2)).conj()[:, None, :]
    left, right = (jnp.where(both_small, x * turn, clusters.rotation) for x in (u, v))

    offsets = jnp.where(small, s - values[:, :1], clusters.offsets)
    values = jnp.where(small, s, pick(values, starts, 1) + offsets)
    rest = jnp.where(both_small, 0, jnp.where(clusters.together, skew, off_diagonal))
    rest = gemm(dagger(left), gemm(rest, right))
    hermitian = (rest + dagger(rest)) / 2
    alike = _angles(hermitian, clusters.start_gaps + _differences(offsets), ~clusters.together)
    apart = _angles(rest - hermitian, values[:, :, None] + values[:, None, :], ~both_small)
    # Summed in float64, the far larger `alike` would round differently on the two sides.
    pairs = (left, right), (alike, alike), (apart, -apart)
    return tuple(jnp.concatenate(pair) for pair in pairs)


def orthonormal_product(basis: Words, rotation: Words, bits: int) -> Words:
    """The unitary matrix nearest to basis @ rotation."""
    n = basis.shape[1]
    eye, unit = identity(basis, n, n), 2.0**-bits

    def go_on(state: Any) -> Array:
        _, _, defect, previous, steps = state
        return (defect > 2 * unit) & (n * previous**2 > unit) & (steps < _MOST_NEWTON_STEPS)

    def step(state: Any) -> Any:
        basis, rotation, defect, _, steps = state
        basis = fence(matmul(basis, rotation, bits=bits, entrywise=False))
        missing = fence(eye - matmul(adjoint(basis), basis, bits=bits, entrywise=False))
        return basis, eye + scale(missing, 0.5), _peak(missing.head).max(), defect, steps + 1

    result: Words = loops.while_loop(go_on, step, (basis, rotation, 1.0, 1.0, np.int32(0)))[0]
    return result


def _refine(
    a: Words, start: Array, next_rotation: Callable[..., tuple[Array, ...]], bits: int
) -> tuple[Words, Words, Array]:
    """The bases (one, or the left then the right), the diagonal, and which matrices settled."""
    batch, n, _ = a.shape
    unit, copies = 2.0**-bits, start.shape[0] // batch

    def project(bases: Words) -> Words:
        def half(x: Words, basis: Words) -> tuple[Words, None]:
            return matmul(adjoint(x), basis, bits=bits, entrywise=False), None

        sides = move(lambda w: jnp.stack([w[:batch], w[-batch:]]), bases)
        result: Words = loops.scan(half, a, sides)[0]  # (aᴴu)ᴴv, with one product to compile
        return result

    def step(state: Any) -> Any:
        old_bases, rotation, old_values, old_excess, rounds = state
        bases = orthonormal_product(old_bases, rotation, bits)
        projected = project(bases)
        values = fence(matrices.diagonal(projected).real)
        gaps = fence((values[:, None, :] - values[:, :, None]).head)
        off_diagonal = projected.head - _with_diagonal(jnp.zeros(gaps.shape), values.head)
        if copies == 1:
            off_diagonal = (off_diagonal + dagger(off_diagonal)) / 2
        level = unit * jnp.maximum(_peak(projected.head), 1)
        q, *angles = next_rotation(off_diagonal, values.head, gaps, _NOISE * level)
        # A matrix that has settled is left alone while the rest of its batch goes on.
        done = old_excess <= _SETTLED
        return (
            where(jnp.tile(done, (copies, 1, 1)), old_bases, bases),
            sum((gemm(q, term) for term in angles), Words([q], a.count)),
            where(done[:, 0], old_values, values),
            jnp.where(done, old_excess, _peak(off_diagonal) / level),
            rounds + 1,
        )

    bases = Words([start], a.count)
    values = Words([jnp.zeros((batch, n))], a.count)
    bases, _, values, excess, _ = loops.while_loop(
        lambda state: jnp.any(state[3] > _SETTLED) & (state[4] < _MOST_ROUNDS),
        step,
        (bases, identity(bases, n, n), values, jnp.full((batch, 1, 1), np.inf), np.int32(0)),
    )
    return bases, values, excess[:, 0, 0] <= _SETTLED * (n + 2)


def normalized(a: Words) -> tuple[Words, Array, Array]:
    """`a` with its peak between 1 and 2, the exponent taken out, and whether it was finite."""
    finite = jnp.all(jnp.isfinite(a.head), (1, 2))
    a = where(finite[:, None, None], a, 0)
    power = matrices.peak_exponent(a.head)
    return fence(ldexp(a, -power)), power[:, 0], finite


def _ascending(values: Words) -> Array:
    words = canonical(values).parts
    places = lax.broadcasted_iota(np.int32, values.shape, 1)
    return lax.sort((*words, places), 1, is_stable=True, num_keys=len(words))[-1]


def phases_toward(vectors: Array, plain: Array) -> Array:
    """The factors that give each column the sign, or the phase, of `plain`'s."""
    return _phase(jnp.sum(vectors.conj() * plain, 1, keepdims=True))


@kernel
def eigh(a: Words, *, lower: bool, bits: int, plain_dtype: np.dtype) -> tuple[Words, Words]:
    """The eigenvectors, signed like those in `plain_dtype`, and the ascending eigenvalues."""
    rows, columns = indices(a)
    a = where(rows > columns if lower else rows < columns, a, adjoint(a))
    a, power, finite = normalized(where(rows == columns, matrices.as_dtype_of(a.real, a), a))

    def plain(dtype: np.dtype) -> Array:
        return lax.linalg.eigh(a.head.astype(dtype), lower=lower, symmetrize_input=False)[0]

    start = plain(a.dtype)
    if plain_dtype != a.dtype:
        start *= phases_toward(start, plain(plain_dtype))
    vectors, values, settled = _refine(a, start, _eigen_rotation, bits)
    order, right = _ascending(values), finite & settled
    vectors, values = pick(vectors, order, 2), ldexp(pick(values, order, 1), power)
    return matrices.nan_unless(right, vectors), matrices.nan_unless(right, values)


@kernel
def svd(
    a: Words, *, full_matrices: bool, compute_uv: bool, bits: int, plain_dtype: np.dtype
) -> tuple[Words, ...]:
    """The descending singular values; then U and Vᴴ, signed like those in `plain_dtype`."""
    a, power, finite = normalized(a)
    is_wide = a.shape[1] < a.shape[2]
    tall = adjoint(a) if is_wide else a
    batch, m, n = tall.shape
    square = tall
    if m > n:
        reflectors, taus, _ = qr.householder(tall)
        square = fence(qr.upper_triangle(reflectors, n))

    u, _, vh = lax.linalg.svd(square.head)
    v = dagger(vh)
    if compute_uv and (m > n or plain_dtype != a.dtype):
        plain_u, _, plain_vh = lax.linalg.svd(a.head.astype(plain_dtype), full_matrices=False)
        phases = phases_toward(v, plain_u if is_wide else dagger(plain_vh))
        u, v = u * phases, v * phases
    start = jnp.concatenate([u, v])[..., ::-1]
    bases, values, settled = _refine(square, start, _singular_rotations, bits)

    negative = jnp.signbit(values.head)
    values = where(negative, -values, values)
    order = _ascending(values)[:, ::-1]
    results = [ldexp(pick(values, order, 1), power)]
    if compute_uv:
        left = pick(where(negative[:, None], -bases[:batch], bases[:batch]), order, 2)
        right = pick(bases[batch:], order, 2)
        if m > n:
            left = matrices.pad(left, m, n)
            if full_matrices:
                left = join([left, identity(left, m, m)[:, :, n:]], 2)
            left = qr.apply_reflectors(reflectors, taus, left)
        results += [right, adjoint(left)] if is_wide else [left, adjoint(right)]
    return tuple(matrices.nan_unless(finite & settled, x) for x in results)
