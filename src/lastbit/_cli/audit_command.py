"""`lastbit audit`."""

import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from lastbit._cli.collected import Collected, Entry, remarks
from lastbit._cli.errors import InputError, blamed_on_input
from lastbit._cli.options import Limits, Measure, bounds_of
from lastbit._cli.saving import Destinations
from lastbit._cli.target import load_function
from lastbit._cli.threshold import shortfall
from lastbit._render import phrases, terminal

_ERRORS = ("total_error", "input_error", "computation_error", "least_error")


def audit_file(
    target: str,
    paths: Sequence[str],
    sweep: str | None,
    dtype: str | None,
    measure: Measure,
    min_digits: float | None,
    limits: Limits,
    files: Destinations,
) -> int:
    """Print the report on standard output, and return the exit status."""
    for name, value in (vars(limits) | vars(measure)).items():
        if sweep is not None and name != "device" and (value or type(value) is float):
            flag = name.replace("_", "-")
            raise InputError(f"--{flag} is for one audit, and does not go with --sweep.")
    if sweep is not None and any(map(bounds_of, paths)):
        raise InputError("--sweep takes files. For a range, choose one dtype with --dtype.")
    fun = measure.on_device(load_function(target))
    name = target.rpartition(":")[2]
    with blamed_on_input(f"Cannot audit {name}"):
        result = _audit(fun, paths, sweep, dtype, vars(limits) | measure.keywords())
    if sweep is None:
        command = _repair_command(result, target, paths, dtype, min_digits, measure.flags())
        shown, reports = terminal.report(result, command), [(name, result)]
    else:
        commands = [
            _repair_command(row.report, target, paths, row.dtype.name, min_digits, measure.flags())
            for row in result
            if dtype in (None, row.dtype.name)  # repair converts its inputs only once
        ]
        result = _collected(name, result)
        shown, reports = result.text(), [(entry.label, entry.report) for entry in result.entries]
        shown.extend(terminal.repairs(commands))
    shown.show(sys.stdout)
    files.save(json=result.to_json, html=result.to_html)
    misses = [
        shortfall(label, report._fewest_digits, min_digits, report._hidden_fault)
        for label, report in reports
    ]
    for miss in filter(None, misses):
        print(miss, file=sys.stderr)
    return int(any(misses))


def _repair_command(
    report: Any,
    target: str,
    paths: Sequence[str],
    dtype: str | None,
    min_digits: float | None,
    flags: Sequence[str] = (),
) -> str:
    """The command that would repair this call, if it needs that."""
    is_short = min_digits is not None and report._fewest_digits < min_digits
    if not phrases.needs_repair(report, is_wanted=is_short):
        return ""
    words = [
        word.strip() if bounds_of(word) else f"./{word}" if word.startswith("-") else word
        for word in (target, *paths)
    ]
    if dtype is not None:
        words += ["--dtype", dtype]
    if is_short:
        words += ["--digits", f"{min_digits:.15g}"]
    return shlex.join(
        ["lastbit", "fix" if any(map(bounds_of, paths)) else "repair", *words, *flags]
    )


def _audit(
    fun: Callable[..., Any],
    paths: Sequence[str],
    swept: str | None,
    dtype: str | None,
    options: dict[str, Any],
) -> Any:
    """A report, or a sweep's rows."""
    # Imported late: the user's file may set JAX's environment variables.
    import jax

    from lastbit._audit.audit import audit
    from lastbit._audit.sweep import sweep
    from lastbit._cli.inputs import float_option, load_calls

    dtypes = None if swept is None else [float_option("--sweep", d) for d in swept.split(",")]
    [(args, kwargs)], x64 = load_calls(fun, [paths], dtype, sweeps=dtypes is not None)
    with jax.enable_x64(x64):
        if dtypes is None:
            return audit(fun, **options)(*args, **kwargs)
        return sweep(fun, dtypes)(*args, **kwargs)


def _collected(name: str, rows: Sequence[Any]) -> Collected:
    from lastbit._report.records import encode

    entries, warnings, notes = [], [], []
    for row in rows:
        label = f"{name} in {row.dtype}"
        errors = {key: encode(getattr(row, key)) for key in _ERRORS}
        entries.append(Entry(label, row.report, {"dtype": row.dtype.name, **errors}))
        warnings += [] if row.report.trusted else [f"{label}: {phrases.warning(row.report)}"]
        notes += [f"{label}: {note}" for note in remarks(row.report)]
    return Collected(name, phrases.sweep_table(rows), entries, warnings, notes)
