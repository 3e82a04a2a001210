import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_data_parallel_weights_do_not_depend_on_the_devices():
    differing = runpy.run_path(str(Path(__file__).parents[2] / "examples/data_parallel.py"))[
        "main"
    ]()
    assert differing["lastbit.mean"] == 0 < differing["jax.lax.pmean"]
