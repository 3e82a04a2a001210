"""Searching for the sites to widen or to narrow, and the plans that record them."""
