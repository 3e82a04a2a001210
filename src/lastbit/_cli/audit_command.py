"""`lastbit audit`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from lastbit._audit import phrases, text
from lastbit._cli.collected import Collected, Entry, remarks
from lastbit._cli.errors import InputError, describe
from lastbit._cli.saving import Destinations
from lastbit._cli.target import load_function
from lastbit._cli.threshold import shortfall

_ERRORS = ("total_error", "input_error", "computation_error", "least_error")


def audit_file(
    target: str,
    paths: Sequence[str],
    sweep: str | None,
    dtype: str | None,
    min_digits: float | None,
    max_bytes: int | None,
    files: Destinations,
) -> int:
    """Print the report on standard output, and return the exit status."""
    if sweep is not None and max_bytes is not None:
        raise InputError("--max-bytes limits one audit, and does not go with --sweep.")
    fun = load_function(target)
    name = target.rpartition(":")[2]
    try:
        result = _audit(fun, paths, sweep, dtype, max_bytes)
    except InputError:
        raise
    except Exception as error:  # the user's function may raise anything
        raise InputError(f"Cannot audit {name}: {describe(error)}") from error
    if sweep is None:
        shown, reports = text.report(result), [(name, result)]
    else:
        result = _collected(name, result)
        shown, reports = result.text(), [(entry.label, entry.report) for entry in result.entries]
    shown.show(sys.stdout)
    files.save(result.to_json, result.to_html)
    misses = [shortfall(label, report._fewest_digits, min_digits) for label, report in reports]
    for miss in filter(None, misses):
        print(miss, file=sys.stderr)
    return int(any(misses))


def _audit(
    fun: Callable[..., Any],
    paths: Sequence[str],
    swept: str | None,
    dtype: str | None,
    max_bytes: int | None,
) -> Any:
    """A report, or a sweep's rows."""
    # Imported late: the user's file may set JAX's environment variables.
    import jax

    from lastbit._audit.audit import audit
    from lastbit._audit.sweep import sweep
    from lastbit._cli.inputs import float_option, load_arguments, needs_x64

    dtypes = None if swept is None else [float_option("--sweep", d) for d in swept.split(",")]
    args, kwargs = load_arguments(
        fun, paths, None if dtype is None else float_option("--dtype", dtype)
    )
    wide = any(needs_x64(x, floats_too=dtypes is None) for x in (*args, *kwargs.values()))
    with jax.enable_x64(wide or jax.enable_x64.value):
        if dtypes is None:
            return audit(fun, max_bytes=max_bytes)(*args, **kwargs)
        return sweep(fun, dtypes)(*args, **kwargs)


def _collected(name: str, rows: Sequence[Any]) -> Collected:
    from lastbit._audit.records import encode

    entries, warnings, notes = [], [], []
    for row in rows:
        label = f"{name} in {row.dtype}"
        errors = {key: encode(getattr(row, key), float) for key in _ERRORS}
        entries.append(Entry(label, row.report, {"dtype": row.dtype.name, **errors}))
        warnings += [] if row.report.trusted else [f"{label}: {phrases.warning(row.report)}"]
        notes += [f"{label}: {note}" for note in remarks(row.report)]
    return Collected(name, phrases.sweep_table(rows), entries, warnings, notes)
