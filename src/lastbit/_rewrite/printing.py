"""From a formula to lines of Python."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lastbit._patches.edits import AND, ATOM, COMPARISON, LOOSEST, OR, POWER, PRODUCT, SIGN, SUM
from lastbit._patches.files import NoPatch
from lastbit._patches.places import Vocabulary
from lastbit._rewrite.formulas.expressions import Expr, nodes, number
from lastbit._rewrite.formulas.operations import OPERATIONS, TESTS
from lastbit._rewrite.idioms import ARRAY_FUNCTIONS, KEEP_THEIR_SHAPE
from lastbit._rewrite.reading import Reduction

_SYMBOLS = {
    **{"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)},
    **{"and": ("&", AND), "or": ("|", OR), "lt": ("<", COMPARISON), "le": ("<=", COMPARISON)},
    **{op: (text, COMPARISON) for op, text in dict(gt=">", ge=">=", eq="==", ne="!=").items()},
}
_CONVERSIONS = {math.pi / 180: "deg2rad", 180 / math.pi: "rad2deg"}
_NOUNS = {
    **{"add": "total", "sub": "gap", "mul": "product", "div": "ratio", "neg": "negated"},
    **{
        "power": "power",
        "sqrt": "root",
        "where": "value",
        "stop_gradient": "scale",
        "min": "scale",
    },
    **{"max": "largest", "amax": "largest", "sum": "total", "abs": "size", "pow": "power"},
}
_WIDEST = 72  # characters of one expression


class Text(NamedTuple):
    code: str
    binding: int = ATOM

    def at(self, least: int) -> str:
        return self.code if self.binding >= least else f"({self.code})"


def number_text(value: Fraction, prefers_fractions: bool = False) -> Text:
    """A large number is written as a float, since JAX would take an integer for an int32."""
    if value.denominator == 1 and abs(value) < 10**6:
        return Text(str(value), SIGN if value < 0 else ATOM)
    scientific = np.format_float_scientific(float(value), trim="-", exp_digits=1).replace("+", "")
    plain = repr(float(value))
    decimal = scientific if "e" in plain or len(scientific) < len(plain) - 2 else plain
    fraction = f"{value.numerator} / {value.denominator}"
    if 1 < value.denominator <= 10**7 and len(fraction) < len(decimal) + 3 * prefers_fractions:
        return Text(fraction, PRODUCT)
    return Text(decimal, SIGN if value < 0 else ATOM)


def _sides(test: Expr) -> tuple[str, str]:
    """Words for where a test holds, and for where it does not."""
    if test.op == "and":
        return _sides(test.args[1])
    if test.op not in ("lt", "le", "gt", "ge") or (test.args[1].leaves):
        return "chosen", "other"
    words = ("negative", "positive") if test.args[1] is number(0) else ("small", "large")
    return words if test.op in ("lt", "le") else words[::-1]


class Printer:
    """`spelled` gives the user's own text for an expression, if there is one. `axis` gives the
    text of a reduction's axes, and `picked` repeats the indexing of a leaf on other text."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        spelled: Mapping[Expr, Text],
        axis: Callable[[Reduction], str | None] = lambda reduction: None,
        picked: Callable[[Expr, Text], Text] | None = None,
        has_statements: bool = True,
    ) -> None:
        self._vocabulary, self._texts, self._axis, self._picked = (
            vocabulary,
            dict(spelled),
            axis,
            picked,
        )
        self._has_statements = has_statements
        self.lines: list[str] = []

    def print(self, *roots: Expr) -> list[Text]:
        """What they share, and what is too long for one line, goes into `lines`."""
        every = nodes(*roots, stops=self._texts.__contains__)
        uses = Counter([*roots, *(y for x in every if x not in self._texts for y in x.args)])
        for x in every:
            uses[x.args[0] if x.op == "series" else x] += 2 * (
                x.op == "series" and len(x.value) > 2
            )
        for x in every:
            text = self._texts[x] if x in self._texts else self._fitted(x)
            is_short = len(text.code) <= 9 - 2 * uses[x] or (not x.leaves and len(text.code) < 30)
            self._texts[x] = text
            if uses[x] > 1 and (x.op in TESTS or not is_short):
                self._name(x)
        return [self._texts[root] for root in roots]

    def _is_a_guard(self, x: Expr) -> bool:
        return x.op == "where" and sum(y.op == "number" for y in x.args[1:]) == 1

    def _fitted(self, x: Expr) -> Text:
        for y in sorted(x.args, key=lambda y: -len(self._texts[y].code)):
            if len(self._text(x).code) > _WIDEST and len(self._texts[y].code) > 16:
                self._name(y)
        return self._text(x, is_final=True)

    def _assigned(self, hint: str, text: Text) -> Text:
        if not self._has_statements or text.code.isidentifier():
            return text
        self.lines.append(f"{(name := self._vocabulary.fresh(hint))} = {text.code}")
        return Text(name)

    def _name(self, x: Expr) -> None:
        names = [self._texts[y].code if y in self._texts else "" for y in x.args]
        names = [name if name.isidentifier() else "" for name in names]
        hint = _NOUNS.get(x.op, "value" if x.op == "leaf" else f"{x.op}_value")
        if x.op in TESTS:
            hint = f"is_{_sides(x)[0]}"
        elif names and self._is_a_guard(x):
            side = int(x.args[1].op == "number")
            hint = f"{names[1 + side] or 'value'}_{_sides(x.args[0])[side]}"
        elif x.op == "power" and names[0] and x.value > 0:
            hint = f"{names[0]}{x.value}" if names[0][-1].isalpha() else f"{names[0]}_power"
        elif x.op in OPERATIONS and len(names) == 1 and names[0] and x.op != "stop_gradient":
            hint = f"{x.op}_{names[0]}"
        elif x.op == "stop_gradient" and x.args[0].op == "amax":
            hint = "largest"
        elif any(y.op == "series" for y in (x, *x.args)) and x.op != "where":
            hint = "series"
        self._texts[x] = self._assigned(hint, self._texts[x])

    def _call(self, path: str, *arguments: str) -> Text:
        return Text(f"{self._vocabulary(path)}({', '.join(arguments)})")

    def _series(self, coefficients: tuple[Fraction, ...], t: Text, is_final: bool) -> Text:
        """Horner's rule. A long one takes several lines, from its highest terms down."""
        text = number_text(coefficients[-1], prefers_fractions=True)
        for c in reversed(coefficients[:-1]):
            if is_final and len(text.code) > _WIDEST - 24:
                text = self._assigned("tail", text)
            product = f"{t.at(PRODUCT)} * {text.at(SIGN)}"
            text = (
                Text(f"{number_text(c, prefers_fractions=True).code} + {product}", SUM)
                if c
                else Text(product, PRODUCT)
            )
        return text

    def _of_an_array(self, x: Expr, operands: list[Text]) -> Text:
        over, axis = x.value, self._axis(x.value)
        if axis is None and len(over.axes) < len(over.shape):
            counted = tuple(n - len(over.shape) for n in over.axes)
            axis = str(counted[0] if len(counted) == 1 else counted)
        has_no_axis = axis in (None, "None") and x.op not in KEEP_THEIR_SHAPE
        options = [f"b={weights.code}" for weights in operands[1:]]
        options = [f"axis={axis}"] * (not has_no_axis) + options
        keeps = over.keepdims or (over.op == "centre" and not has_no_axis)
        options += ["initial=0"] * (x.op == "amax" and x.args[0].op == "abs")  # for an empty array
        options += ["keepdims=True"] * (keeps and x.op not in KEEP_THEIR_SHAPE)
        return self._call(ARRAY_FUNCTIONS[x.op], operands[0].code, *options)

    def _scaled(self, x: Expr) -> Text | None:
        """A product with a number, as people write it."""
        for factor, other in (x.args, x.args[::-1]):
            for divisor in (1, 2) if factor.op == "number" else ():
                if name := _CONVERSIONS.get(float(factor.value * divisor)):
                    call = self._call(f"jax.numpy.{name}", self._texts[other].code)
                    return call if divisor == 1 else Text(f"{call.code} / {divisor}", PRODUCT)
            if factor.op == "number" and abs(factor.value) in (Fraction(1, 2), Fraction(1, 4)):
                text = self._texts[other].at(PRODUCT if factor.value > 0 else SIGN)
                return Text(
                    f"{'-' * (factor.value < 0)}{text} / {factor.value.denominator}", PRODUCT
                )
        return None

    def _text(self, x: Expr, is_final: bool = False) -> Text:
        operands = [self._texts[y] for y in x.args]
        if x.op in ("leaf", "named"):
            raise NoPatch("A value that the new formula needs has no name at that line.")
        if x.op == "mul" and (scaled := self._scaled(x)):
            return scaled
        if x.op in _SYMBOLS:
            symbol, own = _SYMBOLS[x.op]
            return Text(
                f"{operands[0].at(own + (own == COMPARISON))} {symbol} {operands[1].at(own + 1)}",
                own,
            )
        if x.op in ARRAY_FUNCTIONS:
            return self._of_an_array(x, operands)
        match x.op:
            case "number":
                return number_text(x.value)
            case "pi":
                return Text(self._vocabulary("jax.numpy.pi"))
            case "neg" | "not":
                return Text(f"{'-' if x.op == 'neg' else '~'}{operands[0].at(POWER)}", SIGN)
            case "power" | "pow":
                exponent = operands[1].at(SIGN) if x.op == "pow" else x.value
                gap = " " * (not operands[0].code.isidentifier() or " " in str(exponent))
                return Text(f"{operands[0].at(ATOM)}{gap}**{gap}{exponent}", POWER)
            case "series":
                return self._series(x.value, operands[0], is_final)
            case "pick" if self._picked:
                return self._picked(x.value, operands[0])
        # In a call, a number is written as a float: an integer would be converted at run time.
        arguments = [
            f"{text.code}.0" if text.code.lstrip("-").isdigit() else text.at(LOOSEST)
            for text in operands
        ]
        path = {"where": "jax.numpy.where", "zeros_like": "jax.numpy.zeros_like"}.get(x.op)
        if (
            x.op == "min"
            and x.args[0].op == "max"
            and not (x.args[1].leaves or x.args[0].args[1].leaves)
        ):
            low, high = (self._texts[y].code for y in (x.args[0].args[1], x.args[1]))
            return self._call("jax.numpy.clip", self._texts[x.args[0].args[0]].code, low, high)
        return self._call(path or OPERATIONS[x.op].path, *arguments)
