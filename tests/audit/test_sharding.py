"""Sharded inputs stay sharded, and a report says where its call ran."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.array import ArrayImpl
from jax.sharding import AxisType, NamedSharding

import lastbit as lb
from lastbit._engine import cache
from lastbit._report.findings import Placement
from sample_report import sample

ROWS = 4 * 97  # a size that nothing else in a program has
DATA = np.linspace(1e-6, 2e-6, ROWS * 3, dtype=np.float32).reshape(ROWS, 3)
kinds = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)


def mesh_of(kind):
    return jax.make_mesh((4,), ("i",), (kind,), devices=jax.devices()[2:6])


def spread(x, mesh):
    return jax.device_put(x, NamedSharding(mesh, jax.P("i")))


def absorbing(x):
    y = (x + 1) - jnp.ones_like(x) * (x > 0)
    return y, y.sum(1), y.sum(0), y.T, x > 0


def assert_placed_alike(found, expected):
    for leaves, model in zip(found, expected, strict=True):
        for x in jax.tree.leaves(leaves):
            assert x.sharding.is_equivalent_to(model.sharding, model.ndim)
            assert jax.typeof(x).sharding == jax.typeof(model).sharding


@pytest.mark.slow
@kinds
def test_an_audit_keeps_shardings_and_gathers_no_input(kind, monkeypatch):
    made, fetched, call, fetch = [], [], cache._Entry.__call__, ArrayImpl._value.fget

    def recorded(*args):
        made.extend(results := call(*args))
        return results

    monkeypatch.setattr(cache._Entry, "__call__", recorded)
    monkeypatch.setattr(ArrayImpl, "_value", property(lambda x: fetched.append(x.size) or fetch(x)))
    mesh = mesh_of(kind)
    x = spread(DATA, mesh)
    report = lb.audit(absorbing)(x)
    assert 0 < max(fetched) < ROWS
    expected = jax.jit(absorbing)(x)
    assert_placed_alike(report.value, expected)
    assert [a.sharding for a in report.accurate] == [a.sharding for a in expected]
    np.testing.assert_array_equal(report.accurate[0], DATA)
    assert report.findings[0].kind == "cancellation"
    assert report.devices == tuple(map(str, jax.devices()[2:6]))
    spread_out = [y for y in made if isinstance(y, jax.Array) and ROWS in y.shape]
    assert len(spread_out) > 20
    assert all(ROWS not in y.addressable_shards[0].data.shape for y in spread_out)


@kinds
@pytest.mark.parametrize("keep_tail", [False, True])
def test_doubledouble_keeps_shardings(kind, keep_tail):
    mesh = mesh_of(kind)
    x = spread(DATA, mesh)
    found = lb.doubledouble(absorbing, keep_tail=keep_tail)(x)
    expected = jax.jit(absorbing)(x)
    assert_placed_alike(found, expected)
    if keep_tail:
        assert_placed_alike([found[0].words, found[0].to_array()], [expected[0]] * 2)
    np.testing.assert_allclose(found[0].hi if keep_tail else found[0], DATA, rtol=1e-7)


@pytest.mark.slow_except("Explicit")
@kinds
def test_every_kind_of_result_keeps_its_sharding(kind):
    def fun(x):
        return lb.doubledouble(jnp.square, keep_tail=True)(x), jax.random.key(0), jnp.zeros(4)

    with jax.set_mesh(mesh := mesh_of(kind)):
        report = lb.audit(fun, blame=False)(spread(DATA, mesh))
    pairs = zip(*map(jax.tree.leaves, (report.accurate, report.value)), strict=True)
    assert all(a.sharding == b.sharding for a, b in pairs)


def test_a_sweep_keeps_shardings():
    x = spread(DATA, mesh_of(AxisType.Explicit))
    (row,) = lb.sweep(jnp.square, ["bfloat16"])(x)
    assert_placed_alike([row.report.value, row.report.accurate], [x, x])


def test_a_report_names_the_device_that_ran_it():
    device = jax.devices()[3]
    report = lb.audit(jnp.negative)(jax.device_put(np.float32(1), device))
    assert (report.platform, report.devices, report.process_index) == ("cpu", (str(device),), 0)
    assert report.accurate.devices() == {device}
    stored = lb.Report.from_json(report.to_json())
    assert (stored.platform, stored.devices, stored.process_index) == ("cpu", (str(device),), 0)
    for shown in (str(stored), stored.to_html()):
        assert f"Ran on cpu ({device}), in process 0." in shown
    with jax.default_device(device):
        assert lb.audit(jnp.negative)(1.0).devices == (str(device),)
        assert lb.audit(lambda: None)().devices == (str(device),)
    assert not lb.audit(jnp.negative)(1.0).accurate.committed


def test_a_report_stored_without_its_devices_opens():
    text = (Path(__file__).parents[1] / "report" / "report_version_1.json").read_text("utf-8")
    assert "devices" not in json.loads(text)
    report = lb.Report.from_json(text)
    assert (report.platform, report.devices, report.process_index) == (None, (), None)
    assert "Ran on" not in str(report) + report.to_html()


def test_many_devices_are_counted_and_their_names_stay_text():
    report = dataclasses.replace(sample(), _placement=Placement("cpu", ("<i>\x1b",) * 100, 7))
    assert "and 92 more), in process 7." in str(report)
    assert "\x1b" not in str(report)
    assert "<i>" not in report.to_html()
