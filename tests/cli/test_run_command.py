"""`lastbit run`, against `python` on the same script."""

import json
import re
from pathlib import Path

import pytest

import lastbit as lb
from cli.commands import SCRIPTS, lastbit_run, python, rows

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_script_sees_what_python_shows_it():
    line = ("scripts/environment.py", "--help", "--every", "0", "--", "-x", "")
    plain, audited = python(*line, cwd=SCRIPTS.parent), lastbit_run(*line, cwd=SCRIPTS.parent)
    assert (plain.returncode, audited.returncode) == (0, 0), audited.stderr
    assert audited.stdout == plain.stdout
    assert "float64 3" in audited.stdout
    assert rows(audited.stderr)["square"][:3] == ["3", "1", "float64"]


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(7)",
        "import sys; sys.exit('gave up')",
        "import sys; sys.exit()",
        "def f():\n    raise ValueError('bad') from KeyError(1)\nf()",
        "def f(:",
        "import sys; sys.excepthook = lambda *a: print(a[1]); 1 / 0",
        "import sys; sys.stdout.close(); sys.stderr.close()",
    ],
)
def test_the_script_ends_as_under_python(source, tmp_path):
    (tmp_path / "ends.py").write_text(source)
    plain, audited = python("ends.py", cwd=tmp_path), lastbit_run("ends.py", cwd=tmp_path)
    assert (audited.returncode, audited.stdout) == (plain.returncode, plain.stdout)
    notice = "\nlastbit: the script called no function of its own through jax.jit.\n"
    assert audited.stderr == plain.stderr + notice


@pytest.fixture(scope="module")
def styles():
    return python(SCRIPTS / "styles.py"), lastbit_run(SCRIPTS / "styles.py")


@pytest.mark.slow
def test_output_effects_and_donations_are_unchanged(styles):
    plain, audited = styles
    assert (plain.returncode, audited.returncode) == (0, 0), audited.stderr
    assert audited.stdout == plain.stdout
    assert "deleted True True" in audited.stdout


def test_each_way_to_jit_gets_a_row(styles):
    table = rows(styles[1].stderr)
    audited = {name: cells[:2] for name, cells in table.items() if cells[2] == "float32"}
    assert audited == {
        "cancel": ["4", "3"],
        "power": ["3", "2"],
        "scale": ["1", "1"],
        "noisy": ["2", "1"],
        "update": ["2", "1"],
        "Model.apply": ["1", "1"],
        "Model.__call__": ["1", "1"],
        "grad(cube)": ["3", "1"],
        "under_grad": ["1", "1"],
        "outer": ["1", "1"],
        "halve": ["1", "1"],
    }
    assert table["cancel"][3:6] == ["0.0 of 7.2", "0.0", "1.0e+00"]


def test_a_function_without_an_audit_gets_a_reason(styles):
    table = rows(styles[1].stderr)
    reasons = {name: cells[2] for name, cells in table.items() if cells[2] != "float32"}
    assert set(reasons) == {"inner", "mapped", "reads", "counts", "increments", "closes.<lambda>"}
    assert "under jit, vmap" in reasons["inner"] and "under jit, vmap" in reasons["mapped"]
    assert "io_callback" in reasons["reads"]
    assert "mutable" in reasons["increments"]
    assert reasons["counts"] == "returns no floats"


DRIFTS = """
import jax, sys
f = jax.jit(lambda x, y: x + y - x)
for x in (1.0, 2.0, 1e8, 4.0):
    f(x, 1.0)
if sys.argv[1:]:
    f(1.0)
"""


@pytest.mark.slow
def test_every_and_min_digits(tmp_path):
    script = tmp_path / "drifts.py"
    script.write_text(DRIFTS)
    assert lastbit_run("--min-digits", 7, script).returncode == 0
    done = lastbit_run("--every", 2, "--min-digits", 7, script)
    assert rows(done.stderr)["<lambda>"][:4] == ["4", "2", "float32", "0.0 of 7.2"]
    assert done.returncode == 1 and "fewer than 7" in done.stderr


@pytest.mark.slow
def test_a_failed_call_keeps_its_traceback_and_the_table(tmp_path):
    script = tmp_path / "drifts.py"
    script.write_text(DRIFTS)
    plain, audited = python(script, "fail"), lastbit_run(script, "fail")
    assert audited.returncode == plain.returncode == 1
    assert audited.stderr.startswith(plain.stderr)
    assert "the call raised TypeError" in audited.stderr


def test_a_missing_script(tmp_path):
    done = lastbit_run("absent\x1b.py", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr == "lastbit: Cannot read absent\\x1b.py: No such file or directory.\n"


@pytest.mark.slow
def test_the_demo_names_its_guilty_line(tmp_path):
    done = lastbit_run("--html", "demo.html", EXAMPLES / "train.py", cwd=tmp_path)
    assert rows(done.stderr)["train_step"][2] == "bfloat16" and "\x1b" not in done.stderr
    assert re.search(r"^1\. \w+ at \S*train.py:\d+ in layer_norm", done.stderr, re.M)
    assert "two-pass variance" in done.stderr
    assert re.findall("^To repair it: (.*)", done.stderr, re.M) == [
        "plan = lastbit.repair(train_step)(*args); fixed = plan.apply(train_step)"
    ]
    assert "mean * mean</mark>" in (tmp_path / "demo.html").read_text("utf-8")


@pytest.mark.slow
def test_the_worst_call_is_saved_where_it_was_asked_for(tmp_path):
    (tmp_path / "moves.py").write_text(DRIFTS + "import os; os.chdir('..'); sys.exit(5)")
    done = lastbit_run("--every", 1, "--json", "out.json", "moves.py", cwd=tmp_path)
    assert done.returncode == 5
    (entry,) = json.loads((tmp_path / "out.json").read_text())["reports"]
    assert (entry["label"], entry["calls"], entry["audited"]) == ("<lambda> (moves.py:3)", 4, 4)
    report = lb.Report.from_json(json.dumps(entry["report"]))
    assert (report.value, report.accurate, report.findings[0].line) == (0, 1, 3)


@pytest.mark.slow
def test_an_audit_past_the_memory_limit_is_skipped(tmp_path):
    (tmp_path / "drifts.py").write_text(DRIFTS)
    done = lastbit_run("--max-bytes", 1, "--json", "out.json", "drifts.py", cwd=tmp_path)
    assert done.returncode == 0 and "not audited: MemoryError" in done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["reports"][0]["report"] is None


def test_saving_with_nothing_to_report(tmp_path):
    (tmp_path / "idle.py").write_text("print('ran')")
    refused = lastbit_run("--html", "absent/out.html", "idle.py", cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    lastbit_run("--html", "out.html", "--json", "out.json", "idle.py", cwd=tmp_path)
    assert json.loads((tmp_path / "out.json").read_text())["reports"] == []
    assert "called no function" in (tmp_path / "out.html").read_text("utf-8")


def test_min_digits_is_not_met_by_auditing_nothing(tmp_path):
    (tmp_path / "idle.py").write_text("print('ran')")
    done = lastbit_run("--min-digits", 0, "idle.py", cwd=tmp_path)
    assert done.returncode == 1 and "nothing was audited" in done.stderr


def test_a_module_runs_as_under_python(tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "__init__.py").write_text("import sys; print(sys.argv)")
    (tmp_path / "pack" / "__main__.py").write_text(
        "import sys; print(sys.argv, sys.path, __spec__.name, __package__, sorted(globals())); 1/0"
    )
    line = ("-m", "pack", "--every", "-m")
    plain, audited = python(*line, cwd=tmp_path), lastbit_run(*line, cwd=tmp_path)
    assert (audited.returncode, audited.stdout) == (plain.returncode, plain.stdout)
    assert audited.stderr.startswith(plain.stderr)
    for name in ("absent", "pack.absent"):
        done = lastbit_run("-m", name, cwd=tmp_path)
        assert done.returncode == 2 and done.stderr.count("\n") == 1 and name in done.stderr
