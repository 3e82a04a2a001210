"""Faults that a count of digits does not show, since the reference shares them or they are small.

`search` runs the others: `nans` with their `causes`, `eigenvalues` that coincide, integer `wraps`,
`narrowing` of arguments, and `absorption` of updates.
"""
