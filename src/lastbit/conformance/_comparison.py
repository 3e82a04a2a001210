"""`conformance.compare`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lastbit._render.tables import table
from lastbit.conformance import _backends
from lastbit.conformance._judge import Judge, Result
from lastbit.conformance._trial import Trial


class Comparison(Mapping[str, Result]):
    """Each backend's `Result`, by name. It prints as a table."""

    def __init__(self, results: Mapping[str, Result]) -> None:
        self._results = results

    def __getitem__(self, backend: str) -> Result:
        return self._results[backend]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        def shown(ulps: float | None) -> str:
            return "" if ulps is None else f"{ulps:.3g}"

        rows = [
            (name, r.status, shown(r.max_ulps), shown(r.ulps_from_first), r.detail)
            for name, r in self.items()
        ]
        return table(("backend", "status", "ulps", "from first", ""), rows)


def compare(
    fun: Callable[..., Any], *args: Any, backends: Sequence[str] = ("xla", "iree")
) -> Mapping[str, Result]:
    """Run `fun(*args)` on each backend, and compare each with the reference and with the first.

    Args:
      backends: of "xla" (jitted), "eager", "iree", and JAX's platforms, such as "cpu" or "gpu".
        One that is not installed has the status "absent".
    """
    names = [backends] if isinstance(backends, str) else list(backends)
    _backends.check(names)
    panel = Judge(Trial(fun, args))
    panel.find_reference(checked=True)
    for name in names:
        panel.run(name)
    return Comparison({name: panel.result(name) for name in names})
