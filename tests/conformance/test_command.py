import json
import os
import shlex
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from lastbit._cli.app import main
from lastbit._cli.conform.command import _quoted
from lastbit.conformance import _backends, _suites, _workers

SUITE = "it's a suite.py"
SOURCE = """
import os, time
import jax
import numpy as np

x = np.arange(4, dtype=np.float32)

def case_twice():
    return lambda x: 2 * x, (x,)

def case_twice_or_not():  # wrong only when it is run eagerly
    return lambda x: 2 * x if isinstance(x, jax.core.Tracer) else 3 * x, (x,)

def case_waits():
    def fun(x):
        while os.path.exists("wait"):
            time.sleep(0.05)
        return x + 1
    return fun, (x.astype(np.int32),)
"""
RUN = (SUITE, "--backend", "xla,eager", "--workers", "1", "--results", "results.jsonl")


@pytest.fixture
def conform(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / SUITE).write_text(SOURCE)

    def conform(*arguments):
        _suites.load.cache_clear()
        monkeypatch.setattr(sys, "argv", ["lastbit", "conform", *arguments])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    yield conform
    _suites.load.cache_clear()


@pytest.mark.slow
def test_a_failure_from_first_run_to_known_limitation(conform, tmp_path, monkeypatch):
    status, out, err = conform(*RUN, "--json", "a.json", "--junit", "a.xml", "--html", "a.html")
    assert status == 1
    assert "twice_or_not (passes on xla)\n  fail on eager" in out
    assert "6/6 results" in err
    assert ElementTree.parse("a.xml").getroot().get("failures") == "1"
    assert "twice_or_not in float32 on eager: 1 fail" in (tmp_path / "a.html").read_text("utf-8")

    (command,) = [line for line in out.splitlines() if "lastbit conform" in line]
    status, again, _ = conform(*shlex.split(command)[2:])
    assert status == 1
    assert again.startswith("1 case;") and command in again

    def no_work(jobs, *args, **kwargs):
        assert not jobs

    monkeypatch.setattr(_workers, "run", no_work)
    assert conform(*RUN)[:2] == (1, out)
    assert conform(*RUN, "--baseline", "a.json")[0] == 0
    saved = tmp_path / "a.json"
    saved.write_text(saved.read_text().replace('"fail"', '"pass"'))
    status, out, _ = conform(*RUN, "--baseline", "a.json")
    assert status == 1 and "1 regression: 1 on eager" in out

    (tmp_path / "known.toml").write_text(
        '[[limitation]]\nbackend = ["xla", "eager"]\nname = "or_not"\n'
        'reason = "on purpose"\nexpect_failure = true'
    )
    status, out, _ = conform(*RUN, "--limitations", "known.toml")
    assert status == 0
    assert "No longer needed on xla" in out and "No longer needed on eager" not in out

    (tmp_path / SUITE).write_text(SOURCE.replace("3 * x", "2 * x"))
    status, _, err = conform(*RUN)
    assert status == 2 and f"the hash of {SUITE} was" in err


def test_absent_is_never_a_pass(conform, monkeypatch):
    monkeypatch.setattr(_backends, "_is_present", lambda name: False)
    status, out, err = conform(SUITE, "--backend", "iree", "--json", "a.json")
    assert status == 2 and "Nothing ran" in out
    assert 'pip install "lastbit[iree]"' in err
    with open("a.json") as file:
        assert {result["status"] for result in json.load(file)["results"]} == {"absent"}


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        ((), ["twice", "twice_or_not", "waits"]),
        (("--group", "twice,waits"), ["twice", "waits"]),
        (("--dtype", "int*"), ["waits"]),
        (("--name", "or_", "--name", "wait"), ["twice_or_not", "waits"]),
        (("--case", "it's a suite.twice"), ["twice"]),
    ],
)
def test_filters(conform, arguments, groups):
    status, out, _ = conform(SUITE, "--list", *arguments)
    assert status == 0
    assert [line.rpartition(".")[2] for line in out.splitlines()[1:]] == groups


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--group", "twice,wiats"), "--group 'wiats' matches no case. Did you mean 'waits'?"),
        (("--dtype", "q"), "The choices are float32, int32."),
        (("--group", "twice", "--dtype", "int32"), "all of these filters"),
        (("--param", "axis"), "KEY=VALUE"),
        (("--param", "axis=0"), "--param 'axis=0' matches no case"),
        (("--backend", "irie"), "The choices are xla, eager"),
        (("--all", "--each", "2"), "does not go with"),
        (("--timeout", "nan"), "--timeout must be"),
        (("--limitations", "none.toml"), "Cannot read none.toml"),
        (("--baseline", SUITE), "not a baseline"),
        (("--results", SUITE), "left alone"),
        (("--junit", SUITE), "would overwrite"),
        (("--json", "a", "--results", "a"), "would overwrite"),
        (("--json", "a", "--junit", "./a"), "both name"),
        (("primitive.py",), "neither a file nor"),
    ],
)
def test_bad_usage(conform, tmp_path, arguments, message):
    status, out, err = conform(SUITE, *arguments)
    assert (status, out) == (2, "")
    assert message in err and err.count("\n") == 1
    assert (tmp_path / SUITE).read_text() == SOURCE


@pytest.mark.parametrize("name", ["a b'\"$(c)*[0]", "two\nlines\x1b é"])
def test_a_shell_reads_back_any_name(name):
    assert _quoted(name).isprintable()
    assert subprocess.check_output(["bash", "-c", f"printf %s {_quoted(name)}"]) == name.encode()


def test_help_needs_no_jax():
    script = "import sys, lastbit._cli.app; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes(conform, tmp_path, number, ending):
    (tmp_path / "wait").touch()
    results = tmp_path / "results.jsonl"
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from lastbit._cli.app import main; main()"
    )
    with subprocess.Popen([sys.executable, "-c", script, "conform", *RUN]) as process:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            if results.exists() and results.read_text().count('"outcome"') == 4:
                break
            time.sleep(0.1)
        process.send_signal(number)
        assert process.wait(30) == ending
    before = results.read_text()
    os.remove("wait")
    status, out, err = conform(*RUN)
    assert status == 1 and out.startswith("3 cases")
    assert "Resuming: 4 of 6" in err
    assert results.read_text().startswith(before)
    assert results.read_text().count('"outcome"') == 6
