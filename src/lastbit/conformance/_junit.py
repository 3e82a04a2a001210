"""A run as JUnit XML: a test suite for each backend."""

from collections import Counter
from xml.etree import ElementTree

from lastbit._text import printable
from lastbit.conformance._cases import BAD
from lastbit.conformance._results import Result, Run
from lastbit.conformance._table import summary

_COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(run: Run) -> str:
    root = ElementTree.Element("testsuites", name="lastbit conform")
    for backend in run.backends:
        results = [result for result in run.results if result.backend == backend]
        suite = _add(root, "testsuite", name=backend)
        properties = _add(suite, "properties")
        for name, version in run.versions.items():
            _add(properties, "property", name=name, value=version)
        for result in results:
            _add_case(suite, result, _tag(run, result))
        tags = Counter(_tag(run, result) for result in results)
        suite.set("tests", str(len(results)))
        suite.set("time", f"{sum(result.seconds for result in results):.3f}")
        suite.attrib.update({name: str(tags[tag]) for name, tag in _COUNTED.items()})
    for name in ("tests", "failures", "errors"):
        root.set(name, str(sum(int(suite.attrib[name]) for suite in root)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()


def _tag(run: Run, result: Result) -> str | None:
    if run.fails(result):
        return "failure" if result.status == "fail" else "error"
    return None if result.status in ("pass", "xpass") else "skipped"


def _add_case(suite: ElementTree.Element, result: Result, tag: str | None) -> None:
    place = f"{result.backend}.{result.suite}.{result.group}"
    case = _add(suite, "testcase", classname=place, name=result.case, time=f"{result.seconds:.3f}")
    text = f"{result.detail}\n{result.command}".strip()
    if tag:
        excused = ", not a regression" if tag == "skipped" and result.status in BAD else ""
        _add(case, tag, text, message=f"{result.status}{excused}: {summary(result)}")
    elif result.status == "xpass":
        _add(case, "system-out", f"Passes despite {result.limitation}: {text}")


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: str
) -> ElementTree.Element:
    # XML has no way to write most control characters, or a lone surrogate.
    child = ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in attributes.items()})
    child.text = "\n".join(map(printable, text.split("\n")))
    return child
