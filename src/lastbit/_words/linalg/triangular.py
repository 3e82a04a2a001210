"""Triangular systems, by substitution."""

from jax import Array

from lastbit._words import loops
from lastbit._words.container import Words
from lastbit._words.fusion import fence, kernel
from lastbit._words.linalg import matrices
from lastbit._words.linalg.matrices import indices, put, take, transpose
from lastbit._words.linalg.panels import PANEL, is_worth_blocking, subtract_product, whole_panels
from lastbit._words.linalg.update import minus_product
from lastbit._words.order import where


def substitute(a: Words, b: Words, unit_diagonal: bool) -> Words:
    """a⁻¹b, reading only the lower triangle of `a`."""
    rows, _ = indices(b)

    def step(k: Array, b: Words) -> Words:
        column, solved = take(a, k, 2), take(b, k, 1)
        if not unit_diagonal:
            solved = solved / take(column, k, 1)
        column, solved = fence((column, solved))
        return where(rows > k, minus_product(b, column, solved), where(rows == k, solved, b))

    result: Words = loops.fori_loop(0, a.shape[1], step, b)
    return result


def _solve_lower(a: Words, b: Words, unit_diagonal: bool) -> Words:
    _, n, width = b.shape
    if not is_worth_blocking(n, width, n):
        return substitute(a, b, unit_diagonal)
    size = whole_panels(n)
    a, b = matrices.pad(a, size, size), matrices.pad(b, size, width)

    def step(number: Array, b: Words) -> Words:
        start = number * PANEL
        panel = take(a, start, 2, PANEL)
        solved = substitute(take(panel, start, 1, PANEL), take(b, start, 1, PANEL), unit_diagonal)
        return subtract_product(put(b, solved, start, 1), panel, solved, (start + PANEL, 0))

    result: Words = loops.fori_loop(0, size // PANEL, step, b)
    return result[:, :n]


@kernel
def triangular_solve(
    a: Words,
    b: Words,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Words:
    """As `lax.linalg.triangular_solve`, with a backward error of order n·u² in each entry."""
    if conjugate_a:
        a = matrices.conjugate(a)
    if transpose_a == left_side:
        a, lower = transpose(a), not lower
    if not left_side:
        b = transpose(b)
    if lower:
        x = _solve_lower(a, b, unit_diagonal)
    else:
        x = _solve_lower(a[:, ::-1, ::-1], b[:, ::-1], unit_diagonal)[:, ::-1]
    return x if left_side else transpose(x)
