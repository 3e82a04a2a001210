"""What each primitive does to multi-word numbers. Importing a family fills the table."""

from lastbit._transforms.rules import (
    arithmetic,
    casts,
    elementary,
    indexing,
    jax_constants,
    linalg,
    reductions,
    special,
)
from lastbit._transforms.rules.table import find_rule

__all__ = [
    "arithmetic",
    "casts",
    "elementary",
    "find_rule",
    "indexing",
    "jax_constants",
    "linalg",
    "reductions",
    "special",
]
