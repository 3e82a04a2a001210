"""The same function on several backends, each judged against the reference."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lastbit.conformance._comparison import compare as compare
    from lastbit.conformance._per_case import check as check
    from lastbit.conformance._per_case import each_case as each_case

# Names load on first use: `lastbit conform` starts without JAX.
_MODULES = {"check": "_per_case", "compare": "_comparison", "each_case": "_per_case"}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
