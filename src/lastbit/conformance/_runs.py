"""From cases to a run: what is left to measure, and what the limitations make of it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lastbit.conformance._cases import BAD, Case, Outcome
from lastbit.conformance._limitations import Limitation, apply, find
from lastbit.conformance._results import Key, Result, Unneeded
from lastbit.conformance._workers import Job

_HAS_VALUE = ("pass", "fail")


@dataclass(frozen=True)
class Plan:
    cases: Sequence[Case]
    backends: Sequence[str]
    absent: Mapping[str, str]
    limitations: Sequence[Limitation]

    @property
    def present(self) -> list[str]:
        return [name for name in self.backends if name not in self.absent]

    def jobs(self, measured: Mapping[Key, Outcome]) -> list[Job]:
        jobs = []
        for case in self.cases:
            wanted = [name for name in self.backends if self._unmeasured(case, name) is None]
            stored = {name: measured.get((case.suite, case.name, name)) for name in wanted}
            left = [name for name in wanted if stored[name] is None]
            if left:
                known = tuple(name for name, o in stored.items() if o and o.status in _HAS_VALUE)
                needed = wanted[: wanted.index(left[-1]) + 1]
                backends = tuple(name for name in needed if name in left or name in known)
                jobs.append(Job(case, backends, tuple(n for n in backends if n in known)))
        return jobs

    def results(
        self, measured: Mapping[Key, Outcome], command: Callable[[Case, Sequence[str]], str]
    ) -> tuple[Result, ...]:
        """`command` gives the line that runs one case on some backends."""
        results = []
        for case in self.cases:
            compared: list[str] = []
            for name in self.backends:
                outcome = self._unmeasured(case, name) or measured[case.suite, case.name, name]
                limitation = None if name in self.absent else find(self.limitations, case, name)
                results.append(
                    Result(
                        **vars(apply(limitation, outcome)),
                        measured=outcome.status,
                        limitation=limitation.source if limitation else "",
                        command=command(case, [*compared, name]) if outcome.status in BAD else "",
                    )
                )
                compared += [name] * (outcome.status in _HAS_VALUE)
        return tuple(results)

    def unneeded(self, results: Sequence[Result]) -> tuple[Unneeded, ...]:
        matched = Counter((r.limitation, r.backend) for r in results if r.limitation)
        passed = Counter((r.limitation, r.backend) for r in results if r.status == "xpass")
        return tuple(
            Unneeded(entry.source, name, entry.reason, passed[entry.source, name])
            for entry in self.limitations
            for name in entry.backends
            if 0 < passed[entry.source, name] == matched[entry.source, name]
        )

    def _unmeasured(self, case: Case, backend: str) -> Outcome | None:
        if backend in self.absent:
            return Outcome.of(case, backend, "absent", detail=self.absent[backend])
        limitation = find(self.limitations, case, backend)
        if limitation and limitation.skip:
            return Outcome.of(case, backend, "skip", detail=limitation.reason)
        return None
