"""Powers and roots."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lastbit._words import loops, order
from lastbit._words.arithmetic import sqrt
from lastbit._words.container import Words
from lastbit._words.elementary import exponential, finite, logarithm
from lastbit._words.elementary.exponential import OUT_OF_RANGE
from lastbit._words.error_free import exponent, product, quotient, two_product
from lastbit._words.fusion import kernel

_long_log = kernel(logarithm.long_log)


@kernel
def _exp_of_product(y: Words, log_head: Array, log_rest: Words) -> Words:
    """exp(y·log), with the product to ten more bits: those before the point give no digits."""
    head, error = two_product(y.head, log_head)
    rest = (finite.tail(y) * log_head + error) + y * log_rest
    in_range = jnp.abs(head) < OUT_OF_RANGE
    head = jnp.clip(head, -OUT_OF_RANGE, OUT_OF_RANGE)
    rest = finite.shared(finite.only_where(in_range, rest, 0.0))
    return exponential.assemble(exponential.reduce_sum(head, rest))


def _parity(y: Words) -> tuple[Array, Array]:
    """Whether `y` is an integer, and whether an odd one; an infinity is even."""
    whole, odd = jnp.bool_(True), jnp.bool_(False)
    for word in y.parts:
        whole = whole & (jnp.floor(word) == word)
        odd = odd ^ (jnp.floor(word * 0.5) * 2 != word)
    return whole, whole & odd


@kernel
def power(x: Words, y: Words) -> Words:
    """x**y, with the special cases of C's pow."""
    size = order.absolute(x)
    log_head, log_rest = _long_log(size)
    ordinary = (size.head > 0) & (size.head < np.inf)
    log_head = jnp.where(ordinary, log_head, jnp.where(size.head == 0, -np.inf, size.head))
    result = _exp_of_product(y, log_head, finite.shared(log_rest))
    short = finite.is_one_word(y) & (jnp.floor(y.head * 32) == y.head * 32)
    result = finite.snap(result, finite.is_one_word(x) & short)
    whole, odd = _parity(y)
    is_one = (y.head == 0) | ((log_head == 0) & (whole | (x.head > 0)))
    result = finite.signed(finite.only_where(~is_one, result, 1.0), odd & jnp.signbit(x.head))
    return finite.only_where(whole | ~(ordinary & (x.head < 0)), result, np.nan)


@kernel
def rsqrt(x: Words) -> Words:
    return 1 / sqrt(x)


@kernel
def cbrt(x: Words) -> Words:
    """Newton's iteration with the first slope, which gains a word each step."""
    third = lax.div(exponent(x.head), np.int64(3))
    m = finite.shared(finite.times_power_of_two(x, -3 * third))
    guess = lax.cbrt(m.head)
    slope = quotient(jnp.ones_like(guess), 3 * product(guess, guess))

    def improve(_: Array, root: Words) -> Words:
        return root + product((m - root * root * root).head, slope)

    root = loops.fori_loop(0, x.count, improve, Words([guess], x.count))
    result = finite.times_power_of_two(finite.snap(root, finite.is_one_word(x)), third)
    return finite.only_where((x.head != 0) & jnp.isfinite(x.head), result, x.head)
