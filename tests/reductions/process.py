"""One of the two processes of test_devices.py: FILE ADDRESS RANK."""

import sys

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding

import lastbit as lb

file, address, rank = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
data, mesh = np.load(file), Mesh(np.array(jax.devices()), "i")
x = jax.make_array_from_callback(data.shape, NamedSharding(mesh, P("i")), data.__getitem__)
assert not x.is_fully_addressable
mapped = jax.shard_map(
    lambda x: lb.sum(x, axis_name="i"), mesh=mesh, in_specs=P("i"), out_specs=P()
)
for fun in (lb.sum, mapped):
    print("total", float(jax.jit(fun)(x).addressable_data(0)).hex(), flush=True)
jax.distributed.shutdown()
