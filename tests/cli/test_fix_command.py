"""`lastbit fix`, and inputs that are ranges."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb

MODEL = '''\
"""Café."""
import jax.numpy as jnp


def growth(x):
    # the whole
    whole = jnp.exp(x)  # è
    return  (whole - 1) * 2   # less the start


def spread(x):
    return jnp.linalg.norm(100 * x) + 1


def product(a, b):
    return (a + 100) @ b - 100 * b.sum(0)


def inverse(a):
    return jnp.linalg.inv(a)
'''
PATCHED = MODEL.replace(
    "whole = jnp.exp(x)  # è\n    return  (whole - 1) * 2", "# è\n    return  jnp.expm1(x) * 2"
)


@pytest.fixture
def model(lastbit):
    (path := Path("model.py")).write_text(MODEL, "utf-8")
    return path


def test_the_diff_applies_and_nothing_is_written(lastbit, model):
    status, out, _ = lastbit("fix model.py:growth -1..1 --json r.json --html r.html")
    assert status == 0 and out.startswith("growth: 0.0 correct digits (faulty) before, and ")
    assert model.read_text("utf-8") == MODEL
    subprocess.run(["git", "apply"], input=out.encode(), check=True)
    assert model.read_text("utf-8") == PATCHED
    assert lb.Rewrite.from_json(Path("r.json").read_text()).patch in out
    assert "Digits over" in Path("r.html").read_text("utf-8")
    status, out, _ = lastbit("fix model.py:growth -1..1")
    assert status == 0 and "nothing to fix" in out


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs, no last newline": lambda text: text.replace("    ", "\t").rstrip().encode(),
}


@pytest.mark.slow_except("crlf")
@pytest.mark.parametrize("way", SAVED_AS)
def test_write_keeps_the_file_as_it_was_saved(lastbit, model, way):
    model.write_bytes(SAVED_AS[way](MODEL))
    model.chmod(0o751)
    assert lastbit("fix model.py:growth -1..1 --write")[0] == 0
    assert model.read_bytes() == SAVED_AS[way](PATCHED) and model.stat().st_mode & 0o777 == 0o751
    assert [path.name for path in Path().iterdir()] == ["model.py"]


def test_write_refuses_a_file_that_has_changed(lastbit, model):
    model.write_text(MODEL + "print('# edited', file=open(__file__, 'a'), flush=True)\n", "utf-8")
    status, _, errors = lastbit("fix model.py:growth -1..1 --write")
    assert status == 2 and "has changed since it was read" in errors
    assert "expm1" not in model.read_text("utf-8")


@pytest.mark.slow
def test_a_helper_in_another_file_gets_its_import(lastbit, model):
    Path("parts.py").write_text(
        "from jax.numpy import exp, log\nsoft = lambda x: log(1 + exp(x))\n"
    )
    model.write_text("from parts import soft\n\ndef f(x):\n    return 2 * soft(x)\n")
    try:
        status, out, _ = lastbit("fix model.py:f -50..100 --write")
    finally:
        sys.modules.pop("parts")
    assert status == 0 and "(accurate) with this patch" in " ".join(out.split())
    assert runpy.run_path("parts.py")["soft"](100.0) == 100


@pytest.mark.slow
def test_a_cast_mends_a_library_at_the_call(lastbit, model):
    np.save("x.npy", x := np.linspace(1, 2, 50, dtype="float16"))
    assert jnp.isinf(jax.jit(runpy.run_path("model.py")["spread"])(x))
    assert lastbit("fix model.py:spread x.npy --write")[0] == 0
    assert "jnp.linalg.norm((100 * x).astype(jnp.float32)).astype(x.dtype) + 1" in model.read_text(
        "utf-8"
    )
    value = jax.jit(runpy.run_path("model.py")["spread"])(x)
    assert value.dtype == "float16" and value == pytest.approx(
        100 * np.linalg.norm(np.float64(x)) + 1, rel=1e-3
    )


@pytest.mark.slow
def test_a_device_gets_a_precision(lastbit, model):
    np.save("w.npy", np.random.default_rng(0).normal(size=(16, 16)).astype("float32"))
    status, out, _ = lastbit("fix model.py:product w.npy w.npy --device h100 --digits 4")
    assert status == 0 and '+    return jnp.matmul(a + 100, b, precision="highest") - ' in out


@pytest.mark.slow
def test_with_no_patch_it_says_why_and_gives_the_plan(lastbit, model):
    np.save("a.npy", np.float32(1 / (1 + np.add.outer(range(5), range(5)))))
    status, out, _ = lastbit("fix model.py:inverse a.npy --digits 6 --write --json plan.json")
    assert status == 1 and "jax_enable_x64" in out and "inv in float64" in out
    assert json.loads(Path("plan.json").read_text())["format"] == "lastbit.plan"
    assert model.read_text("utf-8") == MODEL


def test_an_audit_takes_a_range(lastbit, model):
    status, out, _ = lastbit("audit model.py:growth -1e-3..1e-3 --min-digits 3")
    assert status == 1 and "The worst input is x = " in out
    assert "lastbit fix model.py:growth -1e-3..1e-3 --digits 3" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fix model.py:growth 2..1", "2..1: The bounds are reversed"),
        ("fix model.py:growth nan..1", "not NaN"),
        ("fix model.py:growth 1...2", "Cannot read 1...2"),
        ("fix model.py:growth 0..1 0..1", "do not fit the parameters"),
        ("audit model.py:growth 0..1 --sweep float16", "--sweep takes files"),
    ],
)
def test_bad_input_gets_one_line(lastbit, model, line, message):
    status, _, errors = lastbit(line)
    assert status == 2 and message in errors and errors.count("\n") == 1
