"""An audit of arrays that span two processes. Each of them runs this file as a script."""

import contextlib
import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import lastbit as lb

DATA = np.linspace(1e-6, 2e-6, 256, dtype=np.float32)


def absorbing(x, big):
    y = (x + big) - big
    return y, y > 1.5e-6


def audit_as(address, rank):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    with jax.set_mesh(mesh := jax.make_mesh((4,), ("i",))):
        sharding = jax.NamedSharding(mesh, jax.P("i"))
        x = jax.make_array_from_callback(DATA.shape, sharding, DATA.__getitem__)
        report = lb.audit(absorbing)(x, 1.0)
    assert not x.is_fully_addressable
    assert {a.sharding for a in (*report.value, *report.accurate)} == {sharding}
    jax.distributed.shutdown()
    print(report.to_json())  # which needs no other process


@pytest.mark.slow
def test_both_processes_give_the_same_report(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in "01":
            log = stack.enter_context((tmp_path / rank).open("w"))
            command = [sys.executable, __file__, address, rank]
            worker = subprocess.Popen(command, stdout=log, stderr=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            errors = worker.communicate(timeout=120)[1]
            assert worker.returncode == 0, errors
    texts = [(tmp_path / rank).read_text().splitlines()[-1] for rank in "01"]
    first, second = map(json.loads, texts)
    assert (first.pop("process_index"), second.pop("process_index")) == (0, 1)
    assert first == second

    report, plain = lb.Report.from_json(texts[0]), (DATA + 1) - 1
    assert (report.platform, len(set(report.devices))) == ("cpu", 4)
    np.testing.assert_array_equal(report.value[0], plain)
    np.testing.assert_array_equal(report.accurate[0], DATA)
    error = abs(np.float64(plain) - DATA).max() / DATA.max()
    np.testing.assert_allclose(report.digits, -np.log10(error), rtol=1e-6)
    assert report.findings[0].kind == "cancellation"
    assert report.findings[0].source == "y = (x + big) - big"


if __name__ == "__main__":
    audit_as(sys.argv[1], int(sys.argv[2]))
