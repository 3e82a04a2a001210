"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all of them."""

import argparse
import importlib
import os
import platform

import jax

NAMES = """
arithmetic audit compare elementary emulate invariance linalg models policy reductions rewrite
scaling tuning watch
""".split()

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
names = parser.parse_args().names or NAMES
print(
    f"JAX {jax.__version__}, {jax.default_backend()}, {platform.machine()}, {os.cpu_count()} cores"
)
for name in names:
    print(f"\n## {name}\n")
    importlib.import_module(f"benchmarks.{name}").main()
