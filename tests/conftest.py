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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Four 16-bit words are slow to compile, and run on the kernels of float32."""
    for item in items:
        params = getattr(getattr(item, "callspec", None), "params", {})
        sixteen_bits = str(params.get("dtype")) in ("float16", "bfloat16")
        if sixteen_bits and params.get("words") == 4 and "test_sums" not in item.name:
            item.add_marker(pytest.mark.slow)
