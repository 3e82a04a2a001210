"""A slice of `make truth`: an audit is right, or says that it is not."""

import dataclasses

import numpy as np
import pytest
from tools.truth.cases import WRONG, outcomes
from tools.truth.catalogue import CASES, unlisted

SLICE = CASES[::20]


@pytest.mark.slow_except("numpy.abs-*")
@pytest.mark.parametrize("name", ["float32", "float64"])
@pytest.mark.parametrize("case", SLICE, ids=[case.name for case in SLICE])
def test_there_is_no_third_outcome(case, name):
    found = outcomes(case, np.dtype(name))
    assert found and not [text for kind, text in found if kind == WRONG]


def test_an_error_of_a_few_ulps_would_show():
    off = dataclasses.replace(CASES[0], oracle=lambda x: abs(x) * (1 + 1e-6))
    assert WRONG in dict(outcomes(off, np.dtype("float32")))


def test_every_public_function_has_a_case_or_a_reason():
    assert not unlisted()
