"""Run JAX's own primitive harnesses through `doubledouble`, against plain JAX.

    python -m tools.sweep [--each N] [GROUP...]

Plain JAX is the less accurate side, so the tolerance is its own. The exit status is 1
if a result is wrong, or if fewer than 95% of the groups pass.
"""

import argparse
import collections
import itertools
import multiprocessing
import sys
import warnings
import zlib
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lastbit as lb
from lastbit import _compat

# In units of the dtype's epsilon, relative to the largest element.
TOLERANCE = collections.defaultdict(lambda: 64, eigh=512, svd=512, lu=512, triangular_solve=4096)


def harnesses() -> dict[str, list[Any]]:
    jax.config.update("jax_enable_x64", True)
    groups = collections.defaultdict(list)
    for harness in _compat.primitive_harnesses():
        groups[harness.group_name].append(harness)
    return groups


def sample(group: list[Any], each: int) -> list[Any]:
    """`each` harnesses of every float dtype and one of every other, the same on every run."""
    chosen = []
    shuffled = sorted(group, key=lambda h: (str(h.dtype), zlib.crc32(h.fullname.encode())))
    for _, same in itertools.groupby(shuffled, key=lambda h: str(h.dtype)):
        same = list(same)
        chosen += same[: each if jnp.issubdtype(same[0].dtype, jnp.inexact) else 1]
    return chosen


def compare(actual: Any, expected: Any, epsilons: float) -> None:
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if jnp.issubdtype(actual.dtype, jax.dtypes.prng_key):
        actual, expected = jax.random.key_data(actual), jax.random.key_data(expected)
    if not jnp.issubdtype(actual.dtype, jnp.inexact):
        return np.testing.assert_array_equal(actual, expected)
    tolerance = min(epsilons * float(jnp.finfo(actual.dtype).eps), 0.06)
    actual, expected = (np.asarray(x).astype(np.complex128) for x in (actual, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def run(harness: Any) -> tuple[str, str]:
    """The outcome, and its details."""
    arguments = harness.dyn_args_maker(np.random.RandomState(0))
    try:
        expected = jax.jit(harness.dyn_fun)(*arguments)
    except Exception:
        return "skipped", ""  # plain JAX cannot run it either
    try:
        actual = jax.jit(lb.doubledouble(harness.dyn_fun))(*arguments)
        if harness.group_name == "cholesky":  # the primitive leaves the other triangle undefined
            actual, expected = jnp.tril(actual), jnp.tril(expected)
        jax.tree.map(lambda a, b: compare(a, b, TOLERANCE[harness.group_name]), actual, expected)
    except lb.UnsupportedPrimitiveError as error:
        return "refused", str(error).splitlines()[0]
    except Exception as error:
        return (
            "wrong",
            f"{harness.fullname}: {type(error).__name__} {' '.join(str(error).split())[:300]}",
        )
    return "passed", ""


def run_group(name: str, each: int) -> list[tuple[str, str]]:
    warnings.simplefilter("ignore")
    outcomes = [run(harness) for harness in sample(harnesses()[name], each)]
    jax.clear_caches()
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP")
    parser.add_argument("--each", type=int, default=3, help="harnesses of each group and dtype")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    names = options.groups or sorted(harnesses())
    groups: collections.Counter[str] = collections.Counter()
    cases = 0
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(run_group, names, itertools.repeat(options.each))
        for name, outcomes in zip(names, results, strict=True):
            kinds = collections.Counter(kind for kind, _ in outcomes)
            worst = next(k for k in ("wrong", "refused", "passed", "skipped") if kinds[k])
            groups[worst] += 1
            cases += len(outcomes) - kinds["skipped"]
            details = sorted({f"\n    {text}" for _, text in outcomes if text})
            print(f"{name}: {dict(kinds)}", *details, sep="", flush=True)
    print(f"JAX {jax.__version__}: {cases} harnesses in {len(names)} groups: {dict(groups)}")
    return int(groups["wrong"] > 0 or groups["passed"] < 0.95 * len(names))


if __name__ == "__main__":
    sys.exit(main())
