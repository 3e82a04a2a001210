"""Kernels on pairs of float32 that make no 64-bit value, for hardware that has none.

They aim at twelve digits. A result under 1e-26 has fewer, as its tail underflows.
"""
