"""`--json FILE` and `--html FILE`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lastbit._cli.errors import InputError


class Destinations:
    """The files to write, checked before the work starts and left alone until it ends."""

    def __init__(self, json: str | None, html: str | None, inputs: Sequence[str]) -> None:
        self.json = _writable("--json", json, inputs)
        self.html = _writable("--html", html, inputs)
        if self.json and self.html and self.json.resolve() == self.html.resolve():
            raise InputError(f"--json and --html both name {json}.")

    def save(self, json: Callable[[], str], html: Callable[[], str]) -> None:
        for path, render in ((self.json, json), (self.html, html)):
            if path:
                try:
                    path.write_text(render() + "\n", encoding="utf-8")
                except OSError as error:
                    raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def _writable(option: str, name: str | None, inputs: Sequence[str]) -> Path | None:
    if name is None:
        return None
    if os.path.realpath(name) in map(os.path.realpath, inputs):
        raise InputError(f"{option} would overwrite {name}, which is an input.")
    existed = os.path.lexists(name)
    try:
        open(name, "a").close()
        if not existed:
            os.remove(name)
    except OSError as error:
        raise InputError(f"{option}: cannot write {name}: {error.strerror}.") from error
    return Path(name).absolute()  # the user's code may change folder
