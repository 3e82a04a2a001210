import runpy
from pathlib import Path

import numpy as np
import pytest


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


@pytest.mark.slow
def test_the_gaussian_process_agrees_with_float64():
    results = example("gaussian_process")["main"]()
    np.testing.assert_allclose(results["pairs"], results["float64"], rtol=1e-5)
    assert np.isnan(results["float32"][0])


@pytest.mark.slow
def test_the_orbit_keeps_its_energy():
    plain, paired = example("orbit")["main"]()
    assert paired < 1e-7 < 1e-5 < plain


@pytest.mark.slow
def test_the_zoom_resolves_each_pixel():
    plain, paired = example("mandelbrot")["zoom"](pixels=40)
    assert len(np.unique(plain, axis=1).T) < 20
    assert len(np.unique(paired, axis=1).T) == 40
