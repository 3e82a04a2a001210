"""`lastbit run` finds the first call whose result turns non-finite."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from cli.commands import SCRIPTS, entries, lastbit_run, python, rows
from lastbit._audit.passage import infecting
from lastbit._cli.run import nonfinite
from lastbit._render.timeline import Timeline


@pytest.fixture(scope="module")
def turns(tmp_path_factory):
    saved = tmp_path_factory.mktemp("turns") / "out.json"
    done = lastbit_run("--json", saved, "--min-digits", 0.5, SCRIPTS / "turns.py")
    return done, entries(saved)


@pytest.mark.slow
def test_the_watch_changes_no_output_and_no_donation(turns):
    assert turns[0].stdout == python(SCRIPTS / "turns.py").stdout
    assert turns[0].stdout.startswith("True 1\n") and turns[0].returncode == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "call", "source"),
    [
        ("drains", 41, "sqrt"),
        ("recovers", 9, "log"),
        ("reports", 13, "log"),
        ("masked", 50, "sqrt"),
        ("slope", 6, "arccos"),
        ("prints", 4, "x * x"),
        ("ends", 2, "sqrt"),
    ],
)
def test_the_first_call_to_turn_is_audited(turns, name, call, source):
    done, saved = turns
    entry = saved[name]
    assert (entry["call"], entry["report"].verdict) == (call, "faulty")
    assert source in entry["report"].findings[0].source
    assert entry["audited"] <= (6 if name == "masked" else 2)
    assert f"call {call}" in rows(done.stderr)[name]
    assert f"{entry['label']}, call {call}: " in done.stderr


@pytest.mark.slow
def test_the_audit_has_the_real_arguments(turns):
    state, _ = turns[1]["drains"]["report"].value
    assert state["level"][7] == -0.5 and state["level"][0] == 59


@pytest.mark.slow
def test_a_nan_that_arrives_names_its_argument(turns):
    entry = turns[1]["moves"]
    assert (entry["call"], entry["audited"]) == (6, 2)
    assert (entry["report"].findings[0].kind, entry["report"].findings[0].argument) == (
        "input",
        "by",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "verdict"), [("only_masked", "accurate"), ("saves_steps", "expected")]
)
def test_a_mask_or_padding_raises_no_alarm(turns, name, verdict):
    entry = turns[1][name]
    assert entry["report"].verdict == verdict and entry["audited"] <= 5
    assert not any("turned" in note for note in entry["notes"])


GROWS = """
import jax, jax.numpy as jnp
@jax.jit(donate_argnums=0)
def grow(x):
    return x * 1.5 + jnp.exp(x - x)
x = jnp.ones(1000, "float16")
for _ in range(40):
    x = grow(x)
"""


@pytest.fixture
def grows(tmp_path):
    (tmp_path / "grows.py").write_text(GROWS)
    return lambda *options: lastbit_run(*options, "-m", "grows", cwd=tmp_path)


@pytest.mark.slow
def test_a_call_is_named_when_its_arguments_cannot_be_kept(grows):
    done = grows("--max-bytes", 1000)
    assert done.returncode == 0
    assert re.search("at call 25, which was not audited: .*2,000 bytes.*--max-bytes", done.stderr)


@pytest.mark.slow
def test_the_watch_can_be_switched_off(grows):
    done = grows("--no-watch")
    assert rows(done.stderr)["grow"][:2] == ["40", "1"] and "non-finite" not in done.stderr


@pytest.mark.slow
def test_every_keeps_the_first_call_to_turn_and_plots_the_others(grows, tmp_path):
    grows("--every", 5, "--html", "out.html", "--json", "out.json")
    entry = entries(tmp_path / "out.json")["grow"]
    assert entry["call"] == 25 and "others" not in entry
    headroom = {m["call"]: m["headroom"] for m in entry["history"] if m["headroom"] is not None}
    assert headroom[21] == pytest.approx(np.log2(65504 / (3 * 1.5**21 - 2)), abs=0.02)
    assert headroom[25] < 0
    page = (tmp_path / "out.html").read_text("utf-8")
    assert "Headroom to overflow in float16" in page and "grows.py:5 mul" in page
    assert "<script" not in page


def test_a_long_timeline_stays_short_and_keeps_its_worst_moment():
    report = lb.audit(lambda x: x / 3)(1.0)
    bad = replace(report, outputs=(replace(report.outputs[0], digits=1.0),))
    timeline = Timeline()
    for call in range(1, 3001):
        timeline.add(call, bad if call == 1234 else report)
    assert 64 <= len(timeline.moments) <= 128
    assert [moment.call for moment in timeline.moments if moment.digits == 1] == [1234]


@pytest.mark.parametrize(
    ("step", "lasts"),
    [
        (lambda x: 0.9 * x - jnp.tanh(x), True),
        (lambda x: jnp.where(x[0] > 0, x, x + 1), True),
        (lambda x: jax.lax.fori_loop(0, 3, lambda _, y: jax.jit(jnp.add)(y, 1), x), True),
        (lambda x: jnp.where(x > 0, x, 0), False),
        (lambda x: 1 / x, False),
        (lambda x: x.at[0].set(0), False),
        (lambda x: x.astype(int).astype(float), False),
        (lambda x: jax.lax.cond(x[1] > 0, jnp.zeros_like, lambda y: y, x), False),
    ],
)
def test_only_a_state_that_cannot_recover_is_counted_late(step, lasts):
    assert bool(infecting(jax.make_jaxpr(step)(jnp.ones(2)))[0]) == lasts
    results = [step(jnp.array([x, 1.0]))[0] for x in (np.nan, np.inf, -np.inf)]
    assert np.isfinite(results).any() != lasts


def test_outputs_that_are_counted_together_neither_cancel_nor_overflow():
    outputs = [jnp.full(3, 3e38)] * 5
    usual = nonfinite.Usual(list(map(jax.typeof, outputs)))
    check = nonfinite.Check(range(5), range(5), usual)
    assert check.read([check.start(outputs)]) is None
    outputs[:2] = jnp.full(3, np.inf), jnp.full(3, -np.inf)
    counts = check.read([check.start(outputs)])
    assert counts.any() and not counts[..., nonfinite.NAN].any()
