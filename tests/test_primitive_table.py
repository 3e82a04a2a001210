import re
import runpy
from pathlib import Path

TOOL = runpy.run_path(str(Path(__file__).parents[1] / "tools" / "primitive_table.py"))


def test_the_table_gives_each_primitive_its_status():
    table = TOOL["PAGE"].read_text().partition(TOOL["MARK"])[2]
    listed = dict(re.findall(r"^\| `([\w-]+)` \| ([^|]+) \|", table, re.M))
    assert listed == {name: TOOL["status"](name) for name in listed}
    with_rules = {name for name, _ in TOOL["RULES"] if not name.endswith("()")}
    assert with_rules <= set(listed)
