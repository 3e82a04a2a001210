"""Reports in a terminal, and the progress bar."""

import contextlib
import dataclasses
import io
import re
import sys
import threading
import time

import pytest

import lastbit as lb
from lastbit._audit import program
from lastbit._render import progress
from lastbit._render import terminal as text
from lastbit._report.findings import Location, Scope
from sample_report import OUTPUT, located, sample, saying

EXPECTED = """\
spread: 1.2 of 7.2 digits correct in float32. Verdict: faulty.
Most of the error comes from model.py:4.
Mean KL divergence from the reference: 0.25

1. cancellation at model.py:4 in spread: 97% of the error, backward pass
   2 |     total, _ = lax.scan(add, 0.0, x * x)
   3 |     mean = jnp.mean(x)
   4 |     return jnp.log(total / x.size - mean**2)
     |                    ^^^^^^^^^^^^^^^^^^^^^^^^
   Two nearly equal numbers were subtracted.
   digits    6.9 before, 1.2 after sub in float32
   operands  1000000.5 (should be 1000000.531)
             1000000 (exact)
   result    nan (should be 0.53125)
   inside    flax/norm.py:7 in subtract  return a - b
   fed by    model.py:2  total, _ = lax.scan(add, 0.0, x * x)
             model.py:3  mean = jnp.mean(x)
   worst     in layer_1/norm, at iteration 7 of the loop
   called at model.py:2 in spread
   if fixed  the result has 6.5 digits
   advice    Subtract the mean before squaring.

layer    share  digits handed on
layer_0  2%     6.9
layer_1  98%    1.2
head     <1%    1.2

steps of the loop at model.py:2  1    64
digits lost by then              0.0  1.2

output  dtype    digits      elementwise  abs error  rel error  ulps
result  float32  1.2 of 7.2  0.0          3.1e-02    inf        5.2e+05
The problem is ill-conditioned: rounding its inputs alone would leave 1.5 digits.

Limits of the reference, which ran in float64:
- A callback ran in float32.

To repair it: plan = lastbit.repair(spread)(*args); fixed = plan.apply(spread)"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    return Terminal()


def excerpt(report):
    return [line[3:] for line in str(report).splitlines() if " |" in line]


def test_the_whole_report():
    assert str(sample()) == EXPECTED


@pytest.mark.parametrize(
    ("name", "fun"),
    [
        ("<lambda>", "fun"),
        ("<b>\x1b", "fun"),
        ("Model.__call__", "fun"),
        ("main.step", "step"),
        ("vmap(grad(main.<lambda>))", "jax.vmap(jax.grad(fun))"),
        ("doubledouble(f)", "lastbit.doubledouble(f)"),
    ],
)
def test_the_repair_call_is_python(name, fun):
    report, call = (
        sample(name=name),
        f"plan = lastbit.repair({fun})(*args); fixed = plan.apply({fun})",
    )
    assert str(report).endswith(f"\n\nTo repair it: {call}")
    assert re.sub("<[^>]*>", "", report.to_html()).rstrip().endswith(f"To repair it: {call}")


def test_a_repair_is_offered_only_where_it_can_help():
    assert "To repair it" in str(sample(findings=(), verdict=""))
    for report in (
        sample(findings=(), verdict="expected"),
        sample(outputs=(dataclasses.replace(OUTPUT, digits=7.0),), findings=(), verdict=""),
        sample(outputs=(dataclasses.replace(OUTPUT, _words=2),)),
        sample(doubt="It did not settle."),
    ):
        assert "repair" not in str(report) + report.to_html()


def test_a_healthy_report_gives_the_budget_and_a_short_table_of_many_layers():
    scopes = tuple(Scope(f"model/layer_{i}/mlp", (1 + (i == 17)) / 101, 2.0) for i in range(100))
    printed = str(sample(findings=(), verdict="expected", scopes=scopes))
    assert "model.py:3  75%    mean = jnp.mean(x)" in printed
    assert "model/layer_17  2%" in printed and "92 others       91%" in printed


def test_doubt_comes_first():
    first, second, *_ = str(sample(doubt="It did not settle.")).splitlines()
    assert "not trusted" in first and first.endswith("It did not settle.")
    assert second.startswith("spread: 1.2 of")


def test_carets_line_up_under_tabs_and_wide_characters():
    report = located(Location("f.py", 1, "", "", 5, 1, 10), sources={"f.py": ("\t値 = 値 - b",)})
    assert excerpt(report) == ["1 |     値 = 値 - b", "  |          ^^^^^^"]


def test_an_expression_of_several_lines():
    report = located(
        Location("f.py", 1, "", "", 5, 2, 8), sources={"f.py": ("y = (a", "     - b)")}
    )
    assert excerpt(report) == ["1 | y = (a", "  |      ^", "2 |      - b)", "  |      ^^^"]


def test_without_columns_or_source():
    assert excerpt(located(Location("model.py", 3, "")))[-1] == "  |     " + "^" * 18
    assert excerpt(located(Location("f.py", 9, "a - b"))) == ["9 | a - b", "  | ^^^^^"]
    bare = located(Location("<stdin>", 9, ""))
    assert excerpt(bare) == [] and "cancellation at <stdin>:9:" in str(bare)


def test_a_very_wide_line_keeps_its_expression():
    line = "0 + " * 5000 + "a * b"
    report = located(Location("f.py", 1, line, "", 20_000, 1, 20_005), sources={"f.py": (line,)})
    code, carets = excerpt(report)
    assert len(code) < 200 and code[carets.index("^") :] == "a * b"


def test_many_outputs_keep_the_worst():
    fine = [dataclasses.replace(OUTPUT, path=f"[{i}]", digits=7.2) for i in range(999)]
    printed = str(sample(outputs=(*fine, dataclasses.replace(OUTPUT, path="[999]"))))
    assert "\nresult[999] " in printed and "and 960 more" in printed


def test_colour_only_on_a_terminal_and_never_from_the_user(terminal):
    report, piped = saying("[red]:smile:\x1b[2J\r\u202e"), io.StringIO()
    text.report(report).show(terminal)
    text.report(report).show(piped)
    assert piped.getvalue() == f"{report}\n"
    assert r"[red]:smile:\x1b[2J\r\u202e" in str(report)
    assert all(line.isprintable() for line in str(report).split("\n"))
    assert "\x1b[1;31m" in terminal.getvalue()
    assert re.sub("\x1b\\[[\\d;]*m", "", terminal.getvalue()) == piped.getvalue()


def test_a_stream_that_lacks_a_character():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    text.report(sample(name="σ")).show(stream)
    assert stream.buffer.getvalue().startswith(rb"\u03c3: 1.2")


def test_a_long_audit_draws_a_bar_and_erases_it(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY", 0.0)
    deadline = time.monotonic() + 30
    with pytest.raises(KeyError), progress.progress("[red]\x1b[2J") as step:
        step("compiling", 0.5)
        while "compiling" not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise KeyError
    drawn = terminal.getvalue()
    assert r"auditing [red]\x1b[2J  compiling" in drawn
    assert drawn.endswith("\x1b[2K\x1b8") and "\n" not in drawn


def test_the_digits_show_while_the_search_goes_on(monkeypatch):
    shown = []
    steps = contextlib.nullcontext(lambda description, fraction: shown.append(description))
    monkeypatch.setattr(program, "progress", lambda name: steps)
    assert lb.audit(lambda x, y: x + y - x)(1e8, 1.0).findings
    assert shown[1:] and all(text.startswith("0.0 of 7.2 digits; ") for text in shown[1:])


def test_a_short_audit_draws_nothing(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY", 60.0)
    with progress.progress("f") as step, progress.progress("nested"):
        step("compiling", 0.5)
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("stream", [io.StringIO(), None])
def test_no_terminal_starts_no_thread(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    with progress.progress("f") as step:
        step("compiling", 0.5)
        assert "lastbit progress" not in [thread.name for thread in threading.enumerate()]
