"""Real processes, with a judge whose stages misbehave on request."""

import os
import signal
import subprocess
import sys
import time

import pytest

from lastbit.conformance import _workers
from lastbit.conformance._cases import Case

# Stands in for the two modules that would load JAX. A case's name is "stage:fault".
STAND_IN = """
import ctypes, os, subprocess, sys, types
from lastbit.conformance._cases import Case, Outcome

def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    with open("pids.new", "w") as file:
        print(os.getpid(), child.pid, os.environ["TMPDIR"], file=file)
    os.rename("pids.new", "pids")
    ctypes.PyDLL(None).sleep(60)  # with the GIL

FAULTS = {
    "segfault": lambda: ctypes.string_at(0), "abort": os.abort, "exit": lambda: os._exit(0),
    "hang": hang, "raise": lambda: 1 / 0,
}

def load(suite):
    return [Case(name, suite, "g", "float32", {}, None) for name in suite.split()]

def judge(case, backends, *, reference, announce):
    for stage in ["reference"] * reference + list(backends):
        announce(stage)
        print("noise from", stage)
        if case.name.startswith(stage + ":"):
            FAULTS[case.name.split(":")[1]]()
        if stage != "reference":
            yield Outcome.of(case, stage, "pass", detail=backends[0], seconds=os.getpid())

for name in ("_judge", "_suites"):
    sys.modules["lastbit.conformance." + name] = types.SimpleNamespace(load=load, judge=judge)
"""


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_workers, "_SERVE", STAND_IN + _workers._SERVE)


def run(*names, timeout=60, workers=1, **options):
    cases = [Case(name, " ".join(names), "g", "float32", {}, None) for name in names]
    jobs, outcomes = [_workers.Job(case, ("a", "b", "c")) for case in cases], []
    _workers.run(jobs, outcomes.append, workers=workers, timeout=timeout, **options)
    assert len(outcomes) == 3 * len(names)
    return {(outcome.case, outcome.backend): outcome for outcome in outcomes}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def nothing_is_left(tmp_path):
    def alive(pid):
        try:
            with open(f"/proc/{pid}/stat") as file:
                return file.read().rpartition(") ")[2][0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    *pids, scratch = (tmp_path / "pids").read_text().split(maxsplit=2)
    return wait_until(lambda: not any(map(alive, pids)) and not os.path.exists(scratch.strip()))


def test_a_crash_is_one_backends_result(capfd):
    causes = {
        "b:segfault": ("crash", "SIGSEGV"),
        "a:abort": ("crash", "SIGABRT"),
        "c:exit": ("crash", "status 0"),
        "b:raise": ("error", "ZeroDivisionError"),
    }
    outcomes = run(*causes, "fine", workers=2)
    bad = {place: o for place, o in outcomes.items() if o.status != "pass"}
    assert set(bad) == {(name, name[0]) for name in causes}
    for name, (status, cause) in causes.items():
        assert bad[name, name[0]].status == status
        assert cause in bad[name, name[0]].detail
    assert "noise from b" in bad["b:segfault", "b"].detail
    assert "noise from reference" not in bad["b:segfault", "b"].detail
    assert outcomes["b:segfault", "c"].detail == "a"  # still compared with the first
    assert capfd.readouterr() == ("", "")


def test_a_crash_of_the_reference_is_said():
    outcomes = run("reference:abort").values()
    assert {outcome.status for outcome in outcomes} == {"pass"}
    assert all("reference was abandoned" in o.detail and "SIGABRT" in o.detail for o in outcomes)


@pytest.mark.slow
def test_a_hang_is_ended_with_its_children(tmp_path):
    outcomes = run("b:hang", timeout=2)
    assert [outcome.status for outcome in outcomes.values()] == ["pass", "timeout", "pass"]
    assert nothing_is_left(tmp_path)


def test_workers_are_recycled():
    outcomes = run("1", "2", "3", cases_per_worker=2)
    first, second, third = (outcomes[name, "a"].seconds for name in "123")
    assert first == second != third


def test_a_worker_that_cannot_start_ends_the_run(monkeypatch):
    monkeypatch.setattr(_workers, "_SERVE", "raise SystemExit('no such library')")
    with pytest.raises(_workers.WorkerError, match="(?s)could not load.*no such library"):
        run("fine")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_no_process_outlives_the_parent(tmp_path, number):
    script = f"""
import signal
from lastbit.conformance import _workers as w
signal.signal(signal.SIGINT, signal.default_int_handler)
w._SERVE = {_workers._SERVE!r}
case = w.Case("a:hang", "a:hang", "g", "float32", {{}}, None)
w.run([w.Job(case, ("a",))], print, workers=1, timeout=60)
"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as parent:
        started = wait_until((tmp_path / "pids").exists)
        parent.send_signal(number)
        assert started
        assert parent.wait(30) == -number
    assert nothing_is_left(tmp_path)
