"""What each primitive does to multi-word numbers. Importing a family fills the table."""

from lastbit._arithmetics.rules import (
    arithmetic,
    bits,
    casts,
    collectives,
    complex_numbers,
    convolution,
    elementary,
    exact_points,
    folds,
    indexing,
    linalg,
    reductions,
    special,
)
from lastbit._arithmetics.rules.table import find_rule
