"""A suite as one test for each case, for a backend's own test run."""

import functools
import inspect
import re
import unittest
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any

from lastbit.conformance import _backends, _limitations, _suites
from lastbit.conformance._cases import BAD, Case, Matcher, sample
from lastbit.conformance._judge import judge

Names = str | Sequence[str]


def _listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class _Methods:
    """Stands for a method until its class is made, and then leaves one for each case."""

    def __init__(self, test: Callable[..., Any], cases: Sequence[Case]) -> None:
        self._test, self._cases = test, cases

    def __set_name__(self, owner: type, name: str) -> None:
        delattr(owner, name)
        for case in self._cases:
            label = name + "_" + re.sub(r"\W", "_", case.name)
            setattr(owner, label, _bound(self._test, case, label))


def _bound(test: Callable[..., Any], case: Case, name: str) -> Callable[[Any], None]:
    def method(self: Any) -> None:
        test(self, case)

    method.__name__ = name
    return method


def each_case(
    suite: str | PathLike[str] = "primitives",
    *,
    group: Names = (),
    dtype: Names = (),
    name: Names = (),
    params: Mapping[str, Any] | None = None,
    each: int | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that turns `test(case)` or `test(self, case)` into one test for each case.

    A function needs pytest. A method works under unittest and absltest too.

    Args:
      suite: "primitives", "elementary", or a Python file of cases.
      group, dtype: names or globs to keep.
      name: parts of a case's name.
      params: the values that a harness's parameters must have.
      each: keep only so many cases of each group and dtype.
    """
    wanted = {key: str(value) for key, value in (params or {}).items()}
    matcher = Matcher((), _listed(group), _listed(dtype), _listed(name), wanted)
    cases = sample(filter(matcher, _suites.load(str(suite))), each)
    if not cases:
        raise ValueError(f"No case of {suite} matches {matcher}.")

    def decorate(test: Callable[..., Any]) -> Any:
        first = next(iter(inspect.signature(test).parameters))
        if first == "self":
            return _Methods(test, cases)
        import pytest

        return pytest.mark.parametrize(first, cases, ids=[case.name for case in cases])(test)

    return decorate


@functools.cache
def _known(path: str | None) -> list[Any]:
    return _limitations.read(path) if path else _limitations.shipped()


def check(
    case: Case, backend: str = "xla", *, limitations: str | PathLike[str] | None = None
) -> None:
    """Run one case on `backend`, in this process, and raise AssertionError if it is wrong.

    An absent backend and a known limitation skip the test. One of your expected failures that
    passes fails it, so that its entry gets removed.

    Args:
      limitations: a TOML file of known limitations, besides lastbit's own.
    """
    __tracebackhide__ = True
    _backends.check([backend])
    own = _limitations.find(_known(str(limitations)), case, backend) if limitations else None
    known = own or _limitations.find(_known(None), case, backend)
    if known and known.skip:
        raise unittest.SkipTest(known.reason)
    *_, outcome = judge(case, list(dict.fromkeys(["xla", backend])))
    outcome = _limitations.apply(known, outcome)
    if outcome.status in ("absent", "xfail"):
        raise unittest.SkipTest(outcome.detail)
    if outcome.status in BAD or (outcome.status == "xpass" and own and own.expect_failure):
        raise AssertionError(f"{case.name} on {backend}: {outcome.status}. {outcome.detail}")
