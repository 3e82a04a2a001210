"""Audit JAX's public float functions, and check each reference against mpmath."""
