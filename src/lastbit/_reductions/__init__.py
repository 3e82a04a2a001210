"""Exact sums, whose bits depend on neither the order of the terms nor their devices.

Terms are cut into digits so short that their sums are exact, and so are associative. All of it
runs while lowering, with x64 on, and is never differentiated.
"""
