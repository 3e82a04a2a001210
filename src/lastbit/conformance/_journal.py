"""The results file: a line for each measured outcome, from which an interrupted run resumes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lastbit._report import records
from lastbit.conformance._cases import MEASURED, Outcome

FORMAT, VERSION = "lastbit.conformance.results", 1
_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"


@dataclass(frozen=True)
class _Line:
    outcome: Outcome
    after: tuple[str, ...]  # the backends before it, on which its verdict may depend
    timeout: float


class Journal:
    """`outcomes` are those stored that still hold for these `backends` and this `timeout`."""

    def __init__(
        self, path: str, versions: Mapping[str, str], backends: Sequence[str], timeout: float
    ) -> None:
        import fcntl  # Windows lacks it

        self._path, self._timeout = path, timeout
        self._after = {name: tuple(backends[:i]) for i, name in enumerate(backends)}
        self.outcomes: dict[tuple[str, str, str], Outcome] = {}
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} is not a regular file, so it cannot hold results.")
        try:
            self._file = open(path, "a+b", buffering=0)
        except OSError as error:
            raise ValueError(f"Cannot write {path}: {error.strerror}.") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._resume(versions)
        except BlockingIOError as error:
            self.close()
            raise ValueError(f"Another run is writing to {path}.") from error
        except BaseException:
            self.close()
            raise

    def add(self, outcome: Outcome) -> None:
        line = _Line(outcome, self._after[outcome.backend], self._timeout)
        self._append(records.encode(line))

    def close(self) -> None:
        self._file.close()

    def _resume(self, versions: Mapping[str, str]) -> None:
        self._file.seek(0)
        content = self._file.read()
        if not content:
            self._write(_HEADER)
            content = _HEADER
        lines = content.split(b"\n")
        self._check_header(lines[0])
        torn = lines.pop() if len(lines) > 1 and not _is_json(lines[-1]) else b""
        stored: dict[str, str] = {}
        for number, line in enumerate(lines[1:], 2):
            try:
                if line.strip():
                    self._take(json.loads(line), stored)
            except (ValueError, OverflowError, RecursionError) as error:
                raise ValueError(
                    f"Line {number} of {self._path} is damaged: {error}. Delete it to go on."
                ) from error
        changed = [
            f"{name} was {stored[name]!r} and is now {version!r}"
            for name, version in versions.items()
            if stored.get(name, version) != version
        ]
        if changed:
            raise ValueError(
                f"The results in {self._path} are of another setup: {'; '.join(changed)}. "
                "Name a new file, or delete this one."
            )
        if torn:
            self._file.truncate(len(content) - len(torn))
        elif not content.endswith(b"\n"):
            self._write(b"\n")
        if versions.keys() - stored.keys():
            self._append({"versions": dict(versions)})

    def _check_header(self, line: bytes) -> None:
        header = json.loads(line) if _is_json(line) else None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise ValueError(
                f"{self._path} is not a results file of lastbit conform, so it was left alone. "
                "Name a new file."
            )
        if header.get("version") != VERSION:
            raise ValueError(
                f"{self._path} has format version {header.get('version')!r}, "
                f"and this lastbit reads {VERSION}."
            )

    def _take(self, data: Any, versions: dict[str, str]) -> None:
        if "versions" in records.decode(data, dict, "it"):
            versions.update(records.member(data, "versions", dict[str, str], "it"))
            return
        line: _Line = records.decode(data, _Line, "it")
        outcome = line.outcome
        if outcome.status not in MEASURED:
            raise records.Malformed(f"its status is {outcome.status!r}")
        may_finish = outcome.status == "timeout" and line.timeout < self._timeout
        if line.after == self._after.get(outcome.backend) and not may_finish:
            self.outcomes[outcome.suite, outcome.case, outcome.backend] = outcome

    def _append(self, data: Any) -> None:
        self._write(json.dumps(data, allow_nan=False).encode() + b"\n")

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise ValueError(f"Cannot write {self._path}: {error.strerror}.") from error


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
