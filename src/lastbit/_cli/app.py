"""The commands and their options."""

import math
import sys
from typing import Annotated, Any

import typer

from lastbit._cli.audit_command import audit_file
from lastbit._cli.compare_command import compare_files
from lastbit._cli.conform.command import TIMEOUT, Options, conform_cases, list_cases
from lastbit._cli.conform.selection import Selection
from lastbit._cli.errors import InputError
from lastbit._cli.fix_command import fix_file
from lastbit._cli.options import Limits, Measure, Schedule, bounds_of, checked_device
from lastbit._cli.plan_commands import Request, repair_file, tune_file
from lastbit._cli.run.command import run_script
from lastbit._cli.saving import Destinations
from lastbit._cli.script import Script

app = typer.Typer(
    help="Measure and repair the rounding error of JAX programs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _finite(option: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"{option.opts[0]} must be a finite number, 0 or more, not {value}.")
    return value


def _option(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **limits)


def _number(metavar: str, help: str) -> Any:
    return _option(metavar, help, callback=_finite)


Several = list[str] | None
MinDigits = Annotated[
    float | None, _number("D", "Exit with 1 if a result has fewer correct digits.")
]
MaxBytes = Annotated[
    int | None, _option("N", "Refuse an audit that would need more memory.", min=1)
]
Json = Annotated[str | None, _option("FILE", "Save the report as JSON.")]
Html = Annotated[str | None, _option("FILE", "Save the report as a web page.")]
PlanJson = Annotated[str | None, _option("FILE", "Save the plan as JSON, to apply later.")]
PlanHtml = Annotated[str | None, _option("FILE", "Save the plan as a web page.")]
Inputs = Annotated[
    Several,
    typer.Argument(
        metavar="INPUT",
        help=".npy files and ranges LOW..HIGH in order; .npz, .safetensors by name.",
    ),
]
Samples = Annotated[
    Several, _option("FILES", "The inputs of a further call, with commas between. Repeatable.")
]
Dtype = Annotated[
    str | None,
    _option("NAME", "Convert float inputs to this dtype. A range has float32 without it."),
]
Device = Annotated[
    str | None, _option("NAME", "Emulate the products of a v100, a100, ada, h100, b200 or tpu.")
]
Metric = Annotated[
    str | None, _option("NAME", "kl, top1, rms, or FILE.py:FUNCTION of (value, reference).")
]
Outputs = Annotated[
    Several, _option("PATH", "Judge only this part of the result, such as 0.logits.")
]
AuditSeconds = Annotated[float | None, _number("S", "End an audit then, with what is known.")]
Seconds = Annotated[float | None, _number("S", "Stop then, with the best plan so far.")]
Tolerance = Annotated[float | None, _number("T", "The most that --metric may be.")]
Elementwise = Annotated[
    bool, typer.Option("--elementwise", help="Judge each element by its own size.")
]


# Options end at the script's name: what follows belongs to the script.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    args: Annotated[Several, typer.Argument(metavar="ARGS", help="The script's arguments.")] = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="SCRIPT is the name of a module, as for python -m.")
    ] = False,
    every: Annotated[
        int | None, _option("N", "Audit every Nth call too, after the first.", min=1)
    ] = None,
    no_watch: Annotated[
        bool, typer.Option("--no-watch", help="Do not look for a result that turns non-finite.")
    ] = False,
    device: Device = None,
    seconds: AuditSeconds = None,
    min_digits: MinDigits = None,
    max_bytes: MaxBytes = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Run a script, then report the error of its jitted functions."""
    program = Script.of_module(script) if is_module else Script.of_file(script)
    files = Destinations([program.own_code], json=json, html=html)
    schedule = Schedule(every, not no_watch, device and checked_device(device))
    limits = Limits(max_bytes, seconds)
    sys.exit(run_script(program, args or [], schedule, min_digits, limits, files))


@app.command()
def audit(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to audit.")],
    inputs: Inputs = None,
    sweep: Annotated[
        str | None, _option("DTYPES", "Compare dtypes, such as float32,float16,bfloat16.")
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    metric: Metric = None,
    outputs: Outputs = None,
    elementwise: Elementwise = False,
    seconds: AuditSeconds = None,
    min_digits: MinDigits = None,
    max_bytes: MaxBytes = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Report the error of one function on saved inputs."""
    files = Destinations([target.rpartition(":")[0], *(inputs or [])], json=json, html=html)
    measure, limits = (
        Measure(metric, outputs or [], elementwise, device),
        Limits(max_bytes, seconds),
    )
    sys.exit(audit_file(target, inputs or [], sweep, dtype, measure, min_digits, limits, files))


@app.command()
def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="FILE.py:FUNCTION.")],
    second: Annotated[
        str, typer.Argument(metavar="B", help="FILE.py:FUNCTION, or an .npz or .safetensors file.")
    ],
    inputs: Inputs = None,
    eager: Annotated[str | None, _option("SIDE", "Run first or second without jit.")] = None,
    dtype: Dtype = None,
    device: Device = None,
    metric: Metric = None,
    outputs: Outputs = None,
    seconds: Annotated[float | None, _number("S", "Stop then, with what is known.")] = None,
    max_bytes: MaxBytes = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Say whether two runs differ by rounding or by a bug, and where they part."""
    read = [second, *(target.rpartition(":")[0] for target in (first, second)), *(inputs or [])]
    files = Destinations(read, json=json, html=html)
    measure, limits = Measure(metric, outputs or [], False, device), Limits(max_bytes, seconds)
    sys.exit(compare_files((first, second), inputs or [], eager, dtype, measure, limits, files))


@app.command()
def repair(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to repair.")],
    inputs: Inputs = None,
    digits: Annotated[
        float | None, _number("D", "Correct digits to reach. Default: all but one.")
    ] = None,
    no_float64: Annotated[
        bool, typer.Option("--no-float64", help="Use pairs of float32 instead.")
    ] = False,
    device: Device = None,
    metric: Metric = None,
    tolerance: Tolerance = None,
    outputs: Outputs = None,
    elementwise: Elementwise = False,
    sample: Samples = None,
    seconds: Seconds = None,
    dtype: Dtype = None,
    json: PlanJson = None,
    html: PlanHtml = None,
) -> None:
    """Find the least to widen so that a function has its digits."""
    measure = Measure(metric, outputs or [], elementwise, device)
    request = Request(
        target, inputs or [], sample or [], digits, measure, tolerance, seconds, dtype, json, html
    )
    sys.exit(repair_file(request, not no_float64))


@app.command()
def fix(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to fix.")],
    inputs: Inputs = None,
    write: Annotated[bool, typer.Option("--write", help="Apply the patch.")] = False,
    digits: Annotated[
        float | None, _number("D", "Correct digits to reach. Default: all but one.")
    ] = None,
    gradient: Annotated[
        bool, typer.Option("--gradient", help="Rewrite it even if only its gradient loses digits.")
    ] = False,
    device: Device = None,
    metric: Metric = None,
    tolerance: Tolerance = None,
    outputs: Outputs = None,
    elementwise: Elementwise = False,
    seconds: Annotated[float | None, _number("S", "Stop each search then.")] = None,
    dtype: Dtype = None,
    json: Annotated[str | None, _option("FILE", "Save the rewrite or the plan as JSON.")] = None,
    html: Annotated[str | None, _option("FILE", "Save it as a web page.")] = None,
) -> None:
    """Print a patch that gives a function its digits: a rewriting, a cast or a precision."""
    measure = Measure(metric, outputs or [], elementwise, device)
    request = Request(
        target, inputs or [], [], digits, measure, tolerance, seconds, dtype, json, html
    )
    sys.exit(fix_file(request, gradient, write))


@app.command()
def tune(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What to tune.")],
    inputs: Inputs = None,
    digits: Annotated[
        float | None, _number("D", "Correct digits to keep. Or give --metric.")
    ] = None,
    to: Annotated[str, _option("FORMATS", "Such as bfloat16, or mxfp8,nvfp4.")] = "bfloat16",
    device: Device = None,
    metric: Metric = None,
    tolerance: Tolerance = None,
    outputs: Outputs = None,
    elementwise: Elementwise = False,
    sample: Samples = None,
    seconds: Seconds = None,
    dtype: Dtype = None,
    json: PlanJson = None,
    html: PlanHtml = None,
) -> None:
    """Find the most to narrow so that a function keeps its digits."""
    if digits is None and metric is None:
        raise InputError(
            "tune needs --digits D, the correct digits that the result must keep, or --metric."
        )
    measure = Measure(metric, outputs or [], elementwise, device)
    request = Request(
        target, inputs or [], sample or [], digits, measure, tolerance, seconds, dtype, json, html
    )
    sys.exit(tune_file(request, to))


@app.command()
def conform(
    suites: Annotated[
        Several,
        typer.Argument(
            metavar="SUITE", help="primitives, elementary or a Python file. Default: the first two."
        ),
    ] = None,
    backend: Annotated[
        Several, _option("NAMES", "Such as xla,eager,iree. Each is compared with the first.")
    ] = None,
    group: Annotated[Several, _option("NAMES", "Only these groups, or globs.")] = None,
    dtype: Annotated[Several, _option("NAMES", "Only these dtypes, or globs.")] = None,
    name: Annotated[Several, _option("TEXT", "Only cases with this in their name.")] = None,
    param: Annotated[Several, _option("KEY=VALUE", "Only cases with this parameter.")] = None,
    case: Annotated[Several, _option("NAME", "Only the case of exactly this name.")] = None,
    each: Annotated[int | None, _option("N", "Run N cases of each group and dtype.", min=1)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run every case that matches.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the cases; run none.")] = False,
    workers: Annotated[int | None, _option("N", "Default: one a core, up to 8.", min=1)] = None,
    timeout: Annotated[float, _option("SECONDS", "For one case on one backend.")] = TIMEOUT,
    limitations: Annotated[Several, _option("FILE", "Known limitations, in TOML.")] = None,
    no_shipped: Annotated[
        bool, typer.Option("--no-shipped-limitations", help="Ignore those that lastbit ships.")
    ] = False,
    results: Annotated[str | None, _option("FILE", "Keep each result here, and resume.")] = None,
    baseline: Annotated[
        str | None, _option("FILE", "An earlier run's JSON: only regressions fail.")
    ] = None,
    json: Json = None,
    junit: Annotated[str | None, _option("FILE", "Save the report as JUnit XML.")] = None,
    html: Html = None,
) -> None:
    """Run the same cases on several backends, and say which one is wrong."""
    selection = Selection(
        suites or [],
        group or [],
        dtype or [],
        name or [],
        param or [],
        case or [],
        each,
        everything,
    )
    if listing:
        sys.exit(list_cases(selection))
    reports = {"json": json, "junit": junit, "html": html}
    options = Options(
        backend or [],
        workers,
        timeout,
        limitations or [],
        not no_shipped,
        results,
        baseline,
        reports,
    )
    sys.exit(conform_cases(selection, options))


def main() -> None:
    try:
        # A space keeps a range such as -1..1 from being read as an option.
        args = [f" {x}" if bounds_of(x) and "run" not in sys.argv[1:2] else x for x in sys.argv[1:]]
        app(args, prog_name="lastbit")
    except InputError as error:
        print(error.line(), file=sys.stderr)
        sys.exit(2)
