"""`ignore_warning`."""

import functools
import inspect
import warnings
from typing import Any


class ignore_warning:
    """Ignore matching warnings: in a `with` block, a decorated function or a class's tests.

    `message` and `module` are regular expressions, as in `warnings.filterwarnings`.
    """

    def __init__(
        self, *, category: type[Warning] = Warning, message: str = "", module: str = ""
    ) -> None:
        self._filter: dict[str, Any] = {"category": category, "message": message, "module": module}
        self._entered: list[warnings.catch_warnings] = []

    def __enter__(self) -> None:
        self._entered.append(warnings.catch_warnings())
        self._entered[-1].__enter__()
        warnings.filterwarnings("ignore", **self._filter)

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __call__(self, target: Any) -> Any:
        if inspect.isclass(target):  # a function in its place would hide its tests from the runner
            for name in dir(target):
                if name.startswith("test") and inspect.isfunction(
                    test := inspect.getattr_static(target, name)
                ):
                    setattr(target, name, self(test))
            return target

        @functools.wraps(target)
        def quiet(*args: Any, **kwargs: Any) -> Any:
            with self:
                return target(*args, **kwargs)

        @functools.wraps(target)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await target(*args, **kwargs)

        return awaited if inspect.iscoroutinefunction(target) else quiet
