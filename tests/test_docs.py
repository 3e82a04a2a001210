"""Runs the examples of the README and the docs, and checks the output that they show.

- A page's `python` blocks run in one namespace.
- A comment after a `print(...)` starts with what it prints. A remark may follow a comma or a colon.
- A `text` block straight after a `python` block is all that the block prints.
- A `console` block of one `lastbit` command on the repository's examples shows its output.

White space does not count, and `...` stands for any text.
"""

import contextlib
import doctest
import io
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import lastbit

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n+```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
FIGURE = re.compile(r"\d+\.\d+(?:e[-+]\d+)?|\d+(?=%)")
COMMAND = re.compile(r"^```console\n\$ lastbit ([^\n]*examples/[^\n]*)\n([^$]*?)^```", re.MULTILINE)


def shows(shown, printed):
    shown, printed = (" ".join(text.split()).replace("[ ", "[") for text in (shown, printed))
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


def with_shown_figures(shown, printed):
    """A bfloat16 run's figures move a little with JAX's release and with the processor."""
    figures = iter(FIGURE.findall(shown))

    def choose(found):
        figure = next(figures, found[0])
        return figure if math.isclose(float(figure), float(found[0]), rel_tol=0.2) else found[0]

    return FIGURE.sub(choose, printed)


def starts_with(comment, printed):
    ends = [match.start() for match in re.finditer(r"[,:] |$", comment)]
    return any(shows(comment[:end], printed) for end in ends)


def run_page(page):
    text = page.read_text("utf-8")

    def checked_print(*args, **options):
        print(*args, **options, file=(printed := io.StringIO()))
        number = sys._getframe(1).f_lineno
        if comment := re.match(r"\s*print\(.*\)  # (.*)", text.split("\n")[number - 1]):
            assert starts_with(comment[1], printed.getvalue()), (number, printed.getvalue())
        print(printed.getvalue(), end="")

    namespace = {"__name__": "__docs__", "print": checked_print}
    for block in BLOCK.finditer(text):
        # Blank lines make a traceback name the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(source, str(page), "exec"), namespace)
        assert block[2] is None or shows(block[2], output.getvalue()), output.getvalue()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x64 = jax.config.jax_enable_x64
    try:
        run_page(page)
    finally:
        jax.config.update("jax_enable_x64", x64)


@pytest.mark.parametrize(
    "example", ["print(1 + 1)  # 21, a remark\n```", "print(1 + 1)\n```\n\n```text\n3\n```"]
)
def test_a_wrong_output_is_noticed(example, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```python\n{example}\n")
    with pytest.raises(AssertionError):
        run_page(page)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        pytest.param(*found, id=found[0])
        for page in PAGES
        for found in COMMAND.findall(page.read_text("utf-8"))
    ],
)
def test_commands_print_what_they_show(command, shown):
    line = [sys.executable, "-m", "lastbit", *shlex.split(command)]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, timeout=300)
    printed = done.stdout + done.stderr
    assert shows(shown, with_shown_figures(shown, printed)), printed


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"auto\w+:: (\w+)", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(lastbit.__all__) <= set(listed)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
