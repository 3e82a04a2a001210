"""Auditing the calls of a script's jitted function, without changing what they do."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from lastbit._audit.program import Options, Programs, uses_refs
from lastbit._audit.report import Report
from lastbit._cli.errors import describe
from lastbit._cli.options import Limits
from lastbit._cli.run.ownership import Origin
from lastbit._cli.run.tally import Tally
from lastbit._engine.deadline import Deadline
from lastbit._engine.shards import spans_processes
from lastbit._formats import is_inexact
from lastbit._interpreter.arguments import ArgumentSplitter, per_function
from lastbit._interpreter.sites import sites_of

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Unauditable(Exception):
    """Its message is the reason."""


class _Postponed(_Unauditable):
    """This call cannot be audited, so the next one with its signature is due instead."""


@dataclasses.dataclass
class _History:
    """Kept by function, since `jax.jit(f)` in a loop makes a new auditor each time."""

    calls: Counter[Any] = dataclasses.field(default_factory=Counter)
    programs: Programs = dataclasses.field(default_factory=Programs)


_history_of = per_function(lambda _: _History())


class CallAuditor:
    """Makes each call, counts it, and audits it if it is due."""

    def __init__(
        self,
        tally: Tally,
        every: int | None,
        limits: Limits,
        origin: Origin,
        fun: Callable[..., Any],
        options: dict[str, Any],
    ) -> None:
        self._tally, self._every, self._origin = tally, every, origin
        self._max_bytes, self._seconds = limits.max_bytes, limits.seconds
        self._history = _history_of(fun)
        self._fun = fun
        self._statics = options.get("static_argnums"), options.get("static_argnames")
        self._donates = any(
            options.get(k) is not None for k in ("donate_argnums", "donate_argnames")
        )

    @functools.cached_property
    def _splitter(self) -> ArgumentSplitter:
        """Made at the first call, where a failure gives a reason and does not stop the script."""
        return ArgumentSplitter(self._fun, *self._statics)

    def __call__(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            signature, dtypes = self._signature(args, kwargs)
            due = self._is_due(signature)
            kept = self._keep(args, kwargs) if due else None
        except Exception as error:  # bad arguments, which the call reports in JAX's words
            self._tally.count(self._origin, frozenset()).reason = describe(error)
            dtypes = None
        if dtypes is None:
            return jitted(*args, **kwargs)

        row = self._tally.count(self._origin, dtypes)
        try:
            value = jitted(*args, **kwargs)
        except BaseException as error:
            row.reason = f"the call raised {type(error).__name__}"
            raise
        if kept is not None:
            try:
                report = self._audit(jitted, kept, value)
            except _Unauditable as reason:
                row.reason = str(reason)
                if isinstance(reason, _Postponed):
                    return value
            except Exception as error:  # the script must go on
                row.reason = describe(error)
            else:
                self._tally.add(row, report)
        with self._tally.lock:
            self._history.calls[signature] += 1
        return value

    def _signature(self, args: Any, kwargs: Any) -> tuple[Any, frozenset[str]]:
        shape, inputs = self._splitter.split(args, kwargs)
        types = tuple(map(jax.typeof, inputs))
        floats = frozenset(t.dtype.name for t in types if is_inexact(t.dtype))
        return (shape, types, jax.enable_x64.value), floats

    def _is_due(self, signature: Any) -> bool:
        earlier = self._history.calls[signature]
        return earlier % self._every == 0 if self._every else earlier == 0

    def _keep(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """The arguments, copied if the call may delete them."""
        if not self._donates:
            return args, kwargs
        shape, inputs = self._splitter.split(args, kwargs)
        with jax.core.eval_context():
            return shape.merge([_copy(x) for x in inputs])

    def _audit(self, jitted: Any, call: Call, value: Any) -> Report:
        if jax.config.values["jax_disable_jit"]:
            raise _Postponed("jit is disabled")
        args, kwargs = call
        inputs = [_concrete(x) for x in self._splitter.split(args, kwargs)[1]]
        value = jax.tree.map(_concrete, value)
        # The call has just traced these types, so this runs none of the script's code.
        jaxpr = jitted.trace(*args, **kwargs).jaxpr
        if uses_refs(jaxpr):
            raise _Unauditable("it uses a mutable jax.Ref, which a second run would change")
        if len(jaxpr.in_avals) != len(inputs):
            raise _Unauditable("it closes over a traced value")
        if any(site.name == "io_callback" and site.out_avals for site in sites_of(jaxpr)):
            raise _Unauditable("it reads an io_callback, which a second run would repeat")
        programs = self._history.programs if self._every else Programs()
        with (
            jax.core.eval_context(),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
        ):
            # NumPy must not view the script's own arrays: a viewed buffer cannot be donated.
            inputs, value = jax.tree.map(_copy, (inputs, value))
            program = programs.get(jaxpr, value)
            program.require_memory(self._max_bytes)
            options = Options(max_bytes=self._max_bytes)
            deadline = Deadline(self._seconds, is_shared=any(map(spans_processes, inputs)))
            return program.report(self._origin.name, inputs, value, options, deadline)


def _copy(x: Any) -> Any:
    return jnp.copy(x) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) else x


def _concrete(x: Any) -> Any:
    """The value of `x`, which a tracer has under `grad` and `jvp` outside any `jit`."""
    if isinstance(x, jax.core.Tracer):
        x = x.to_concrete_value()
        if x is None:
            raise _Postponed("it was called under jit, vmap or another tracing transform")
    return x
