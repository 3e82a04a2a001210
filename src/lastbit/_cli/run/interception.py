"""Hooking into JAX once the script imports it, to see the calls of compiled programs."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any, Protocol

from lastbit._cli.run.ownership import Origin, find_origin

_NEVER_DRIVE = ("lastbit.", "jax._src.")  # what these compile is not a model of the user's


class Listener(Protocol):
    """Takes over the calls. It loads most of lastbit, so it is made only when one needs it."""

    def of_jit(self, jitted: Any, fun: Any, origin: Origin | None) -> Any: ...
    def of_pmap(self, jitted: Any, mapped: Any) -> Any: ...
    def call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def call_loop(self, loop: Any, operands: Sequence[Any]) -> Any: ...
    def follow(self, callee: Any, traced: Any, args: Any, kwargs: Any) -> Any: ...


class InterceptedFunction:
    """Stands in for a jitted function, and hands its calls to the listener."""

    # Slots, because `functools.wraps` copies a `__dict__` into every wrapper.
    __slots__ = ("__dict__", "__jitted", "__listener", "__callee", "__weakref__")

    def __init__(
        self, jitted: Any, listener: Callable[[], Listener], describe: Callable[[Listener], Any]
    ) -> None:
        self.__jitted, self.__listener = jitted, listener
        self.__callee = functools.cache(lambda: describe(listener()))
        functools.update_wrapper(self, jitted)
        self.__wrapped__ = getattr(jitted, "__wrapped__", jitted)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__listener().call(self.__callee(), args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        traced = self.__jitted.trace(*args, **kwargs)
        return self.__listener().follow(self.__callee(), traced, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__jitted, name)

    def __repr__(self) -> str:
        return repr(self.__jitted)

    def __deepcopy__(self, memo: dict[int, Any]) -> "InterceptedFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain jitted function, which loads without lastbit."""
        return operator.getitem, ((self.__jitted,), 0)


def intercept(script: str, listener: Callable[[], Listener]) -> None:
    """Hand the listener each call that may run code of `script` or of its own modules."""

    def patch(jax: Any) -> None:
        from lastbit._compat import calls, literals

        plain_jit = jax.jit

        def intercepted(caller: str, args: Any, options: dict[str, Any]) -> Any:
            jitted = plain_jit(*args, **options)
            if not args:
                return lambda fun: intercepted(caller, (fun,), options)
            origin = find_origin(args[0], script)
            if origin is None and caller.startswith(_NEVER_DRIVE):
                return jitted
            if origin:
                listener()  # now, so that the wait is not part of the first call
            return InterceptedFunction(
                jitted, listener, lambda to: to.of_jit(jitted, args[0], origin)
            )

        @functools.wraps(plain_jit)
        def jit(*args: Any, **options: Any) -> Any:
            return intercepted(sys._getframe(1).f_globals.get("__name__", ""), args, options)

        def pmapped(jitted: Any, mapped: Any) -> Any:
            return InterceptedFunction(jitted, listener, lambda to: to.of_pmap(jitted, mapped))

        def loop(loop: Any, operands: Sequence[Any]) -> Any:
            if loop.caller.startswith(_NEVER_DRIVE):
                return loop.jitted(*operands)
            return listener().call_loop(loop, operands)

        jax.jit = jit
        literals.record_literals()
        calls.intercept_pmap(pmapped)
        calls.intercept_loops(loop)
        calls.intercept_compilation()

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
