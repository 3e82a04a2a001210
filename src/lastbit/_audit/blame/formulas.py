"""Known rewritings of a cancellation. Each is offered only where the expression has its form."""

from collections.abc import Iterator
from typing import NamedTuple

from lastbit._audit.blame.suspects import ADDITIONS, MULTIPLICATIONS, SUMS, Suspect
from lastbit._audit.locations import library_frames
from lastbit._engine.blocks import Node
from lastbit._engine.expressions import ancestors, is_square, maker, maker_name

_CONJUGATE = (
    "Multiply by the conjugate: sqrt(p) - q is (p - q**2) / (sqrt(p) + q). Then cancel the terms "
    "of p - q**2 on paper."
)


class Formula(NamedTuple):
    """It takes the place of the site, and of those up to `depth` steps before it."""

    advice: str
    depth: int


def _mean_of(node: Node | None) -> Node | None:
    """The terms, if `node` is their sum or their mean."""
    if node and node.site.name in ("div", "mul") and not is_square(node):
        node = maker(node)
    return node if node and node.site.name in ("reduce_sum", "psum", "psum_invariant") else None


def _is_mean_square(node: Node | None) -> bool:
    total = _mean_of(node)
    return bool(total and (is_square(maker(total)) or _is_mean_square(maker(total))))


def _has_square_of_a_mean(node: Node | None) -> bool:
    products = ancestors([node], 3, lambda n: n.site.name in MULTIPLICATIONS | {"div"})
    return any(n.site.name in MULTIPLICATIONS and _mean_of(maker(n)) for n in products)


def formulas_for(suspect: Suspect) -> Iterator[Formula]:
    """The likeliest first."""
    node, name = suspect.places.nodes[suspect.number], suspect.site.name
    operands = [maker(node, i) for i in range(len(node.inputs))]
    direct = {maker_name(node, i) for i in range(len(node.inputs))}
    near = {n.site.name for n in ancestors(operands, 5)}
    functions = " ".join(frame.function for frame in library_frames(suspect.site))
    has_one = any(abs(x.value) == abs(x.accurate) == 1 for x in suspect.operands)
    if "_compute_stats" in functions:
        yield Formula("Use a two-pass variance: pass use_fast_variance=False to the layer.", 3)
    if name in ("log", "log2") and abs(suspect.result.accurate) < 0.1:
        if direct & ADDITIONS:
            yield Formula("Use jnp.log1p(x) for log(1 + x).", 1)
        if near & {"logistic", "exp"}:
            yield Formula("Use jax.nn.softplus, log_sigmoid or log_softmax for this logarithm.", 3)
    if name in ("acos", "asin"):
        yield Formula("Near 1, get the angle from jnp.arctan2 of the sine and the cosine.", 6)
    if name in SUMS and "sub" not in near:
        yield Formula("Centre the terms before the sum.", 1)
    if name == "one_minus_square" and "tanh" in direct:
        yield Formula("Use 1 / cosh(x)**2 for 1 - tanh(x)**2.", 1)
    if name not in ADDITIONS:
        return
    if name == "sub" and "add" in direct and node.inputs[1] in getattr(operands[0], "inputs", ()):
        yield Formula("Use b itself, in place of (a + b) - a.", 1)
    if has_one and "exp" in direct:
        yield Formula("Use jnp.expm1(x) for exp(x) - 1.", 1)
    if has_one and "cos" in direct:
        yield Formula("Use 2 * sin(x / 2)**2 for 1 - cos(x).", 1)
    if has_one and "logistic" in direct:
        yield Formula("Use sigmoid(-x) for 1 - sigmoid(x).", 1)
    if has_one and "tanh" in direct | {maker_name(n) for n in operands if n and is_square(n)}:
        yield Formula(
            "Use 2 * sigmoid(-2 * x) for 1 - tanh(x), or 1 / cosh(x)**2 for its slope.", 2
        )
    if near & {"erf", "erfc"} or "ndtr" in functions or any(map(_is_ndtr, operands)):
        advice = "Work in the other tail, with erfc, norm.sf or log_ndtr, where values are small."
        yield Formula(advice, 5)
    if "lgamma" in near:
        yield Formula("Large log-gamma terms cancel: use betaln, or a series for their ratio.", 5)
    if "sqrt" in direct:
        yield Formula(_CONJUGATE, 4)
    if _is_mean_square(operands[0]) and _has_square_of_a_mean(operands[1]):
        yield Formula("Use a two-pass variance: subtract the mean first, as jnp.var does.", 4)
    if "dot_general" in near and any(map(_is_mean_square, ancestors(operands, 3))):
        yield Formula("Subtract first and square afterwards, as in sum((x - y)**2).", 4)
    if name == "sub" and all(map(is_square, operands)):
        yield Formula("Factor the difference, as (a - b) * (a + b) for a**2 - b**2.", 1)
    if has_one and name == "sub" and any(map(is_square, operands)):
        yield Formula("Factor the difference, as (1 - x) * (1 + x) for 1 - x**2.", 1)
    if name == "sub" and direct == {"log"}:
        yield Formula("Use jnp.log1p((a - b) / b) for log(a) - log(b).", 2)


def _is_ndtr(node: Node | None) -> bool:
    return node is not None and "ndtr" in node.site.label
