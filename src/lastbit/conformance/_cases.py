"""A case, what became of it on a backend, and how to pick cases."""

import fnmatch
import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# As measured. `fail` is a wrong result, and `error` an exception, such as a refusal to compile.
MEASURED = ("pass", "fail", "error", "crash", "timeout", "absent")
# From the known limitations. `xpass` is one that has started to pass.
EXPECTED = ("skip", "xfail", "xpass")
UNTRACEABLE = "The case cannot be traced"  # which is no backend's fault
BAD = frozenset({"fail", "error", "crash", "timeout"})


@dataclass(frozen=True)
class Case:
    """A function and its arguments. `name` is unique, and the same in every run."""

    name: str
    suite: str
    group: str
    dtype: str
    params: Mapping[str, str] = field(repr=False, hash=False)
    _build: Callable[[], tuple[Callable[..., Any], Sequence[Any]]] = field(repr=False)
    _x64: bool = field(repr=False, default=True)


@dataclass(frozen=True)
class Outcome:
    """One case on one backend, as it is stored."""

    case: str
    suite: str
    group: str
    dtype: str
    params: dict[str, str]
    backend: str
    status: str
    max_ulps: float | None = None  # from the reference, each element by its own size
    judged_ulps: float | None = None  # what the tolerance was compared with
    ulps_from_first: float | None = None
    detail: str = ""
    seconds: float = 0.0

    @classmethod
    def of(cls, case: Case, backend: str, status: str, **measured: Any) -> "Outcome":
        return cls(
            case.name,
            case.suite,
            case.group,
            case.dtype,
            dict(case.params),
            backend,
            status,
            **measured,
        )


@dataclass(frozen=True)
class Matcher:
    """A case must match each field that is not empty. Groups, dtypes and values may be globs."""

    suite: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    name: tuple[str, ...] = ()  # parts of a name
    params: dict[str, str] = field(default_factory=dict)

    def __call__(self, case: Case) -> bool:
        def fits(value: str | None, patterns: Sequence[str]) -> bool:
            matches = (value == p or fnmatch.fnmatchcase(value or "", p) for p in patterns)
            return not patterns or (value is not None and any(matches))

        return (
            fits(case.suite, self.suite)
            and fits(case.group, self.group)
            and fits(case.dtype, self.dtype)
            and (not self.name or any(part in case.name for part in self.name))
            and all(fits(case.params.get(key), [value]) for key, value in self.params.items())
        )


def sample(cases: Iterable[Case], each: int | None) -> list[Case]:
    """So many cases of each group and dtype, the same on every run; all of them for None."""

    def cell(case: Case) -> tuple[str, str, str]:
        return case.suite, case.group, case.dtype

    shuffled = sorted(cases, key=lambda case: (cell(case), zlib.crc32(case.name.encode())))
    cells = itertools.groupby(shuffled, key=cell)
    return [case for _, same in cells for case in itertools.islice(same, each)]
