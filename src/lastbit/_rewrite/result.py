"""What `rewrite` returns, with the ways to show and to store it."""

import math
from dataclasses import dataclass, field
from typing import Any

from lastbit._render import ranges, terminal
from lastbit._report import records, storage
from lastbit._report.findings import Profile
from lastbit._text import printable

_VERSION = 1
_NOT_STORED = ("function", "files")


@dataclass(frozen=True)
class Rewrite:
    """A function in a form that keeps its digits, or else the function as it was.

    Attributes:
        source: Python that defines `function`, and needs no lastbit.
        patch: a unified diff that makes the change in the function's files. None if nothing
            changed, or if no patch can be written.
        digits_before, digits: the fewest correct digits, on the samples or at the worst input
            found in the range. They are no proof.
        reason: why the function is unchanged. It is empty if the function has changed.
        function: the rewritten function. It is None in a stored result, which never runs its text.
    """

    source: str = field(repr=False)
    patch: str | None = field(repr=False)
    digits_before: float
    digits: float
    reason: str
    _name: str = field(repr=False)
    _notes: tuple[str, ...] = field(repr=False, default=())
    _why_no_patch: str = field(repr=False, default="")
    _before: tuple[Profile, ...] = field(repr=False, default=(), compare=False)
    _after: tuple[Profile, ...] = field(repr=False, default=(), compare=False)
    function: Any = field(repr=False, default=None, compare=False)
    # By path, the bytes of each patched file before and after.
    _files: Any = field(repr=False, default=None, compare=False)

    @property
    def _headline(self) -> str:
        if math.isnan(self.digits):
            return f"{self._name} is unchanged."
        if self.reason:
            return f"{self._name} is unchanged, with {self.digits:.1f} correct digits."
        return f"{self._name}: {self.digits_before:.1f} -> {self.digits:.1f} correct digits."

    @property
    def _paragraphs(self) -> list[str]:
        if self.reason:
            return [self.reason, *self._notes]
        return [*self._notes, *[f"There is no patch. {self._why_no_patch}"] * (self.patch is None)]

    def __str__(self) -> str:
        prose = [line for text in self._paragraphs for line in terminal.wrapped(text)]
        code = [] if self.reason else ["", *self.source.rstrip().split("\n")]
        return "\n".join(
            [printable(self._headline), *prose, *(printable(x.expandtabs(4)) for x in code)]
        )

    def _section(self) -> Any:
        from lastbit._render import page

        pairs = zip(self._before, self._after, strict=False)
        plots = [ranges.plot(new, (old.fewest, "red"), (new.fewest, "blue")) for old, new in pairs]
        notes = self._paragraphs
        return page.rewrite(self._headline, notes, plots, self.source, self.patch)

    def to_html(self) -> str:
        """One page, with the digits over the domain. It needs no network and runs no script."""
        from lastbit._render import page

        return page.document(self._name, [self._section()], "rewrite")

    def _repr_html_(self) -> str:
        from lastbit._render import page

        return page.fragment([self._section()])

    def to_json(self) -> str:
        """All but `function`, as strict JSON."""
        stored = {key: x for key, x in records.encode(self).items() if key not in _NOT_STORED}
        return storage.dumps({"format": "lastbit.rewrite", "version": _VERSION, **stored})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Rewrite":
        """The result that `to_json` wrote, in this release or an earlier one.

        Raises:
            ValueError: the text is not such a result, or comes from a later format.
        """
        data = storage.parse(text, "rewrite")
        storage.require_format(data, "rewrite", _VERSION)
        try:
            stored = {key: x for key, x in data.items() if key not in _NOT_STORED}
            return records.decode(stored, cls, "rewrite")  # type: ignore[no-any-return]
        except records.Malformed as error:
            raise ValueError(f"This lastbit rewrite is damaged: {error}.") from error
