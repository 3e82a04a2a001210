"""The options that say how a result is judged, and how much an audit may cost."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lastbit._cli.errors import InputError
from lastbit._cli.target import load_function
from lastbit._hardware.devices import device_named
from lastbit._text import listed

_MOST_PATHS = 12


@dataclass(frozen=True)
class Limits:
    max_bytes: int | None
    seconds: float | None


@dataclass(frozen=True)
class Schedule:
    """Which calls `lastbit run` audits beside the first, and as on which device."""

    every: int | None
    watches: bool  # for a result that turns non-finite
    device: str | None = None


@dataclass(frozen=True)
class Measure:
    metric: str | None
    outputs: Sequence[str]
    elementwise: bool
    device: str | None = None

    def __post_init__(self) -> None:
        if self.metric not in (None, "kl", "top1", "rms") and ":" not in str(self.metric):
            raise InputError(
                f"There is no metric {self.metric!r}. Use kl, top1, rms, or FILE.py:FUNCTION for a "
                "function of (value, reference) that returns one number."
            )

    def keywords(self) -> dict[str, Any]:
        """For `audit`, `repair` and `tune`."""
        metric = load_function(self.metric) if self.metric and ":" in self.metric else self.metric
        outputs = _picker(self.outputs) if self.outputs else None
        return {"metric": metric, "outputs": outputs, "elementwise": self.elementwise}

    def on_device(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        if self.device is None:
            return fun
        from lastbit._transforms.emulate import emulate

        return emulate(fun, checked_device(self.device))

    def flags(self) -> list[str]:
        """Those that a repair needs, to judge the same digits."""
        outputs = [word for path in self.outputs for word in ("--outputs", path)]
        device = ["--device", self.device] if self.device else []
        return outputs + ["--elementwise"] * self.elementwise + device


def bounds_of(text: str) -> tuple[float, float] | None:
    """Those of an input that is written LOW..HIGH, and names no file."""
    low, dots, high = text.partition("..")
    try:
        is_range = dots and not high.startswith(".") and not os.path.exists(text)
        return (float(low), float(high)) if is_range else None
    except ValueError:
        return None


def checked_device(name: str) -> str:
    try:
        return device_named(name, "--device").name
    except ValueError as error:
        raise InputError(str(error)) from error


def _dotted(path: str) -> str:
    """`result[0]['logits']`, as a report prints it, is `0.logits`."""
    return ".".join(re.findall(r"[^][.'\"]+", re.sub(r"^result(?=[\[.]|$)", "", path.strip())))


def _picker(options: Sequence[str]) -> Callable[[Any], Any]:
    def pick(result: Any) -> Any:
        found = {path: _part(result, path) for option in options for path in option.split(",")}
        return next(iter(found.values())) if len(found) == 1 else found

    return pick


def _part(result: Any, path: str) -> Any:
    import jax  # late: the user's file may set JAX's environment variables

    def name(keys: Any) -> str:
        return _dotted(jax.tree_util.keystr(keys))

    wanted = _dotted(path)
    nodes = jax.tree.leaves_with_path(result, lambda keys, _: name(keys) == wanted, True)
    for keys, node in nodes:
        if name(keys) == wanted:
            return node
    paths = [name(keys) for keys, _ in nodes]
    choices = f"The choices are {listed(paths, _MOST_PATHS)}."
    raise InputError(
        f"--outputs: the result has no {path!r}. {choices if any(paths) else 'It is one array.'}"
    )
