"""What a run found, its JSON, and how it compares with a baseline."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lastbit._report import records
from lastbit.conformance._cases import BAD, EXPECTED, MEASURED, Outcome

FORMAT, VERSION = "lastbit.conformance", 1
STATUSES = (*MEASURED, *EXPECTED)
_PASSING = ("pass", "xpass")

Key = tuple[str, str, str]  # suite, case, backend


@dataclass(frozen=True)
class Result(Outcome):
    """An outcome after the limitations. A later release may add fields, with defaults."""

    measured: str = ""  # the status before them
    limitation: str = ""  # the entry that matched
    change: str = ""  # from the baseline: "regression", "fixed" or "new"
    command: str = ""  # that reproduces a failure


@dataclass(frozen=True)
class Unneeded:
    """A limitation that every result it matched passes without."""

    source: str
    backend: str
    reason: str
    cases: int


@dataclass(frozen=True)
class Run:
    backends: tuple[str, ...]
    versions: dict[str, str]
    results: tuple[Result, ...]
    absent: dict[str, str] = field(default_factory=dict)  # with how to install each
    unneeded: tuple[Unneeded, ...] = ()
    baseline: str | None = None
    matching: int = 0  # cases that the filters matched, before sampling

    def counts(self, backend: str) -> Counter[str]:
        return Counter(result.status for result in self.results if result.backend == backend)

    def by_case(self) -> dict[tuple[str, str], list[Result]]:
        cases: dict[tuple[str, str], list[Result]] = {}
        for result in self.results:
            cases.setdefault((result.suite, result.case), []).append(result)
        return cases

    def fails(self, result: Result) -> bool:
        """Whether this result fails the run."""
        return result.status in BAD if self.baseline is None else result.change == "regression"

    def to_json(self) -> str:
        data = {"format": FORMAT, "version": VERSION, **records.encode(self)}
        return json.dumps(data, allow_nan=False, indent=1)


def key(outcome: Outcome) -> Key:
    return outcome.suite, outcome.case, outcome.backend


def read(path: str) -> Run:
    """What `to_json` wrote. Raises a ValueError that names the file and the cause."""
    foreign = f"{path} is not a baseline: save one with lastbit conform --json"
    try:
        data = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{foreign}. It is not JSON: {error}.") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{foreign}.")
    version = data.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this lastbit reads up to {VERSION}."
        )
    try:
        run: Run = records.decode(data, Run, "baseline")
    except (records.Malformed, OverflowError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from error
    for result in run.results:
        if result.status not in STATUSES:
            raise ValueError(f"{path} is damaged: {result.case} has status {result.status!r}.")
    return run


def against(results: Iterable[Result], baseline: Mapping[Key, Result]) -> tuple[Result, ...]:
    return tuple(
        dataclasses.replace(result, change=_change(baseline.get(key(result)), result))
        for result in results
    )


def _change(old: Result | None, new: Result) -> str:
    if old is None or old.status in ("absent", "skip"):
        return "" if new.status in ("absent", "skip") else "new"
    if old.status in _PASSING:
        # A backend that has gone missing must not turn a run green.
        return "regression" if new.status in BAD or new.status == "absent" else ""
    if new.status in _PASSING:
        return "fixed"
    if old.status == "xfail" and new.status in BAD:  # unless only the limitation was removed
        same = old.measured == new.measured and (new.judged_ulps or 0) <= (old.judged_ulps or 0)
        return "" if same else "regression"
    return ""
