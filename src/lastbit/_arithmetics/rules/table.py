"""The table of multi-word rules, filled by family."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from lastbit._arithmetics.rules.exact_sums import stated_exact_rule
from lastbit._formats import FLOAT64, complex_dtype, is_complex
from lastbit._interpreter.arithmetic import Call, Rule, Value, has_float_dtype
from lastbit._interpreter.parameters import require_known_parameters
from lastbit._interpreter.sites import Site
from lastbit._words import Format, Words
from lastbit._words.convert import convert, from_integer, working_format

Domain = Literal["real", "complex", "both"]

RULES: dict[tuple[str, bool], Rule] = {}  # by primitive name, and whether any value is complex
USER_RULES: dict[Any, Rule] = {}  # by primitive
REPLACED: dict[str, Callable[[Site], bool]] = {}  # by function, the calls that its rule takes


def find_rule(call: Call, function: str | None = None) -> Rule | None:
    """The rule of a primitive, or of the JAX `function` that the site calls, listed as "name()"."""
    if call.site.equation.primitive in USER_RULES:
        return USER_RULES[call.site.equation.primitive]
    if not function and (exact := stated_exact_rule(call)):
        return exact
    name = f"{function}()" if function else call.site.name
    avals = filter(has_float_dtype, call.site.in_avals + call.site.out_avals)
    found = RULES.get((name, any(is_complex(aval.dtype) for aval in avals)))
    if found and not function and found is not Call.run_as_traced:
        require_known_parameters(call.site)
    return found


def rule(*names: str, domain: Domain = "real") -> Callable[[Rule], Rule]:
    """Register a rule that takes the whole `Call`, and gives results in their stored formats."""

    def register(fun: Rule) -> Rule:
        kinds = {"real": [False], "complex": [True], "both": [False, True]}[domain]
        RULES.update({(name, kind): fun for name in names for kind in kinds})
        return fun

    return register


def replaces(
    function: str, applies: Callable[[Site], bool], domain: Domain = "real"
) -> Callable[[Rule], Rule]:
    """Register the rule that takes the place of one of JAX's recipes, where it `applies`."""

    def register(fun: Rule) -> Rule:
        REPLACED[function] = applies
        rule(f"{function}()", domain=domain)(lambda call: fun(call) if applies(call.site) else None)
        return fun

    return register


def widened(call: Call, in_float64: bool = False) -> list[Value]:
    """The operands in a format that kernels take, and no narrower than any result."""
    formats = [x.format for x in call.operands if isinstance(x, Words)]
    formats += filter(None, call.out_formats)
    widest = max((working_format(f.real) for f in formats), key=lambda f: f.dtype.itemsize)
    dtype, count = FLOAT64 if in_float64 else widest.dtype, max(widest.count, 2)
    return [
        convert(x, Format(complex_dtype(dtype) if x.is_complex else dtype, count))
        if isinstance(x, Words)
        else x
        for x in call.operands
    ]


def as_floats(call: Call) -> list[Words]:
    """`widened`, for a product that may take integers and give floats."""
    operands = widened(call)
    formats = [x.format for x in operands if isinstance(x, Words)]
    formats.append(working_format(call.out_formats[0]))
    widest = max(formats, key=lambda f: (is_complex(f.dtype), f.dtype.itemsize))
    return [
        convert(x, widest) if isinstance(x, Words) else from_integer(x, widest) for x in operands
    ]


def stored(call: Call, results: Any) -> list[Value]:
    """One result or a sequence of them, each in the format that its dtype is held in."""
    results = results if isinstance(results, list | tuple) else [results]
    return [
        convert(result, format) if format else result
        for result, format in zip(results, call.out_formats, strict=True)
    ]


def computes(
    *names: str, domain: Domain = "real", in_float64: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register `fun(*operands, **params)`, on float32 or float64 words (only the latter, if asked).

    It returns NotImplemented for parameters that it has no rule for.
    """

    def register(fun: Callable[..., Any]) -> Callable[..., Any]:
        @rule(*names, domain=domain)
        def adapted(call: Call) -> Sequence[Value] | None:
            results = fun(*widened(call, in_float64), **call.params)
            return None if results is NotImplemented else stored(call, results)

        return fun

    return register


def elementwise(
    kernels: Mapping[str, Callable[..., Any]], *, domain: Domain = "real", in_float64: bool = False
) -> None:
    """Register kernels that take no parameters. Operands may have shapes that broadcast."""
    for name, kernel in kernels.items():
        computes(name, domain=domain, in_float64=in_float64)(
            lambda *operands, _kernel=kernel, **_: _kernel(*operands)
        )
