"""Running a file or a module in this process as `python` would."""

import atexit
import builtins
import importlib.util
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType

from lastbit._cli.errors import InputError

_OURS = "lastbit._cli", "lastbit._compat"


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


@dataclass(frozen=True)
class Script:
    name: str
    own_code: str  # the real path of the file, or of the module's top-level package
    run: Callable[[ModuleType, Sequence[str]], None]  # in this `__main__`, with these arguments

    @classmethod
    def of_file(cls, path: str) -> "Script":
        source = read_source(path)

        def run(main: ModuleType, args: Sequence[str]) -> None:
            filename = os.path.join(os.getcwd(), path)
            loader = SourceFileLoader("__main__", filename)
            vars(main).update(__file__=filename, __cached__=None, __loader__=loader)
            sys.argv = [path, *args]
            put_folder_on_path(path)
            exec(compile(source, filename, "exec", dont_inherit=True), vars(main))

        return cls(os.path.basename(path), os.path.realpath(path), run)

    @classmethod
    def of_module(cls, name: str) -> "Script":
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd()
        top = name.partition(".")[0]
        spec = importlib.util.find_spec(top) if top and top != "__main__" else None
        if spec is None:
            raise InputError(f"There is no module named {name!r}.")

        def run(main: ModuleType, args: Sequence[str]) -> None:
            sys.argv = ["-m", *args]
            try:
                runpy._run_module_as_main(name)  # type: ignore[attr-defined]
            except SystemExit as error:
                if isinstance(error.__context__, runpy._Error):  # type: ignore[attr-defined]
                    raise InputError(f"Cannot run {name}: {error.__context__}.") from None
                raise

        place = next(iter(spec.submodule_search_locations or ()), spec.origin or top)
        return cls(name, os.path.realpath(place), run)


def execute(
    script: Script,
    args: Sequence[str],
    last_statement: Callable[[], None],
    before_exit_handlers: Callable[[int], None],
) -> int:
    """Run a script as `__main__`, threads and exit handlers included. Returns its exit status."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__annotations__={}, __builtins__=builtins)
    failure = None
    try:
        try:
            script.run(main, args)
        finally:
            last_statement()
    except InputError:
        raise
    except BaseException as error:
        failure = error
    status = 0 if failure is None else _announce(failure)
    # The interpreter's own last steps, taken early: they may call jitted functions too.
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException as error:  # a signal's, while a thread was still running
        status = _announce(error) or status
    before_exit_handlers(status)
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
        if not str(entry.tb_frame.f_globals.get("__package__")).startswith(_OURS):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next, entry = entry, outer
    return entry
