"""Searching a range of inputs for the one at which a function is worst."""
