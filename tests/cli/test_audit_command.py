"""`lastbit audit`, on files as NumPy saves them."""

import json
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import lastbit as lb

MODEL = """
import jax.numpy as jnp
limit = 3
def total(x): return jnp.sum(x)
def cancel(x, y): return x + y - x
def corner(x): return x[0, 1] + x[1, 0] - x[0, 1]
def nested(state): return cancel(state["big"]["x"], state["y"])
def ratio(i): return 1 / (i - (2**40 - 4))
def parts(x, y): return {"good": (x * 2, y), "bad": x + y - x}
def gap(value, reference): return abs(value - reference).max()
def fails(x): raise RuntimeError("\\x1b[2Jno\\nsecond line")
if __name__ == "__main__": raise SystemExit("imported as a script")
"""


@pytest.fixture
def audit(lastbit):
    Path("model.py").write_text(MODEL)
    np.save("big.npy", np.float32([1e8]))
    np.save("one.npy", np.float32([1]))
    return lambda line: lastbit(f"audit {line}")


def test_a_metric_and_a_part_of_the_result(audit):
    line = "model.py:parts big.npy one.npy"
    assert "Verdict: accurate" in audit(f"{line} --outputs good")[1]
    for path in ("bad", "\"result['bad']\""):
        status, out, _ = audit(f"{line} --outputs {path} --metric model.py:gap --seconds 600")
        assert status == 0 and "\ngap: 1\n" in out and " --outputs " in out.splitlines()[-1]
    assert "square error: 5e-09" in audit(f"{line} --outputs good.0,bad --metric rms")[1]
    assert audit(f"{line} --seconds 0 --min-digits 1")[0] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--metric mse", "Use kl, top1, rms, or FILE.py:FUNCTION"),
        ("--outputs god", "no 'god'. The choices are bad, good.0, good.1."),
        ("--metric model.py:cancel", "Cannot audit parts"),
        ("--metric rms --sweep float32", "does not go with --sweep"),
    ],
)
def test_a_wrong_measure_is_named(audit, options, message):
    status, _, err = audit(f"model.py:parts big.npy one.npy {options}")
    assert status == 2 and message in err and err.count("\n") == 1


def test_the_report_and_the_threshold(audit):
    status, out, err = audit("model.py:cancel big.npy one.npy")
    assert (status, err) == (0, "")
    assert out.startswith("cancel: 0.0 of 7.2 digits correct in float32")
    assert audit("model.py:cancel one.npy big.npy --min-digits 7")[0] == 0
    status, _, err = audit("model.py:cancel big.npy one.npy --min-digits 7")
    assert (status, err) == (1, "lastbit: cancel has 0.00 correct digits, fewer than 7.\n")


def test_npz_arrays_go_by_name(audit):
    np.savez("both.npz", y=np.float32(1), x=np.float32(1e8))
    np.savez("x.npz", x=np.float32(1e8))
    np.savez_compressed("unnamed.npz", np.float32(1e8), np.float32(1))
    for inputs in ("both.npz", "one.npy x.npz", "unnamed.npz"):
        assert audit(f"model.py:cancel {inputs}")[1].startswith("cancel: 0.0 of")


def test_names_with_slashes_make_nested_dicts(audit):
    np.savez("state.npz", **{"state/big/x": np.float32(1e8), "state/y": np.float32(1)})
    assert audit("model.py:nested state.npz")[1].startswith("nested: 0.0 of")
    np.savez("clash.npz", **{"state/y/z": np.float32(1)})
    status, _, err = audit("model.py:nested state.npz clash.npz")
    assert status == 2 and "'state/y/z' a second time" in err


def test_fortran_order_and_big_endian(audit):
    np.save("x.npy", np.asfortranarray(np.array([[0, 1e8], [1, 0]], ">f4")))
    assert audit("model.py:corner x.npy")[1].startswith("corner: 0.0 of 7.2")


def test_64_bit_inputs_are_not_narrowed(audit):
    np.save("x.npy", np.array([0.1, 0.2]))
    np.save("i.npy", np.int64(2**40))
    assert "of 16.0 digits correct in float64" in audit("model.py:total x.npy")[1]
    assert audit("model.py:ratio i.npy")[0] == 0
    _, out, err = audit("model.py:total x.npy --dtype float16")
    assert "in float16" in out and err == "lastbit: rounded x.npy from float64 to float16.\n"
    assert "1 of its values overflowed" in audit("model.py:total big.npy --dtype float16")[2]


def test_bfloat16_needs_its_dtype(audit):
    np.save("x.npy", np.array([256, 1], ml_dtypes.bfloat16))
    for options in ("", "--dtype float16"):
        status, _, err = audit(f"model.py:total x.npy {options}")
        assert status == 2 and "--dtype bfloat16" in err
    row = audit("model.py:total x.npy --dtype bfloat16")[1].splitlines()[-2].split()
    assert (row[1], row[-3], row[-1]) == ("bfloat16", "1.0e+00", "0.5")


def test_sweep(audit):
    np.save("x.npy", np.float32([256, 1]))
    status, out, err = audit("model.py:total x.npy --sweep float32,bfloat16 --min-digits 3")
    assert [line.split()[:5] for line in out.splitlines()[1:3]] == [
        ["float32", "0", "0", "0", "0"],
        ["bfloat16", "1.0e+00", "0", "1.0e+00", "1.0e+00"],
    ]
    assert status == 1 and "total in bfloat16 has 2.40 correct digits" in err


def test_the_findings_are_shown_and_saved(audit):
    status, out, _ = audit("model.py:cancel big.npy one.npy --json r.json --html r.html")
    report = lb.Report.from_json(Path("r.json").read_text())
    shown = str(report).rpartition("\n")[0]
    assert status == 0
    assert out == f"{shown}\nTo repair it: lastbit repair model.py:cancel big.npy one.npy\n"
    assert " at model.py:5 in cancel" in out and "^^^^^" in out
    assert Path("r.html").read_text("utf-8") == report.to_html() + "\n"


def test_a_sweep_saves_a_report_for_each_dtype(audit):
    np.save("x.npy", np.float32([4096]))
    out = audit("model.py:cancel x.npy one.npy --sweep float32,float16 --json s --html s.html")[1]
    entries = json.loads(Path("s").read_text())["reports"]
    assert [(e["dtype"], e["total_error"]) for e in entries] == [("float32", 0), ("float16", 1)]
    assert lb.Report.from_json(json.dumps(entries[1]["report"])).digits == 0
    assert out.splitlines()[2].split()[:2] == ["float16", "1.0e+00"]
    assert out.endswith(
        "\n\nTo repair it: lastbit repair model.py:cancel x.npy one.npy --dtype float16\n"
    )
    assert Path("s.html").read_text("utf-8").count("<article>") == 3


def test_a_failure_leaves_the_files_alone(audit):
    Path("old.json").write_text("earlier")
    assert audit("model.py:fails one.npy --json old.json --html new.html")[0] == 2
    assert Path("old.json").read_text() == "earlier" and not Path("new.html").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("absent.py:total one.npy", "Cannot read absent.py"),
        ("model.py one.npy", "Expected FILE.py:FUNCTION"),
        ("model.py:totals one.npy", "no function 'totals'. Did you mean 'total'?"),
        ("model.py:limit one.npy", "not a function"),
        ("broken.py:f one.npy", "SyntaxError"),
        ("model.py:total absent.npy", "Cannot read absent.npy"),
        ("model.py:total cut.npy", "cut.npy is truncated"),
        ("model.py:total cut.npz", "cut.npz is truncated"),
        ("model.py:total empty.npy", "empty.npy is not a .npy"),
        ("model.py:total pickle.npy", "Pickles are never read"),
        ("model.py:total objects.npy", "pickled objects"),
        ("model.py:total text.npy", "dtype <U1"),
        ("model.py:total one.npy one.npy", "do not fit the parameters (x)"),
        ("model.py:total z.npz", "'z'"),
        ("model.py:total z.npz z.npz", "a second time"),
        ("model.py:total one.npy --dtype int8", "--dtype: 'int8'"),
        ("model.py:total one.npy --sweep float32,", "--sweep: ''"),
        ("model.py:total one.npy --min-digits nan", "--min-digits"),
        ("model.py:fails one.npy --json absent/r.json", "--json: cannot write absent/r.json"),
        ("model.py:fails one.npy --html .", "--html: cannot write ."),
        ("model.py:total one.npy --html model.py", "would overwrite model.py"),
        ("model.py:total one.npy --json r --html ./r", "both name r"),
        ("model.py:cancel big.npy one.npy --max-bytes 1", "MemoryError"),
        ("model.py:total one.npy --sweep float32 --max-bytes 1", "--sweep"),
        ("model.py:fails one.npy", r"RuntimeError: \x1b[2Jno"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(audit, line, cause):
    Path("broken.py").write_text("def f(:")
    np.savez("z.npz", z=np.ones(9, np.float32))
    Path("cut.npy").write_bytes(Path("one.npy").read_bytes()[:-2])
    Path("cut.npz").write_bytes(Path("z.npz").read_bytes()[:-40])
    Path("empty.npy").touch()
    Path("pickle.npy").write_bytes(pickle.dumps([1.0]))
    np.save("objects.npy", np.array([{}]))
    np.save("text.npy", np.array(["a"]))
    status, out, err = audit(line)
    assert (status, out) == (2, "")
    assert cause in err and err.count("\n") == 1


def test_narrowing_an_int64_file_is_said(audit):
    np.save("counts.npy", np.int64([2_000_000_000] * 2))
    assert "narrowed int64 to int32" in audit("model.py:total counts.npy")[2]


def test_unnamed_arrays_go_by_their_numbers_and_not_by_the_archives_order(audit):
    np.savez("pair.npz", arr_1=np.float32([1]), arr_0=np.float32([1e8]))
    assert audit("model.py:cancel pair.npz") == tuple(
        x.replace("big.npy one.npy", "pair.npz") if isinstance(x, str) else x
        for x in audit("model.py:cancel big.npy one.npy")
    )


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_float8_files(audit, save):
    for name, option in (("float8_e5m2", ""), ("float8_e4m3fn", "--dtype float8_e4m3fn")):
        with open("narrow", "wb") as file:
            save(file, np.array([1, 2], getattr(ml_dtypes, name)))
        status, out, _ = audit(f"model.py:total narrow {option}")
        assert status == 0 and f"correct in {name}" in out
    assert "pass --dtype float8_e4m3fn" in audit("model.py:total narrow")[2]


def test_a_failed_write_leaves_the_old_file(audit, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    Path("old.json").write_text("kept")
    Path("old.json").chmod(0o640)
    Path("link.json").symlink_to("old.json")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        status, _, err = audit("model.py:total one.npy --json link.json")
    assert status == 2 and "No space left" in err and Path("old.json").read_text() == "kept"
    assert audit("model.py:total one.npy --json link.json")[0] == 0
    assert Path("link.json").is_symlink() and Path("old.json").stat().st_mode & 0o777 == 0o640
    assert lb.Report.from_json(Path("old.json").read_text()) and not list(Path().glob(".lastbit*"))


def test_a_report_that_is_not_trusted_misses_any_digits(audit):
    Path("fitted.py").write_text("from jax.scipy.special import spence")
    assert audit("fitted.py:spence one.npy --min-digits 1")[0] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_safetensors_keep_their_names_and_dtypes(audit, dtype):
    arrays = {"y": np.array([1], dtype), "x": np.array([256], dtype)}
    safetensors.numpy.save_file(arrays, "both.safetensors")
    assert audit("model.py:cancel both.safetensors --json out.json")[0] == 0
    accurate = lb.Report.from_json(Path("out.json").read_text()).accurate
    assert (accurate.dtype, accurate.tolist()) == (dtype, [1])


@pytest.mark.parametrize("kept", [0, 20, -1])
def test_a_damaged_safetensors_file(audit, kept):
    Path("x.safetensors").write_bytes(safetensors.numpy.save({"x": np.ones(4)})[:kept])
    status, _, err = audit("model.py:total x.safetensors")
    assert status == 2 and err.count("\n") == 1 and "x.safetensors is truncated or damaged" in err


def test_a_file_of_weights_is_one_argument_and_a_nan_fails_the_threshold(lastbit, tmp_path):
    (tmp_path / "model.py").write_text("def root(params, x): return (params['a.w'] * x) ** 0.5")
    safetensors.numpy.save_file({"a.w": np.float32([4, -1])}, "weights.safetensors")
    np.save("x.npy", np.float32(1))
    status, out, err = lastbit("audit model.py:root weights.safetensors x.npy --min-digits 1")
    assert status == 1 and "the result has a NaN" in out and "makes a NaN" in err
