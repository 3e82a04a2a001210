"""The walk over a jaxpr that every transform shares."""

from lastbit._interpreter import transformations  # registers JAX's rules
