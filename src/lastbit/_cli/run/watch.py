"""Logging a signature's calls, so that the first one to turn non-finite can be found and audited.

Copying a donated state for each call, or even reading it, would slow a step by a tenth or more.
So calls are logged in windows. A window keeps all the inputs of its first call, and of later calls
only those that the call before did not return. Running it again gives back the rest. Most results
are counted after every call, but a state that cannot lose a NaN is counted at the window's end.
"""

import dataclasses
import functools
import operator
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lastbit._cli.run.callees import Callee
from lastbit._cli.run.copies import copied, is_deleted
from lastbit._cli.run.nonfinite import Check, start_each
from lastbit._cli.run.signature import Call, Signature, types_of

# A window lasts this many times as long as its copy and its last count are estimated to take.
_AMORTIZED = 400
_SECONDS_PER_BYTE, _SECONDS_PER_ARRAY, _SECONDS_PER_WINDOW = 5e-10, 3e-5, 3e-4
_LONGEST = 30.0  # seconds
_MOST_CALLS = 1000
_SHARED_CALLS = 64  # processes must agree on where a window ends, so they cannot use a clock
_SMALL_BYTES, _SMALL_COUNT = 1 << 18, 8  # so little state is simply counted every time
_TINY_BYTES = 1 << 10
_LOG_BYTES = 1 << 26  # of batches and the like, which the script would have freed


@dataclasses.dataclass(frozen=True)
class Links:
    """Which outputs of a call are the next one's inputs, and what follows from that."""

    outputs: Sequence[int] = ()
    inputs: Sequence[int] = ()
    others: Sequence[int] = ()  # the inputs that are not linked
    donated_others: Sequence[int] = ()  # by their places among those
    other_types: Sequence[Any] = ()
    other_sizes: Sequence[int] = ()
    late: Sequence[int] = ()  # rows of the float outputs that are counted at the end of a window
    saved_up: Sequence[int] = ()  # the other float outputs, if they can wait for that end too
    seconds: float = 0.0  # of a window; 0 for one call each

    @functools.cached_property
    def among_inputs(self) -> Callable[[list[Any]], list[Any]]:
        return _picker(self.inputs)

    @functools.cached_property
    def among_outputs(self) -> Callable[[list[Any]], list[Any]]:
        return _picker(self.outputs)


def _picker(indices: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    """A state is usually one run of leaves, and a slice of hundreds is far quicker than a loop."""
    first = indices[0] if indices else 0
    if list(indices) == list(range(first, first + len(indices))):
        return operator.itemgetter(slice(first, first + len(indices)))
    return lambda values: [values[i] for i in indices]


_NO_LINKS = Links()


@dataclasses.dataclass
class Window:
    links: Links
    ends_at: float
    check: Any = None  # the `Check` that follows each call
    calls: list[Call] = dataclasses.field(default_factory=list)
    held: dict[int, int] = dataclasses.field(default_factory=dict)  # bytes, by an array's id
    saved_up: list[dict[int, Any]] = dataclasses.field(default_factory=list)  # by call and output
    bytes: int = 0
    most_bytes: float = 0
    late_counts: Sequence[Any] = ()
    is_uncounted: bool = False  # the script deleted some results before their count
    is_due: bool = False  # its one call is to be audited, whatever the counts
    examined: int = 0  # calls, in case a signal interrupts that

    @classmethod
    def of(cls, call: Call, is_due: bool = False) -> "Window":
        return cls(_NO_LINKS, 0.0, calls=[call], is_due=is_due)

    def is_ready(self) -> bool:
        last = self.late_counts[-1] if self.late_counts else self.calls[-1].counts
        return last is None or bool(last.is_ready())


class Watch:
    """The log of one thread. Nothing here waits for a device."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.closed: deque[Window] = deque()
        self.open: Window | None = None
        self.fed_back: Sequence[int] = ()  # inputs, even if no window needs the links
        self.spare_bytes = float("inf")
        self.changes = 0  # to the log
        self._links = _NO_LINKS
        self._carried: list[Any] = []  # the linked outputs of the open window's last call
        self._checks: dict[bool, Check] = {}  # by whether there are links
        self._returned: list[Any] | None = None  # weakly, to learn the links from
        self._calls_since_change = 0

    def windows(self) -> list[Window]:
        return [*self.closed, self.open] if self.open else list(self.closed)

    def holds(self, ids: Sequence[int]) -> bool:
        return any(not window.held.keys().isdisjoint(ids) for window in self.windows())

    def _is_linked(self, inputs: list[Any]) -> bool:
        return all(map(operator.is_, self._links.among_inputs(inputs), self._carried))

    def expects(self, inputs: list[Any]) -> bool:
        """Whether inputs in the right structure continue the window, and have the right types."""
        if self.open is None or not self._is_linked(inputs):
            return False
        return types_of(map(inputs.__getitem__, self._links.others)) == self._links.other_types

    def continues(self, callee: Callee, inputs: list[Any]) -> bool:
        """Whether a call belongs in the open window. If it does not, that is closed."""
        if self.open is not None:
            if self._is_linked(inputs):
                return True
            self.close()
            self._links, self._calls_since_change = _NO_LINKS, 0
        elif self._returned is not None:
            self._learn(callee, inputs)
        return False

    def kept(self, inputs: list[Any], continues: bool) -> list[Any]:
        """What the log needs of a call's inputs, safe from its donation."""
        if not continues:
            return copied(inputs, self.signature.donated)
        return copied([inputs[i] for i in self._links.others], self._links.donated_others)

    def log(self, call: Call, outputs: list[Any], room: float) -> None:
        signature, links, window = self.signature, self._links, self.open
        if call.inputs is None:
            links = _NO_LINKS
        check = window.check if window else self._check_for(links)
        if not links.saved_up:
            call.counts = check.start(outputs)
        if window is None:
            window = self.open = Window(links, time.monotonic() + links.seconds, check)
            window.held = dict(zip(map(id, call.inputs or ()), signature.sizes, strict=False))
            window.bytes = sum(window.held.values())
            window.most_bytes = min(room, window.bytes + max(window.bytes, _LOG_BYTES))
        else:
            self._hold(window, call.inputs or (), links.other_sizes)
        if not signature.can_run_again and call.inputs is not None:
            call.outputs = outputs
            window.held.update(dict.fromkeys(map(id, outputs), 0))
        if links.saved_up:
            window.saved_up.append(saved := {i: outputs[i] for i in links.saved_up})
            window.held.update(dict.fromkeys(map(id, saved.values()), 0))
        window.calls.append(call)
        self.changes += 1
        self._carried = links.among_outputs(outputs)
        if not links.seconds or self._is_full(window):
            self.close()
        if not links.seconds:
            self.remember(outputs)

    def _check_for(self, links: Links) -> Check:
        check = self._checks.get(is_linked := bool(links.seconds))
        if check is None or check.irregular is not self.signature.usual.irregular:
            check = self._checks[is_linked] = self._new_check(links.late)
        return check

    def _new_check(self, late: Sequence[int]) -> Check:
        floats = self.signature.floats
        return Check(sorted(set(range(len(floats))) - set(late)), floats, self.signature.usual)

    def _hold(self, window: Window, arrays: Sequence[Any], sizes: Sequence[int]) -> None:
        if not all(map(window.held.__contains__, map(id, arrays))):
            for key, size in zip(map(id, arrays), sizes, strict=True):
                if key not in window.held:
                    window.held[key] = size
                    window.bytes += size

    def _is_full(self, window: Window) -> bool:
        each = (window.bytes - self.signature.bytes) / len(window.calls)
        if window.bytes + max(each, 0) >= window.most_bytes or len(window.calls) >= _MOST_CALLS:
            return True
        if self.signature.is_shared:
            return len(window.calls) >= _SHARED_CALLS
        return time.monotonic() >= window.ends_at

    def close(self) -> None:
        if (window := self.open) is None:
            return
        carried = dict(zip(window.links.outputs, self._carried, strict=True))
        late = [carried[self.signature.floats[row]] for row in window.links.late]
        self.open, self._carried = None, []
        self.closed.append(window)
        self.changes += 1
        saved_up = [x for saved in window.saved_up for x in saved.values()]
        window.is_uncounted = any(map(is_deleted, late + saved_up))
        if (late or saved_up) and not window.is_uncounted:
            with self.signature.as_called():
                for call, saved in zip(window.calls, window.saved_up, strict=False):
                    call.counts = window.check.start(saved)
                window.late_counts = start_each(late)

    def restart(self, call: Call) -> None:
        """Make a call start a window, which it may have been meant to continue."""
        self.close()
        if len(call.inputs or ()) < len(self.signature.sizes):
            call.inputs = None

    def is_about_to_lose(self, ids: Sequence[int]) -> bool:
        """Whether these arrays include some that are still to be counted."""
        return bool(self.open and self._links.late) and not set(ids).isdisjoint(
            map(id, self._carried)
        )

    def remember(self, outputs: list[Any]) -> None:
        """Look for links at the next call, ever more rarely."""
        self._calls_since_change += 1
        if self._calls_since_change.bit_count() == 1:
            self._returned = list(map(weakref.ref, outputs))

    def rehearse(self, outputs: list[Any]) -> None:
        """Compile the likely check with the first audit, and not in the middle of the script."""
        signature = self.signature
        shapes = [x.shape for x in signature.types]
        pairs = enumerate(zip(outputs, signature.sources, strict=False))
        late = self._late({i for i, (x, js) in pairs if any(shapes[j] == x.shape for j in js)})
        self._new_check(late).start(outputs)

    def _late(self, lasting: set[int]) -> list[int]:
        late = [row for row, i in enumerate(self.signature.floats) if i in lasting]
        size = sum(self.signature.float_sizes[row] for row in late)
        return late if len(late) > _SMALL_COUNT or size > _SMALL_BYTES else []

    def _learn(self, callee: Callee, inputs: list[Any]) -> None:
        signature, returned, self._returned = self.signature, self._returned or [], None
        alive = [reference() for reference in returned]
        places = {id(x): i for i, x in enumerate(alive) if x is not None}
        fed = {j: places[id(x)] for j, x in enumerate(inputs) if id(x) in places}
        self.fed_back, self._links = list(fed), _NO_LINKS
        if not (fed and signature.can_run_again and callee.is_one_program):
            return
        late = self._late({i for j, i in fed.items() if j in signature.sources[i]})
        late_bytes = sum(signature.float_sizes[row] for row in late)
        saved = [signature.sizes[j] for j in signature.donated if j in fed]
        if not (late or saved):
            return
        cost = _SECONDS_PER_WINDOW + _SECONDS_PER_BYTE * (late_bytes + sum(saved))
        cost += _SECONDS_PER_ARRAY * (len(late) + len(saved))
        others = [j for j in range(len(inputs)) if j not in fed]
        self._checks.pop(True, None)
        # A loss and a few metrics cost less to keep than to count between two steps.
        rows = sorted(set(range(len(signature.floats))) - set(late))
        rest = [signature.floats[row] for row in rows]
        is_tiny = sum(signature.float_sizes[row] for row in rows) <= _TINY_BYTES
        can_wait = is_tiny and set(rest).isdisjoint(fed.values())
        seconds = min(_AMORTIZED * cost, _LONGEST)
        self._links = Links(
            outputs=list(fed.values()),
            inputs=list(fed),
            others=others,
            donated_others=np.flatnonzero(np.isin(others, signature.donated)).tolist(),
            other_types=tuple(signature.types[j] for j in others),
            other_sizes=[signature.sizes[j] for j in others],
            late=late,
            saved_up=rest if can_wait else (),
            seconds=seconds,
        )
