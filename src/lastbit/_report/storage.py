"""The JSON format of a report. A later release may add keys, and must read all of these."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from lastbit._report.findings import Diagnosis, Placement

if TYPE_CHECKING:  # it loads NumPy, before a script under `lastbit run` has set it up
    from lastbit._report.report import ReportData

R = TypeVar("R", bound="ReportData")

VERSION = 1
_REPORT, _COLLECTION = "lastbit.report", "lastbit.reports"


def dumps(data: Any) -> str:
    return json.dumps(data, allow_nan=False, separators=(",", ":"))


def store(report: ReportData) -> dict[str, Any]:
    # Imported late, as they load JAX: `lastbit run` saves even if its script never did.
    from lastbit._report import records, stored_values

    value, accurate = report._local or (report.value, report.accurate)
    return {
        "format": _REPORT,
        "version": VERSION,
        "name": report._name,
        "trusted": report.trusted,
        "digits": records.encode(report.digits),
        "digits_lost": records.encode(report.digits_lost),
        **records.encode(report._placement),
        "outputs": records.encode(report.outputs),
        "differing": report._differing,
        **records.encode(report._diagnosis),
        "value": stored_values.store(value),
        "accurate": stored_values.store(accurate),
    }


def collection(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What a command with several reports saves. Each entry has a "label" and a "report"."""
    return {"format": _COLLECTION, "version": VERSION, "reports": entries}


def load(cls: type[R], text: str | bytes) -> R:
    from lastbit._report import records, stored_values
    from lastbit._report.report import Output

    data = parse(text, "report")
    if data.get("format") == _COLLECTION:
        raise ValueError(
            "This holds several reports. Read one with "
            'Report.from_json(json.dumps(json.loads(text)["reports"][0]["report"])).'
        )
    require_format(data, "report", VERSION)

    def read(key: str, kind: Any) -> Any:
        return records.member(data, key, kind, "report")

    try:
        return cls(
            value=stored_values.load(read("value", Any), "report.value"),
            accurate=stored_values.load(read("accurate", Any), "report.accurate"),
            outputs=tuple(
                records.decode(output, Output, f"report.outputs[{i}]")
                for i, output in enumerate(read("outputs", list))
            ),
            _name=read("name", str),
            _differing=read("differing", tuple[str, ...]),
            _diagnosis=_diagnosis(data),
            _placement=records.decode(data, Placement, "report"),
        )
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"This lastbit report is damaged: {str(error).rstrip('.')}.") from error


def _diagnosis(data: dict[str, Any]) -> Diagnosis:
    from lastbit._formats import is_inexact
    from lastbit._report import records

    # Their defaults would turn a damaged report into a clean one.
    for key in ("doubt", "findings"):
        records.member(data, key, Any, "report")
    diagnosis: Diagnosis = records.decode(data, Diagnosis, "report")
    if diagnosis.verdict not in ("", "accurate", "expected", "faulty", "unknown"):
        raise records.Malformed(f"its verdict is {diagnosis.verdict!r}")
    if any(len(loop.steps) != len(loop.digits_lost) for loop in diagnosis.loops):
        raise records.Malformed("a loop should have as many steps as figures")
    for name in {tensor.dtype for tensor in diagnosis.tensors}:
        if not is_inexact(records.dtype_named(name)):
            raise records.Malformed(f"a tensor's dtype is {name!r}, which is not a float")
    return diagnosis


def parse(text: str | bytes, noun: str) -> dict[str, Any]:
    """The JSON of a stored "report" or "plan". It is read as bytes, which skips a BOM."""
    try:
        data = json.loads(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This is not a lastbit {noun}, as it is not JSON: {error}.") from error
    return data if isinstance(data, dict) else {}


def require_format(data: dict[str, Any], noun: str, newest: int) -> None:
    if data.get("format") != f"lastbit.{noun}":
        raise ValueError(f'This is not a lastbit {noun}: it lacks "format": "lastbit.{noun}".')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"This lastbit {noun} is damaged: its version is {version!r}.")
    if version > newest:
        raise ValueError(
            f"This {noun} has format version {version}, and this lastbit reads up to {newest}. "
            "Upgrade lastbit."
        )
