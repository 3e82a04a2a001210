"""Write the table in docs/primitives.md: `python -m tools.primitive_table`, on the newest JAX."""

import importlib
from pathlib import Path

import jax
import jax.extend.core.primitives
import jax.lax.linalg

from lastbit._arithmetics.rules.table import RULES
from lastbit._interpreter import control, movement, walk

PAGE = Path(__file__).parents[1] / "docs" / "primitives.md"
MARK = "<!-- What follows is written by tools/primitive_table.py. -->\n"
FAMILIES = ("basic", "elementary", "special", "linalg")

WITHOUT_FLOATS = """
    after_all and axis_index clz create_token iota_2x32_shape lu_pivots_to_permutation mulhi not or
    population_count pxor random_bits random_fold_in random_seed random_split reduce_and reduce_or
    reduce_xor rng_bit_generator shift_left shift_right_arithmetic shift_right_logical threefry2x32
    xor
""".split()
AS_TRACED = ["bitcast_convert_type", "random_gamma", "rng_uniform", *walk.CALLBACKS]


def primitives() -> set[str]:
    modules = (jax.lax, jax.lax.linalg, jax.extend.core.primitives)
    members = (member for module in modules for member in vars(module).values())
    return {member.name for member in members if isinstance(member, jax.extend.core.Primitive)}


def status(name: str) -> str:
    if name in WITHOUT_FLOATS:
        return "no floats"
    if name in AS_TRACED:
        return "plain dtype"
    if name in control.CONTROL or name in ("get", "swap"):  # refs become values first
        return "interpreted"
    if name in movement.MOVES | movement.IDENTITIES | {"gather", "select_n", "scatter"}:
        return "moves words"
    domains = [domain for domain in ("real", "complex") if (name, domain == "complex") in RULES]
    return f"rule: {', '.join(domains)}" if domains else "refused"


def main() -> None:
    errors: dict[str, tuple[float, float]] = {}
    for family in FAMILIES:
        errors |= importlib.import_module(f"tools.accuracy_{family}").measure()
        jax.clear_caches()
    names = primitives() | {name for name, _ in RULES if not name.endswith("()")} | set(AS_TRACED)
    lines = ["", "| Primitive | Status | Pairs, u² | Four words, u⁴ |", "|---|---|---|---|"]
    for name in sorted(names):
        measured = [
            f"{error:.2g}" if error < 10 else f"{error:.0f}" for error in errors.get(name, ())
        ]
        lines.append(f"| `{name}` | {status(name)} | {' | '.join(measured) or '|'} |")
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
