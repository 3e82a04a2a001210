"""Known limitations: reading their TOML file, and what they make of an outcome."""

import dataclasses
import difflib
import fnmatch
import math
import os
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from lastbit.conformance._cases import BAD, UNTRACEABLE, Case, Matcher, Outcome

VERSION = 1
_PATTERNS = ("suite", "group", "dtype", "name")
_ACTIONS = ("skip", "expect_failure", "max_ulps")
_KEYS = ("backend", "reason", *_PATTERNS, "params", *_ACTIONS)
_DTYPES = sorted({x.dtype.name for x in vars(jnp).values() if isinstance(x, type(jnp.float32))})


@dataclass(frozen=True, eq=False)
class Limitation:
    backends: tuple[str, ...]
    reason: str
    matcher: Matcher
    skip: bool = False
    expect_failure: bool = False
    max_ulps: float | None = None
    source: str = ""  # the file, and the entry's number in it


def read(path: str | os.PathLike[str]) -> list[Limitation]:
    """Raises a ValueError that names the file, the entry and the cause."""
    return _read(path, os.fspath(path))


def shipped() -> list[Limitation]:
    return _read(Path(__file__).with_name("limitations.toml"), "lastbit's limitations")


def find(limitations: Iterable[Limitation], case: Case, backend: str) -> Limitation | None:
    """The first entry that matches."""
    return next((x for x in limitations if backend in x.backends and x.matcher(case)), None)


def apply(limitation: Limitation | None, outcome: Outcome) -> Outcome:
    """The measured `outcome`, in the light of a limitation that matches its case."""
    if limitation is None or outcome.status not in {"pass", *BAD}:
        return outcome
    if outcome.detail.startswith(UNTRACEABLE) and not limitation.skip:
        return outcome
    reason, ulps = limitation.reason, outcome.judged_ulps
    if limitation.skip:
        status = "skip"
    elif outcome.status == "pass":
        status = "xpass"
    elif limitation.max_ulps is None:
        status = "xfail"
    elif outcome.status == "fail" and ulps is not None and ulps <= limitation.max_ulps:
        status = "xfail"
    else:
        beyond = f"A known limitation allows only {limitation.max_ulps:g} ulps: {reason}"
        return dataclasses.replace(outcome, detail=f"{outcome.detail}\n{beyond}".strip())
    return dataclasses.replace(outcome, status=status, detail=f"{reason}\n{outcome.detail}".strip())


def _read(path: str | os.PathLike[str], label: str) -> list[Limitation]:
    try:
        return _parse(path, label)
    except RecursionError:
        raise ValueError(f"{label} is nested too deeply to be a list of limitations.") from None


def _parse(path: str | os.PathLike[str], label: str) -> list[Limitation]:
    try:
        data = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot read {label}: {error.strerror}.") from error
    except UnicodeError as error:
        raise ValueError(f"{label} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{label} is not valid TOML: {error}.") from error
    version = data.get("version", VERSION)
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(f"{label} has version {version!r}, and this lastbit reads {VERSION}.")
    _check_keys(data, ("version", "limitation"), label)
    tables = data.get("limitation", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ValueError(f"{label}: start each entry with [[limitation]], in double brackets.")
    return [_entry(table, f"{label}, entry {i}") for i, table in enumerate(tables, 1)]


def _entry(table: dict[str, Any], where: str) -> Limitation:
    _check_keys(table, _KEYS, where)
    if "backend" not in table:
        raise ValueError(f"{where} lacks 'backend'.")
    reason = table.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise ValueError(f"{where} needs a 'reason', as a string.")
    for key in ("skip", "expect_failure"):
        if not isinstance(table.get(key, False), bool):
            raise ValueError(f"{where}: {key!r} should be true or false, not {table[key]!r}.")
    max_ulps = table.get("max_ulps", 0)
    if type(max_ulps) not in (int, float) or not 0 <= max_ulps < math.inf:
        raise ValueError(f"{where}: 'max_ulps' should be finite and 0 or more, not {max_ulps!r}.")
    actions = {key: table[key] for key in _ACTIONS if table.get(key, False) is not False}
    if len(actions) != 1:
        raise ValueError(
            f"{where} needs exactly one of skip = true, expect_failure = true and max_ulps = N, "
            f"and has {' and '.join(actions) or 'none'}."
        )
    patterns = {key: _strings(table, key, where) for key in _PATTERNS if key in table}
    for pattern in patterns.get("dtype", ()):
        if not fnmatch.filter(_DTYPES, pattern):
            raise ValueError(
                f"{where}: no dtype matches {pattern!r}. The choices are {', '.join(_DTYPES)}."
            )
    matcher = Matcher(**patterns, params=_params(table.get("params", {}), where))
    backends = _strings(table, "backend", where)
    return Limitation(backends, reason.strip(), matcher, **actions, source=where)


def _check_keys(table: dict[str, Any], choices: Sequence[str], where: str) -> None:
    for key in table:
        if key not in choices:
            close = difflib.get_close_matches(key, choices, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"{where} has the unknown key {key!r}.{hint} The choices are {', '.join(choices)}."
            )


def _strings(table: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    values = table[key] if isinstance(table[key], list) else [table[key]]
    # An empty list or name would match every case.
    if not values or not all(isinstance(value, str) and value for value in values):
        raise ValueError(
            f"{where}: {key!r} should be a name or a list of names, not {table[key]!r}."
        )
    return tuple(values)


def _params(params: Any, where: str) -> dict[str, str]:
    if not isinstance(params, dict):
        raise ValueError(f"{where}: 'params' should be a table, such as {{ axis = 0 }}.")
    for key, value in params.items():
        if not isinstance(value, str | int | float):
            raise ValueError(
                f"{where}: the parameter {key!r} should be a string, a number or a boolean, "
                'such as "(2, 3)".'
            )
    return {key: str(value) for key, value in params.items()}
