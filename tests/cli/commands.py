"""Running `python` and `lastbit run` as a user does."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import lastbit as lb

SCRIPTS = Path(__file__).parent / "scripts"


def python(*args, cwd=None):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    return subprocess.run(
        [sys.executable, *map(str, args)],
        input="typed\n",
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment,
        timeout=300,
    )


def lastbit_run(*args, cwd=None):
    return python("-m", "lastbit", "run", *args, cwd=cwd)


def rows(stderr):
    """The table's cells, by function name."""
    lines = (re.fullmatch(r"(\S+) \(\w+\.py:\d+\)  +(.*)", line) for line in stderr.splitlines())
    return {line[1]: re.split(r"  +", line[2]) for line in lines if line}


def entries(path):
    """Those of a saved run by function name, with their reports loaded."""
    saved = json.loads(path.read_text())["reports"]
    for entry in saved:
        entry["report"] = entry["report"] and lb.Report.from_json(json.dumps(entry["report"]))
    return {entry["label"].split()[0]: entry for entry in saved}
