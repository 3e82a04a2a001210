"""`lastbit fix`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lastbit._cli.errors import InputError, blamed_on_input
from lastbit._cli.plan_commands import Request, in_a_shell, usage_of
from lastbit._cli.saving import Destinations, replace_file
from lastbit._cli.script import read_source
from lastbit._cli.target import load_function, load_patched
from lastbit._render import terminal
from lastbit._render.styled import Styled
from lastbit._text import printable

if TYPE_CHECKING:
    from lastbit._audit.report import Report
    from lastbit._rewrite.fixes import Fix

_MARGIN = 0.3  # digits
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


class _Fixer:
    """It imports JAX, so it is made after the user's file has set JAX's environment variables."""

    def __init__(
        self, request: Request, fun: Callable[..., Any], call: Any, gradient: bool
    ) -> None:
        self._request, self._fun, (self._args, self._kwargs) = request, fun, call
        self._options: dict[str, Any] = request.measure.keywords() | {"seconds": request.seconds}
        self._gradient, self.reasons = gradient, list[str]()
        self.before = self._audit(fun)
        self.plan: Any = None
        self.rewritten: Any = None

    def _audit(self, fun: Callable[..., Any]) -> Report:
        from lastbit._audit.audit import audit

        return audit(self._request.measure.on_device(fun), **self._options)(
            *self._args, **self._kwargs
        )

    def is_enough(self, report: Report) -> bool:
        from lastbit._rewrite.fixes import is_enough

        return is_enough(report, self._request.digits, self._request.tolerance)

    def _checked(self, result: Any, why_not: str) -> Iterator[Fix]:
        from lastbit._rewrite.fixes import Fix, helps

        if not result.patch:
            self.reasons.append(why_not)
            return
        patched = load_patched(
            self._request.target, {path: new for path, (_, new) in result._files.items()}
        )
        if helps(self.before, report := self._audit(patched)):
            yield Fix(result, patched, report)
        else:
            self.reasons.append(
                f"A copy with the patch has {report.digits:.1f} digits, which is no better."
            )

    def _targets(self) -> list[float | None]:
        """What the audit's advice would give is often far cheaper than all the dtype's digits."""
        request, advised = self._request, [x.digits_if_fixed or 0 for x in self.before.findings]
        is_open = request.digits is None and request.tolerance is None
        modest = max(advised, default=0) - _MARGIN
        is_useful = (
            is_open
            and not self.before._diagnosis.survey
            and self.before.digits + _MARGIN
            < modest
            < self.before.digits + self.before.digits_lost - 1
        )
        return [*[modest] * is_useful, request.digits]

    def fix(self) -> Fix | None:
        from lastbit._rewrite.fixes import cheapest
        from lastbit._rewrite.rewrite import rewrite
        from lastbit._tuning.plan import TargetNotReachedError
        from lastbit._tuning.repair import repair

        request, args, kwargs = self._request, self._args, self._kwargs
        better = self.rewritten = rewrite(
            self._fun, gradient=self._gradient, seconds=request.seconds
        )(*args, **kwargs)
        fixes = list(self._checked(better, better._why_no_patch))
        for digits in self._targets() if not self.is_enough(self.before) else ():
            wish: dict[str, Any] = {
                "digits": digits,
                "tolerance": request.tolerance,
                **self._options,
            }
            try:
                self.plan = repair(request.measure.on_device(self._fun), **wish)(*args, **kwargs)
                fixes += self._checked(self.plan, self.plan._why_no_patch)
            except TargetNotReachedError as error:
                self.plan = error.plan
                self.reasons.append(str(error))
            if any(self.is_enough(fix.report) for fix in fixes):
                break
        if not fixes:
            return None
        return cheapest(fixes, request.digits, request.tolerance, kwargs)


def _figures(report: Report) -> str:
    metric = (
        f", {report._diagnosis.metric_name} {report.metric:.3g}"
        if report.metric is not None
        else ""
    )
    return f"{report.digits:.1f} correct digits{metric} ({report.verdict})"


def _prose(*paragraphs: str) -> Styled:
    return Styled.of(line for text in paragraphs for line in terminal.wrapped(in_a_shell(text)))


def _show_diff(patch: str) -> None:
    """It is exact where it goes to a file, but for characters that a terminal would obey."""
    for line in patch.removesuffix("\n").split("\n"):
        text, end = line.removesuffix("\r"), "\r\n" if line.endswith("\r") else "\n"
        if sys.stdout.isatty():
            shown = Styled()
            shown.add((text.expandtabs(4), _COLOURS.get(text[:1], "")))
            shown.show(sys.stdout)
        else:
            safe = "".join(c if c in "\t\f\ufeff\xa0" else printable(c) for c in text) + end
            sys.stdout.write(
                safe.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
            )


def _write(files: dict[str, tuple[bytes, bytes]], path: str, imported: bytes) -> None:
    """No file is written unless all are as they were read."""
    expected = [(path, imported), *((name, old) for name, (old, _) in files.items())]
    for name, content in expected:
        if read_source(name) != content:
            raise InputError(f"{name} has changed since it was read, so nothing was written.")
    for name in files:
        if not os.access(name, os.W_OK):
            raise InputError(f"{name} is read-only, so nothing was written.")
    for name, (_, content) in files.items():
        replace_file(Path(name), content)
        print(printable(f"Wrote {os.path.relpath(name)}."))


def fix_file(request: Request, gradient: bool, writes: bool) -> int:
    """Print the patch on standard output, and return the exit status."""
    path, _, name = request.target.rpartition(":")
    files = Destinations([path, *request.inputs], json=request.json, html=request.html)
    imported = read_source(path) if path else b""
    fun = load_function(request.target)
    import jax

    from lastbit._cli.inputs import load_calls

    with blamed_on_input(f"Cannot fix {name}"):
        [call], x64 = load_calls(fun, [request.inputs], request.dtype)
        needs_x64 = x64 and not jax.enable_x64.value
        with jax.enable_x64(x64):
            fixer = _Fixer(request, fun, call, gradient)
            fix = fixer.fix()
    before = _figures(fixer.before)
    result = fix.result if fix else fixer.plan or fixer.rewritten
    files.save(json=result.to_json, html=result.to_html)
    if fix:
        kind = "rewrites the formula" if result is fixer.rewritten else "changes the precision"
        notes = fixer.rewritten._notes[1:] if result is fixer.rewritten else ()
        if not fixer.is_enough(fix.report):
            notes = (
                *notes,
                "That is short of the goal. With the patch applied, lastbit audit says why.",
            )
        _prose(
            f"{name}: {before} before, and {_figures(fix.report)} with this patch, which {kind}.",
            *notes,
        ).show(sys.stdout)
        print()
        _show_diff(str(result.patch))
        if writes:
            _write(result._files, path, imported)
        return 0 if fixer.is_enough(fix.report) else 1
    if fixer.is_enough(fixer.before) and fixer.rewritten.reason:
        _prose(f"{name}: {before}. There is nothing to fix.", *fixer.rewritten._notes).show(
            sys.stdout
        )
        return 0
    _prose(f"{name}: {before}. No patch can be written.", *dict.fromkeys(fixer.reasons)).show(
        sys.stdout
    )
    for finding in fixer.before.findings[:1]:
        where = f"{Path(finding.file).name}:{finding.line}"
        _prose(f"The audit's advice for {where} is this: {finding.advice}").show(sys.stdout)
    if not fixer.rewritten.reason:
        Styled.of(["", *str(fixer.rewritten).split("\n")]).show(sys.stdout)
    if fixer.plan is not None and fixer.plan.changes:
        usage = usage_of(request.json, name, "repaired", needs_x64)
        Styled.of(
            ["", "This plan widens it instead:", *str(fixer.plan).split("\n"), "", *usage]
        ).show(sys.stdout)
    return 1
