"""python -m tools.truth [--verbose] [PATTERN...]

It prints the counts for each module, and each wrong reference. If there is one, it exits with 1.
"""

import argparse
import collections
import fnmatch
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from tools.truth.cases import ADMITTED, RIGHT, WRONG
from tools.truth.catalogue import CASES, in_both_dtypes, unlisted


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'numpy.linalg.*'")
    parser.add_argument("--verbose", action="store_true", help="say why each audit is not trusted")
    options = parser.parse_args()
    matches = ((n, c, p) for n, c in enumerate(CASES) for p in options.patterns)
    chosen = {n: case.name for n, case, pattern in matches if fnmatch.fnmatch(case.name, pattern)}
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    functions = collections.defaultdict(set)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context) as pool:
        for name, found in zip(chosen.values(), pool.map(in_both_dtypes, chosen), strict=True):
            module = ".".join(name.split(".")[:-1][:2])
            functions[module].add(name)
            counts[module].update(kind for kind, _ in found)
            for kind, text in dict.fromkeys(found):
                if kind == WRONG or (kind == ADMITTED and options.verbose):
                    print(f"{kind}: {name} {text}", flush=True)
    print("| Module | Functions | Right | Says it is not | Wrong |\n|---|---|---|---|---|")
    for module, count in counts.items():
        cells = len(functions[module]), count[RIGHT], count[ADMITTED], count[WRONG]
        print(f"| `jax.{module}` | " + " | ".join(f"{n:,}" for n in cells) + " |")
    if missing := unlisted():
        print("These have no case:", *missing)
    return int(bool(missing) or any(count[WRONG] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
