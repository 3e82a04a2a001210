"""Signals that arrive during an audit of `lastbit run`."""

import signal

import pytest

from cli.commands import SCRIPTS, entries, lastbit_run


@pytest.fixture(autouse=True)
def interruptible():
    """A shell's background job ignores Ctrl-C, and so would the scripts that it starts."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["with a handler"]])
def test_the_script_gets_its_signals_and_the_reports_are_saved(args, tmp_path):
    done = lastbit_run("--json", tmp_path / "out.json", SCRIPTS / "interrupted.py", *args)
    assert done.stdout.splitlines() == [
        "default_int_handler <Handlers.SIG_DFL: 0>",
        "saved [1.0]",
        "stopped",
        "tick [2.0] float32",
        *["handled"] * len(args),
    ]
    assert done.returncode == -signal.SIGTERM
    saved = entries(tmp_path / "out.json")
    assert saved.pop("ticks")["audited"] == 1
    assert {name: entry["reason"] for name, entry in saved.items()} == {
        "donates": "a signal interrupted its audit",
        "keeps": "a signal interrupted its audit",
        "terminated": "the script was stopping",
    }


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os.kill(os.getpid(), 15); time.sleep(100)", -signal.SIGTERM), ("os._exit(3)", 3)],
)
def test_a_sudden_end_unwinds_nothing_and_saves_the_reports(ending, status, tmp_path):
    source = f"import os, time\ntry:\n    {ending}\nfinally:\n    print('unwound')"
    (tmp_path / "ends.py").write_text(source)
    done = lastbit_run("--json", "out.json", "ends.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, entries(tmp_path / "out.json")) == (status, "", {})
