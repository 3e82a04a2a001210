"""Replacing `jax.jit` once the script imports JAX, to see the calls of its own functions."""

import functools
import operator
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

from lastbit._cli.run.ownership import Origin, find_origin

# Makes the call `jitted(*args, **kwargs)` and returns its result.
CallHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
# Takes the function and the options that `jax.jit` was given.
MakeHandler = Callable[[Origin, Callable[..., Any], dict[str, Any]], CallHandler]


class InterceptedFunction:
    """Stands in for a jitted function, and hands its calls to a handler."""

    # Slots, because `functools.wraps` copies a `__dict__` into every wrapper.
    __slots__ = ("__dict__", "__jitted", "__handler", "__weakref__")

    def __init__(self, jitted: Any, handler: CallHandler) -> None:
        self.__jitted, self.__handler = jitted, handler
        functools.update_wrapper(self, jitted)
        self.__wrapped__ = jitted.__wrapped__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__handler(self.__jitted, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__jitted, name)

    # `isinstance(f, jax.stages.Wrapped)` looks for these two without calling `__getattr__`.
    lower = property(lambda self: self.__jitted.lower)
    trace = property(lambda self: self.__jitted.trace)

    def __repr__(self) -> str:
        return repr(self.__jitted)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InterceptedFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain jitted function, which loads without lastbit."""
        return operator.getitem, ((self.__jitted,), 0)


def intercept_jit(script: str, make_handler: MakeHandler) -> None:
    """Intercept the functions of `script` and of its own modules that `jax.jit` is given."""

    def patch(jax: Any) -> None:
        plain_jit = jax.jit

        @functools.wraps(plain_jit)
        def jit(*args: Any, **options: Any) -> Any:
            jitted = plain_jit(*args, **options)
            if not args:
                return lambda fun: jit(fun, **options)
            origin = find_origin(args[0], script)
            if origin is None:
                return jitted
            return InterceptedFunction(jitted, make_handler(origin, args[0], options))

        jax.jit = jit

    if "jax" in sys.modules:
        patch(sys.modules["jax"])
    else:
        sys.meta_path.insert(0, _AfterImport("jax", patch))


class _AfterImport:
    """Calls `hook` on a module as soon as it has been imported.

    Importing JAX ourselves would read its environment variables before the script sets them.
    """

    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name, self._hook = name, hook

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is not None:
            load = spec.loader.exec_module

            def load_then_hook(module: ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)
                del spec.loader.exec_module
                self._hook(module)

            spec.loader.exec_module = load_then_hook
        return spec
