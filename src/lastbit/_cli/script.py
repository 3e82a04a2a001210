"""Running a file in this process as `python file` would."""

import atexit
import builtins
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from lastbit._cli.errors import InputError


def read_source(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def put_folder_on_path(path: str) -> None:
    """Let the file import its neighbours, in place of those of the `lastbit` command."""
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))


def execute(source: bytes, path: str, args: Sequence[str]) -> int:
    """Run `source` as `__main__`, threads and exit handlers included. Returns its exit status."""
    filename = os.path.join(os.getcwd(), path)
    module = ModuleType("__main__")
    vars(module).update(
        __file__=filename,
        __cached__=None,
        __annotations__={},
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", filename),
    )
    sys.modules["__main__"] = module
    sys.argv = [path, *args]
    put_folder_on_path(path)

    failure = None
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        failure = error
    status = 0 if failure is None else _announce(failure)
    # The interpreter's own last steps, taken early: they may call jitted functions too.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    return status


def _announce(error: BaseException) -> int:
    """Print what Python prints for an uncaught exception, and return its exit status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    _hide_our_frames(error, set())
    sys.excepthook(type(error), error, error.__traceback__)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _hide_our_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    error.__traceback__ = _without_our_frames(error.__traceback__)
    _hide_our_frames(error.__cause__, seen)
    _hide_our_frames(error.__context__, seen)


def _without_our_frames(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        if not str(entry.tb_frame.f_globals.get("__package__")).startswith("lastbit._cli"):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    return entry
