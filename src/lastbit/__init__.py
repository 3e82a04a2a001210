"""The precision toolkit for JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lastbit import testing as testing
    from lastbit._audit.audit import audit as audit
    from lastbit._audit.domain.between import between as between
    from lastbit._audit.report import Report as Report
    from lastbit._audit.sweep import sweep as sweep
    from lastbit._compare.compare import compare as compare
    from lastbit._compare.comparison import Comparison as Comparison
    from lastbit._compare.recording import record_activations as record_activations
    from lastbit._interpreter.errors import UnsupportedPrimitiveError as UnsupportedPrimitiveError
    from lastbit._rewrite.result import Rewrite as Rewrite
    from lastbit._rewrite.rewrite import rewrite as rewrite
    from lastbit._transforms.cast import cast as cast
    from lastbit._transforms.doubledouble import doubledouble as doubledouble
    from lastbit._transforms.emulate import emulate as emulate
    from lastbit._transforms.number import DoubleDouble as DoubleDouble
    from lastbit._transforms.policy import Policy as Policy
    from lastbit._transforms.policy import with_policy as with_policy
    from lastbit._transforms.reductions import cumsum as cumsum
    from lastbit._transforms.reductions import dot as dot
    from lastbit._transforms.reductions import mean as mean
    from lastbit._transforms.reductions import norm as norm
    from lastbit._transforms.reductions import psum as psum
    from lastbit._transforms.reductions import segment_sum as segment_sum
    from lastbit._transforms.reductions import std as std
    from lastbit._transforms.reductions import sum as sum
    from lastbit._transforms.reductions import var as var
    from lastbit._transforms.upcast import upcast as upcast
    from lastbit._transforms.user_rules import register_rule as register_rule
    from lastbit._tuning.plan import Plan as Plan
    from lastbit._tuning.plan import TargetNotReachedError as TargetNotReachedError
    from lastbit._tuning.repair import repair as repair
    from lastbit._tuning.tune import tune as tune

    _DoubleDouble = DoubleDouble

# Names load on first use: `lastbit run` must not import JAX before the script sets it up.
_MODULES = {
    "Comparison": "_compare.comparison",
    "DoubleDouble": "_transforms.number",
    "Plan": "_tuning.plan",
    "Policy": "_transforms.policy",
    "Report": "_audit.report",
    "Rewrite": "_rewrite.result",
    "TargetNotReachedError": "_tuning.plan",
    "UnsupportedPrimitiveError": "_interpreter.errors",
    "audit": "_audit.audit",
    "between": "_audit.domain.between",
    "cast": "_transforms.cast",
    "compare": "_compare.compare",
    "doubledouble": "_transforms.doubledouble",
    "emulate": "_transforms.emulate",
    "record_activations": "_compare.recording",
    "register_rule": "_transforms.user_rules",
    "repair": "_tuning.repair",
    "rewrite": "_rewrite.rewrite",
    "sweep": "_audit.sweep",
    "tune": "_tuning.tune",
    "upcast": "_transforms.upcast",
    "with_policy": "_transforms.policy",
} | dict.fromkeys(
    ("cumsum", "dot", "mean", "norm", "psum", "segment_sum", "std", "sum", "var"),
    "_transforms.reductions",
)
_ALIASES = {"_DoubleDouble": "DoubleDouble"}  # the name that JAX once gave it
_SUBPACKAGES = ("conformance", "testing")

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"lastbit.{name}")
    public = _ALIASES.get(name, name)
    if public not in _MODULES:
        raise AttributeError(f"module 'lastbit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"lastbit.{_MODULES[public]}"), public)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBPACKAGES})
