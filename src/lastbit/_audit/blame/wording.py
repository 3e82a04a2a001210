"""What a finding says: what happened, and what to do about it."""

import jax.numpy as jnp

from lastbit._audit.blame.suspects import ADDITIONS, MULTIPLICATIONS, SUMS, Suspect
from lastbit._report.findings import Location

UNCONFIRMED = (
    "The program as written does not lose these digits, so XLA's rewriting of it does. "
    "This is the likeliest place."
)
_EXPONENTIALS = {"exp", "exp2", "cosh", "sinh", "logistic"}


def _wider(suspect: Suspect) -> str:
    return "float32" if suspect.dtype.itemsize < 4 else "pairs (lastbit.doubledouble)"


def detail(kind: str, suspect: Suspect) -> str:
    name, dtype, result = suspect.site.label, suspect.dtype, suspect.result
    info, constant = jnp.finfo(dtype), suspect.literal
    if kind == "constant" and constant:
        return f"The constant {constant.accurate:.9g} is {constant.value:.9g} in {dtype}."
    if kind == "comparison":
        loop = suspect.site.caller and suspect.site.caller.name == "while"
        outcome = "the loop's trip count" if loop else "the index or branch taken"
        return f"Rounding changes the result of `{name}`, and so {outcome}."
    if kind == "accumulation" and name in ADDITIONS:
        is_small = 0 < suspect.seen.addend < 64 * suspect.unit
        absorbed = " The steps are so small that much of each is absorbed." * is_small
        return f"Each of many additions rounds to {dtype}, and the errors add up.{absorbed}"
    if kind == "cancellation" and name not in SUMS | ADDITIONS:
        return f"`{name}` is so sensitive here that it magnifies its operand's rounding."
    return {
        "cancellation": "Nearly equal terms cancel, and their rounding errors are what is left.",
        "accumulation": f"`{name}` adds many terms in {dtype}, and the errors add up.",
        "narrowing cast": f"The cast to {dtype} drops digits that the result depends on.",
        "inaccurate primitive": f"`{name}` loses digits that its operands had.",
        "overflow": f"`{name}` passes {dtype}'s largest value, {float(info.max):.5g}.",
        "underflow": f"A value is below {float(info.tiny):.3g}, where {dtype} loses digits or is "
        "flushed to zero.",
        "nan": f"`{name}` gives the first {result.value} that the reference lacks.",
        "compiler": "The compiled function differs from the program as written: XLA can fuse a "
        "product into this sum (FMA contraction), and then does not round it.",
        "rounding": f"The result is sensitive to the rounding of `{name}` in {dtype}.",
    }[kind]


def _cancellation(suspect: Suspect, feeders: list[set[str]], functions: str) -> str:
    """`feeders` holds the primitives one step before the site, then two, and so on."""
    name, direct, near = suspect.site.name, feeders[0], set().union(*feeders)
    has_one = any(abs(abs(x.accurate) - 1) < 0.1 for x in suspect.operands)
    if name in ("log", "log2") and has_one:
        return "Use jnp.log1p(x) for log(1 + x), and jax.nn.softplus or log_sigmoid where they fit."
    if name in ("sin", "cos", "tan", "rem"):
        return f"Compute the argument in {_wider(suspect)}, and reduce it by the period first."
    if name in ("acos", "asin"):
        return "Near 1, get the angle from jnp.arctan2 of the sine and the cosine."
    if name in SUMS:
        return f"Centre the terms before the sum, or run it in {_wider(suspect)}."
    if name not in ADDITIONS and name != "one_minus_square":
        return f"Compute the operand of `{name}`, and `{name}` itself, in {_wider(suspect)}."
    if "exp" in direct and has_one:
        return "Use jnp.expm1(x) for exp(x) - 1."
    if "cos" in direct and has_one:
        return "Use 2 * sin(x / 2)**2 for 1 - cos(x)."
    if near & {"erf", "erfc"} or "ndtr" in functions:
        return "Work in the other tail, with erfc, norm.sf or log_ndtr, where the values are small."
    squares_tanh = "tanh" in near and direct <= MULTIPLICATIONS
    if (direct & {"logistic", "tanh"} or squares_tanh) and has_one:
        return "Use sigmoid(-x) for 1 - sigmoid(x), and 1 / cosh(x)**2 for 1 - tanh(x)**2."
    if "lgamma" in near:
        return f"Large log-gamma terms cancel: use betaln, or compute them in {_wider(suspect)}."
    if "sqrt" in direct:
        return "Multiply by the conjugate: sqrt(a) - b is (a - b**2) / (sqrt(a) + b)."
    if "dot_general" in near and near & MULTIPLICATIONS and "reduce_sum" in near:
        return "Subtract first and square afterwards: sum((x - y)**2), or centre the data."
    if "reduce_sum" in near and direct & MULTIPLICATIONS:
        return "Use a two-pass variance: subtract the mean first, as jnp.var does."
    if direct and direct <= MULTIPLICATIONS:
        return "Factor the difference, as (a - b) * (a + b) for a**2 - b**2."
    if "log" in direct:
        return "Take the logarithm of the ratio, with jnp.log1p if it is near 1."
    return (
        f"Rewrite it so that the large terms cancel on paper, or compute it in {_wider(suspect)}."
    )


def advice(kind: str, suspect: Suspect, feeders: list[set[str]], library: list[Location]) -> str:
    name, wider = suspect.site.label, _wider(suspect)
    functions = " ".join(frame.function for frame in library)
    if kind == "cancellation":
        if "_compute_stats" in functions:
            return "Use a two-pass variance: pass use_fast_variance=False to the layer."
        return _cancellation(suspect, feeders, functions)
    if kind in ("overflow", "underflow"):
        if name in _EXPONENTIALS:
            return (
                "Stay in logarithms, or subtract the maximum first: logsumexp, softmax, softplus."
            )
        if name in ("reduce_prod", "cumprod") or (name == "mul" and suspect.seen.runs > 8):
            return "Add logarithms in place of multiplying."
        roomier = "float32" if suspect.dtype == jnp.float16 else "float64"
        return f"Scale the values toward 1 first (by the largest, for a norm), or use {roomier}."
    if kind == "inaccurate primitive" and not suspect.is_elementwise:
        return f"Condition the problem better (scale it, or add to its diagonal), or use {wider}."
    return {
        "accumulation": f"Use a wider accumulator: keep the sum in {wider}, and round it once.",
        "narrowing cast": "Keep this value in its wider dtype, and cast the final result.",
        "inaccurate primitive": f"Run `{name}` in {wider}.",
        "nan": "Keep the operand inside the domain with a clip or an epsilon that the dtype can "
        f"hold, or compute it in {wider}.",
        "constant": f"Keep this step, and the values that it updates, in {wider}; or choose a "
        f"constant that {suspect.dtype} can hold.",
        "comparison": "Count with integers, or compare with a tolerance; otherwise compute the "
        f"operands in {wider}.",
        "compiler": "Do not rely on two products cancelling exactly: factor the difference, or "
        "clip the result.",
        "instability": "Use a stable form of the recurrence: run it backward, or restore what it "
        "should conserve at each step, as (P + P.T) / 2 does. A wider dtype only delays the loss.",
        "rounding": f"Compute this line, and those that read it, in {wider}.",
    }[kind]
