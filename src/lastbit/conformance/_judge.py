"""Running one function on each backend, and judging each by the reference."""

import re
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from lastbit._interpreter.errors import UnsupportedPrimitiveError
from lastbit._text import printable
from lastbit.conformance import _backends
from lastbit.conformance._cases import UNTRACEABLE, Case, Outcome
from lastbit.conformance._suites import BUILT_IN
from lastbit.conformance._trial import Trial
from lastbit.conformance._verdict import Miss, as_expected, misses, verdict

# The reference reads a stated rounding as the identity.
_WITHOUT_REFERENCE = frozenset({"reduce_precision"})


@dataclass(frozen=True)
class Result:
    """What one backend made of a function.

    Attributes:
      status: "pass", "fail" (a wrong result), "error" (it raised) or "absent".
      value: the function's result in NumPy arrays, or None.
      max_ulps: the largest error of an element, from the reference; None without one.
      ulps_from_first: the same, from the first backend that gave a result.
      detail: what is wrong, or how to install the backend.
    """

    status: str
    value: Any = field(default=None, repr=False)
    max_ulps: float | None = None
    ulps_from_first: float | None = None
    detail: str = ""
    _judged_ulps: float | None = field(default=None, repr=False)


def _summary(error: Exception) -> str:
    """The line of a compiler's output that says what is wrong."""
    text = str(error).strip()
    line = re.search(r"\berror: (.*)", text)
    return printable(
        f"{type(error).__name__}: {line[1] if line else text.partition(chr(10))[0]}"[:300]
    )


class Judge:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._reference: list[Any] | None = None
        self._remark = "There is no reference, so it is compared with the first backend."
        self._values: dict[str, list[np.ndarray]] = {}
        self._misses: dict[str, list[Miss]] = {}
        self._unrun: dict[str, Result] = {}

    def find_reference(self, checked: bool) -> None:
        if not self._trial.has_floats:
            self._remark = ""  # integers have one right answer, and the backends must agree on it
            return
        try:
            reference, doubt = self._trial.reference(checked)
        except (
            UnsupportedPrimitiveError,
            jax.errors.JaxRuntimeError,
            NotImplementedError,
        ) as error:
            reference, doubt = [], _summary(error)
        self._reference, self._remark = (
            (None, f"{self._remark} {doubt}") if doubt else (reference, "")
        )

    def run(self, backend: str) -> None:
        if command := _backends.absence(backend):
            self._unrun[backend] = Result("absent", detail=f"To get {backend}: {command}")
            return
        try:
            values = _backends.run(backend, self._trial.flat, self._trial.inputs)
        except Exception as error:  # a compiler may raise anything
            self._unrun[backend] = Result("error", detail=_summary(error))
            return
        types = [[f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (values, self._trial.types)]
        if types[0] != types[1]:
            self._unrun[backend] = Result("fail", detail=f"It gives {types[0]}, not {types[1]}.")
            return
        self._values[backend] = values
        expected = self._first()
        for i, right in enumerate(self._reference or ()):
            # A decision may rightly flip on a rounding error.
            if isinstance(right, tuple) or self._trial.is_pointwise:
                expected[i] = right
        self._misses[backend] = misses(self._trial, values, expected)

    def _first(self) -> list[Any]:
        return as_expected(next(iter(self._values.values())))

    def result(self, backend: str) -> Result:
        if backend in self._unrun:
            return self._unrun[backend]
        own, values = self._misses[backend], self._values[backend]
        judged, fault = verdict(
            self._trial, own, list(self._misses.values()) if self._reference else []
        )
        apart = misses(self._trial, values, self._first())
        return Result(
            "fail" if fault else "pass",
            jax.tree.unflatten(self._trial.structure, values),
            None if self._remark else max((miss.elementwise for miss in own), default=0.0),
            max((miss.elementwise for miss in apart), default=0.0),
            f"{fault} {self._remark}".strip(),
            judged,
        )


def judge(
    case: Case,
    backends: Sequence[str],
    *,
    reference: bool = True,
    announce: Callable[[str], None] = lambda stage: None,
) -> Iterator[Outcome]:
    """An outcome for each backend, as soon as it is known. Each stage is announced first."""

    def staged(work: Callable[[], Any]) -> Any:  # a context must not stay open across a yield
        with jax.enable_x64(case._x64), warnings.catch_warnings(action="ignore"):
            return work()

    announce("reference")
    try:
        panel = Judge(staged(lambda: Trial(*case._build())))
        if reference and not (case.suite in BUILT_IN and case.group in _WITHOUT_REFERENCE):
            staged(lambda: panel.find_reference(checked=case.suite not in BUILT_IN))
    except Exception as error:  # the user's function may raise anything
        detail = f"{UNTRACEABLE}: {_summary(error)}"
        yield from (Outcome.of(case, backend, "error", detail=detail) for backend in backends)
        return
    for backend in backends:
        announce(backend)
        started = time.perf_counter()
        staged(lambda: panel.run(backend))  # noqa: B023
        result = panel.result(backend)
        yield Outcome.of(
            case,
            backend,
            result.status,
            max_ulps=result.max_ulps,
            judged_ulps=result._judged_ulps,
            ulps_from_first=result.ulps_from_first,
            detail=result.detail,
            seconds=time.perf_counter() - started,
        )
