from fnmatch import fnmatchcase

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)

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


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_except(*ids): slow, unless a glob matches the case")


def _is_slow(item):
    case = getattr(item, "callspec", None)
    if case is None:
        return False
    quick = item.get_closest_marker("slow_except")
    if quick and not any(fnmatchcase(case.id, pattern) for pattern in quick.args):
        return True
    # Four 16-bit words are slow to compile, and run on the kernels of float32.
    return (
        str(case.params.get("dtype")) in ("float16", "bfloat16") and case.params.get("words") == 4
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(_is_slow, items):
        item.add_marker(pytest.mark.slow)
