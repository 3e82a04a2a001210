"""The walk over a jaxpr."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import Literal

from lastbit import _compat
from lastbit._interpreter import factors, movement, placement
from lastbit._interpreter.arithmetic import Arithmetic, Call, Run, Value, has_float_dtype
from lastbit._interpreter.control import CONTROL, inlined_body
from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._interpreter.expansion import expansion
from lastbit._interpreter.literals import exact_number
from lastbit._interpreter.mixing import Mixed, as_factor, factor_format
from lastbit._interpreter.nesting import run_nested
from lastbit._interpreter.parameters import KNOWN, require_known_parameters
from lastbit._interpreter.plain import run_plainly
from lastbit._interpreter.repeats import Loop, with_loops
from lastbit._interpreter.sites import TRANSFORMED, Site
from lastbit._words import Words, loops
from lastbit._words.fusion import guard_fan_out

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "debug_print", "check"})

_Values = MutableMapping[Any, Value]  # by variable


def interpret(
    jaxpr: _compat.Jaxpr,
    operands: Sequence[Value],
    arithmetic: Arithmetic,
    run: Run,
    caller: Site | None = None,
) -> list[Value]:
    """Run a closed jaxpr in `arithmetic`."""
    constants = zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True)
    values = {variable: arithmetic.constant(x, variable.aval) for variable, x in constants}
    values.update(zip(jaxpr.jaxpr.invars, operands, strict=True))
    spread_out = _read_out_of_step(jaxpr)

    def read(values: _Values, atom: Any, site: Site | None = None) -> Value:
        if not isinstance(atom, Literal):
            return values[atom]
        if site and (number := exact_number(site, atom)):
            return arithmetic.exact_constant(number, atom.val, atom.aval)
        return arithmetic.constant(atom.val, atom.aval)

    def run_equation(values: _Values, equation: _compat.Equation) -> None:
        site = Site(equation, caller)
        operands = [read(values, atom, site) for atom in equation.invars]
        call = Call(site, operands, arithmetic, run, interpret)
        placed = _compat.placed_as(equation) if run.is_the_program else contextlib.nullcontext()
        with _compat.user_context(equation), placed, _refusing_symbolic_shapes(site):
            results = run_site(call)
        for variable, result in zip(equation.outvars, results, strict=True):
            check_result(site, result, variable.aval, arithmetic)
            if variable in spread_out and isinstance(result, Words) and result.count > 1:
                result = guard_fan_out(result)
            values[variable] = result

    def run_loop(loop: Loop) -> None:
        def step(carry: list[Value], entries: list[Value]) -> tuple[list[Value], None]:
            given = zip(
                [*loop.carried, *loop.columns],
                carry + list(map(arithmetic.enter, entries)),
                strict=True,
            )
            inner = ChainMap(dict(given), values)
            for equation in loop.body:
                run_equation(inner, equation)
            return [inner[variable] for variable in loop.updated], None

        run.loops.append(loop)
        initial, columns = [values[v] for v in loop.initial], list(loop.columns.values())
        final, _ = loops.scan(step, initial, columns, length=loop.steps)
        values.update(zip(loop.final, final, strict=True))

    # A step of a loop costs other platforms a launch.
    rolls = arithmetic.rolls_loops() and run.platforms == ("cpu",)
    for part in with_loops(jaxpr, caller) if rolls else jaxpr.jaxpr.eqns:
        if isinstance(part, Loop):
            run_loop(part)
        else:
            run_equation(values, part)
    return [read(values, atom) for atom in jaxpr.jaxpr.outvars]


@contextlib.contextmanager
def _refusing_symbolic_shapes(site: Site) -> Iterator[None]:
    """A rule that needs a size fails in any of several ways."""
    try:
        yield
    except UnsupportedPrimitiveError:
        raise
    except Exception as error:
        shapes = [getattr(aval, "shape", ()) for aval in site.in_avals + site.out_avals]
        if not any(jax.export.is_symbolic_dim(n) for shape in shapes for n in shape):
            raise
        raise UnsupportedPrimitiveError(
            f"{site} needs to know its sizes here, so export it with shapes that are not symbolic."
        ) from error


def run_site(call: Call) -> Sequence[Value]:
    site, name, arithmetic = call.site, call.site.name, call.arithmetic
    if name == TRANSFORMED:
        return arithmetic.at_site(call, run_nested)
    if is_sampler(site):
        return arithmetic.at_site(call, lambda c: run_plainly(c, inlined_body(site.equation)))
    function = _compat.rule_name(site.equation)
    if function and arithmetic.rule(call, function):
        return arithmetic.at_site(call, functools.partial(_compute, function=function))
    if name in CONTROL:
        if name in KNOWN:
            require_known_parameters(site)
        return CONTROL[name](call)
    if factors.marker(site) and (format := factor_format(arithmetic)):
        # A restored factor is narrow already, and a bare cast cancels the one that widened it.
        (x,) = call.operands
        if factors.marker(site) == factors.SAVED:
            return [as_factor(arithmetic, x)]
        return [Words([x.head.astype(format.dtype)], 1)]
    if name == "device_put":
        return placement.device_put(call)
    if name in movement.IDENTITIES:
        return call.operands
    if name in CALLBACKS:
        return arithmetic.at_site(call, _callback)
    if not any(map(has_float_dtype, site.in_avals + site.out_avals)):
        return call.bind(*call.operands)
    if name == "gather":
        return movement.gather(call)
    if name == "select_n":
        return movement.select(call)
    if movement.moves(site):
        return movement.overwrite(call) if name == "scatter" else movement.move_words(call)
    is_opened = not arithmetic.rule(call, None) or (call.emulation and may_hide_sites(site))
    cannot_run = _compat.needs_an_accelerator(site.equation, call.run.platforms)
    if (is_opened or cannot_run) and (definition := expansion(call)):
        return call.interpret(definition, call.operands)
    if cannot_run:
        raise UnsupportedPrimitiveError(
            f"{site} uses its hardware in a way that lastbit cannot follow, and a CPU cannot run "
            "it.\nGive it an `interpret` mode that runs here, or pass its result in as an argument."
        )
    return arithmetic.at_site(call, _compute)


def _compute(call: Call, function: str | None = None) -> Sequence[Value]:
    rule = call.arithmetic.rule(call, function)
    results = rule(call) if rule else None
    if results is not None:
        return results
    body = function and (inlined_body(call.site.equation) or expansion(call))
    return call.interpret(body, call.operands) if body else call.arithmetic.unsupported(call)


def observable_body(equation: _compat.Equation) -> _compat.Jaxpr | None:
    """The program of a transformed function whose sites can be run one at a time."""
    params = equation.params
    if equation.primitive.name != TRANSFORMED or not params["arithmetic"].is_observable():
        return None
    formats = filter(None, params["inputs"] + params["outputs"])
    return params["jaxpr"] if all(format.count == 1 for format in formats) else None


def is_sampler(site: Site) -> bool:
    """Random draws are inputs: in another arithmetic a rejection sampler draws other numbers."""
    is_key = (jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key) for aval in site.in_avals)
    return _compat.calls_a_sampler(site.equation) and any(is_key)


def is_check(site: Site) -> bool:
    """equinox's error checks are callbacks that compute nothing."""
    is_equinox = ("equinox" in Path(frame.file_name).parts for frame in site.frames())
    return site.name == "pure_callback" and any(is_equinox)


def may_hide_sites(site: Site) -> bool:
    """Whether a primitive on floats is not one of JAX's own, and so may expand into any others."""
    is_known = site.name in CONTROL or site.name in movement.IDENTITIES | CALLBACKS
    is_known = is_known or _compat.is_built_in(site.equation.primitive)
    return not is_known and any(map(has_float_dtype, site.in_avals + site.out_avals))


def _callback(call: Call) -> Sequence[Value]:
    """Host code sees the dtypes that it was written for."""
    if call.run.is_the_program or call.site.name == "pure_callback":
        return call.run_as_traced()
    if call.site.out_avals:
        raise UnsupportedPrimitiveError(
            f"{call.site} has side effects, so it cannot be run a second time for the reference.\n"
            "Pass its result in as an argument, or use jax.pure_callback."
        )
    return []


def check_result(site: Site, result: Value, aval: Any, arithmetic: Arithmetic) -> None:
    """A dtype that hides in a parameter must not round a result unnoticed."""
    if not isinstance(aval, jax.core.ShapedArray):
        return
    if has_float_dtype(aval):
        right = isinstance(result, Words) and (
            isinstance(arithmetic, Mixed) or result.format == arithmetic.format(aval.dtype)
        )
    else:
        right = not isinstance(result, Words)
    found = jax.typeof(result.head if isinstance(result, Words) else result)
    if not right or found.shape != aval.shape:
        raise TypeError(f"The rule for {site} must give {aval.str_short()}, not {found}.")


@_compat.weakref_lru_cache
def _read_out_of_step(jaxpr: _compat.Jaxpr) -> frozenset[Any]:
    """The variables that something reads other than element for element.

    XLA computes such a value anew for each reader. In a chain that compounds, so it
    is stored where it is made, unless it is cheap.
    """
    found, read = set(), set()
    for equation in jaxpr.jaxpr.eqns:
        body, name = inlined_body(equation), equation.primitive.name
        shapes = {getattr(variable.aval, "shape", None) for variable in equation.outvars}
        for position, atom in enumerate(equation.invars):
            if isinstance(atom, Literal):
                continue
            read.add(atom)
            if body is not None:
                in_step = body.jaxpr.invars[position] not in _read_out_of_step(body)
            else:
                same_shape = shapes == {getattr(atom.aval, "shape", None)}
                in_step = same_shape and name not in movement.MOVES and name not in CONTROL
            if not in_step:
                found.add(atom)
    outputs = {atom for atom in jaxpr.jaxpr.outvars if not isinstance(atom, Literal)}
    return frozenset(found | (read & outputs))
