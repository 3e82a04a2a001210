"""The true rounding error of a function: its result, compared with the reference."""
