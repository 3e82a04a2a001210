"""What an audit and a sweep return: their data, with the ways to show and to store them."""

from lastbit._render import terminal
from lastbit._report import storage
from lastbit._report.report import ReportData, SweepRow


class Report(ReportData):
    """The rounding error of one call.

    Attributes:
        value: what `jax.jit(fun)` returns.
        accurate: the reference, rounded once, with the same pytree, dtypes and shardings.
        outputs: the errors of each float leaf.
        args: the positional arguments of the audited call. None in a stored report.
    """

    def __str__(self) -> str:
        return str(terminal.report(self))

    def to_html(self) -> str:
        """The report as one page, which needs no network and runs no script."""
        from lastbit._render import page  # jinja2 loads only for those who want a page

        return page.document(self._name, [page.section(self)])

    def _repr_html_(self) -> str:
        from lastbit._render import page

        return page.fragment([page.section(self)])

    def to_json(self) -> str:
        """The whole report, `value` and `accurate` included, as strict JSON."""
        return storage.dumps(storage.store(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """The report that `to_json` wrote, in this release or an earlier one.

        Raises:
            ValueError: the text is not such a report, or comes from a later format.
        """
        return storage.load(cls, text)


class Sweep(tuple[SweepRow, ...]):
    """A row for each dtype, in the order asked for. It prints as a table."""

    def __str__(self) -> str:
        return str(terminal.sweep(self))
