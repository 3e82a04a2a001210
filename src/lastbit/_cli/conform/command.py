"""`lastbit conform`. What loads JAX is imported late, so that the other commands start without."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lastbit._cli.conform.progress import progress
from lastbit._cli.conform.selection import Selection, split
from lastbit._cli.errors import InputError
from lastbit._cli.saving import Destinations
from lastbit._render.styled import Styled
from lastbit._render.tables import table
from lastbit._text import printable

if TYPE_CHECKING:
    from lastbit.conformance._cases import Case, Outcome
    from lastbit.conformance._limitations import Limitation
    from lastbit.conformance._results import Key, Run
    from lastbit.conformance._runs import Plan

TIMEOUT = 60.0
_MOST_WORKERS = 8  # by default: each holds JAX and a compiler


@dataclass(frozen=True)
class Options:
    backends: Sequence[str]
    workers: int | None
    timeout: float
    limitations: Sequence[str]
    shipped_limitations: bool
    results: str | None
    baseline: str | None
    reports: dict[str, str | None]  # by flag


def list_cases(selection: Selection) -> int:
    cases, _ = selection.choose()
    rows = [
        [c.suite, c.group, c.dtype, c.name, " ".join(f"{k}={v}" for k, v in c.params.items())]
        for c in cases
    ]
    print(table(["suite", "group", "dtype", "case", "parameters"], rows))
    return 0


def conform_cases(selection: Selection, options: Options) -> int:
    """Print the report on standard output, and return the exit status."""
    if not 0 < options.timeout < math.inf:
        raise InputError(f"--timeout must be a finite number above 0, not {options.timeout}.")
    named = filter(None, (*options.limitations, options.baseline, options.results))
    files = Destinations([*filter(os.path.exists, selection.suites), *named], **options.reports)
    try:
        run = _run(selection, options)
    except ValueError as error:
        raise InputError(str(error)) from error
    except KeyboardInterrupt:
        way_on = (
            "Run the same command to resume." if options.results else "Use --results to resume."
        )
        print(f"lastbit: interrupted. {way_on}", file=sys.stderr)
        return 130
    _report(run, files)
    if options.backends and run.absent:
        raise InputError(" ".join(f"{name} is absent. {how}" for name, how in run.absent.items()))
    return int(any(map(run.fails, run.results)))


def _run(selection: Selection, options: Options) -> Run:
    # First, as a user's suite may set JAX's environment variables.
    cases, matching = selection.choose()

    from lastbit.conformance import _backends, _results
    from lastbit.conformance._runs import Plan

    backends = split(options.backends, "--backend") or _backends.default_names()
    _backends.check(backends)
    absent = {name: f"To get it: {how}" for name in backends if (how := _backends.absence(name))}
    plan = Plan(cases, backends, absent, _limitations(options))
    versions = _backends.versions([name for name in backends if name not in absent])
    baseline = None
    if options.baseline is not None:
        baseline = {_results.key(r): r for r in _results.read(options.baseline).results}
        if not any((c.suite, c.name, name) in baseline for c in cases for name in backends):
            raise InputError(
                f"{options.baseline} has none of these cases on these backends, so nothing could "
                f"regress. Its suites are: {', '.join(sorted({key[0] for key in baseline}))}."
            )
    measured = _measure(plan, versions, options)
    results = plan.results(measured, lambda case, names: _command(case, names, options))
    if baseline is not None:
        results = _results.against(results, baseline)
    unneeded = plan.unneeded(results)
    return _results.Run(backends, versions, results, absent, unneeded, options.baseline, matching)


def _limitations(options: Options) -> list[Limitation]:
    from lastbit.conformance import _backends, _limitations

    entries = [entry for path in options.limitations for entry in _limitations.read(path)]
    for entry in entries:
        try:
            _backends.check(entry.backends)
        except ValueError as error:  # it may be a platform of another machine
            print(printable(f"lastbit: warning: {entry.source}: {error}"), file=sys.stderr)
    return entries + (_limitations.shipped() if options.shipped_limitations else [])


def _measure(plan: Plan, versions: dict[str, str], options: Options) -> dict[Key, Outcome]:
    from lastbit.conformance import _results, _workers
    from lastbit.conformance._journal import Journal

    with contextlib.ExitStack() as stack:
        journal = None
        if options.results is not None:
            journal = Journal(
                options.results, _setup(plan, versions), plan.present, options.timeout
            )
            stack.callback(journal.close)
        measured = dict(journal.outcomes) if journal else {}
        jobs = plan.jobs(measured)
        left, total = (
            sum(len(job.backends) - len(job.known) for job in js) for js in (jobs, plan.jobs({}))
        )
        if left < total:
            line = f"Resuming: {total - left} of {total} results are in {options.results}."
            print(printable(line), file=sys.stderr)
        advance = stack.enter_context(progress(total - left, total))

        def record(outcome: Outcome) -> None:
            if journal:
                journal.add(outcome)
            measured[_results.key(outcome)] = outcome
            advance(outcome.group)

        workers = options.workers or min(os.cpu_count() or 1, _MOST_WORKERS)
        try:
            _workers.run(jobs, record, workers=workers, timeout=options.timeout)
        except _workers.WorkerError as error:
            raise InputError(str(error)) from error
    return measured


def _setup(plan: Plan, versions: dict[str, str]) -> dict[str, str]:
    """What stored results depend on."""
    from lastbit.conformance._suites import BUILT_IN

    setup = {"XLA_FLAGS": os.environ.get("XLA_FLAGS", ""), **versions}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a checkout
        setup["lastbit"] = importlib.metadata.version("lastbit")
    for suite in {case.suite for case in plan.cases}.difference(BUILT_IN):
        setup[f"the hash of {suite}"] = hashlib.sha256(Path(suite).read_bytes()).hexdigest()[:12]
    return setup


def _command(case: Case, backends: Sequence[str], options: Options) -> str:
    """Without limitations, which would hide the failure."""
    suite = f"./{case.suite}" if case.suite.startswith("-") else case.suite
    words = ["lastbit", "conform", suite, "--case", case.name, "--backend", ",".join(backends)]
    words += ["--timeout", f"{options.timeout:g}"] * (options.timeout != TIMEOUT)
    return " ".join(map(_quoted, [*words, "--no-shipped-limitations"]))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    # A terminal is never sent control characters, so the shell has to make them.
    plain = (chr(b) if chr(b).isalnum() and b < 128 else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(plain)}'"


def _report(run: Run, files: Destinations) -> None:
    from lastbit.conformance import _junit, _matrix, _table

    try:  # the files first: a closed pipe must not cost a long run its results
        files.save(
            json=run.to_json, junit=lambda: _junit.render(run), html=lambda: _matrix.render(run)
        )
    finally:
        Styled.of(_table.render(run).split("\n")).show(sys.stdout)
