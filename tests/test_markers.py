"""The suite's own `slow_except` marker."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = """
import pytest

@pytest.mark.slow_except({!r})
@pytest.mark.parametrize("name", ["exp", "log"])
def test_function(name):
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "outcome"), [("e*", "1 passed, 1 deselected"), ("sin", "matches no case")]
)
def test_a_pattern_keeps_its_cases_quick_or_is_an_error(pattern, outcome, tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE.format(pattern))
    line = [sys.executable, "-m", "pytest", "-m", "not slow"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert outcome in done.stdout and bool(done.returncode) == (pattern == "sin")
