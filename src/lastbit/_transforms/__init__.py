"""The public transforms, reductions and `DoubleDouble`."""
