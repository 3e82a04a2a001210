"""Exact sums, whose bits depend on neither the order of the terms nor their devices.

Terms are cut into integer digits, and integer addition is associative. All of it
runs while lowering, with x64 on, and is never differentiated.
"""
