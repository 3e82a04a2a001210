import gc
from fnmatch import fnmatchcase

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """JAX's caches hold millions of objects, which Python's collector would go over each time."""
    gc.freeze()
    yield
    gc.unfreeze()
    jax.clear_caches()
    gc.collect()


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


def _check_patterns(items):
    """A glob that a renamed case has left behind would quietly make a quick test slow."""
    ids = [item.callspec.id for item in items if hasattr(item, "callspec")]
    for pattern in getattr(items[0].get_closest_marker("slow_except"), "args", ()):
        if not any(fnmatchcase(case, pattern) for case in ids):
            message = f"slow_except({pattern!r}) matches no case of {items[0].originalname}: {ids}"
            pytest.fail(message, pytrace=False)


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


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    items = yield
    if isinstance(items, list) and items and isinstance(items[0], pytest.Function):
        _check_patterns(items)
        for item in filter(_is_slow, items):
            item.add_marker(pytest.mark.slow)
    return items
