"""Arithmetic on up to four words, giving four."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from lastbit._words.error_free import fast_two_sum, rounded, term, two_product, two_sum

Parts = Sequence[Array]

# The accumulation network of Zhang and Aiken, "High-performance branch-free algorithms
# for extended-precision floating-point arithmetic" (2025). Wires a, c, e, g start as x's
# words and b, d, f, h as y's. A gate leaves the sum of two wires on the first: "=" leaves
# the error on the second, ">" too but needs no ordering, and "+" drops it.
_ADDITION = (
    "a=b c=d e=f g=h a>c b+h d=e f=g b=g c>d e=f a>c d>e b=d c>g e+f "
    "b=c d=e a>b c=d e+g b>c d=e a>b c>d b>c d+e a>b c>d b>c c>d"
)


def _accumulate(x: Parts, y: Parts) -> Parts:
    # A wire that is known to be zero is absent.
    wires = dict(zip("aceg", x, strict=False)) | dict(zip("bdfh", y, strict=False))
    given = [*x, *y]
    for first, gate, second in map(tuple, _ADDITION.split()):
        if second not in wires:
            continue
        if first not in wires:
            wires[first] = wires.pop(second)
            continue
        may_be_constant = any(wires[name] is word for name in (first, second) for word in given)
        if gate == "+":
            wires[first] = wires[first] + wires.pop(second)
        else:
            transform = two_sum if gate == "=" or may_be_constant else fast_two_sum
            wires[first], wires[second] = transform(wires[first], wires[second])
        if may_be_constant:  # or XLA would turn (x + c) + d into x + (c + d)
            wires[first] = rounded(wires[first])
    return jnp.broadcast_arrays(*(wires[name] for name in "abcd" if name in wires))


def with_specials(plain: Array, result: Parts) -> Parts:
    """`result`, with the infinities, NaNs and signed zeros of `plain`, the heads' own result."""
    head = result[0]
    ordinary = jnp.isfinite(head) & (head != 0)
    special = jnp.where(plain == 0, plain, plain * jnp.where(head == 0, 0, np.inf))
    return [jnp.where(ordinary, word, 0 if i else special) for i, word in enumerate(result)]


def add(x: Parts, y: Parts) -> Parts:
    """x + y within 8u⁴."""
    return with_specials(x[0] + y[0], _accumulate(x, y))


def multiply(x: Parts, y: Parts) -> Parts:
    """x * y within 80u⁴: the partial products are summed by order, the first three exactly."""
    orders: list[list[Array]] = [[] for _ in range(4)]
    for i, a in enumerate(x):
        for j, b in enumerate(y):
            if i + j < 3:
                head, error = two_product(a, b)
                orders[i + j].append(head)
                orders[i + j + 1].append(error)
            elif i + j == 3:
                orders[3].append(term(a, b))
    totals = []
    for order, terms in enumerate(orders):
        while len(terms) > 1:  # the later terms are the smaller
            total, error = two_sum(terms.pop(), terms.pop())
            terms.append(total)
            if order < 3:
                orders[order + 1].append(error)
        totals += terms
    return with_specials(x[0] * y[0], renormalize(totals) if len(totals) > 2 else totals)


def renormalize(terms: Parts) -> Parts:
    """The exact sum of three or four finite terms of any sizes."""
    return _accumulate(two_sum(*terms[:2]), two_sum(*terms[2:]) if len(terms) > 3 else terms[2:])


def canonical(x: Parts) -> Parts:
    """`x` with each word the nearest float to itself and all that follow.

    That fails only where a word is half an ulp of the one before, and the next breaks the tie.
    """
    words = list(x)
    for i in range(len(words) - 2):
        head, half, rest = words[i : i + 3]
        other = head + 2 * half
        tie = (other - head == 2 * half) & (half != 0)
        odd = head + half != head
        move = tie & jnp.where(rest == 0, odd, (rest > 0) == (half > 0))
        words[i] = jnp.where(move, other, head)
        words[i + 1] = jnp.where(move, -half, half)
        for j in range(i + 1, len(words) - 1):
            words[j], words[j + 1] = two_sum(words[j], words[j + 1])
    return words
