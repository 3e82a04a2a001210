"""`TestCase`."""

import unittest
from typing import Any

import numpy as np

from lastbit.testing import _accurate, _assertions, _gradients
from lastbit.testing._values import rng_for

__tracebackhide__ = __unittest = True


class TestCase(unittest.TestCase):
    """A base class with lastbit's assertions. It mixes with absl's, and needs no `setUp`."""

    assert_accurate = staticmethod(_accurate.assert_accurate)
    assert_all_close = staticmethod(_assertions.assert_all_close)
    assert_dtypes_match = staticmethod(_assertions.assert_dtypes_match)
    assert_ulps = staticmethod(_assertions.assert_ulps)
    check_grads = staticmethod(_gradients.check_grads)

    __rng: np.random.RandomState | None = None

    def run(self, result: Any = None) -> Any:
        self.__rng = None  # a test that is run again draws the same values
        return super().run(result)

    def rng(self) -> np.random.RandomState:
        """This test's one generator, seeded by the name of its method."""
        if self.__rng is None:
            self.__rng = rng_for(self._testMethodName)
        return self.__rng
