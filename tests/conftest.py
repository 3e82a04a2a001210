import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=["float16", "bfloat16", "float32", "float64"])
def dtype(request):
    """Each float dtype, with x64 on only where it must be."""
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)
