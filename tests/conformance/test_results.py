import json
import math
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from lastbit.conformance import _junit, _matrix, _results, _table
from lastbit.conformance._cases import Case, Matcher, Outcome
from lastbit.conformance._journal import Journal
from lastbit.conformance._limitations import Limitation
from lastbit.conformance._results import Result, Run
from lastbit.conformance._runs import Plan

BACKENDS = ("xla", "iree")
NASTY = '<script>"&]]>\x00\x1b[2J\ud800\uffff'


def case(name):
    return Case(name, "primitives", "exp", "float32", {}, lambda: None)


def result(name, status, backend="iree", **fields):
    return Result(name, "primitives", "exp", "float32", {}, backend, status, **fields)


def run_of(*results, **fields):
    return Run(BACKENDS, {"jax": "1"}, results, **fields)


def test_json_keeps_infinities_and_any_text(tmp_path):
    run = run_of(result(NASTY, "fail", judged_ulps=math.inf, detail=NASTY))
    (tmp_path / "a.json").write_text(run.to_json(), "utf-8-sig")
    assert "Infinity" not in run.to_json()
    assert _results.read(tmp_path / "a.json") == run


def test_a_stored_version_1_baseline_opens():
    run = _results.read(Path(__file__).with_name("baseline_v1.json"))
    assert [(r.case, r.backend, r.status) for r in run.results] == [
        ("survey_log1p_float64", backend, "fail") for backend in ("xla", "eager", "iree")
    ]
    assert run.results[2].judged_ulps > 1e15


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "lastbit.report"}, "not a baseline"),
        ({"version": 2}, "format version 2"),
        ({"results": [{}]}, r"damaged: baseline.results\[0\] is wrong .* field `case`"),
    ],
)
def test_bad_baselines(tmp_path, change, message):
    (tmp_path / "a.json").write_text(json.dumps(json.loads(run_of().to_json()) | change))
    with pytest.raises(ValueError, match=message):
        _results.read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("pass", "pass", ""),
        ("pass", "fail", "regression"),
        ("xpass", "crash", "regression"),
        ("pass", "absent", "regression"),
        ("pass", "xfail", ""),
        ("fail", "fail", ""),
        ("crash", "pass", "fixed"),
        ("xfail", "xpass", "fixed"),
        ("absent", "fail", "new"),
        (None, "fail", "new"),
    ],
)
def test_only_regressions_fail_against_a_baseline(old, new, change):
    baseline = {("primitives", "a", "iree"): result("a", old)} if old else {}
    run = run_of(*_results.against([result("a", new)], baseline), baseline="old.json")
    assert run.results[0].change == change
    assert run.fails(run.results[0]) == (change == "regression")
    assert change in _table.render(run).lower()


@pytest.mark.parametrize(("ulps", "change"), [(20, ""), (90, "regression")])
def test_outgrowing_a_tolerance_is_a_regression(ulps, change):
    old = result("a", "xfail", measured="fail", judged_ulps=20)
    new = result("a", "fail", measured="fail", judged_ulps=ulps)
    assert _results.against([new], {_results.key(old): old})[0].change == change


def test_an_entry_is_unneeded_only_when_none_of_its_cases_fail():
    entries = [
        Limitation(("iree",), "why", Matcher(name=(name,)), expect_failure=True, source=name)
        for name in "ab"
    ]
    statuses = {"a1": "pass", "a2": "error", "b1": "pass"}
    outcomes = [Outcome.of(case(name), "iree", status) for name, status in statuses.items()]
    plan = Plan([case(name) for name in statuses], ["iree"], {}, entries)
    results = plan.results({_results.key(o): o for o in outcomes}, lambda *_: "")
    assert [r.status for r in results] == ["xpass", "xfail", "xpass"]
    assert [entry.source for entry in plan.unneeded(results)] == ["b"]


@pytest.mark.parametrize(("status", "backends"), [("pass", BACKENDS), ("crash", ("iree",))])
def test_a_resumed_case_is_still_compared_with_earlier_backends(status, backends):
    stored = Outcome.of(case("a"), "xla", status)
    (job,) = Plan([case("a")], BACKENDS, {}, []).jobs({_results.key(stored): stored})
    assert (job.backends, job.known) == (backends, backends[:-1])


def test_junit_is_valid_with_any_text():
    statuses = ("pass", "fail", "crash", "absent", "xfail")
    run = run_of(*(result(NASTY, s, detail=NASTY, command="lastbit conform") for s in statuses))
    suite = ElementTree.fromstring(_junit.render(run).encode())[1]
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == list("5112")
    assert "<script>" in suite.find("testcase/failure").text
    assert "lastbit conform" in suite.find("testcase/failure").text


def test_the_matrix_shows_the_worst_case_and_keeps_text_as_text():
    run = run_of(result("a", "pass", "xla"), result("a", "pass"), result(NASTY, "crash"))
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(_matrix.render(run).encode().decode())
    assert not [tag for tag, a in tags if tag in ("script", "link") or "src" in a]
    cells = [(a["class"].split()[0], a["title"]) for _, a in tags if "title" in a]
    assert cells == [
        ("pass", "exp in float32 on xla: 1 pass"),
        ("crash", "exp in float32 on iree: 1 crash, 1 pass"),
    ]
    assert [a["href"] for _, a in tags if "href" in a] == [
        f"#{a['id']}" for _, a in tags if "id" in a
    ]


def test_the_table_says_which_backend_is_wrong():
    right = result(NASTY, "pass", "xla", measured="pass")
    text = _table.render(run_of(right, result(NASTY, "fail", judged_ulps=1e9, command="again")))
    assert "(passes on xla)\n  fail on iree: 1e+09 ulps.\n    again" in text
    assert text.replace("\n", "").isprintable()


def reopen(path, *add, versions=None, backends=BACKENDS, timeout=60):
    journal = Journal(str(path), versions or {"jax": "1"}, backends, timeout)
    for name, status in add:
        journal.add(Outcome.of(case(name), "iree", status, max_ulps=math.inf))
    journal.close()
    return [outcome.case for outcome in journal.outcomes.values()]


def test_results_survive_a_cut_at_any_byte(tmp_path):
    path = tmp_path / "results"
    reopen(path, ("a", "pass"), ("b", "fail"))
    whole = path.read_bytes()
    ends = [i for i, byte in enumerate(whole) if byte == ord("\n")]
    for size in range(ends[0], len(whole)):
        path.write_bytes(whole[:size])
        kept = [name for name, end in zip("ab", ends[2:], strict=True) if size >= end]
        assert reopen(path, ("c", "pass")) == kept
        assert reopen(path) == [*kept, "c"]


def test_results_are_reused_only_where_they_still_hold(tmp_path):
    path = tmp_path / "results"
    reopen(path, ("a", "pass"), ("b", "timeout"))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert reopen(path, versions={"jax": "1", "iree": "3"}) == ["a", "b"]
    assert reopen(path, timeout=61) == ["a"]
    assert reopen(path, backends=("eager", "iree")) == []
    with pytest.raises(ValueError, match="iree was '3' and is now '4'"):
        reopen(path, versions={"jax": "1", "iree": "4"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes", "not a results file"),
        (b'{"a": 1}\n', "not a results file"),
        (b"\x93NUMPY\xff\n", "not a results file"),
        (b'{"format": "lastbit.conformance.results", "version": 2}\n', "version 2"),
        (b'{"format": "lastbit.conformance.results", "version": 1}\n{"o\n{"o', "Line 2"),
    ],
)
def test_other_files_are_left_alone(tmp_path, content, message):
    (tmp_path / "results").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        reopen(tmp_path / "results")
    assert (tmp_path / "results").read_bytes() == content


def test_two_runs_cannot_share_a_file(tmp_path):
    journal = Journal(str(tmp_path / "results"), {}, BACKENDS, 60)
    with pytest.raises(ValueError, match="Another run"):
        reopen(tmp_path / "results")
    journal.close()
