"""The same bits on any devices, with only accumulators crossing them."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

import lastbit as lb
from oracle import exact, nearest, same_floats

SLOW = pytest.mark.slow
RNG = np.random.default_rng(0)
N = 8 * 9001
X = (RNG.standard_normal(N) * 2.0 ** RNG.integers(-30, 30, N)).astype(np.float32)
IDS = RNG.integers(0, 3, N)
TOTAL = nearest(exact(X).sum(), np.float32)
COLLECTIVE = re.compile(r"= (.*) (?:all-\w+(?:-\w+)*|collective-permute\S*|reduce-scatter)\(")


def mesh_of(count, kind=AxisType.Auto):
    return Mesh(np.array(jax.devices()[:count]), "i", axis_types=kind)


def run_with_little_traffic(fun, *args):
    compiled = jax.jit(fun).lower(*args).compile()
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(COLLECTIVE.findall(compiled.as_text())))
    assert shapes and max(math.prod(map(int, re.findall(r"\d+", s))) for s in shapes) <= 64
    return compiled(*args)


def everything(x, ids):
    totals = lb.sum(x), lb.mean(x), lb.std(x), lb.norm(x), lb.dot(x, x), lb.segment_sum(x, ids, 3)
    return *totals, lb.cumsum(x)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4, 8])
def test_sharded_inputs_give_the_same_bits(count):
    expected = jax.jit(everything)(X, IDS)
    sharded = jax.device_put((X, IDS), NamedSharding(mesh_of(count), P("i")))
    results = run_with_little_traffic(everything, *sharded)
    jax.tree.map(same_floats, results, expected)
    assert results[0] == TOTAL and results[-1].sharding.spec == P("i")
    order = RNG.permutation(N)
    jax.tree.map(same_floats, jax.jit(everything)(X[order], IDS[order])[:-1], expected[:-1])


@SLOW
def test_many_sharded_rows_stay_where_they_lie():
    rows = np.tile(X, 4).reshape(-1, 2)

    def by_row(x):
        return lb.sum(x, 1), lb.var(x, 1), lb.cumsum(x, 1), lb.norm(x, 3, 1)

    sharded = jax.device_put(rows, NamedSharding(mesh_of(8), P("i")))
    results = run_with_little_traffic(by_row, sharded)
    jax.tree.map(same_floats, results, jax.jit(by_row)(rows))
    assert all(result.sharding.spec[0] == "i" for result in results)


def test_functions_and_products_gather_no_sharded_operand():
    def fun(x):
        return lb.doubledouble(jnp.exp)(x), lb.dot(x, np.ones((2, 3), np.float32))

    rows = X.reshape(-1, 2) / 2.0**32
    sharded = jax.device_put(rows, NamedSharding(mesh_of(4), P("i")))
    jax.tree.map(same_floats, run_with_little_traffic(fun, sharded), fun(rows))


@SLOW
def test_pairs_are_added_where_they_lie():
    x = jax.device_put(X, NamedSharding(mesh_of(8), P("i")))
    assert run_with_little_traffic(lambda x: lb.sum(x, accumulate="doubledouble"), x) == TOTAL


@SLOW
def test_float64_on_an_explicit_mesh_of_two_axes(x64):
    x = np.concatenate([X.astype(float) * 1e200, X, -X.astype(float) * 1e200, X]).reshape(-1, 4)
    expected = lb.sum(x), lb.sum(x, 0), lb.var(x, 0)
    with jax.set_mesh(jax.make_mesh((4, 2), ("i", "j"))):
        sharded = jax.device_put(x, P("i", "j"))
        results = run_with_little_traffic(
            lambda x: (lb.sum(x), lb.sum(x, 0), lb.var(x, 0)), sharded
        )
        gradient = jax.grad(lb.mean)(sharded)
    jax.tree.map(same_floats, results, expected)
    assert results[1].sharding.spec == P("j") and gradient.sharding.spec == P("i", "j")


@pytest.mark.parametrize("count", [pytest.param(1, marks=SLOW), 2, pytest.param(8, marks=SLOW)])
def test_shard_map_and_pmap_round_once(count):
    def local(x):
        return lb.sum(x, axis_name="i"), lb.psum({"first": x[:3]}, "i")["first"]

    firsts = nearest(exact(X.reshape(count, -1)[:, :3]).sum(0), np.float32)
    mapped = jax.shard_map(local, mesh=mesh_of(count), in_specs=P("i"), out_specs=P())
    jax.tree.map(same_floats, jax.jit(mapped)(X), (TOTAL, firsts))
    total, first = jax.pmap(local, "i", devices=jax.devices()[-count:])(X.reshape(count, -1))
    jax.tree.map(same_floats, (np.asarray(total)[-1], np.asarray(first)[0]), (TOTAL, firsts))


def test_psum_is_exact_and_has_the_gradient_of_jax():
    x = np.float32([3e38, 3e38, 1e-45, -3e38, -3e38, 0, 0, 0])

    def over_devices(psum):
        return jax.shard_map(
            lambda x: psum(x[0], "i"), mesh=mesh_of(8), in_specs=P("i"), out_specs=P()
        )

    same_floats(over_devices(lb.psum)(x), x[2])
    assert float(over_devices(jax.lax.psum)(x)) != float(x[2])
    same_floats(jax.grad(over_devices(lb.psum))(x), np.ones(8))


@SLOW
def test_groups_masks_and_unchecked_maps():
    x = np.float32([1e30, 1, -1e30, 2, 1e-9, 4, -4, 0])

    def local(x):
        halves = lb.psum(x, "i", axis_index_groups=[[0, 1, 2, 3], [4, 5, 6, 7]])
        return halves, lb.mean(x, where=x < 3, axis_name="i")[None], lb.psum(x * 0 + 1, "i")

    halves, mean, count = jax.pmap(local, "i")(x[:, None])
    same_floats(halves.ravel(), [3] * 4 + [x[4]] * 4)
    same_floats(mean.ravel(), [nearest(exact(x[x < 3]).sum() / 6, np.float32)] * 8)
    same_floats(count.ravel(), [8] * 8)


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("process.py"), tmp_path / "x.npy", address]
    workers = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [re.findall(r"^total (.*)", text, re.M) for text in outputs] == [
        [float(TOTAL).hex()] * 2
    ] * 2
