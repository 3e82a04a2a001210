"""Telling a script's own functions from those of the libraries that it uses."""

import functools
import inspect
import os
import site
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[2]),  # lastbit itself
    )
]
_MOST_WRAPPERS = 100  # a mock has every attribute, so its wrappers never end


@dataclass(frozen=True)
class Origin:
    """A function of the script's: its name under any transforms, and where it is defined."""

    name: str
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.name} ({os.path.basename(self.file)}:{self.line})"


def find_origin(fun: Any, script: str) -> Origin | None:
    """The user's function inside `fun`, through partials, methods, decorators and transforms."""
    transforms: list[str] = []
    for _ in range(_MOST_WRAPPERS):
        if inspect.isfunction(fun) and (name := _transform_name(fun)):
            transforms.append(name)
        if isinstance(fun, functools.partial):
            fun = fun.func
        elif inspect.ismethod(fun):
            if origin := _inherited_origin(fun, script):
                return _under(transforms, origin)
            fun = fun.__func__
        elif hasattr(fun, "__wrapped__"):
            fun = fun.__wrapped__
        elif inspect.isfunction(fun):
            origin = _own(fun.__qualname__, fun.__code__, script)
            return origin and _under(transforms, origin)
        elif callable(fun) and inspect.isfunction(type(fun).__call__):
            fun = type(fun).__call__
        else:
            break
    return None


def traced_origin(jaxpr: Any, script: str) -> Origin | None:
    """The user's function that made the most of a library's program, if any made some."""
    from jax.extend.core import jaxprs_in_params

    from lastbit._compat import code_stack

    votes: Counter[CodeType] = Counter()
    seen: set[int] = set()
    waiting = [jaxpr]
    while waiting:
        for equation in waiting.pop().eqns:
            own = [code for code in code_stack(equation) if _is_own_file(code.co_filename, script)]
            inner = list(jaxprs_in_params(equation.params))
            # A stack that reaches a module's top level is that of a caller.
            if own and own[-1].co_name != "<module>":
                votes[own[-1]] += 1 + sum(len(each.eqns) for each in inner)
            else:
                waiting += [each for each in inner if id(each) not in seen]
                seen.update(map(id, inner))
    return next((_own(code.co_qualname, code, script) for code, _ in votes.most_common(1)), None)


def is_own_module(name: str, script: str) -> bool:
    return _is_own_file(getattr(sys.modules.get(name), "__file__", None) or "<none>", script)


def _inherited_origin(method: Any, script: str) -> Origin | None:
    """For a library's method that runs the user's class, as Flax's `model.apply` does."""
    owner = type(method.__self__)
    if not callable(method.__self__) or find_origin(method.__func__, script):
        return None
    call = find_origin(owner.__call__, script)
    return call and Origin(f"{owner.__name__}.{method.__name__}", call.file, call.line)


def _transform_name(fun: Any) -> str | None:
    """The transform that made `fun`, which has taken the name of what it wraps."""
    if fun.__globals__.get("__name__") == "lastbit._transforms.staging":
        return "doubledouble"
    from lastbit._compat import transform_of  # the script has imported JAX by now

    return transform_of(fun)


def _under(transforms: list[str], origin: Origin) -> Origin:
    name = "".join(f"{t}(" for t in transforms) + origin.name + ")" * len(transforms)
    return Origin(name, origin.file, origin.line)


def _own(name: str, code: CodeType, script: str) -> Origin | None:
    if not _is_own_file(code.co_filename, script):
        return None
    return Origin(name.replace(".<locals>", ""), code.co_filename, code.co_firstlineno)


@functools.cache
def _is_own_file(filename: str, script: str) -> bool:
    """`script` may also be the folder of a package that is run with -m."""
    if filename.startswith("<"):  # generated code
        return False
    path = Path(filename).resolve()
    if path.is_relative_to(script):
        return True
    installed = "site-packages" in path.parts or any(map(path.is_relative_to, _LIBRARIES))
    return not installed
