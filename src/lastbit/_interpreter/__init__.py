"""The walk over a jaxpr that every transform shares."""
