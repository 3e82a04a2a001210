"""Keeping the script's signal handlers out of lastbit's own work.

A handler that ran inside an audit would see the audit's JAX settings, and a script whose donated
state is deleted and not yet replaced. So a signal ends the audit, and reaches its handler after.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_STOPS = (signal.SIGINT, signal.SIGTERM)
_GRACE = 0.02  # seconds, for the script to store the result of a call


class Interrupted(BaseException):
    """Unwinds an audit. The signal itself is still to be delivered."""


class Signals:
    """Stands between the process's signals and the handlers that the script sees."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: dict[int, None] = {}
        self._harmless: set[int] = set()  # their handlers have returned, as a timer's tick does
        self._resent: set[int] = set()
        self._raised: BaseException | None = None  # by a handler, and not yet in the script
        self._is_holding = self._may_interrupt = self._is_script_whole = False
        self._main = threading.get_ident()
        self._terminate: Callable[[], None] = lambda: None
        self.is_terminating = False  # SIGTERM has arrived
        self.wants_stop = False  # as far as the last signal that was held shows

    def install(self, before_exit: Callable[[], None]) -> None:
        """`before_exit` runs before SIGTERM or `os._exit` ends the process."""
        set_handler, get_handler, exit_now = signal.signal, signal.getsignal, os._exit

        @functools.wraps(get_handler)
        def getsignal(signalnum: int) -> Any:
            real = get_handler(signalnum)
            return self._handlers[signalnum] if real == self._arrive else real

        @functools.wraps(set_handler)
        def set_signal(signalnum: int, handler: Any) -> Any:
            earlier = getsignal(signalnum)
            if threading.get_ident() != self._main or not _is_ours(signalnum, handler):
                set_handler(signalnum, handler)
            else:
                self._handlers[signalnum] = handler
                set_handler(signalnum, self._arrive)
            return earlier

        @functools.wraps(exit_now)
        def _exit(status: int) -> None:
            try:
                before_exit()
            finally:
                exit_now(status)

        def terminate() -> None:
            try:
                before_exit()
            finally:
                set_handler(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

        def uninstall() -> None:
            for signum, handler in self._handlers.items():
                if get_handler(signum) == self._arrive:
                    set_handler(signum, handler)
            self._pending.clear()
            signal.signal, signal.getsignal, os._exit = set_handler, get_handler, exit_now

        self._terminate = terminate
        signal.signal, signal.getsignal, os._exit = set_signal, getsignal, _exit  # type: ignore
        for signum in _STOPS:
            if (handler := get_handler(signum)) is not None:
                set_signal(signum, handler)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=uninstall)

    def _arrive(self, signum: int, frame: Any) -> None:
        self.is_terminating |= signum == signal.SIGTERM
        if not self._is_holding:
            self._deliver(signum, frame, signum in self._resent)
        elif self._may_interrupt and self._is_script_whole and signum in self._harmless:
            self._handle_in_audit(signum, frame)
        else:
            self._pending[signum] = None
            self.check()

    def _deliver(self, signum: int, frame: Any, was_held: bool) -> None:
        self._resent.discard(signum)
        self.wants_stop |= was_held
        self._handle(signum, frame)
        if was_held and signum not in _STOPS:
            self._harmless.add(signum)
            self.wants_stop = False

    def _handle(self, signum: int, frame: Any) -> None:
        handler = self._handlers[signum]
        if callable(handler):
            handler(signum, frame)
        else:
            self._terminate()

    def _handle_in_audit(self, signum: int, frame: Any) -> None:
        """Otherwise a repeating timer would let no audit finish."""
        try:
            self._handle(signum, frame)
        except BaseException as error:
            self._raised, self._pending[signum] = error, None
            self.check()

    def check(self) -> None:
        """Raise `Interrupted` if an audit should give way."""
        if self._pending and self._may_interrupt and threading.get_ident() == self._main:
            raise Interrupted

    def hold(self) -> None:
        if threading.get_ident() == self._main:
            self._is_holding = True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """After the script's end, when a Ctrl-C can only cut lastbit's own work short."""
        was_holding = self._is_holding
        self.hold()
        try:
            yield
        finally:
            self._pending.pop(signal.SIGINT, None)
            self._is_holding = was_holding

    def finish(self) -> None:
        """After the reports: a SIGTERM that came while they were made ends the process now."""
        if signal.SIGTERM in self._pending:
            self._terminate()
        self._pending.clear()
        self._is_holding = False

    @property
    def is_in_lastbit(self) -> bool:
        return self._is_holding

    def release(self) -> None:
        """Run the handlers of the signals that were held. They may raise anything."""
        if threading.get_ident() != self._main:
            return
        self._is_holding = False
        while (signum := self._take()) is not None:
            if error := self._raised:
                self._raised, self.wants_stop = None, True
                raise error
            self._deliver(signum, sys._getframe(1), was_held=True)

    def release_soon(self) -> None:
        """The script's next jitted call, or its end, may come first and `release` them."""
        if threading.get_ident() != self._main:
            return
        if self._pending and all(callable(self._handlers[signum]) for signum in self._pending):
            timer = threading.Timer(_GRACE, self._send_again)
            timer.daemon = True
            timer.start()
            self._is_holding = False
        else:
            self.release()

    def _send_again(self) -> None:
        """As a real signal, which also ends a sleep."""
        while (signum := self._take()) is not None:
            self._resent.add(signum)
            if hasattr(signal, "pthread_kill"):
                signal.pthread_kill(self._main, signum)
            else:
                signal.raise_signal(signum)

    def _take(self) -> int | None:
        try:
            return self._pending.popitem()[0] if self._pending else None
        except KeyError:  # the other thread was first
            return None

    @contextlib.contextmanager
    def interruptible(self, is_script_whole: bool) -> Iterator[None]:
        """Inside `hold`. The script is not whole while it lacks the result of a donating call."""
        if threading.get_ident() != self._main:
            yield
            return
        try:
            self._is_script_whole, self._may_interrupt = is_script_whole, True
            self.check()
            yield
        finally:
            self._may_interrupt = False


def _is_ours(signum: int, handler: Any) -> bool:
    if callable(handler):  # asyncio's does nothing: its loop reads the signal from a pipe
        return getattr(handler, "__module__", None) != "asyncio.unix_events"
    return signum == signal.SIGTERM and handler == signal.SIG_DFL
