"""The JSON format of a report. A later release may add keys, and must read all of these."""

from __future__ import annotations

import json
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lastbit._report.findings import Diagnosis, Placement

if TYPE_CHECKING:
    from lastbit._report.report import Report

VERSION = 1
_REPORT, _COLLECTION = "lastbit.report", "lastbit.reports"


def dumps(data: Any) -> str:
    return json.dumps(data, allow_nan=False, separators=(",", ":"))


def store(report: Report) -> dict[str, Any]:
    # Imported late, as they load JAX: `lastbit run` saves even if its script never did.
    from lastbit._report import records, stored_values

    value, accurate = report._local or (report.value, report.accurate)
    return {
        "format": _REPORT,
        "version": VERSION,
        "name": report._name,
        "trusted": report.trusted,
        "digits": records.encode(report.digits, float),
        "digits_lost": records.encode(report.digits_lost, float),
        **records.encode(report._placement, Placement),
        "outputs": records.encode(report.outputs, _outputs_type(type(report))),
        "differing": report._differing,
        **records.encode(report._diagnosis, Diagnosis),
        "value": stored_values.store(value),
        "accurate": stored_values.store(accurate),
    }


def collection(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What a command with several reports saves. Each entry has a "label" and a "report"."""
    return {"format": _COLLECTION, "version": VERSION, "reports": entries}


def load(cls: type[Report], text: str | bytes) -> Report:
    from lastbit._report import records, stored_values

    data = parse(text, "report", VERSION)

    def read(key: str, kind: Any) -> Any:
        return records.member(data, key, kind, "report")

    try:
        return cls(
            value=stored_values.load(read("value", Any), "report.value"),
            accurate=stored_values.load(read("accurate", Any), "report.accurate"),
            outputs=read("outputs", _outputs_type(cls)),
            _name=read("name", str),
            _differing=read("differing", tuple[str, ...]),
            _diagnosis=_diagnosis(data),
            _placement=records.decode(data, Placement, "report"),
        )
    except (records.Malformed, ValueError, TypeError, OverflowError, RecursionError) as error:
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
        if not is_inexact(records.decode_dtype(name, "a tensor's dtype")):
            raise records.Malformed(f"a tensor's dtype is {name!r}, which is not a float")
    return diagnosis


def _outputs_type(cls: type[Report]) -> Any:
    return typing.get_type_hints(cls)["outputs"]


def parse(text: str | bytes, noun: str, newest: int) -> dict[str, Any]:
    """The JSON of a stored "report" or "plan", in a version that this release reads."""
    try:
        data = json.loads(
            text.encode(errors="surrogatepass") if isinstance(text, str) else text
        )  # skips a BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This is not a lastbit {noun}, as it is not JSON: {error}.") from error
    format = data.get("format") if isinstance(data, dict) else None
    if format == _COLLECTION and noun == "report":
        raise ValueError(
            "This holds several reports. Read one with "
            'Report.from_json(json.dumps(json.loads(text)["reports"][0]["report"])).'
        )
    if format != f"lastbit.{noun}":
        raise ValueError(f'This is not a lastbit {noun}: it lacks "format": "lastbit.{noun}".')
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"This lastbit {noun} is damaged: its version is {version!r}.")
    if version > newest:
        raise ValueError(
            f"This {noun} has format version {version}, and this lastbit reads up to {newest}. "
            "Upgrade lastbit."
        )
    return data
