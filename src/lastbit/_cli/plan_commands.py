"""`lastbit repair` and `lastbit tune`."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lastbit._cli.errors import InputError, blamed_on_input
from lastbit._cli.options import Measure
from lastbit._cli.saving import Destinations
from lastbit._cli.target import load_function
from lastbit._render.styled import Styled
from lastbit._text import printable

if TYPE_CHECKING:
    from lastbit._tuning.plan import Plan

# The library's advice, as a user of the command would follow it.
_IN_A_SHELL = {
    "pass allow_float64=True": "leave out --no-float64",
    "Pass allow_float64=True": "Leave out --no-float64",
    "pass gradient=True": "pass --gradient",
}


@dataclass(frozen=True)
class Request:
    """The options that these commands share with `lastbit fix`."""

    target: str
    inputs: Sequence[str]
    samples: Sequence[str]
    digits: float | None
    measure: Measure
    tolerance: float | None
    seconds: float | None
    dtype: str | None
    json: str | None
    html: str | None

    def __post_init__(self) -> None:
        if (self.measure.metric is None) != (self.tolerance is None):
            raise InputError(
                "--metric and --tolerance go together, as in --metric kl --tolerance 1e-3."
            )

    @property
    def calls(self) -> list[Sequence[str]]:
        """The files of each call."""
        return [self.inputs, *map(_files_of, self.samples)]


def _files_of(sample: str) -> list[str]:
    paths = [sample] if os.path.isfile(sample) else sample.split(",")
    if not all(paths):
        raise InputError(f"--sample takes files with commas between them, not {sample!r}.")
    return paths


def repair_file(request: Request, allow_float64: bool) -> int:
    def repair(fun: Callable[..., Any], **options: Any) -> Callable[..., Plan]:
        from lastbit._tuning.repair import repair

        return repair(fun, allow_float64=allow_float64, **options)

    return _plan_file("repair", "repaired", repair, request)


def tune_file(request: Request, to: str) -> int:
    def tune(fun: Callable[..., Any], **options: Any) -> Callable[..., Plan]:
        from lastbit._formats.names import compute_format
        from lastbit._tuning.tune import tune

        try:
            formats = [compute_format(name.strip(), "--to") for name in to.split(",")]
        except ValueError as error:
            raise InputError(str(error)) from error
        return tune(fun, to=formats, **options)

    return _plan_file("tune", "tuned", tune, request)


def _plan_file(verb: str, result: str, search: Callable[..., Any], request: Request) -> int:
    """Print the plan on standard output, and return the exit status."""
    path, _, name = request.target.rpartition(":")
    read = [path, *(file for call in request.calls for file in call)]
    files = Destinations(read, json=request.json, html=request.html)
    fun = request.measure.on_device(load_function(request.target))
    with blamed_on_input(f"Cannot {verb} {name}"):
        plan, miss, needs_x64 = _search(search, fun, request)
    usage = [] if math.isnan(plan.digits) else usage_of(request.json, name, result, needs_x64)
    Styled.of(str(plan).split("\n")).show(sys.stdout)
    files.save(json=plan.to_json, html=lambda: _page(name, plan, miss, usage))
    Styled.of(["", *usage]).show(sys.stdout)
    if miss:
        print(f"lastbit: {printable(miss)}", file=sys.stderr)
    return int(bool(miss))


def _search(
    search: Callable[..., Any], fun: Callable[..., Any], request: Request
) -> tuple[Plan, str, bool]:
    """The best plan, why it misses the target if it does, and whether the inputs turned x64 on."""
    # Imported late: the user's file may set JAX's environment variables.
    import jax

    from lastbit._cli.inputs import load_calls
    from lastbit._tuning.goal import Sample
    from lastbit._tuning.plan import TargetNotReachedError

    calls, x64 = load_calls(fun, request.calls, request.dtype)
    (args, kwargs), *others = calls
    samples = [Sample(*call) for call in others]
    turned_on = x64 and not jax.enable_x64.value
    with jax.enable_x64(x64):
        wish = {
            "digits": request.digits,
            "tolerance": request.tolerance,
            **request.measure.keywords(),
        }
        find = search(fun, samples=samples, seconds=request.seconds, **wish)
        try:
            return find(*args, **kwargs), "", turned_on
        except TargetNotReachedError as error:
            return error.plan, in_a_shell(str(error)), turned_on


def in_a_shell(message: str) -> str:
    for python, shell in _IN_A_SHELL.items():
        message = message.replace(python, shell)
    return message.replace("\n", " ")


def usage_of(saved: str | None, name: str, result: str, needs_x64: bool) -> list[str]:
    if saved is None:
        return ["To apply this plan, save it with --json FILE."]
    return [
        f"To apply it{', with jax_enable_x64 on' * needs_x64}:",
        f"plan = lastbit.Plan.from_json(open({saved!r}).read())",
        f"{result} = plan.apply({name})",
    ]


def _page(name: str, plan: Plan, miss: str, usage: Sequence[str]) -> str:
    from lastbit._render import page

    return page.document(name, [page.plan(str(plan).split("\n"), miss, usage, plan.patch)], "plan")
