"""lastbit's pytest plugin. It is apart from the package, and imports no JAX until it is used."""

from collections.abc import Iterator
from typing import Any

import pytest

_MARKER = "lastbit_dtypes"
_FLOATS = ("bfloat16", "float16", "float32", "float64")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(*dtypes): run the test for each `dtype`, by default {', '.join(_FLOATS)}. "
        "x64 is on for those that need it.",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker(_MARKER)
    if marker is None:
        return
    import jax.numpy as jnp

    groups = [x if isinstance(x, list | tuple) else [x] for x in marker.args or _FLOATS]
    given = [x for group in groups for x in group]
    usage = f'{metafunc.definition.nodeid}: use {_MARKER}("float32", ...) and a `dtype` argument.'
    if marker.kwargs or not given or any(x is None for x in given):
        pytest.fail(usage, pytrace=False)
    try:
        dtypes = [jnp.dtype(x) for x in given]
    except TypeError as error:
        raise pytest.fail.Exception(f"{usage} {error}", pytrace=False) from None
    # As a marker, it overrides a parametrized fixture of the same name.
    metafunc.definition.add_marker(pytest.mark.parametrize("dtype", dtypes, ids=str))


@pytest.fixture(autouse=True)
def _lastbit_x64(request: pytest.FixtureRequest) -> Iterator[None]:
    """Without x64, a float64 case would silently test float32 again."""
    case = getattr(request.node, "callspec", None)
    if case is None or request.node.get_closest_marker(_MARKER) is None:
        yield
        return
    import jax

    dtype = case.params["dtype"]
    with jax.enable_x64(jax.enable_x64.value or jax.dtypes.canonicalize_dtype(dtype) != dtype):
        yield


@pytest.fixture
def lastbit_rng(request: pytest.FixtureRequest) -> Any:
    """A NumPy `RandomState` seeded by the test's name, its parameters included."""
    from lastbit.testing import rng_for

    return rng_for(request.node.name)
