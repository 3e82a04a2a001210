import shlex
import sys

import pytest

from lastbit._cli.app import main


@pytest.fixture
def lastbit(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(line):
        monkeypatch.setattr(sys, "argv", ["lastbit", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    yield call
    sys.modules.pop("model", None)
