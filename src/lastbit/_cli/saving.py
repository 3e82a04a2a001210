"""`--json FILE`, `--html FILE` and their kin."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from lastbit._cli.errors import InputError


class Destinations:
    """The files to write, by flag: checked before the work starts and left alone until it ends."""

    def __init__(self, inputs: Sequence[str], **names: str | None) -> None:
        self.paths: dict[str, Path] = {}
        for flag, name in names.items():
            if name is not None:
                path = _writable(f"--{flag}", name, inputs)
                for other, taken in self.paths.items():
                    if taken.resolve() == path.resolve():
                        raise InputError(f"--{other} and --{flag} both name {names[other]}.")
                self.paths[flag] = path

    def save(self, **renderers: Callable[[], str]) -> None:
        for flag, path in self.paths.items():
            replace_file(path, (renderers[flag]() + "\n").encode(errors="backslashreplace"))


def replace_file(path: Path, content: bytes) -> None:
    try:
        _replace(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _replace(path: Path, content: bytes) -> None:
    """The old file stays whole until the new one is. A device or a pipe is simply written."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".lastbit-") as folder:
        new = Path(folder, target.name)
        with open(new, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)


def _writable(option: str, name: str, inputs: Sequence[str]) -> Path:
    if os.path.realpath(name) in map(os.path.realpath, inputs):
        raise InputError(f"{option} would overwrite {name}, which is an input.")
    existed = os.path.lexists(name)
    try:
        open(name, "a").close()
        if not existed:
            os.remove(name)
        elif os.path.isfile(name):  # the new file starts beside it
            tempfile.TemporaryFile(dir=Path(name).resolve().parent).close()
    except OSError as error:
        raise InputError(f"{option}: cannot write {name}: {error.strerror}.") from error
    return Path(name).absolute()  # the user's code may change folder
