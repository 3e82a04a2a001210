"""Running cases in processes that may crash or hang."""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from lastbit.conformance._cases import Case, Outcome

CASES_PER_WORKER = 200  # JAX's caches only grow
REFERENCE_LOST = "The reference was abandoned"
_STARTUP_SECONDS = 600.0
_POLL_SECONDS = 0.1
_TAIL_BYTES = 3000
_SERVE = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as w; w.serve(int(sys.argv[1]))"
)
# Ends its process group once our end of the pipe closes, as it does even on SIGKILL. A thread in
# the worker could not do that while hung code holds the GIL.
_GUARD = """import os, shutil, signal, sys
os.read(0, 1)
shutil.rmtree(sys.argv[1], ignore_errors=True)
os.killpg(0, signal.SIGKILL)"""


class WorkerError(Exception):
    """A fault that is no single case's."""


@dataclass(frozen=True)
class Job:
    case: Case
    backends: tuple[str, ...]  # to run, in order
    known: tuple[str, ...] = ()  # those of them that run only for later ones to be compared with


def run(
    jobs: Sequence[Job],
    record: Callable[[Outcome], None],
    *,
    workers: int,
    timeout: float,
    cases_per_worker: int = CASES_PER_WORKER,
) -> None:
    """Call `record` with each outcome as it arrives, one at a time. `timeout` is for one stage."""
    if os.name != "posix":
        raise WorkerError("Worker processes need Linux or macOS. On Windows, use WSL.")
    waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    for item in (*jobs, *[None] * workers):
        waiting.put(item)
    stop, lock = threading.Event(), threading.Lock()

    def keep(outcome: Outcome) -> None:
        with lock:
            record(outcome)

    def drain() -> None:
        with contextlib.closing(_Worker(stop, timeout)) as worker:
            for job in iter(waiting.get, None):
                if worker.served >= cases_per_worker:
                    worker.close()
                _settle(job, worker, keep)

    with ThreadPoolExecutor(workers) as pool:
        try:
            for future in as_completed([pool.submit(drain) for _ in range(workers)]):
                future.result()
        finally:
            stop.set()


class _Stopped(Exception):
    """The run is over."""


class _Lost(Exception):
    """A stage gave no answer."""

    def __init__(self, status: str, cause: str, output: str = "") -> None:
        self.status, self.cause, self.detail = status, cause, f"{cause}.\n{output}".strip()


def _settle(job: Job, worker: "_Worker", keep: Callable[[Outcome], None]) -> None:
    """Give each of the job's backends an outcome, however many workers that takes."""
    backends, lost_reference = list(job.backends), ""
    pending = [name for name in backends if name not in job.known]

    def finish(outcome: Outcome) -> None:
        if outcome.backend not in pending:  # run again for comparison
            return
        notes = [outcome.detail, lost_reference]
        keep(dataclasses.replace(outcome, detail="\n".join(filter(None, notes))))
        pending.remove(outcome.backend)

    while pending:
        worker.prepare(job.case.suite)
        try:
            worker.judge(job.case, backends, not lost_reference, finish)
        except _Lost as lost:
            stage, seconds = worker.stage, time.monotonic() - worker.since
            worker.close()
            if stage == "reference" and not lost_reference:
                lost_reference = f"{REFERENCE_LOST}: {lost.cause[0].lower()}{lost.cause[1:]}."
                continue
            # Outside a backend's stage it is the case itself, which every backend would build.
            for name in [stage] if stage in backends else list(pending):
                finish(Outcome.of(job.case, name, lost.status, detail=lost.detail, seconds=seconds))
            backends = [name for name in backends if name != stage]
        else:
            if pending:
                raise WorkerError(f"{job.case.name} got no result on {', '.join(pending)}.")


class _Worker:
    """A process that starts on demand, in a process group that holds its children too."""

    def __init__(self, stop: threading.Event, timeout: float) -> None:
        self._stop, self._timeout = stop, timeout
        self._resources = contextlib.ExitStack()
        self._suites: set[str] = set()
        self._output_start = 0
        self.served = 0
        self.stage, self.since = "", 0.0

    def prepare(self, suite: str) -> None:
        """Imports are slow, and do not count against a case's time."""
        if self._suites and self._process.poll() is not None:
            self.close()
        if suite in self._suites:
            return
        if not self._suites:
            self._start()
        try:
            self._send(suite)
            self._receive(max(_STARTUP_SECONDS, self._timeout))
        except _Lost as lost:
            raise WorkerError(f"A worker could not load {suite}: {lost.detail}") from None
        self._suites.add(suite)

    def judge(
        self, case: Case, backends: list[str], reference: bool, finish: Callable[[Outcome], None]
    ) -> None:
        self.served += 1
        self._enter("")
        self._send((case.suite, case.name, backends, reference))
        while (message := self._receive(self._timeout)) is not None:
            if isinstance(message, Outcome):
                finish(message)
            else:
                self._enter(message[0], message[1])

    def close(self) -> None:
        self._resources.close()
        self._suites.clear()
        self.served = 0

    def _enter(self, stage: str, output_start: int | None = None) -> None:
        self.stage, self.since = stage, time.monotonic()
        self._output_start = self._written() if output_start is None else output_start

    def _start(self) -> None:
        own = self._resources.enter_context
        self._output, self._output_start = own(tempfile.TemporaryFile()), 0
        self._connection, theirs = multiprocessing.Pipe()
        self._resources.callback(self._connection.close)
        # The worker's temporary files, which a killed compiler would leave.
        scratch = own(tempfile.TemporaryDirectory(prefix="lastbit-", ignore_cleanup_errors=True))
        quiet: dict[str, Any] = {"stdout": self._output, "stderr": self._output}
        command = [sys.executable, "-I", "-S", "-c", _GUARD, scratch]
        guard = own(subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0, **quiet))
        with theirs:
            self._process = own(
                subprocess.Popen(
                    [sys.executable, "-u", "-c", _SERVE, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=guard.pid,
                    env=os.environ | {"TMPDIR": scratch},
                    **quiet,
                )
            )
        self._resources.callback(self._process.kill)  # it may have left the group
        self._resources.callback(os.killpg, guard.pid, signal.SIGKILL)

    def _send(self, request: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `_receive` says how it ended
            self._connection.send(request)

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not self._stop.is_set():
            ended = self._process.poll() is not None
            if self._connection.poll(_POLL_SECONDS):
                try:
                    message = self._connection.recv()
                except (EOFError, OSError):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._process.wait(_POLL_SECONDS)
                else:
                    if isinstance(message, str):
                        raise _Lost("error", message.splitlines()[0], message.partition("\n")[2])
                    return message
            if ended:
                raise _Lost("crash", _ending(self._process.returncode), self._tail())
            if time.monotonic() > deadline:
                raise _Lost("timeout", f"No result came within {seconds:g} s", self._tail())
        raise _Stopped

    def _written(self) -> int:
        return os.fstat(self._output.fileno()).st_size

    def _tail(self) -> str:
        """What the stage printed last."""
        start = max(self._output_start, self._written() - 16 * _TAIL_BYTES)
        text = os.pread(self._output.fileno(), 16 * _TAIL_BYTES, start).decode(errors="replace")
        # The cause comes just before Python's dump, and the dump's first lines say the most.
        printed, mark, dump = text.partition("Fatal Python error")
        return printed[-_TAIL_BYTES:] + mark + "\n".join(dump.splitlines()[:12])


def _ending(code: int) -> str:
    if code >= 0:
        return f"The worker exited with status {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"The worker was killed by {names.get(-code, f'signal {-code}')}"


def serve(descriptor: int) -> None:
    """The worker's side. It answers with stages and outcomes, then None; or an error's text."""
    import resource

    from lastbit.conformance._judge import judge
    from lastbit.conformance._suites import load

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected
    faulthandler.enable(all_threads=False)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    suites: dict[str, dict[str, Case]] = {}

    def announce(stage: str) -> None:
        connection.send((stage, os.fstat(2).st_size))

    while True:
        request = connection.recv()
        try:
            if isinstance(request, str):
                suites[request] = {case.name: case for case in load(request)}
            else:
                suite, name, backends, reference = request
                case = suites[suite][name]
                for outcome in judge(case, backends, reference=reference, announce=announce):
                    connection.send(outcome)
        except Exception as error:
            connection.send(f"It raised {type(error).__name__}\n{traceback.format_exc()}")
        else:
            connection.send(None)
