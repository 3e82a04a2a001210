"""Factorizations of float64 or complex128 `Words`, on nonempty shapes (batch, rows, columns).

Every loop body has static shapes and masks what is finished, so the program's size does
not depend on the matrix's.
"""
