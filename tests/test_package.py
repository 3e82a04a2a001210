"""The package as a whole."""

import subprocess
import sys
from importlib.resources import files

import pytest

import lastbit as lb


def python(*args):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_changes_no_jax_setting():
    code = (
        "import jax, os\n"
        "state = lambda: (dict(jax.config.values), dict(os.environ), jax.jit)\n"
        "before = state()\n"
        "from lastbit import *\n"
        "print(state() == before)\n"
        "jax.config.update('jax_num_cpu_devices', 3)\n"  # refused once a backend has started
        "print(jax.device_count('cpu'))\n"
    )
    assert python("-c", code).split() == ["True", "3"]


def test_the_command_starts_without_jax():
    code = "import sys, lastbit._cli.app; print({'jax', 'numpy'} & set(sys.modules))"
    assert python("-c", code) == "set()\n"


def test_public_names_exist_and_have_docstrings():
    assert {"audit", "sweep", "Report"} <= set(lb.__all__) <= set(dir(lb))
    assert all(getattr(lb, name).__doc__ for name in lb.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="audits"):
        _ = lb.audits


def test_the_package_is_typed():
    assert files("lastbit").joinpath("py.typed").is_file()
