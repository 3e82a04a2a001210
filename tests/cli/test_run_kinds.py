"""`lastbit run` on programs that are not a plain call of `jax.jit`."""

import pytest

from cli.commands import SCRIPTS, entries, lastbit_run, python


def run(name, folder):
    done = lastbit_run("--json", folder / "out.json", SCRIPTS / name)
    assert done.returncode == 0, done.stderr
    return done, entries(folder / "out.json")


@pytest.mark.slow
def test_each_kind_of_program_is_audited(tmp_path):
    done, saved = run("kinds.py", tmp_path)
    assert done.stdout == python(SCRIPTS / "kinds.py").stdout
    assert "differentiated outside any jit" in saved.pop("differentiated")["reason"]
    assert {name: entry["report"]._worst.path for name, entry in saved.items()} == {
        "lowered": "",
        "traced": "",
        "mapped": "['total']",
        "scanned": "[1]",
        "counted": "['y']",
        "repeated": "[1]",
        "each": "",
        "filtered": ".offsets[0]",
    }
    for name, entry in saved.items():
        assert entry["report"].findings[0].location.function == name


@pytest.mark.slow
def test_a_model_that_a_library_drives_is_audited_past_the_padding(tmp_path):
    ((name, entry),) = run("driven.py", tmp_path)[1].items()
    assert (name, entry["calls"], entry["audited"], entry["call"]) == ("field", 3, 2, 3)
    assert "sqrt" in entry["report"].findings[0].source


def test_nnx_steps_are_judged_on_the_state_that_they_change(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=(ImportError, AttributeError))
    saved = run("nnx_steps.py", tmp_path)[1]
    step, reads = saved["step"]["report"], saved["reads"]["report"]
    assert [(x.path, x.digits < 1) for x in step.outputs] == [
        ("", False),
        (".model.parts[1]", True),
    ]
    assert [x.path for x in reads.outputs] == [".model.parts[1]"]
    assert reads.findings[0].argument == "model.parts[0]"
