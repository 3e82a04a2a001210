import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/low_precision_training.py"


@pytest.mark.slow
def test_all_three_learn_and_the_policy_mends_the_gradient(tmp_path, capsys):
    plot = tmp_path / "curves.png"
    runpy.run_path(str(EXAMPLE))["main"](["--steps", "10", "--plot", str(plot)])
    rows = [line.rsplit(maxsplit=2) for line in capsys.readouterr().out.splitlines()[1:]]
    losses = {name: float(loss) for name, loss, _ in rows}
    errors = {name: float(error.rstrip("%")) for name, _, error in rows}
    assert max(losses.values()) < 5.5  # a uniform guess has log(256) = 5.55
    assert 0 < errors["bfloat16, policy"] < errors["bfloat16"]
    assert plot.read_bytes().startswith(b"\x89PNG")
