import math

import pytest

from lastbit.conformance import _limitations
from lastbit.conformance._cases import Case, Outcome
from lastbit.conformance._limitations import apply, find

CASE = Case("log1p_f64_axis0", "primitives", "log1p", "float64", {"axis": "0"}, lambda: None)
ENTRY = '[[limitation]]\nbackend = "iree"\nreason = "naïve"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        path = tmp_path / "known.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return _limitations.read(path)

    return read


@pytest.mark.parametrize(
    ("matcher", "matches"),
    [
        ("", True),
        ('group = ["exp", "log1p"]\ndtype = "float*"\nsuite = "primitives"', True),
        ('name = "f64"\nparams = { axis = 0 }', True),
        ('group = "log"', False),
        ('group = "log1p"\ndtype = "float32"', False),
        ("params = { axis = 1 }", False),
        ('params = { shape = "*" }', False),
    ],
)
def test_matchers(read, matcher, matches):
    entries = read(f"{ENTRY}skip = true\n{matcher}")
    assert find(entries, CASE, "iree") is (entries[0] if matches else None)
    assert find(entries, CASE, "xla") is None


def test_the_first_entry_wins(read):
    assert find(read(f"{ENTRY}max_ulps = 0\n{ENTRY}skip = true"), CASE, "iree").max_ulps == 0


@pytest.mark.parametrize(
    ("action", "status", "ulps", "expected"),
    [
        ("skip = true", "fail", 9, "skip"),
        ("expect_failure = true", "fail", 9, "xfail"),
        ("expect_failure = true", "crash", None, "xfail"),
        ("expect_failure = true", "pass", 1, "xpass"),
        ("expect_failure = true", "absent", None, "absent"),
        ("max_ulps = 20", "fail", 20, "xfail"),
        ("max_ulps = 20", "fail", 20.5, "fail"),
        ("max_ulps = 20", "fail", math.nan, "fail"),
        ("max_ulps = 20", "fail", None, "fail"),
        ("max_ulps = 20", "timeout", None, "timeout"),
        ("max_ulps = 20", "pass", 1, "xpass"),
    ],
)
def test_apply(read, action, status, ulps, expected):
    measured = Outcome.of(CASE, "iree", status, judged_ulps=ulps, detail="measured")
    outcome = apply(read(ENTRY + action)[0], measured)
    assert outcome.status == expected
    assert "measured" in outcome.detail
    assert ("naïve" in outcome.detail) == (status != "absent")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{ENTRY}dtypes = 'x'", "entry 1 has the unknown key 'dtypes'.*'dtype'.*backend, reason"),
        ("[[limitations]]", "unknown key 'limitations'.*version, limitation"),
        ("[limitation]", "double brackets"),
        ("version = 2", "version 2"),
        (ENTRY, "exactly one of .* has none"),
        (f"{ENTRY}skip = false", "has none"),
        (f"{ENTRY}skip = true\nmax_ulps = 0", "has skip and max_ulps"),
        (f"{ENTRY}skip = 'yes'", "'skip' should be true or false"),
        (f"{ENTRY}max_ulps = nan", "'max_ulps' should be finite"),
        (f"{ENTRY}max_ulps = true", "'max_ulps' should be finite"),
        (f"{ENTRY}skip = true\ngroup = []", "'group' should be a name"),
        (f"{ENTRY}skip = true\ndtype = 'flaot32'", "no dtype matches 'flaot32'.*float32"),
        (f"{ENTRY}skip = true\nparams = {{ shape = [2] }}", "'shape' should be a string"),
        ("[[limitation]]\nreason = 'x'\nskip = true", "lacks 'backend'"),
        ("[[limitation]]\nbackend = 'x'\nskip = true", "needs a 'reason'"),
        pytest.param("x = " + "[" * 5000, "nested too deeply", id="deep"),
        ("backend =", "known.toml is not valid TOML"),
        (ENTRY.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_file_saved_on_windows(read):
    (entry,) = read(f"{ENTRY}skip = true\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert (entry.backends, entry.reason, entry.skip) == (("iree",), "naïve", True)


def test_the_shipped_file_names_real_backends():
    from lastbit.conformance._backends import default_names

    assert {name for x in _limitations.shipped() for name in x.backends} <= set(default_names())
