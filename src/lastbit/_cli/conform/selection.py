"""Which cases `lastbit conform` runs."""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lastbit._cli.errors import InputError

if TYPE_CHECKING:
    from lastbit.conformance._cases import Case

_MOST_CHOICES = 20


@dataclass(frozen=True)
class Selection:
    suites: Sequence[str]
    groups: Sequence[str]
    dtypes: Sequence[str]
    names: Sequence[str]
    params: Sequence[str]
    exact: Sequence[str]
    each: int | None
    everything: bool

    def choose(self) -> tuple[list[Case], int]:
        """The cases to run, and how many matched before sampling."""
        if self.everything and self.each is not None:
            raise InputError("--all runs every case, and does not go with --each.")
        params = self._params()

        from lastbit.conformance._cases import Matcher, sample
        from lastbit.conformance._suites import BUILT_IN, DEFAULT_EACH

        cases = _load(self.suites or BUILT_IN)
        groups, dtypes = split(self.groups, "--group"), split(self.dtypes, "--dtype")
        # Each value on its own: a misspelt one must not hide behind one that matches.
        for group in groups:
            found = any(map(Matcher(group=(group,)), cases))
            _require(found, "--group", group, (case.group for case in cases))
        for dtype in dtypes:
            found = any(map(Matcher(dtype=(dtype,)), cases))
            _require(found, "--dtype", dtype, (case.dtype for case in cases))
        names = {case.name for case in cases}
        for part in self.names:
            found = any(part in name for name in names)
            _require(found, "--name", part, names | {case.group for case in cases})
        for name in self.exact:
            _require(name in names, "--case", name, names)
        for key, value in params.items():
            pairs = (f"{k}={v}" for case in cases for k, v in case.params.items())
            found = any(map(Matcher(params={key: value}), cases))
            _require(found, "--param", f"{key}={value}", pairs)
        matcher = Matcher(group=groups, dtype=dtypes, name=tuple(self.names), params=params)
        cases = [c for c in cases if matcher(c) and (not self.exact or c.name in self.exact)]
        if not cases:
            raise InputError(
                "No case matches all of these filters at once. --list shows the cases."
            )
        if self.everything or self.exact:
            return cases, len(cases)
        if self.each is not None:
            return sample(cases, self.each), len(cases)
        own = [case for case in cases if case.suite not in BUILT_IN]
        return sample([c for c in cases if c.suite in BUILT_IN], DEFAULT_EACH) + own, len(cases)

    def _params(self) -> dict[str, str]:
        params: dict[str, str] = {}
        for param in self.params:
            key, equals, value = param.partition("=")
            if not key or not equals:
                raise InputError(f"--param takes KEY=VALUE, not {param!r}.")
            if params.setdefault(key, value) != value:
                raise InputError(f"--param gives {key} two values. Use one, or a glob.")
        return params


def split(values: Sequence[str], flag: str) -> tuple[str, ...]:
    """The items of a repeatable comma list, once each."""
    items = tuple(dict.fromkeys(item.strip() for value in values for item in value.split(",")))
    if "" in items:
        raise InputError(f"{flag} has an empty name.")
    return items


def _load(suites: Sequence[str]) -> list[Case]:
    from lastbit.conformance._suites import load

    cases: dict[tuple[str, str], Case] = {}
    for suite in suites:
        try:  # a user's file may print, or change folder
            with contextlib.redirect_stdout(sys.stderr), contextlib.chdir(os.getcwd()):
                cases.update({(case.suite, case.name): case for case in load(suite)})
        except ValueError as error:
            raise InputError(str(error)) from error
    return list(cases.values())


def _require(found: bool, flag: str, value: str, known: Iterable[str]) -> None:
    if found:
        return
    choices = sorted(set(known))
    if close := difflib.get_close_matches(value, choices):
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    elif 0 < len(choices) <= _MOST_CHOICES:
        hint = f"The choices are {', '.join(choices)}."
    else:
        hint = "--list shows the cases."
    raise InputError(f"{flag} {value!r} matches no case. {hint}")
