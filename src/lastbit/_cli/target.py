"""Finding the function that `FILE.py:FUNCTION` names."""

import contextlib
import difflib
import importlib.machinery
import importlib.util
import io
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from lastbit._cli.errors import InputError
from lastbit._cli.script import put_folder_on_path, read_source
from lastbit._text import describe


def load_function(target: str, code: CodeType | None = None) -> Callable[..., Any]:
    """Import the file, not as `__main__`, and return the function. Its name may have dots.

    Any `code` runs in place of the file's own.
    """
    path, _, name = target.rpartition(":")
    if not path or not name:
        raise InputError(f"Expected FILE.py:FUNCTION, got {target!r}.")
    found: Any = _import_file(path, code)
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise InputError(f"{path} has no function {name!r}.{hint}")
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"{name!r} in {path} is of type {type(found).__name__}, not a function.")
    return found


def _import_file(path: str, code: CodeType | None) -> ModuleType:
    source = read_source(path)
    module = ModuleType(Path(path).stem)
    module.__file__ = os.path.abspath(path)
    sys.modules.setdefault(module.__name__, module)
    sys.argv = [path]
    put_folder_on_path(path)
    try:
        exec(code or compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {path} raised {describe(error)}") from error
    return module


class _Patched(importlib.machinery.PathFinder):
    """Finds modules as Python does, and gives some of them other code."""

    def __init__(self, codes: Mapping[str, CodeType]) -> None:
        self._codes = codes

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:  # type: ignore[override]
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and (code := self._codes.get(os.path.realpath(spec.origin or ""))):
            spec.loader.get_code = lambda name: code
            return spec
        return None


def load_patched(target: str, contents: Mapping[str, bytes]) -> Callable[..., Any]:
    """As `load_function`, from a copy of the user's modules, some of which have other bytes."""
    from lastbit._interpreter.sites import is_library_file
    from lastbit._patches.files import remembered

    codes = {
        os.path.realpath(path): compile(
            content,
            remembered(path, importlib.util.decode_source(content)),
            "exec",
            dont_inherit=True,
        )
        for path, content in contents.items()
    }
    own = os.path.realpath(target.rpartition(":")[0])
    files = {name: getattr(module, "__file__", None) for name, module in list(sys.modules.items())}
    again = [
        name
        for name, file in files.items()
        if file
        and name != "__main__"
        and (os.path.realpath(file) == own or codes.keys() != {own} and not is_library_file(file))
    ]
    earlier = {name: sys.modules.pop(name) for name in again}
    sys.meta_path.insert(0, finder := _Patched(codes))
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it has printed once already
            return load_function(target, codes.get(own))
    finally:
        sys.meta_path.remove(finder)
        sys.modules.update(earlier)
