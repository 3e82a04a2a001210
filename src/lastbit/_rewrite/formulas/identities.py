"""Identities of the elementary functions. Each holds wherever both of its sides are defined."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from lastbit._rewrite.formulas.expressions import Expr, formula, mapped, pattern

Rules = dict[str, list[tuple[Expr, str]]]


def _rules(text: str) -> Rules:
    rules: Rules = {}
    for line in text.strip().splitlines():
        left, right = map(str.strip, line.split("="))
        rules.setdefault(pattern(left).op, []).append((pattern(left), right))
    return rules


# These never do harm.
_ALWAYS = _rules("""
    exp(a) - 1 = expm1(a)
    1 - exp(a) = -expm1(a)
    expm1(a) + 1 = exp(a)
    log(1 + a) = log1p(a)
    log(1 - a) = log1p(-a)
    log(sigmoid(a)) = log_sigmoid(a)
    -softplus(a) = log_sigmoid(-a)
    1 - sigmoid(a) = sigmoid(-a)
    1 - erf(a) = erfc(a)
    1 + erf(a) = erfc(-a)
    1 - erfc(a) = erf(a)
    1 - ndtr(a) = ndtr(-a)
    1 - cos(a) ** 2 = sin(a) ** 2
    1 - sin(a) ** 2 = cos(a) ** 2
    cosh(a) ** 2 - 1 = sinh(a) ** 2
""")
_SOMETIMES = _rules("""
    expm1(a) = -exp(a) * expm1(-a)
    b / expm1(a) = -b * exp(-a) / expm1(-a)
    exp2(a) = exp(a * log(2))
    pow(a, b) = exp(b * log(a))
    log2(a) = log(a) / log(2)
    exp(a + b) = exp(a) * exp(b)
    exp(a - b) = exp(a) * exp(-b)
    exp(a) = exp(a / 2) ** 2
    exp(a) + exp(-a) = 2 * cosh(a)
    cosh(a) - sinh(a) = exp(-a)
    cosh(a) + sinh(a) = exp(a)
    1 + exp(a) = 1 / sigmoid(-a)
    exp(a) + exp(b) = exp(a) / sigmoid(a - b)
    exp(a) + exp(b) = exp(b) / sigmoid(b - a)
    exp(a) * sigmoid(-a) = sigmoid(a)
    exp(-a) * sigmoid(a) = sigmoid(-a)
    expm1(a) * sigmoid(-a) = tanh(a / 2)
    1 - tanh(a) = 2 * sigmoid(-2 * a)
    1 + tanh(a) = 2 * sigmoid(2 * a)
    1 - tanh(a) ** 2 = cosh(a) ** -2
    1 - tanh(a) ** 2 = 4 * sigmoid(2 * a) * sigmoid(-2 * a)
    1 / tanh(a) - 1 = 2 / expm1(2 * a)
    sinh(a) = -exp(a) * expm1(-2 * a) / 2
    cosh(a) = exp(abs(a)) * (1 + exp(-2 * abs(a))) / 2
    log1p(a) = log(1 + a)
    log1p(exp(a)) = softplus(a)
    softplus(a) - a = softplus(-a)
    log(-expm1(a)) = log1p(-exp(a))
    log1p(-exp(a)) = log(-expm1(a))
    log(expm1(a)) = a + log1p(-exp(-a))
    log(cosh(a)) = logaddexp(a, -a) - log(2)
    log(ndtr(a)) = log_ndtr(a)
    log(erfc(a)) = log_ndtr(-sqrt(2) * a) + log(2)
    log(a + sqrt(a ** 2 + 1)) = asinh(a)
    log(a + sqrt(a ** 2 - 1)) = acosh(a)
    log((1 + a) / (1 - a)) = 2 * atanh(a)
    log((1 - a) / (1 + a)) = -2 * atanh(a)
    a * log(b) = xlogy(a, b)
    1 + cos(a) = 2 * cos(a / 2) ** 2
    1 - sin(a) = cos(a) ** 2 / (1 + sin(a))
    1 + sin(a) = cos(a) ** 2 / (1 - sin(a))
    cos(a) ** 2 - sin(a) ** 2 = cos(2 * a)
    sin(a) = 2 * sin(a / 2) * cos(a / 2)
    tan(a) = sin(a) / cos(a)
    sin(a + b) = sin(a) * cos(b) + cos(a) * sin(b)
    cos(a + b) = cos(a) * cos(b) - sin(a) * sin(b)
    sin(a) * sin(b) + cos(a) * cos(b) = cos(a - b)
    pi / 2 - atan(a) = atan2(1, a)
    pi / 2 - acos(a) = asin(a)
    pi / 2 - asin(a) = acos(a)
    lgamma(a + 1) = lgamma(a) + log(abs(a))
    where(c, a, b) = branch(c, a, b)
""")


def _views(x: Expr, wanted: Expr) -> Iterator[Sequence[Expr]]:
    """The ways to read `x` as the operation of `wanted`, as its operands."""
    if x.op == wanted.op and x.value == wanted.value:
        yield from [x.args, x.args[::-1]][: 1 + (x.op in ("add", "mul"))]
    elif wanted.op == "power" and wanted.value == 2 and x.op == "mul" and x.args[0] is x.args[1]:
        yield x.args[:1]
    elif wanted.op == "neg" and wanted.args[0].op == "leaf":
        yield [-x]


def _matches(wanted: Expr, x: Expr, names: dict[str, Expr]) -> Iterator[dict[str, Expr]]:
    if wanted.op == "leaf":
        if names.get(wanted.value, x) is x:
            yield names | {wanted.value: x}
    elif not wanted.leaves:
        yield from [names] * (wanted is x)
    else:
        for operands in _views(x, wanted):
            found = [names]
            for part, operand in zip(wanted.args, operands, strict=True):
                found = [more for known in found for more in _matches(part, operand, known)]
            yield from found


def _applied(rules: Rules, x: Expr) -> Iterator[Expr]:
    for left, right in rules.get(x.op, ()):
        for names in itertools.islice(_matches(left, x, {}), 1):
            yield formula(right, **names)


@functools.lru_cache(maxsize=8192)
def polished(x: Expr) -> Expr:
    """With the identities that never do harm applied throughout."""
    return mapped(x, lambda y: next(_applied(_ALWAYS, y), y))


def by_identities(x: Expr) -> Iterator[Expr]:
    """Those of `x` itself, and not of its operands."""
    return itertools.chain(_applied(_ALWAYS, x), _applied(_SOMETIMES, x))
