"""`lastbit audit`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from lastbit._cli.errors import InputError, describe
from lastbit._cli.target import load_function
from lastbit._cli.threshold import shortfall


def audit_file(
    target: str,
    paths: Sequence[str],
    sweep: str | None,
    dtype: str | None,
    min_digits: float | None,
) -> int:
    """Print the report on standard output, and return the exit status."""
    fun = load_function(target)
    name = target.rpartition(":")[2]
    try:
        printed, reports = _audit(fun, name, paths, sweep, dtype)
    except InputError:
        raise
    except Exception as error:  # the user's function may raise anything
        raise InputError(f"Cannot audit {name}: {describe(error)}") from error
    print(printed, flush=True)
    misses = [shortfall(label, report._fewest_digits, min_digits) for label, report in reports]
    for miss in filter(None, misses):
        print(miss, file=sys.stderr)
    return int(any(misses))


def _audit(
    fun: Callable[..., Any], name: str, paths: Sequence[str], swept: str | None, dtype: str | None
) -> tuple[Any, list[tuple[str, Any]]]:
    """What to print, and each report with its label."""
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
            report = audit(fun)(*args, **kwargs)
            return report, [(name, report)]
        rows = sweep(fun, dtypes)(*args, **kwargs)
        return rows, [(f"{name} in {row.dtype}", row.report) for row in rows]
