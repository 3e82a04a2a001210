"""`Report.to_json` and `Report.from_json`."""

import collections
import dataclasses
import json
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lastbit as lb
from sample_report import sample, saying

STORED = Path(__file__).with_name("report_version_1.json")
DTYPES = """
    bool int4 int8 uint16 int32 int64 uint64 float4_e2m1fn float8_e4m3fn float8_e5m2 bfloat16
    float16 float32 float64 complex64 complex128
""".split()


def again(value):
    report = sample(value)
    loaded = lb.Report.from_json(report.to_json())
    assert loaded.to_json() == report.to_json()
    return loaded.value


def bits(x):
    return x.dtype, x.shape, np.asarray(x).tobytes()


@pytest.mark.parametrize("report", [sample(), saying('"\\\udc80\n')], ids=["plain", "awkward"])
def test_a_report_comes_back_whole(report):
    json.loads(report.to_json().encode(), parse_constant=pytest.fail)
    loaded = lb.Report.from_json(report.to_json())
    assert repr(loaded._diagnosis) == repr(report._diagnosis)  # a NaN equals nothing
    assert loaded.outputs == report.outputs
    assert (str(loaded), loaded.to_html()) == (str(report), report.to_html())


def test_a_real_audit_with_nan_and_inf():
    report = lb.audit(lambda x: {"y": jnp.log(jnp.exp(x) - 1)})(jnp.float32([-1, 100]))
    assert json.loads(report.to_json(), parse_constant=pytest.fail)["version"] == 1
    loaded = lb.Report.from_json(report.to_json())
    assert loaded.outputs[0].max_abs_error == math.inf
    assert bits(loaded.value["y"]) == bits(report.value["y"])
    assert bits(loaded.accurate["y"]) == bits(report.accurate["y"])
    assert (str(loaded), loaded.to_html()) == (str(report), report.to_html())


@pytest.mark.parametrize("name", DTYPES)
def test_every_bit_of_every_dtype(name):
    dtype = jnp.dtype(name)
    top = {"bool": 2, "int4": 16, "float4_e2m1fn": 16}.get(name, 256)
    raw = np.random.default_rng(0).integers(top, size=(2, 512 * dtype.itemsize), dtype=np.uint8)
    x = raw.view(dtype)
    arrays = [x, x.T, x[:0], x[0, 0, ...]]
    assert list(map(bits, again(arrays))) == list(map(bits, arrays))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_keys(impl):
    keys = jax.random.split(jax.random.key(3, impl=impl))
    loaded = again(keys)
    assert loaded.dtype == keys.dtype
    assert bits(jax.random.key_data(loaded)) == bits(jax.random.key_data(keys))


@pytest.mark.parametrize(("name", "count"), [("bfloat16", 2), ("float32", 4), ("float64", 2)])
def test_multiword_numbers(name, count):
    with jax.enable_x64(name == "float64"):
        words = [jnp.array([2.0 ** (-60 * (i > 0) - 25 * i), 0], name) for i in range(count)]
        x = lb.DoubleDouble.from_words(*words)
    loaded = again(x)
    assert jax.tree.structure(loaded) == jax.tree.structure(x)
    assert list(map(bits, jax.tree.leaves(loaded))) == list(map(bits, jax.tree.leaves(x)))


def test_containers():
    State = collections.namedtuple("State", "count mean")
    tree = [None, (), {}, {2: (1.5,), 1: [True]}, {("a", 1): -math.inf}, {"type": State(1, None)}]
    assert repr(again(tree)) == repr(tree)
    assert again(np.zeros(3, jax.dtypes.float0)).dtype == jax.dtypes.float0


def test_a_custom_node_becomes_a_dict_of_its_children():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: object
        bias: object
        label: str = dataclasses.field(metadata={"static": True})

    loaded = again(Layer(jnp.ones(2), (jnp.zeros(()), None), "first"))
    assert list(loaded) == ["weight", "bias"] and loaded["bias"] == (0, None)
    assert [leaf.shape for leaf in jax.tree.leaves(loaded)] == [(2,), ()]


def test_a_report_of_version_1_still_opens():
    report = lb.Report.from_json(STORED.read_text())
    finding = report.findings[0]
    assert (report.digits, report.trusted, report.outputs[0].max_rel_error) == (
        1.25,
        True,
        math.inf,
    )
    assert (finding.file, finding.line, finding.kind) == ("model.py", 4, "cancellation")
    assert math.isnan(finding.result.value)
    assert (report.verdict, report.metric, report.lines, report.args) == ("unknown", None, [], None)
    assert (finding.scope, finding.stack, finding.iteration) == ("", (), None)
    assert bits(report.value["y"]) == bits(jnp.bfloat16([1.5, math.inf]))
    pair, key, state, node = report.accurate["rest"]
    assert (float(pair.hi), float(pair.lo)) == (1, 2.0**-40)
    assert jax.random.key_data(key).tolist() == [0, 7]
    assert (state.step, node) == (3, {"bias": [None]})
    assert "^^^" in str(report) and "<polyline" in report.to_html()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":2', "version 2.*Upgrade"),
        ('"version":1', '"version":"1"', "its version is '1'"),
        ('"lastbit.report"', '"other"', "not a lastbit report"),
        ('"lastbit.report"', '"lastbit.reports"', "several reports"),
        ('"name":', '"name"', "not JSON"),
        ('"findings":', '"other":', "lacks 'findings'"),
        ('"share":0.97', '"share":"most"', r"findings\[0\].share is wrong .Expected `float`"),
        ('"steps":[1,', '"steps":[', "as many steps"),
        ('"dtype":"float16"', '"dtype":"int8"', "'int8'.*not a float"),
        ('"dtype":"bfloat16"', '"dtype":"object"', "not a dtype"),
        ('"shape":[2]', '"shape":[3]', "do not make"),
        ('"base64":"', '"base64":"!', "damaged"),
        ('"type":"dict"', '"type":"pickle"', "unknown type"),
        ('"threefry2x32"', '"absent"', "damaged"),
    ],
)
def test_damage_gets_a_value_error(old, new, message):
    text = STORED.read_text()
    assert old in text
    with pytest.raises(ValueError, match=message):
        lb.Report.from_json(text.replace(old, new))


@pytest.mark.parametrize("text", ["", "null", "[]", "{}", "[" * 10**5, b"\xff"], ids=range(6))
def test_other_text_gets_a_value_error(text):
    with pytest.raises(ValueError, match="not a lastbit report"):
        lb.Report.from_json(text)
